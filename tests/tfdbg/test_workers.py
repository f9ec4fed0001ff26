"""Telling stock workers apart."""

import pytest

from stepgate_server.tfdbg import roster
from stepgate_server.tfdbg.roster import read_label
from tests.support.processes import eventually


def all_held(console, count):
    def probe():
        rows = console("workers --all")["workers"]
        return [row["state"] for row in rows] == ["held"] * count and rows

    rows = eventually(probe)
    console("wait")
    return rows


def test_sixteen_are_held_at_once_and_move_together(fake, console):
    workers = [fake([rank + 1] * 3, f"/w{rank}") for rank in reversed(range(16))]
    rows = all_held(console, 16)
    assert [row["host"] for row in rows] == [f"127.0.0.1/w{rank}" for rank in range(16)]
    assert not any(worker.ran for worker in workers)
    console("step 2")
    assert [worker.updates for worker in workers] == [2] * 16
    assert [console.tensor("x", rank) for rank in range(16)] == list(range(1, 17))
    assert console("diff w")["diff"]["same"]
    assert len(console("diff x --all")["groups"]) == 16
    assert not console("findings")["findings"]


def test_a_fault_is_blamed_on_its_worker(fake, console):
    fake([1] * 10_000, "/chief")
    fake([1, 1, 0], "/helper")
    all_held(console, 2)
    (finding,) = console("run -f has_inf_or_nan")["findings"]
    assert (finding["rank"], finding["step"], finding["op"]) == (1, 2, "loss")


def test_workers_alike_are_both_held_and_told_the_fix(fake, console):
    workers = [fake([1, 1]), fake([1, 1])]
    all_held(console, 2)
    (finding,) = console("findings")["findings"]
    assert "cannot be told apart" in finding["message"]
    assert "HOST:PORT/w0" in finding["fix"]
    console("step 2")
    assert [worker.updates for worker in workers] == [2, 2]
    assert "cannot be told apart" in repr(console("lt"))


def test_a_script_run_again_is_a_new_job(fake, console):
    first = fake([1, 1])
    console("detach")
    first.finish()
    fake([1])
    eventually(lambda: [row["state"] for row in console("jobs")["jobs"]] == ["held", "ended"])
    assert console("wait")["stop"]["reason"] == "start"


def test_a_path_can_name_the_job_and_its_size(address, console, fake):
    fake([1], "/one/w0")
    fake([1], "/two/w1-of-2")
    eventually(lambda: len(console("jobs")["jobs"]) == 2)
    sizes = {row["job"]: row["world_size"] for row in console("jobs")["jobs"]}
    assert sizes == {"one": 1, "two": 2}


def test_a_worker_past_the_limit_trains_undebugged(fake, monkeypatch):
    monkeypatch.setattr(roster, "MAX_WORKERS", 1)
    fake([1], "/w0")
    extra = fake([1, 1], "/w1")
    extra.finish()
    assert extra.sent == [[], []]


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("", ("tensorflow", None, None)),
        ("/chief", ("tensorflow", None, None)),
        ("/w12/", ("tensorflow", 12, None)),
        ("/mnist/3-OF-4", ("mnist", 3, 4)),
        ("/w0-of-0", ("tensorflow", 0, None)),
    ],
)
def test_labels(path, label):
    assert read_label(path) == label
