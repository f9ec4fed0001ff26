"""`stepgate stacks`, on jobs that were started without Stepgate."""

import json
import re
import sys

import psutil
import pytest

from tests.script.conftest import TRAIN, command
from tests.support.fixtures import line_of
from tests.support.processes import eventually

STUCK = TRAIN.with_name("stuck.py")
UNDUMPABLE = (
    "import ctypes, sys; ctypes.CDLL(None).prctl(4, 0); print(flush=True); sys.stdin.read()"
)


@pytest.fixture
def examine(lab, tmp_path):
    def examine(pid):
        report = tmp_path / "report.json"
        program = lab.start("stepgate", "stacks", pid, "--seconds", "2", "--report", report)
        return program.wait(), json.loads(report.read_text()), program.stdout + program.stderr

    return examine


def started(lab, words, ranks):
    job = lab.start(*words)
    eventually(lambda: job.stdout.count("pid") == ranks)
    return job, {int(rank): int(pid) for rank, pid in re.findall(r"pid (\d) (\d+)", job.stdout)}


def test_the_rank_that_sleeps_is_named_from_the_launcher_or_any_worker(lab, examine):
    job, pids = started(lab, command("sleeps", ranks=3, script=STUCK), 3)

    for pid in (job.popen.pid, pids[2]):
        status, report, printed = examine(pid)

        (found,) = report["findings"]
        assert (status, found["kind"], found["rank"]) == (1, "hang", 1)
        assert (found["line"], found["subject"]) == (line_of(STUCK, "sleeps"), "all_reduce")
        assert [stack["ranks"] for stack in report["stacks"]] == [[1], [0, 2]]
        assert "time.sleep(1000)" in printed and "ranks 0, 2 wait in all_reduce" in printed
    assert {psutil.Process(pid).status() for pid in pids.values()} == {psutil.STATUS_SLEEPING}


def test_a_job_that_moves_gets_no_finding(lab, examine):
    job, _ = started(lab, command("healthy", ranks=2, script=STUCK), 2)

    status, report, _ = examine(job.popen.pid)

    assert (status, report["findings"], report["examined"]["ranks"]) == (0, [], 2)


@pytest.mark.parametrize(("work", "status"), [("while True: pass", 2), ("time.sleep(1000)", 1)])
def test_a_script_that_waits_for_a_thread_hangs_only_if_that_is_idle(lab, examine, work, status):
    code = f"import threading, time\ndef work():\n  print('pid', flush=True)\n  {work}\n"
    code += "(thread := threading.Thread(target=work)).start(); thread.join()"
    job, _ = started(lab, [sys.executable, "-c", code], 1)

    assert examine(job.popen.pid)[0] == status


@pytest.mark.parametrize(
    ("work", "status"),
    [
        ("while True: pass", 2),
        ("sum(range(10**18))", 2),
        ("while True:\n  sum(range(10**6))\n  sum(range(10**4))", 0),
    ],
)
def test_a_busy_rank_is_at_work_only_if_it_leaves_its_line(lab, examine, tmp_path, work, status):
    (script := tmp_path / "busy.py").write_text(f"print('pid', flush=True)\n{work}\n")
    job, _ = started(lab, [sys.executable, script], 1)

    found, report, printed = examine(job.popen.pid)

    assert (found, report["findings"]) == (status, [])
    assert ("No rank left its line" in printed) == bool(status)


def test_a_launcher_that_has_a_rank_of_its_own_leads_to_its_workers(lab, examine):
    job, _ = started(lab, ["env", "RANK=0", *command("sleeps", ranks=2, script=STUCK)], 2)

    assert examine(job.popen.pid)[1]["findings"][0]["rank"] == 1


def test_a_stuck_loader_worker_is_named_with_its_line(lab, examine):
    job, _ = started(lab, command("loader", ranks=2, script=STUCK), 2)

    (found,) = examine(job.popen.pid)[1]["findings"]

    assert (found["rank"], found["line"]) == (1, line_of(STUCK, "row"))
    assert "loader worker" in found["message"]


def test_spawned_ranks_are_found(lab, examine, tmp_path):
    _, pids = started(lab, command("sleeps", tmp_path / "store", script=STUCK), 2)

    _, report, printed = examine(pids[0])

    assert (report["findings"][0]["line"], report["examined"]["ranks"]) == (
        line_of(STUCK, "sleeps"),
        2,
    )
    assert "numbered by their pids" in printed


def test_what_cannot_be_read_gets_the_reason(lab, examine):
    other = lab.start("sleep", "1000")

    assert examine(2**22 + 1)[::2] == (
        2,
        f"stepgate: There is no process {2**22 + 1}. `pgrep -af python` lists some.\n",
    )
    assert "is not Python" in examine(other.popen.pid)[2]


def test_without_the_right_to_trace_it_says_how_to_get_it(lab):
    guarded = lab.start(sys.executable, "-c", UNDUMPABLE, stdin=-1)
    eventually(lambda: guarded.stdout)
    is_root = psutil.Process().uids().effective == 0
    without = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"] * is_root

    program = lab.start(*without, "stepgate", "stacks", guarded.popen.pid)

    assert program.wait() == 2 and "SYS_PTRACE" in program.stderr
