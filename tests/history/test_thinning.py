"""A long run keeps its shape in a fixed size, on the server and in a recording."""

import csv
import math
from contextlib import closing

import numpy as np
import pytest

from stepgate_client import Client, CommandError
from stepgate_common.history.curve import Curve
from stepgate_common.history.run import RunRecord
from stepgate_common.recording.writer import RecordingWriter
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.worker_pb2 import Hello, Status, Summary
from tests.support.processes import STEPGATE


@pytest.mark.parametrize("seed", range(8))
def test_each_stretch_keeps_its_extremes_at_their_own_steps(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_cauchy(20_000).astype(np.float32)
    values[rng.integers(len(values), size=3)] = np.nan
    limit, marks, done = int(rng.integers(200, 3000)), [int(rng.integers(100, 5000))], 0
    curve = Curve(limit)
    while done < len(values):
        part = values[done : done + rng.integers(1, 300)]
        curve.extend(range(done, done + len(part)), part, marks)
        done += len(part)
        assert len(curve.steps) <= limit
    kept = list(curve.steps)
    assert kept == sorted(set(kept)) and np.array_equal(values[kept], curve.values, equal_nan=True)
    for start in range(0, len(values), curve.stretch):
        stretch = values[start : start + curve.stretch]
        assert {start + np.nanargmin(stretch), start + np.nanargmax(stretch)} <= set(kept)
        assert np.isnan(stretch).any() == any(
            math.isnan(values[n]) for n in kept if 0 <= n - start < curve.stretch
        )
    assert {*range(curve.thinned_before, len(values)), marks[0] - 1, *marks, marks[0] + 1} <= set(
        kept
    )


def summary_of(steps, spike=-1):
    losses = [50.0 if step == spike else 1 + math.sin(step) / 10 for step in steps]
    summary = Summary(steps=steps, seconds=[0.1] * len(steps), losses=losses)
    summary.load_seconds.extend([math.nan] * len(steps))
    summary.curves.add(name="=cmd()", values=[float(step) for step in steps])
    for step in steps:
        summary.batches.add(
            step=step, micro_batches=[{"rows": {"indices": range(step, step + 16)}}]
        )
        if step % 50 == 0:
            summary.layers.add(
                step=step, names=["w"], figures=[{"name": "norm", "values": [step + 1]}]
            )
    return summary


def test_detail_stays_at_a_mark_and_the_rest_is_spread_over_the_run():
    record = RunRecord(1024, 2**13, {200})
    for start in range(0, 30_000, 100):
        record.add(summary_of(range(start, start + 100)))
    assert record.batch(200).micro_batches[0].rows.indices[0] == 200 and record.batch(201) is None
    assert record.batch(29_999) is not None and record.layer_sample(200).names == ["w"]
    sampled = sorted(record.layers.by_step)
    assert len(sampled) < 60 and np.diff(sampled).max() < 5000 and sampled[0] == 0
    assert record.curve("load_time") is None


def test_a_nan_loss_differs_from_an_unknown_one():
    record = RunRecord(64, 2**13)
    record.add(Summary(steps=[0, 1, 2], losses=[math.nan, math.nan, 1], nan_steps=[1]))
    assert list(record.curve("loss").steps) == [1, 2]


@pytest.fixture(scope="module")
def long_recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    with closing(RecordingWriter(folder, 2**20)) as writer:
        job = writer.add_job("long")
        hello = Hello(job="long", world_size=1, incarnation="x")
        writer.set_workers(job, [(hello, Status(done=True, position={"step": 100_000}))])
        writer.set_findings(job, [Finding(kind="loss_spike", step=200, rank=0, warning=True)])
        for start in range(0, 100_000, 500):
            rows = [summary_of(range(n, n + 10), 200) for n in range(start, start + 500, 10)]
            writer.add_summaries([(job, 0, 0, summary) for summary in rows])
    return folder


def test_a_recording_of_100000_steps_keeps_to_its_budget_and_its_shape(long_recording):
    assert (long_recording / "recording.db").stat().st_size <= 2**20
    with Client.open(long_recording) as past:
        shown = past.execute("plot")
        (series,) = shown["series"]
        assert (series["steps"][0], series["steps"][-1]) == (0, 99_999)
        assert series["peak"] == {"step": 200, "value": 50} and "at step 200" in str(shown)
        assert "the lowest and the highest of each" in str(shown)
        assert past.execute("plot --steps 199:201")["series"][0]["steps"] == [199, 200, 201]
        assert past.execute("batch step 200")["rows"][0]["row"] == 200
        assert past.execute("layers step 200")["layers"][0]["norm"] == 201
        assert "itself was not sampled" in past.execute("layers step 201")["note"]
        with pytest.raises(CommandError, match=r"step 5000 is not kept\. The nearest: 200"):
            past.execute("batch step 5000")
        with pytest.raises(CommandError, match="the earlier step first"):
            past.execute("plot --steps 9:1")


def test_curves_export_as_csv_and_as_event_files(lab, long_recording, tmp_path):
    from stepgate import tf

    flags = ["--csv", tmp_path / "all.csv", "--tensorboard", tmp_path / "board"]
    lab.start(STEPGATE, "export", long_recording, *flags).finish()
    with (tmp_path / "all.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["name"] for row in rows} == {"loss", "step_time", "'=cmd()", "layers/w/norm"}
    losses = {int(row["step"]): float(row["value"]) for row in rows if row["name"] == "loss"}
    (file,) = (tmp_path / "board").glob("*/rank0/*tfevents*")
    events = tf.train.summary_iterator(file)
    drawn = {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == "loss"}
    assert drawn == pytest.approx(losses) and losses[200] == 50 and max(losses) == 99_999


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--break", "loss > high"], "compared with a number"),
        (["--break", "exploding"], "The checks are"),
        (["--break", "fc if mx > 1"], "--break 'fc if mx > 1'"),
        (["--keep-weights", "0"], "such as 500 or 500:4"),
        (["--keep-size", "1GiB"], "Give that too"),
    ],
)
def test_an_order_that_cannot_be_read_is_refused_before_the_job_starts(lab, flags, words):
    process = lab.start(STEPGATE, "check", *flags, "--", "echo", "started")
    assert process.wait() == 2 and words in process.stderr and not process.stdout
