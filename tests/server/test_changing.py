"""`set` and `skip` reach every rank or say that they did not, whatever happens meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stepgate_client import CommandError
from stepgate_common.errors import StepgateError
from tests.support.processes import DEADLINE, Console
from tests.support.toy import ToyFrame


def test_a_nan_in_the_step_after_a_skip_is_a_new_fault(toy, console):
    job = toy(ranks=2, steps=9, batch=lambda r, s: np.array([0.0 if s == 3 + r else 2.0, 3.0]))
    for rank in (0, 1):
        result = console("continue")
        assert (result["stop"]["reason"], result["stop"]["step"]) == ("non_finite", 3 + rank)
        assert result["findings"][0]["rank"] == rank
        console("skip")
    assert console("continue")["stop"]["reason"] == "finished"
    assert np.isfinite(job.finish()).all()


def test_a_skip_that_a_rank_does_not_hear_is_withdrawn_from_the_others(toy, console, monkeypatch):
    job = toy(ranks=2, steps=1)
    with monkeypatch.context() as patches:
        patches.setattr("stepgate_server.commands.handlers.changing.CONFIRM_SECONDS", 0.2)
        patches.setattr(job.agents[1]._protocol, "hear", lambda response: None)
        with pytest.raises(CommandError, match="1 did not confirm the skip"):
            console("skip")
    console("continue")
    first, second = job.finish()
    assert first.any() and np.array_equal(first, second)


def on_real_write(monkeypatch, action):
    write = ToyFrame.write

    def intercepted(frame, tensor, value, *, dry_run=False):
        if not dry_run:
            action()
        write(frame, tensor, value, dry_run=dry_run)

    monkeypatch.setattr(ToyFrame, "write", intercepted)


def test_no_move_overtakes_a_change_on_its_way_to_the_ranks(toy, console, address, monkeypatch):
    toy(ranks=2)
    begun, may_end = threading.Event(), threading.Event()
    on_real_write(monkeypatch, lambda: (begun.set(), may_end.wait(DEADLINE)))
    with Console(address) as other, ThreadPoolExecutor() as pool:
        change = pool.submit(other, "set w = 4")
        try:
            assert begun.wait(DEADLINE)
            for line in ("continue -b", "detach", "skip"):
                with pytest.raises(CommandError, match="on its way"):
                    console(line)
        finally:
            may_end.set()
        assert change.result()["change"]["on"] == "ranks 0-1"
    assert console("step")["stop"]["step"] == 1


def test_a_change_that_only_some_ranks_took_names_them(toy, console, monkeypatch):
    job = toy(ranks=3)

    def fail_on_rank_1():
        if threading.current_thread() is job._threads[1]:
            raise StepgateError("It is out of memory.")

    on_real_write(monkeypatch, fail_on_rank_1)
    with pytest.raises(CommandError, match="changed on ranks 0, 2, but perhaps not on rank 1"):
        console("set w = 4")
