"""One trial for each row of the table in docs/frameworks.md, in the order in which they run.

A trial returns if the feature works, and raises CommandError if the console refuses it.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stepgate_client import CommandError
from tests.adapters.contract.programs import common
from tests.support.fixtures import line_of
from tests.support.processes import Console, Lab, Process, eventually

TRIALS = {}


class Absent(Exception):
    """The feature is no command, so nothing can refuse it: it just does not happen."""


@dataclass
class Job:
    """A contract program under a console. `weight` and `log` are its names for those two."""

    lab: Lab
    console: Console
    process: Process
    program: Path
    weight: str
    log: str
    folder: Path

    def __call__(self, line):
        return self.console(line)

    @property
    def step(self):
        return self("wait")["stop"]["step"]

    @property
    def log_line(self):
        return line_of(self.program, "log")

    def go_to(self, step):
        assert self(f"step {step - self.step}")["stop"]["step"] == step

    def weights(self):
        return self.console.tensor(self.weight)

    def assert_log_is_of(self, step):
        np.testing.assert_allclose(
            self.console.tensor(self.log), np.log(common.batch(step)[0]), 1e-5, 1e-6
        )


def trial(row):
    return lambda function: TRIALS.setdefault(row, function)


@trial("`step`, `break step N`")
def steps(job):
    assert job.step == 0
    assert job("step")["stop"]["step"] == 1
    job("break step 3")
    stop = job("continue")["stop"]
    assert (stop["step"], stop["reason"]) == (3, "breakpoint")


@trial("`epoch`")
def epochs(job):
    stop = job("epoch")["stop"]
    # A script that tells the epoch does so as the next one starts, a step later.
    assert stop["epoch"] == 1 and stop["step"] - common.STEPS_PER_EPOCH in (0, 1)


@trial("`lt`, `pt`, `eval`")
def tensors(job):
    step = job.step
    job("step")
    names = {row["name"].removesuffix(":0") for row in job("lt --all")["tensors"]}
    assert {job.log, "loss"} <= names
    job.assert_log_is_of(step)
    largest = job(f"eval max(exp(`{job.log}`))")["tensor"]["values"]
    np.testing.assert_allclose(largest, common.batch(step)[0].max(), 1e-5)
    assert job(f"pt {job.weight}")["tensor"]["stats"]["shape"] == [3, 1]


@trial("`ni`, `li`, `lo`, `ps`")
def graph(job):
    assert f"{job.program.name}:{job.log_line}" in str(job(f"ni {job.log}"))
    assert job.log in str(job("li -r -d 20 loss"))
    assert "loss" in str(job(f"lo -r -d 20 {job.log}"))
    assert "# line: log" in str(job(f"ps {job.program.name}:{job.log_line}"))


@trial("`stepi`, `until`")
def ops(job):
    step = job.step
    stop = job(f"until {job.log}")["stop"]
    assert (stop["step"], stop["op"], stop["line"]) == (step, job.log, job.log_line)
    job.assert_log_is_of(step)
    stop = job("stepi")["stop"]
    assert stop["step"] == step and stop["op"] not in (None, job.log)
    job.go_to(step + 1)


@trial("`break OP if CONDITION`")
def conditions(job):
    lows = {step: np.log(common.batch(step)[0]).min() for step in range(job.step, job.step + 4)}
    step = min(lows, key=lows.get)
    job(f"break {job.log} if min < {lows[step] + 1e-4}")
    stop = job("continue")["stop"]
    assert (stop["step"], stop["op"], stop["reason"]) == (step, job.log, "breakpoint")


@trial("`break FILE:LINE`")
def lines(job):
    step = job("step")["stop"]["step"]
    job(f"break {job.program.name}:{job.log_line}")
    stop = job("continue")["stop"]
    assert (stop["step"], stop["line"]) == (step, job.log_line)


@trial("`watch`, `plot`")
def watches(job):
    step = job("step")["stop"]["step"]
    job(f"watch {job.log}")
    job("step 2")
    (series,) = job(f"plot {job.log}")["series"]
    assert series["steps"] == [step, step + 1]
    means = [np.log(common.batch(each)[0]).mean() for each in series["steps"]]
    np.testing.assert_allclose(series["values"], means, 1e-4)
    assert np.isfinite(job("plot")["series"][0]["values"]).all()


@trial("`break exploding_gradients`")
def health(job):
    step = job.step
    job("break exploding_gradients 1e-6")
    stop = job("step 2")["stop"]
    assert (stop["step"], stop["reason"]) == (step, "breakpoint") and "norm" in stop["detail"]


@trial("`stacks`")
def stacks(job):
    assert job.program.name in str(job("stacks"))


@trial("`bt`, `locals`, `p`")
def frames(job):
    functions = [row["function"] for row in job("bt")["stacks"][1:]]
    job(f"frame {functions.index('train')}")
    assert "batches" in [row["name"] for row in job("locals")["locals"]]
    np.testing.assert_array_equal(job("p batches[2][0]")["tensor"]["values"], common.batch(2)[0])


@trial("`break` on a Python line, `next`")
def python_lines(job):
    line = line_of(Path(common.__file__), "tell")
    job(f"break common.py:{line} --before")
    assert job("continue")["stop"]["line"] == line
    assert job("next")["stop"]["line"] == line + 1
    assert job.weights().shape == (3, 1)
    job("delete")
    job("step")


@trial("`lp`")
def profile(job):
    job("step")
    assert job.log in {row["name"] for row in job("lp --all")["profile"]}


@trial("`save`, `stepgate replay`")
def saving(job):
    job(f"save {job.folder}/saved.step")
    assert "Replayed" in job.lab.start("stepgate", "replay", job.folder / "saved.step").finish()


@trial("the same weights as with no debugger")
def same_weights(job):
    job.go_to(common.HEALTHY_STEPS + 1)
    eventually(lambda: job.process.stdout.count("\n") == 2)
    alone, debugged = job.process.stdout.splitlines()
    assert alone == debugged and common.START.tobytes().hex() not in alone


@trial("`set` a weight")
def set_weight(job):
    step = job.step
    job(f"set {job.weight} = 2")
    job("step")
    x, y = common.batch(step)
    error = np.log(x) @ np.full((3, 1), 2.0) - y
    np.testing.assert_allclose(job.console.tensor("loss"), np.mean(error**2), 1e-4)
    np.testing.assert_allclose(job.weights(), 2 - common.RATE * np.log(x).T @ error / 2, 1e-4)


@trial("`set` a tensor inside a step")
def set_tensor(job):
    before = job.weights()
    job(f"until {job.log}")
    try:
        job(f"set {job.log} = 0")
    finally:
        job("step")
    assert np.array_equal(job.weights(), before)


@trial("`skip`")
def skip(job):
    before, step = job.weights(), job.step
    job("skip")
    job.go_to(step + 1)
    assert np.array_equal(job.weights(), before)
    job("step")
    assert not np.array_equal(job.weights(), before)


def known(job, line):
    try:
        return job(line)
    except CommandError as error:
        raise Absent from error


@trial("`batch` with `set_rows`; `stepgate.log`")
def rows_and_log(job):
    last = job.step - 1
    assert sorted(row["row"] for row in known(job, "batch")["rows"]) == [
        10 * last + n for n in range(4)
    ]
    assert set(job("plot seven")["series"][0]["values"]) == {7}


@trial("`layers`: norms and update ratios")
def layers(job):
    before = job.weights()
    job("step")
    (row,) = known(job, "layers")["layers"]
    size, moved = np.linalg.norm(before), np.linalg.norm(job.weights() - before)
    np.testing.assert_allclose([row["norm"], row["update_ratio"]], [size, moved / size], 1e-4)


@trial("`plot grad_norm`, and gradients in `layers`")
def gradient_norms(job):
    last = known(job, "plot grad_norm")["series"][0]["values"][-1]
    (row,) = job("layers")["layers"]
    moved = row["norm"] * row["update_ratio"]
    np.testing.assert_allclose([last, row["grad_norm"]], moved / common.RATE, 1e-3)


@trial("`plot learning_rate`")
def learning_rate(job):
    np.testing.assert_allclose(
        known(job, "plot learning_rate")["series"][0]["values"], common.RATE, 1e-6
    )


@trial("`rewind`")
def rewind(job):
    before, step = job.weights(), job.step
    job("step")
    job(f"rewind step {step}")
    assert np.array_equal(job.weights(), before)


@trial("`break loss > N`")
def figures(job):
    step = job.step
    job("break loss > 0")
    stop = job("step 2")["stop"]
    assert (stop["step"], stop["reason"]) == (step, "breakpoint")
    job("delete")
    job("step")


@trial("a NaN's step, op and line")
def nan(job):
    (finding,) = job("run -f has_inf_or_nan")["findings"]
    seen = [finding[key] for key in ("kind", "step", "phase", "op", "line")]
    assert seen == ["non_finite", common.NAN_STEP, "forward", job.log, job.log_line]
    assert job(f"why {job.log}")["findings"][0]["op"] == job.log


@trial("a NaN's row")
def row_of_nan(job):
    if (rows := job("findings")["findings"][0]["rows"]) is None:
        raise Absent
    assert rows == [10 * common.NAN_STEP + 1]


@trial("`skip` at a NaN, with the weights intact")
def skip_nan(job):
    job("skip")
    before = job.weights()
    job.go_to(common.NAN_STEP + 1)
    assert np.isfinite(before).all() and np.array_equal(job.weights(), before)
    job("step")
    assert np.isfinite(job.weights()).all() and np.isfinite(job.console.tensor("loss"))


@trial("a stop at an exception")
def exception(job):
    for _ in range(common.ERROR_STEP):  # A NaN that was not skipped may stop it again first.
        result = job("continue")
        if faults := [f for f in result.get("findings", ()) if f["kind"] == "exception"]:
            assert faults[0]["step"] == common.ERROR_STEP and faults[0]["file"] == str(job.program)
            return
        if result["stop"]["state"] == "ended":
            assert job.process.wait() != 0, "the program's error never came"
            raise Absent
    raise AssertionError("the job neither stopped at its error nor ended")
