"""Hangs and deaths of real processes, over gloo."""

import json
import os
import socket
import sys

import pytest

from tests.support.processes import Lab, eventually

HAS_EXIT_STATUS = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)
"""On an older Linux, a parent that waits for its child may take the status first."""


@pytest.fixture(scope="module")
def impatient():
    lab = Lab()
    yield lab.server("--no-hold", "--hang-after", "1")
    lab.close()


@pytest.fixture
def first(start, impatient, lab):
    """Starts a job, and returns it with a function that gives its findings and warnings."""

    def first(name, *arguments, ranks=1):
        job, console = (
            start(name, *arguments, ranks=ranks, server=impatient),
            lab.console(impatient),
        )
        eventually(lambda: job.name in [row["job"] for row in console("jobs --all")["jobs"]])
        console(f"focus {job.name}")

        def verdict():
            result = console("findings")
            return result["findings"] + result["warnings"]

        return job, verdict

    return first


@pytest.mark.parametrize(
    ("name", "ranks", "culprit", "step", "collective"),
    [
        ("behind_polling", 2, 1, 3, "all_reduce"),
        ("behind_two_groups", 3, 2, 3, "all_reduce"),
        ("behind_a_receive", 3, 2, 3, "recv"),
        ("before_training", 2, 1, 0, "all_gather"),
    ],
)
def test_the_rank_that_all_wait_for_is_named(first, line, name, ranks, culprit, step, collective):
    _, verdict = first(f"stuck.{name}", ranks=ranks)
    (found,) = eventually(verdict)
    assert (found["kind"], found["rank"], found["step"]) == ("hang", culprit, step)
    assert (found["subject"], found["line"]) == (collective, line("stuck.block"))
    assert not found["warning"] and "either" not in found["message"]
    assert found["stacks"][0]["ranks"] == [culprit]
    assert sorted(r for stack in found["stacks"] for r in stack["ranks"]) == list(range(ranks))


def test_a_lone_process_is_named(first, line):
    (found,) = eventually(first("stuck.alone")[1])
    assert (found["kind"], found["rank"], found["step"]) == ("hang", 0, 3)
    assert found["line"] == line("stuck.block") and not found["warning"]


@pytest.mark.parametrize(
    ("row", "worker", "step", "keeps_lock"), [(0, 0, 0, False), (13, 1, 3, False), (5, 1, 1, True)]
)
def test_a_stuck_loader_worker_is_named_with_its_stack(first, line, row, worker, step, keeps_lock):
    (found,) = eventually(first("stuck.in_a_loader_worker", row, keeps_lock)[1])
    assert (found["kind"], found["step"], found["line"]) == ("hang", step, line("stuck.read"))
    loader = found["stacks"][0]
    assert loader["process"].startswith(f"loader worker {worker} (pid ")
    assert loader["frames"][0]["function"] == "__getitem__" and not found["warning"]


@pytest.mark.parametrize(
    ("job", "ranks", "excuse"),
    [
        (["saves_slowly", 600], 2, "a checkpoint"),
        (["uploads_slowly"], 2, "a checkpoint"),
        (["computes_alone"], 1, "computing"),
        (["waits_after_training"], 1, "done with training"),
        (["waits_for_a_program"], 1, "another program"),
        (["keeps_the_lock"], 1, "Python's lock"),
        (["keeps_the_lock"], 2, "it does not answer. It seems to be in a long call"),
    ],
)
def test_slow_work_is_only_a_warning_which_ends_with_it(first, job, ranks, excuse):
    started, verdict = first(f"stuck.{job[0]}", *job[1:], ranks=ranks)
    (warning,) = eventually(verdict)
    assert warning["warning"] and excuse in warning["message"], warning
    (started.folder / "go").touch()
    started.finish()
    eventually(lambda: not verdict())


def test_a_checkpoint_that_outlasts_the_groups_timeout_is_a_hang(first):
    job, verdict = first("stuck.saves_slowly", 4, ranks=2)
    assert "Timed out" in job.wait()
    (found,) = eventually(lambda: [each for each in verdict() if not each["warning"]])
    assert (found["kind"], found["rank"], found["step"]) == ("hang", 1, 3)
    assert [frame["function"] for frame in found["stacks"][0]["frames"]][:2] == [
        "until_told",
        "write",
    ]


@pytest.mark.parametrize(
    ("name", "ranks"), [("SIGSEGV", 2), ("SIGBUS", 2), ("SIGKILL", 2), ("SIGSEGV", 1)]
)
def test_a_rank_that_dies_is_named_with_its_signal_step_and_line(watched, line, name, ranks):
    job, console = watched("stuck.dies", name, ranks=ranks)
    (found,) = console("findings")["findings"]
    assert (found["kind"], found["rank"], found["step"]) == ("lost_worker", ranks - 1, 5)
    assert name in found["message"]
    if name != "SIGKILL":
        assert found["line"] == line(f"stuck.{name}")
        assert "Fatal Python error" in (job.folder / f"{ranks - 1}.err").read_text()
    elif HAS_EXIT_STATUS:
        assert "died by SIGKILL" in found["message"]


def test_a_stop_at_a_broken_collective_never_blames_the_rank_that_is_left(held):
    _, console = held("stuck.dies", "SIGKILL", ranks=2)
    shown = console("continue").get("findings", [])
    (found,) = eventually(lambda: console("findings")["findings"])
    assert {(each["kind"], each["rank"]) for each in [*shown, found]} == {("lost_worker", 1)}


def test_a_process_that_is_asked_to_end_is_no_finding(watched):
    _, console = watched("stuck.dies", "SIGTERM")
    assert console("findings")["findings"] == []


def test_a_store_that_closes_is_a_consequence(lab, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "store = dist.distributed_c10d._get_default_store()\n"
        "if dist.get_rank() == 0:\n"
        "    store.get('waiting')\n"
        "    raise KeyError('label')\n"
        "store.set('waiting', '')\n"
        "store.get('never')\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = f"WORLD_SIZE=2 MASTER_PORT={port}"
    ranks = f'RANK=1 MASTER_ADDR=127.0.0.1 {place} "$@" & RANK=0 MASTER_ADDR=localhost {place} "$@"'
    report = tmp_path / "report.json"
    command = ["sh", "-c", f"{ranks}; wait", "sh", sys.executable, script]
    check = lab.start("stepgate", "check", "--report", report, "--", *command)
    assert check.wait() == 1 and "[rank1]: Traceback" in check.stderr
    (found,) = json.loads(report.read_text())["findings"]
    assert (found["subject"], found["rank"]) == ("KeyError", 0)
    assert found["consequences"] == ["the collective then failed on rank 1"]


def test_a_rank_that_never_comes_to_make_the_group_is_named(lab, tmp_path):
    report, store = tmp_path / "report.json", tmp_path / "store"
    script = (
        f"import torch; torch.distributed.init_process_group('gloo', 'file://{store}', None, 2, 0)"
    )
    options = ["--hang-after", "1", "--report", report]
    assert lab.start("stepgate", "check", *options, "--", sys.executable, "-c", script).wait() == 1
    (found,) = json.loads(report.read_text())["findings"]
    assert (found["kind"], found["rank"], found["subject"]) == ("hang", 1, "init_process_group")
