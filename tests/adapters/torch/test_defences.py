"""A job keeps its timeouts, its signal handlers and its launcher's restarts."""

import json
import os
import pickle
import signal
import sys
import time

import pytest

from tests.faults.proxy import Proxy
from tests.support.fixtures import FIXTURES
from tests.support.processes import eventually

TIMEOUT_SECONDS = 4


def outlast_the_timeout():
    time.sleep(1.5 * TIMEOUT_SECONDS)  # Its passing is what is tested.


def assert_unharmed(job):
    job.finish()
    assert [(job.folder / f"timeout-{rank}").read_text() for rank in (0, 1)] == ["4.0", "4.0"]


@pytest.mark.parametrize("stuck_at", [0, 5])
@pytest.mark.parametrize("armed", [[], ["break head/linear if max > 1e9"]])
def test_with_nothing_held_the_jobs_own_timeout_ends_a_hang(held, stuck_at, armed):
    job, console = held("defended.impatient", False, stuck_at, ranks=2)
    for command in [*armed, "continue --background"]:
        console(command)
    # A step that follows a hold, with a breakpoint set, has only the timeout that we keep for it.
    assert ("SIGABRT" if armed and not stuck_at else "Timed out") in job.wait()
    console("wait")
    (found,) = eventually(lambda: console("findings")["findings"])
    assert (found["kind"], found["rank"], found["step"]) == ("hang", 1, stuck_at)


@pytest.mark.parametrize("detail", [False, True])
def test_a_hold_outlasts_the_timeout_of_a_rank_that_waits_for_it(held, detail):
    job, console = held("defended.impatient", detail, None, 2, ranks=2)
    console("step 2")
    console("break body/linear if max > 50")
    assert console("continue")["stop"]["workers"] == {"held": 1, "blocked": 1}
    outlast_the_timeout()
    assert console("wait")["stop"]["op"] == "body/linear"
    console("detach")
    assert_unharmed(job)


def test_a_hold_harms_no_job_whether_or_not_its_timeout_can_be_changed(held):
    job, console = held("defended.impatient", False, None, 2, ranks=2)
    for command in ("step 2", "break body/linear if max > 50", "continue"):
        console(command)
    outlast_the_timeout()
    console("detach")
    assert_unharmed(job)


@pytest.mark.parametrize("detail", [False, True])
def test_a_hold_moves_on_before_a_timeout_that_was_already_running(held, detail):
    job, console = held("defended.impatient", detail, None, 6, ranks=2)
    console("break body/linear if max > 50")
    console("continue --background")
    outlast_the_timeout()
    stop = console("wait")["stop"]
    assert (stop["step"], stop["workers"]) == (7, {"held": 2})
    assert "about to time out" in stop["detail"]
    console("detach")
    assert_unharmed(job)


def test_a_rank_that_is_cut_off_in_a_hold_waits_for_its_peer(lab, tmp_path):
    server = lab.server()
    steady, proxy = (lab.own(Proxy(server.address)) for _ in range(2))
    console = lab.console(server)
    ranks = [
        lab.python(
            FIXTURES / "resumable.py", tmp_path, "--rank", rank, "--timeout", TIMEOUT_SECONDS,
            env={"STEPGATE_ADDRESS": address, "STEPGATE_LEASE_SECONDS": 3},
        )
        for rank, address in enumerate([steady.address, proxy.address])
    ]  # fmt: skip
    console("wait")
    console("step 3")
    proxy.cut()
    eventually(lambda: "Training goes on" in ranks[1].stderr)
    outlast_the_timeout()
    proxy.restore()
    eventually(lambda: [w["state"] for w in console("workers")["workers"]] != ["held", "lost"])
    console("detach")
    assert ranks[0].finish().splitlines()[-1] == ranks[1].finish().splitlines()[-1]


@pytest.mark.parametrize(("how", "ranks"), [("flag", 2), ("raises", 1), ("asyncio", 1)])
def test_a_signal_that_the_script_handles_ends_the_hold(held, how, ranks):
    job, console = held("defended.preemptible", how, ranks=ranks)
    console("break head/linear")
    console("continue")
    os.kill(console("workers")["workers"][-1]["pid"], signal.SIGUSR1)
    assert job.finish() == "caught\n" * (how == "raises")
    assert len(list(job.folder.glob("checkpoint-*"))) == ranks
    assert console("findings")["findings"] == []


@pytest.mark.parametrize(
    ("how", "ranks", "step"),
    [("restored", 1, 503), ("told", 1, 503), ("on rank 0", 2, 503), ("primed", 1, 3)],
)
def test_steps_count_on_after_a_resume(held, how, ranks, step):
    _, console = held("defended.resumed", how, ranks=ranks)
    assert console("step 2")["stop"]["step"] == step - 1
    assert console("continue")["findings"][0]["step"] == step
    assert console("jobs")["jobs"][0]["steps"] == 3


def torchrun(*arguments):
    launcher = ["torchrun", "--standalone", "--nproc-per-node", 2, "--max-restarts", 1]
    return [*launcher, FIXTURES / "resumable.py", *arguments]


def test_a_crashed_job_is_restarted_as_the_same_job_and_is_not_held_again(lab, tmp_path):
    server = lab.server()
    command = torchrun(tmp_path, "--crash-at", 7)
    # A store that outlives an attempt can give gloo the old addresses, with no debugger too.
    fresh = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    job = lab.start("stepgate", "run", "--debugger", server.address, "--", *command, env=fresh)
    console = lab.console(server)
    for line in ("wait", "break step 12", "continue --background"):
        console(line)
    eventually(lambda: "resumed from step 5" in job.stderr)  # No console is attached meanwhile.
    stop = eventually(lambda: (stop := console("wait")["stop"])["state"] == "held" and stop)
    assert (stop["step"], stop["reason"], stop["workers"]) == (12, "breakpoint", {"held": 2})
    (row,) = console("jobs")["jobs"]
    assert (row["attempts"], row["steps"]) == (2, 7 + 7)
    (found,) = console("findings")["findings"]
    assert (found["subject"], found["rank"], found["step"]) == ("OSError", 1, 7)
    assert console("plot")["series"][0]["steps"] == list(range(12))
    console("detach")
    job.finish()


@pytest.mark.parametrize(
    ("bad_steps", "test", "findings", "warnings"),
    [([], "torch", [], []), ([3], "math", [], [3]), (list(range(3, 16)), "torch", [3], None)],
)
def test_a_loss_that_gets_no_backward_pass(watched, start, bad_steps, test, findings, warnings):
    alone = start("defended.leaves_bad_batches", bad_steps, test)
    job, console = watched("defended.leaves_bad_batches", bad_steps, test)
    assert job.finish() == alone.finish()
    result = console("findings")
    assert [each["step"] for each in result["findings"]] == findings
    assert warnings is None or [each["step"] for each in result["warnings"]] == warnings


def test_running_statistics_that_a_dropped_batch_has_ruined_are_a_finding(watched):
    result = watched("defended.leaves_bad_batches", [3], "torch", True)[1]("findings")
    (found,), (warning,) = result["findings"], result["warnings"]
    assert (found["subject"], found["op"], warning["step"]) == ("middle.running_mean", None, 3)


RUINED = """
import pickle, sys, torch
model = torch.nn.Sequential(torch.nn.Embedding(4000, 4), torch.nn.BatchNorm1d(4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
try:
    for step in range(40):
        optimizer.zero_grad()
        hidden = model[0](torch.tensor([0, 1]))
        model[1](hidden / (step != 30 or sys.argv[1] != "batch")).square().sum().backward()
        optimizer.step()
        if (step, sys.argv[1]) == (30, "write"):
            model[0].weight.data[3001, 1] = torch.nan
        state = step, model.state_dict()
        with open("saved", "wb") as file:
            pickle.dump(state, file)
finally:
    torch.save([*model.parameters(), *model.buffers()], "last")
"""


@pytest.mark.parametrize("how", ["write", "batch"])
def test_check_ends_a_job_before_a_ruined_weight_is_saved(lab, tmp_path, how):
    (tmp_path / "train.py").write_text(RUINED)
    command = ["--report", "report.json", "--", sys.executable, "train.py", how]
    check = lab.start("stepgate", "check", *command, cwd=tmp_path)
    assert check.wait() == 1 and "a checkpoint was not written" in check.stderr
    step, state = pickle.loads((tmp_path / "saved").read_bytes())
    assert step == 29 and all(each.isfinite().all() for each in state.values())
    assert not (tmp_path / "last").exists()
    (found,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (found["kind"], found["step"]) == ("non_finite", 30)
