"""The console's commands, on one hand-made stock worker."""

import math

import numpy as np
import pytest

from stepgate_client import CommandError
from stepgate_server.tfdbg import roster, run
from tests.support.processes import eventually
from tests.tfdbg.fake import tracebacks

GRADIENT = "gradients/loss_grad/Reciprocal"
EVERYTHING = ["_arg_x_0_0", "read", "h", "loss", GRADIENT]


@pytest.mark.parametrize("move", ["step 3", "run -t 3"])
def test_a_move_fetches_only_its_last_run(fake, console, move):
    worker = fake([1, 2, 3, 4])
    assert worker.ran == []
    assert console(move)["stop"]["step"] == 3
    assert worker.sent == [["loss"], ["loss"], EVERYTHING]
    assert {row["name"] for row in console("lt")["tensors"]} >= {"x:0", "w:0", "h:0", "loss:0"}
    assert (console.tensor("x"), console.tensor("w"), console.tensor("h")) == (3, 4, 12)
    assert console("workers")["workers"][0]["loss"] == pytest.approx(math.log(12), 1e-5)


def test_a_condition_fetches_one_tensor_and_holds_before_its_consumers(fake, console):
    worker = fake([1, 1, 50, 1])
    console("break train.py:3 if max > 100")
    stop = console("continue")["stop"]
    assert (stop["op"], stop["step"], stop["line"], stop["source"]) == ("h", 2, 3, "h = x * w")
    assert worker.sent[0] == ["read", "h", "loss"]
    assert worker.ran[-1] == "h"
    with pytest.raises(CommandError, match="not fetched"):
        console.tensor("x")
    assert [console("stepi")["stop"]["op"] for _ in range(2)] == ["loss", GRADIENT]
    assert worker.updates == 2


def test_the_hunt_names_the_op_before_the_update(fake, console):
    worker = fake([1, 1, 0, 1])
    result = console("run -f has_inf_or_nan")
    (finding,) = result["findings"]
    assert (finding["op"], finding["step"], finding["source"]) == ("loss", 2, "loss = log(h)")
    assert "weights are intact" in result["stop"]["detail"]
    assert worker.updates == 2


def test_a_bad_input_is_blamed_on_the_input(fake, console):
    fake([1, math.nan])
    (finding,) = console("run -f has_inf_or_nan")["findings"]
    assert (finding["op"], finding["phase"]) == ("x", "input")


def test_continue_stops_at_a_bad_loss_and_claims_no_cause(fake, console):
    fake([1, math.nan, 1])
    (finding,) = console("continue")["findings"]
    assert finding["step"] == 1
    assert "not fetched" in finding["message"]


def test_a_filter_with_patterns_sees_only_those_ops(fake, console):
    worker = fake([1, math.inf, 1])
    stop = console("run -f has_inf_or_nan --op_type_filter Mul")["stop"]
    assert (stop["op"], stop["step"]) == ("h", 1)
    assert worker.sent[0] == ["h", "loss"]


def test_a_watch_on_a_variable_is_plotted(fake, console):
    fake([1] * 4)
    console("watch w")
    console("step 3")
    assert "4" in repr(console("plot w"))


def test_an_ungated_worker_is_held_at_the_op(fake, console):
    worker = fake([1, 1], gated=False)
    console("break h")
    assert console("continue")["stop"]["op"] == worker.ran[-1] == "h"
    assert console("stepi")["stop"]["op"] == "loss"
    console("step")
    assert worker.spare == 0


@pytest.mark.parametrize("move", ["run -f has_inf_or_nan", "until h", "continue"])
def test_a_search_that_gets_no_tensors_stops_and_says_why(fake, console, move):
    fake([1, 1, 1], "/w0", deaf=True)
    console("break loss if nan")
    assert "Drop the path" in console(move)["stop"]["detail"]
    with pytest.raises(CommandError, match="Drop the path"):
        console.tensor("h")


def test_an_ungated_worker_with_a_path_is_held_at_the_end_of_the_run(fake, console):
    worker = fake([1, 1], "/w0", gated=False, deaf=True)
    console("break h")
    stop = console("continue")["stop"]
    assert (stop["op"], stop["step"]) == ("h", 1)
    assert "did not wait" in stop["detail"]
    assert (console.tensor("h"), worker.spare, worker.states) == (2, 0, {})


def test_what_the_protocol_cannot_do_is_said_plainly(fake, console):
    fake([1, 1])
    console("step")
    for line in ("set w = 1", "skip", "save a.step", "abort", "epoch", "lp"):
        with pytest.raises(CommandError, match="Stock TensorFlow"):
            console(line)


def test_a_large_tensor_and_large_tracebacks_arrive_whole(fake, console):
    x, extra = np.arange(1, 3_000_001, dtype=np.float32), 2_600
    assert len(tracebacks(extra)) > 10 << 20
    fake([x], extra_ops=extra)
    console("until x")
    np.testing.assert_array_equal(console.tensor("x"), x)
    assert "train.py:1" in repr(console(f"ni extra_{extra - 1}"))


def test_tensors_past_the_limit_are_unavailable_and_the_run_goes_on(fake, console, monkeypatch):
    monkeypatch.setattr(run, "MAX_RUN_BYTES", 500)
    fake([np.ones(100)] * 2)
    assert console("step 2")["stop"]["step"] == 2
    assert console.tensor("x").shape == (100,)
    with pytest.raises(CommandError, match="too large"):
        console.tensor("h")


def test_a_silent_worker_has_finished(fake, console, monkeypatch):
    monkeypatch.setattr(roster, "QUIET_SECONDS", 0.0)
    fake([1])
    assert console("continue")["stop"]["reason"] == "finished"


def test_a_worker_that_dies_in_a_hold_is_lost(fake, console):
    fake([1]).close()
    eventually(lambda: console("jobs")["jobs"][0]["state"] == "ended")
