"""Recordings, from real servers and workers to `stepgate open` and `DebugDumpDir`."""

import json
import math
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest

from stepgate import tf, tf_debug
from stepgate_client import CommandError, DebugDumpDir
from stepgate_common.errors import RecordingError
from stepgate_common.history.run import RunRecord
from stepgate_common.recording.reader import RecordingReader
from stepgate_common.recording.writer import EVIDENCE, MIN_BYTES, STOPS, RecordingWriter
from stepgate_protos.v1.inspect_pb2 import Snapshot
from stepgate_protos.v1.worker_pb2 import Status, Summary
from stepgate_server.store.write_queue import Task, WriteQueue
from tests.support.fixtures import FIXTURES, line_of
from tests.support.processes import ROOT, Console, eventually
from tests.support.toy import ToyJob

MLP = FIXTURES / "parallel_mlp.py"
VERSION_1 = ROOT / "tests" / "formats" / "recording_v1"


def zero_at(step):
    return lambda rank, now: np.array([float(now != step), 2.0])


def recorded_stops(folder):
    with closing(RecordingReader(folder)) as recording:
        return [stop for job in recording.jobs() for stop in recording.stops(job)]


def test_a_recording_survives_kill_9_and_gives_the_same_console(lab, tmp_path):
    server = lab.server("--dir", tmp_path)
    lab.python(MLP, "--debugger", server.address, "--bad", 1, 11, 1e6, ranks=2)
    live = lab.console(server)
    live("wait")
    live("step 4")
    early = live.tensor("w1")
    live("run -f has_inf_or_nan")
    lines = ("why", "pt Softmax", "ni loss/Log -t", "ps", "diff w1")
    answers, logs = [str(live(line)) for line in lines], live.tensor("loss/Log")
    eventually(lambda: len(recorded_stops(tmp_path)) == 3)
    server.popen.kill()

    with Console.open(tmp_path) as past:
        assert past("wait")["stop"]["step"] == 11
        assert [str(past(line)) for line in lines] == answers
        assert np.array_equal(past.tensor("loss/Log"), logs)
        assert [row["step"] for row in past("stops")["stops"]] == [0, 4, 11]
        assert past("goto step 7")["stop"]["step"] == 4
        assert np.array_equal(past.tensor("w1", rank=1), early)
        with pytest.raises(CommandError, match="`goto`"):
            past("step")


def test_check_keeps_the_tensors_around_a_finding_though_nothing_is_held(lab, tmp_path):
    job = [sys.executable, MLP, "--bad", 0, 28, 1e6]
    assert lab.start("stepgate", "check", "--dir", tmp_path, "--", *job).wait() == 1
    commands = ["-c", "why", "-c", "pt Softmax", "-c", "plot"]
    printed = lab.start("stepgate", "open", tmp_path, "--json", *commands).finish()
    why, pt, plot = map(json.loads, printed.splitlines())
    assert (why["findings"][0]["step"], why["findings"][0]["line"]) == (28, line_of(MLP, "log"))
    assert pt["tensor"]["stats"]["zeros"] > 0
    assert plot["series"][0]["steps"][:28] == list(range(28))


def test_a_recording_with_no_stop_says_what_it_has(lab, tmp_path):
    lab.start("stepgate", "check", "--dir", tmp_path, "--", sys.executable, MLP).wait()
    with Console.open(tmp_path) as past:
        assert past("plot")["series"][0]["steps"][0] == 0
        with pytest.raises(CommandError, match="has no stop"):
            past("lt")


def test_run_records_too_and_refuses_to_when_another_server_has_the_job(lab, tmp_path):
    job = ["--", sys.executable, MLP, "--steps", 5]
    lab.start("stepgate", "run", "--dir", tmp_path, *job).finish()
    with Console.open(tmp_path) as past:
        assert past("plot")["series"][0]["steps"] == [0, 1, 2, 3, 4]
    refused = lab.start("stepgate", "run", "--debugger", "127.0.0.1:1", "--dir", tmp_path, *job)
    assert refused.wait() == 2 and "give --dir to that" in refused.stderr


def test_50_mib_and_5000_steps_stay_inside_keep_the_finding_and_say_what_went(lab, tmp_path):
    long_name = "a:b/../" * 43
    extra = {long_name: np.arange(2**19, dtype=np.float64), "huge": np.zeros(2**20)}
    server = lab.server("--dir", tmp_path, "--dir-size", "50 MiB")
    job = lab.own(ToyJob(server.address, steps=5000, batch=zero_at(10), extra=extra))
    live = lab.console(server)
    for line in ("wait", "continue", "skip", *["step 200"] * 20, "continue"):
        live(line)
        assert sum(file.stat().st_size for file in tmp_path.glob("*.db")) <= 45 * 2**20
    job.finish()
    server.popen.terminate()
    server.wait()

    assert [file.name for file in tmp_path.iterdir()] == ["recording.db"]
    with Console.open(tmp_path) as past:
        assert past("why")["findings"][0]["step"] == 10
        assert np.array_equal(past.tensor(f"{long_name}:0"), extra[long_name])
        assert "too large to record" in str(past("pt huge"))
        assert len(past("plot")["series"][0]["steps"]) == 5000
        stops = past("stops")
        assert len(stops["stops"]) + stops["dropped"][STOPS] == 22 and stops["dropped"][STOPS] > 5


def test_a_writer_killed_in_mid_transaction_loses_nothing_that_was_committed(lab, tmp_path):
    shutil.copy(VERSION_1 / "recording.db", tmp_path)
    script = f"""if True:
        import os, sqlite3
        db = sqlite3.connect({str(tmp_path / "recording.db")!r})
        db.execute("PRAGMA cache_size = 1")
        db.execute("DELETE FROM findings")
        db.execute("UPDATE tensors SET npy = zeroblob(100000)")
        os.kill(os.getpid(), 9)"""
    assert lab.python("-c", script).wait() == -9
    assert (tmp_path / "recording.db-journal").exists()
    assert DebugDumpDir(tmp_path).get_tensors("x", 0)[0].tolist() == [1, 0]


def test_a_version_1_recording_opens_whole(tmp_path):
    shutil.copy(VERSION_1 / "recording.db", tmp_path)
    with Console.open(tmp_path) as past:
        (finding,) = past("findings")["findings"]
        assert (finding["op"], finding["step"], finding["line"]) == ("log", 2, 5)
        assert past("ps")["source"]["lines"][4]["text"] == 'logs = tf.log(x, name="log")'
        assert past.tensor("log").tolist() == [0, -np.inf]
        assert past("plot")["series"][0]["steps"] == [0, 1, 2]
        past("goto step 0")
        assert past.tensor("w").tolist() == [1, 2]


def test_a_version_2_recording_opens_whole(tmp_path):
    shutil.copy(VERSION_1.with_name("recording_v2") / "recording.db", tmp_path)
    with Console.open(tmp_path) as past:
        assert [(row["attempts"], row["job"]) for row in past("jobs")["jobs"]] == [(2, "train")]
        found = [(f["kind"], f["step"], f["attempt"]) for f in past("findings")["findings"]]
        assert found == [("lost_worker", 3, 0), ("non_finite", 4, 1)]
        assert past("findings")["findings"][0]["stacks"][0]["frames"][0]["line"] == 14
        assert past.tensor("log").tolist() == [0, -np.inf]
        assert past("plot")["series"][0]["steps"] == [2, 3, 4]


def test_a_version_1_recording_is_upgraded_whole_when_it_is_added_to(tmp_path):
    shutil.copy(VERSION_1 / "recording.db", tmp_path)
    before = recorded_stops(tmp_path)
    assert (tmp_path / "recording.db").read_bytes() == (VERSION_1 / "recording.db").read_bytes()
    with closing(RecordingWriter(tmp_path)) as writer:
        writer.add_stop(
            writer.add_job("new"), [(0, Status(), Snapshot())], evidence=True, attempt=1
        )
    *old, new = recorded_stops(tmp_path)
    assert old == before and new.attempt == 1


def steps_with(losses, first=0):
    times = [1] * len(losses)
    steps = range(first, first + len(losses))
    return Summary(steps=steps, losses=losses, seconds=times, load_seconds=times)


def steps_with_a_loss(folder, job):
    record = RunRecord(2**14, 2**13)
    with closing(RecordingReader(folder)) as recording:
        for summary in recording.summaries(job, 0, 0):
            record.add(summary)
    return list(record.curve("loss").steps)


def test_an_unknown_loss_is_taken_for_a_nan_only_in_what_version_1_wrote(tmp_path):
    shutil.copy(VERSION_1 / "recording.db", tmp_path)
    parts = steps_with([math.nan, 1]), steps_with([math.nan], first=2)
    with closing(sqlite3.connect(tmp_path / "recording.db")) as db, db:
        db.execute("DELETE FROM summaries")
        rows = [(len(part.steps), part.SerializeToString()) for part in parts]
        db.executemany("INSERT INTO summaries VALUES (NULL, 1, 0, ?, ?)", rows)
    assert steps_with_a_loss(tmp_path, 1) == [1, 2]
    with closing(RecordingWriter(tmp_path)) as writer:
        job = writer.add_job("new")
        writer.add_summaries([(job, 0, 0, part) for part in parts])
    assert steps_with_a_loss(tmp_path, 1) == [1, 2]
    assert steps_with_a_loss(tmp_path, job) == [1]


def test_a_stop_that_cannot_fit_costs_neither_steps_nor_other_stops(tmp_path):
    def add_stop(size, *, evidence):
        snapshot = Snapshot(tensors=[{"stats": {"name": "x"}, "npy": bytes(size)}])
        return writer.add_stop(job, [(0, Status(), snapshot)], evidence=evidence)

    with closing(RecordingWriter(tmp_path, MIN_BYTES)) as writer:
        job = writer.add_job("full")
        writer.add_summaries([(job, 0, 0, steps_with([1] * 2000))])
        ordinary = add_stop(1000, evidence=False)
        kept = [stop for _ in range(9) if (stop := add_stop(2**17, evidence=True))]
        writer.add_summaries([(job, 0, 0, steps_with([1] * 10_000, first=2000))])
    assert [stop.id for stop in recorded_stops(tmp_path)] == [ordinary, *kept] and len(kept) == 4
    assert steps_with_a_loss(tmp_path, job) == list(range(12_000))
    with closing(RecordingReader(tmp_path)) as recording:
        assert recording.dropped() == {EVIDENCE: 5}


@pytest.mark.parametrize("harm", ["newer", "cut", "text", "foreign", "absent"])
def test_what_is_no_sound_recording_gets_a_clear_error_and_is_left_alone(lab, tmp_path, harm):
    file, whole = tmp_path / "recording.db", (VERSION_1 / "recording.db").read_bytes()
    if harm != "absent":
        file.write_bytes({"cut": whole[: len(whole) // 2], "text": b"hello" * 99}.get(harm, whole))
    if change := {"newer": "user_version = 3", "foreign": "application_id = 1"}.get(harm):
        with closing(sqlite3.connect(file)) as db:
            db.execute(f"PRAGMA {change}")
    before = [each.read_bytes() for each in tmp_path.iterdir()]
    words = {"newer": "Upgrade", "foreign": "not a Stepgate", "absent": "no recording"}

    opened = lab.start("stepgate", "open", tmp_path, "-c", "findings")

    assert opened.wait() == 1
    assert words.get(harm, "damaged") in opened.stderr and "Traceback" not in opened.stderr
    if harm != "absent":
        with pytest.raises(RecordingError):
            RecordingWriter(tmp_path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == before


def test_failed_writes_are_logged_once_and_counted_when_the_disk_is_back(tmp_path, caplog):
    def fail(writer):
        raise RecordingError("disk full")

    queue = WriteQueue(lambda: RecordingWriter(tmp_path))
    for task in (Task(fail, STOPS), Task(fail, STOPS), Task(lambda writer: writer.add_job("j"))):
        queue.submit(task)
    queue.close()
    assert caplog.text.count("disk full") == 1
    with closing(RecordingReader(tmp_path)) as recording:
        assert recording.dropped() == {STOPS: 2}


def train(wrap):
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [2], name="x")
        w = tf.Variable([1.0, 2.0], name="w")
        loss = tf.reduce_sum(w * tf.log(x, name="log"), name="loss")
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        with wrap(tf.Session) as sess:
            return [sess.run([loss, update], {x: [1, 2 - step]})[0] for step in range(3)]


def initialised(session):
    session.run(tf.global_variables_initializer())
    return session


def test_the_dumping_wrapper_writes_runs_that_debug_dump_dir_reads(tmp_path):
    losses = train(lambda new: tf_debug.DumpingDebugWrapperSession(initialised(new()), tmp_path))
    assert losses == train(lambda new: initialised(new()))
    first, _, last = (tf_debug.DebugDumpDir(run) for run in sorted(tmp_path.glob("run_*")))

    assert first.get_tensors("loss", 0, "DebugIdentity") == [losses[0]]
    assert first.find(tf_debug.has_inf_or_nan) == []
    assert last.find(tf_debug.has_inf_or_nan, first_n=1)[0].tensor_name == "log:0"
    assert (last.run_feed_keys_info, last.node_op_type("log")) == (["x:0"], "Log")
    assert last.find_some_path("x", "loss") == ["x", "log", "mul", "loss"]
    assert last.node_recipients("x") == ["log"] and "w" in last.transitive_inputs("loss")
    assert "tf.log(x" in last.node_traceback("log")[-1][3]
    with pytest.raises(ValueError, match="empty folder"):
        tf_debug.DumpingDebugHook(tmp_path)


def test_the_dumping_hook_keeps_what_watch_fn_allows(tmp_path):
    hook = tf_debug.DumpingDebugHook(
        tmp_path,
        lambda fetches, feeds: tf_debug.WatchOptions(node_name_regex_allowlist="lo(g|ss)$"),
    )
    train(lambda _: tf.train.MonitoredTrainingSession(hooks=[hook]))
    assert {d.node_name for d in DebugDumpDir(tmp_path).dumped_tensor_data} == {"log", "loss"}


def test_a_job_that_stops_at_night_tells_the_operator_saves_and_goes_on(lab, tmp_path):
    told, folder = tmp_path / "told; file.json", tmp_path / "recording"
    server = lab.server("--dir", folder, "--max-hold", "1s", "--on-finding", f"tee '{told}'")
    with Console(server.address) as console:
        job = lab.own(ToyJob(server.address, ranks=2, steps=9, batch=zero_at(4)))
        console("wait")
        console("continue -b")

    job.finish()

    finding = json.loads(eventually(lambda: told.exists() and told.read_text()))
    assert (finding["job"], finding["kind"], finding["step"]) == ("toy", "non_finite", 4)
    assert eventually(lambda: [stop for stop in recorded_stops(folder) if stop.evidence])


@pytest.mark.parametrize(
    "flags", [["--max-hold", "soon"], ["--dir-size", "big"], ["--on-finding", "no-such-program"]]
)
def test_a_bad_duty_stops_the_server_from_starting(lab, flags):
    server = lab.start("stepgate", "serve", "--listen", "127.0.0.1:0", *flags)
    assert server.wait() != 0
    assert flags[0] in server.stderr and "Traceback" not in server.stderr
