"""One job stays one job in its recording, whatever is restarted."""

import signal
import sys
from contextlib import closing

import numpy as np
import pytest

from stepgate_common.recording.reader import RecordingReader
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.worker_pb2 import LinkRequest, Summary
from stepgate_server.store.rejoining import StoredJob
from tests.recording.test_recording import MLP, recorded_stops
from tests.support.processes import Console, eventually
from tests.support.raw_worker import RawWorker, hello
from tests.support.toy import ToyJob


def nan_on_rank_1(rank, step):
    return np.array([float((rank, step) != (1, 4)), 2.0])


@pytest.mark.parametrize("held", [True, False], ids=["held", "running"])
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_restarted_server_carries_on_the_same_job(lab, tmp_path, how, held):
    flags = ["--dir", tmp_path, *["--no-hold"] * (not held)]
    first = lab.server(*flags)
    lab.own(ToyJob(first.address, ranks=2, batch=nan_on_rank_1))
    if held:
        with Console(first.address) as console:
            console("wait")
            console("continue")
    eventually(lambda: any(stop.evidence for stop in recorded_stops(tmp_path)))
    before = [stop.id for stop in recorded_stops(tmp_path)]
    first.popen.send_signal(how)
    first.wait()

    second = lab.server(*flags, listen=first.address)
    console = lab.console(second)
    eventually(lambda: [(j["workers"], j["findings"]) for j in console("jobs")["jobs"]] == [(2, 1)])
    second.popen.terminate()
    second.wait()

    with closing(RecordingReader(tmp_path)) as recording:
        (job,) = recording.jobs()
        (finding,) = recording.findings(job)
        assert (finding.kind, finding.rank, finding.step) == ("non_finite", 1, 4)
        assert [stop.id for stop in recording.stops(job)] == before
        assert recording.dropped() == {}


@pytest.mark.parametrize("server_too", [False, True])
def test_a_launchers_restart_is_one_job_with_each_attempts_steps(lab, tmp_path, server_too):
    def attempt(server, steps, loss, stacks, **lineage):
        ones = [1.0] * len(steps)
        done = Summary(steps=steps, seconds=ones, load_seconds=ones, losses=[loss] * len(steps))
        error = Finding(id=1, kind="exception", step=steps[-1] + 1, time=loss, stacks=stacks)
        last = LinkRequest(summary=done, findings=[error], status={"done": True})
        worker = lab.own(RawWorker(server.address, hello(launchers=["agent"], **lineage)))
        worker.next("directive")
        worker.send(last)
        worker.leave()
        console = lab.console(server)
        eventually(lambda: console("jobs")["jobs"][0]["state"] == "ended")

    def stop(server):
        server.popen.terminate()
        server.wait()

    server = lab.server("--no-hold", "--dir", tmp_path)
    attempt(server, [0, 1, 2], 1.0, [{"ranks": [0], "frames": [{"file": "a.py", "line": 7}]}])
    if server_too:
        stop(server)
        server = lab.server("--no-hold", "--dir", tmp_path)
    attempt(server, [2, 3], 2.0, [], restarts=["agent"])
    stop(server)

    with Console.open(tmp_path) as past:
        assert [job["attempts"] for job in past("jobs")["jobs"]] == [2]
        assert [(f["attempt"], f["step"]) for f in past("findings")["findings"]] == [(0, 3), (1, 4)]
        (losses,) = past("plot")["series"]
        assert (losses["steps"], losses["values"]) == ([0, 1, 2, 3], [1, 1, 2, 2])
        assert "a.py:7" in str(past("stacks"))


def test_what_only_the_earlier_server_saw_is_kept_and_what_both_saw_is_kept_once():
    nan = Finding(kind="non_finite", id=1, rank=1, step=4, time=1.0)
    apart = Finding(kind="replica_divergence", rank=1, step=10)
    lost = Finding(kind="lost_worker", rank=0, step=20)
    infected = Finding(kind="non_finite", id=1, step=4, time=1.1, secondary=True)
    still_apart = Finding(kind="replica_divergence", rank=1, step=90)
    lost_again = Finding(kind="lost_worker", rank=0, step=95)
    merged = StoredJob(1, [nan, apart, lost]).merged([infected, still_apart, lost_again])
    assert merged == [nan, apart, lost, lost_again]
    assert StoredJob(1, [infected]).merged([nan]) == [nan]


def test_open_shows_the_newest_job_and_says_that_there_are_others(lab, tmp_path):
    for name, flags in (("older", ["--bad", 0, 2, 1e6]), ("newer", ["--steps", 3])):
        command = ["stepgate", "check", "--dir", tmp_path, "--", sys.executable, MLP, *flags]
        lab.start(*command, env={"STEPGATE_JOB": name}).wait()
    opened = lab.start("stepgate", "open", tmp_path, "-c", "findings")
    assert "No findings" in opened.finish()
    assert "has 2 jobs, and this is the newest, 'newer'" in opened.stderr
    with Console.open(tmp_path) as past:
        past("focus older")
        assert past("why")["findings"][0]["step"] == 2
