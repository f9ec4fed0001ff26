"""With no `--dir` and nobody watching: holds end, and their evidence is kept."""

import json
import stat
import sys
from contextlib import closing

import pytest

from stepgate_client.cli._serve_options import _duration_or_off
from stepgate_common.recording.reader import RecordingReader
from stepgate_common.recording.writer import EVIDENCE, MIN_BYTES, RecordingWriter
from stepgate_protos.v1.inspect_pb2 import Snapshot
from stepgate_protos.v1.worker_pb2 import Status
from stepgate_server.operations.background import BackgroundSettings
from tests.recording.test_recording import recorded_stops, zero_at
from tests.support.fixtures import FIXTURES
from tests.support.processes import Console, eventually
from tests.support.toy import ToyJob


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "my state"))
    return tmp_path / "my state" / "stepgate" / "evidence"


def events(server):
    return {line["event"]: line for line in map(json.loads, server.stderr.splitlines())}


def test_the_limit_is_half_an_hour_unless_it_is_turned_off():
    assert (BackgroundSettings().max_hold, _duration_or_off("Off")) == (1800, float("inf"))


def test_nothing_is_written_until_a_hold_is_left_and_then_everyone_is_told_where(lab, folder):
    server = lab.server("--max-hold", "1s")
    job = lab.own(ToyJob(server.address, ranks=2, steps=9, batch=zero_at(4)))
    console = lab.console(server)
    with closing(console.notices()) as attached:
        console("wait")
        console("continue")
        next(attached)
        assert not folder.parent.parent.exists()

    # A program that only polls is no console.
    eventually(lambda: console("jobs")["jobs"][0]["state"] == "ended")

    job.finish()
    assert events(server)["evidence"]["folder"] == str(folder) and "released" in events(server)
    assert f"stepgate open '{folder}'" in console("findings")["evidence"]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with Console.open(folder) as past:
        assert past("why")["findings"][0]["step"] == 4
        assert past.tensor("x").tolist() == [0, 2]
        assert past("plot")["series"][0]["steps"][:5] == [0, 1, 2, 3, 4]


def test_a_job_goes_on_though_its_evidence_cannot_be_written(lab, folder):
    folder.parent.parent.write_text("not a folder")
    server = lab.server("--max-hold", "0.5s")
    lab.own(ToyJob(server.address, steps=3)).finish()
    assert "recording failed" in server.stderr and "evidence" not in events(server)


def test_run_keeps_the_tensors_of_a_crash_but_not_of_an_error_that_is_caught(lab, folder, tmp_path):
    script = FIXTURES / "bad_matmul.py"
    lab.start("stepgate", "run", "--", sys.executable, script).finish()
    assert not folder.exists()
    (tmp_path / "crash.py").write_text(f"{script.read_text()}    raise\n")
    job = lab.start("stepgate", "run", "--", sys.executable, tmp_path / "crash.py")
    assert job.wait() == 1 and f"stepgate open '{folder}'" in job.stderr
    with Console.open(folder) as past:
        assert past("findings")["findings"][0]["kind"] == "exception"
        assert past("wait")["stop"]["reason"] == "recorded" and past("lt")["tensors"]


def test_old_evidence_makes_way_for_new(folder):
    with closing(RecordingWriter(folder, MIN_BYTES, rolling=True)) as writer:
        for _ in range(8):
            snapshot = Snapshot(tensors=[{"stats": {"name": "x"}, "npy": bytes(200_000)}])
            last = writer.add_stop(writer.add_job("j"), [(0, Status(), snapshot)], evidence=True)
    stops = recorded_stops(folder)
    assert stops[-1].id == last == 8 and (folder / "recording.db").stat().st_size <= MIN_BYTES
    with closing(RecordingReader(folder)) as recording:
        assert recording.dropped() == {EVIDENCE: 8 - len(stops)}
