"""Moves, breakpoints and changes, on toy jobs over real gRPC."""

import random
import threading

import numpy as np
import pytest

from stepgate_client import CommandError
from stepgate_common.transport.address import Address, parse_address
from stepgate_server.core.holds import Unattended
from stepgate_server.server import DebugServer, ServerSettings
from tests.support.processes import Console, eventually
from tests.support.toy import ToyJob


def zero_at(rank, step):
    return lambda r, s: np.array([0.0 if (r, s) == (rank, step) else 2.0, 3.0 + r])


def states(console):
    return [(row["state"], row["step"]) for row in console("workers")["workers"]]


def test_each_move_goes_its_own_distance_on_every_rank(toy, console):
    toy(ranks=3)
    for line, step in [("run", 1), ("run -t 3", 4), ("STEP", 5), ("s 2", 7), ("epoch", 10)]:
        assert console(line)["stop"]["step"] == step
        assert states(console) == [("held", step)] * 3
    assert console("epoch 2")["stop"]["epoch"] == 3
    assert console("stepi")["stop"]["op"] == "x"
    assert console("stepi 2")["stop"]["op"] == "layer/log"
    assert console("until grad")["value"].startswith("grad:0 = float64[2]")
    assert console("step")["stop"]["step"] == 31


def test_a_fault_names_the_rank_that_made_it_and_skip_saves_the_job(toy, console):
    job = toy(ranks=4, steps=20, batch=zero_at(2, 7))
    result = console("run -f has_inf_or_nan")
    (finding,) = result["findings"]
    assert (finding["rank"], finding["step"], finding["op"]) == (2, 7, "layer/log")
    assert "1 of 2 inputs is 0" in finding["message"]
    assert finding["consequences"] == ["the all-reduce took it to ranks 0-1, 3"]
    assert result["stop"]["rank"] == 2
    assert states(console) == [("held", 7)] * 4
    assert [row["name"] for row in console("why")["path"]] == ["loss:0", "layer/log:0"]
    console("skip")
    assert console("continue")["stop"]["reason"] == "finished"
    assert np.isfinite(job.finish()).all()


def test_a_nan_that_is_loose_stops_the_job_once_and_is_one_finding(toy, console):
    toy(ranks=2, steps=30, batch=zero_at(0, 3))
    assert console("continue")["stop"]["step"] == 3
    assert console("run -f has_inf_or_nan")["stop"]["step"] == 4
    assert console("continue")["stop"]["state"] == "ended"
    assert [finding["step"] for finding in console("findings")["findings"]] == [3]


def test_a_condition_holds_one_rank_and_the_others_say_whom_they_wait_for(toy, console):
    toy(ranks=3, batch=zero_at(1, 5))
    console("break x if min < 1")
    stop = console("continue")["stop"]
    assert (stop["rank"], stop["step"], stop["op"]) == (1, 5, "x")
    assert "min = 0 < 1" in stop["detail"]
    assert states(console) == [("blocked", 5), ("held", 5), ("blocked", 5)]
    with pytest.raises(CommandError, match="rank 0 waits in all_reduce for rank 1"):
        console("pt x --rank 0")
    with pytest.raises(CommandError, match="every rank"):
        console("set w = 0")
    console("set x = [2, 2]")
    assert console("step")["stop"]["step"] == 6
    assert console("findings")["findings"] == []


def test_a_variable_is_set_on_every_rank_or_on_none(toy, console):
    toy(ranks=2)
    console("step")
    before = console.tensor("w")
    for line, complaint in [("set w = x", "diverge"), ("set w = [1,2,3]", "does not fit")]:
        with pytest.raises(CommandError, match=complaint):
            console(line)
    assert np.array_equal(console.tensor("w", rank=1), before)
    console("set w=w*0+4")
    assert [console.tensor("w", rank=rank).tolist() for rank in (0, 1)] == [[4, 4]] * 2


def test_a_step_breakpoint_that_comes_too_late_says_so(toy, console):
    toy(ranks=2)
    console("break step 3")
    assert console("continue")["stop"]["detail"] == "breakpoint 1: step 3"
    console("delete")
    assert states(console) == [("held", 3)] * 2
    console("continue -b")
    eventually(lambda: states(console)[0][1] > 10)
    console("break step 5")
    stop = console("wait")["stop"]
    assert stop["detail"] == f"breakpoint 2: asked for step 5, stopped at {stop['step']}"


def test_a_second_console_cannot_repeat_a_move_by_accident(toy, console, address):
    toy(ranks=2)
    with Console(address) as other:
        other("focus 1")
        console("step")
        with pytest.raises(CommandError, match="Another console has moved the job"):
            other("step")
        assert other("step")["stop"]["step"] == 2
        assert other("pt x")["tensor"]["rank"] == 1
    assert console("wait")["stop"]["rank"] == 0


def test_two_jobs_of_one_name_never_merge_and_move_apart(toy, console, lab, address):
    toy(ranks=2)
    lab.own(ToyJob(address, ranks=2))
    eventually(lambda: [job["state"] for job in console("jobs")["jobs"]] == ["held"] * 2)
    with pytest.raises(CommandError, match="focus JOB"):
        console("abort")
    console("focus toy#2")
    console("step 4")
    assert {job["job"]: job["step"] for job in console("jobs")["jobs"]} == {"toy": 0, "toy#2": 4}


def test_detach_clears_everything_and_a_pause_takes_hold_again(toy, console):
    toy(ranks=2, batch=zero_at(0, 2))
    console("break loss")
    console("detach")
    eventually(lambda: console("findings")["findings"])
    assert console("breakpoints")["breakpoints"] == []
    assert console("pause")["stop"]["step"] > 2


def test_pauses_at_random_moments_always_end_at_one_step(toy, console):
    toy(ranks=4)
    rng = random.Random(0)
    for _ in range(50):
        console("continue -b")
        threading.Event().wait(rng.random() / 200)  # The random moment itself, not a wait for it.
        step = console("pause")["stop"]["step"]
        assert states(console) == [("held", step)] * 4


def test_with_no_hold_and_no_console_a_fault_is_recorded_and_stops_nothing(lab):
    with DebugServer(
        ServerSettings(Address("127.0.0.1", 0), unattended=Unattended.NOTHING)
    ) as server:
        lab.own(ToyJob(str(server.address), 2, 20, zero_at(1, 4))).finish()
        (finding,) = lab.own(Console(str(server.address)))("wait")["findings"]
    assert (finding["rank"], finding["step"]) == (1, 4)


def test_a_restarted_server_learns_the_hold_and_breakpoints_from_the_workers(lab):
    first = lab.server()
    job = lab.own(ToyJob(first.address, ranks=2, steps=9))
    console = lab.console(first)
    for line in ("wait", "step 2", "break step 6"):
        console(line)
    eventually(lambda: all(agent._gate.directive.breakpoints for agent in job.agents))
    first.popen.kill()
    first.wait()
    with DebugServer(ServerSettings(parse_address(first.address))):
        console = lab.console(first)
        assert console("wait")["stop"]["step"] == 2
        assert console("continue")["stop"]["step"] == 6
    assert len(job.finish()) == 2, "a clean shutdown releases the workers"
