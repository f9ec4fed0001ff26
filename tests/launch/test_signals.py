"""What `run` and `check` do with a signal, and with the processes that a command leaves."""

import json
import re
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from stepgate_client.launch import monitor, process_facts
from stepgate_client.launch.process import JobProcess, job_environment
from stepgate_protos.v1.jobs_pb2 import JOB_STATE_HUNG, JobInfo, KindInfo
from tests.client.programs import Terminal, survivors
from tests.support.processes import DEADLINE, STEPGATE, eventually

SAVER = [sys.executable, str(Path(__file__).parent / "saver.py")]
JOB = [sys.executable, str(Path(__file__).parent / "job.py")]
FORWARDING = (
    "import signal, subprocess, sys\n"
    "child = subprocess.Popen(sys.argv[1:], start_new_session=True)\n"
    "signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))\n"
    "child.wait()"
)
WAITING = "import subprocess, sys; subprocess.Popen(sys.argv[1:]).wait()"


def bash(script):
    return ["bash", "-c", script, "bash"]


def training(process, word="training"):
    """The process that has printed `word` and its pid."""
    said = eventually(lambda: re.search(rf"{word} (\d+)\n", process.stdout))
    return psutil.Process(int(said[1]))


@pytest.fixture
def own():
    """Kills processes that a test's job leaves behind."""
    left = []
    yield lambda process: left.append(process) or process
    process_facts.send(left, signal.SIGKILL)


@pytest.mark.parametrize(
    ("program", "wrapper", "name", "status"),
    [
        ("check", [], "SIGUSR1", 0),
        ("check", bash('"$@" | cat; echo next'), "SIGTERM", 143),
        ("check", bash('"$@"; true'), "SIGUSR2", 0),
        ("check", [sys.executable, "-c", FORWARDING], "SIGTERM", 143),
        ("run", bash("trap 'kill -TERM $!' TERM; \"$@\" & wait"), "SIGTERM", 143),
        ("run", bash('trap true EXIT; "$@" & wait'), "SIGHUP", -1),
        ("run", bash("trap '' TERM; \"$@\"; exit 3"), "SIGTERM", 3),
        ("run", [sys.executable, "-c", WAITING], "SIGINT", -2),
    ],
)
def test_the_handler_runs_once_and_is_waited_for(
    lab, own, tmp_path, program, wrapper, name, status
):
    process = lab.start(STEPGATE, program, "--", *wrapper, *SAVER, tmp_path)
    own(training(process))
    process.popen.send_signal(getattr(signal, name))
    eventually(lambda: f"heard {name}" in process.stdout)
    if status in (-1, -2):
        eventually(lambda: "Waiting for process" in process.stderr)
    assert process.popen.poll() is None
    (tmp_path / "go").touch()
    assert process.wait() == status, process.stderr
    assert (tmp_path / "checkpoints").read_text() == "handler True\nfinally True\n"
    assert process.stdout.count("heard") == 1 and "next" not in process.stdout


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGUSR1", 0)])
def test_a_signal_to_every_process_is_not_passed_on_again(lab, own, tmp_path, name, status):
    process = lab.start(STEPGATE, "check", "--", *SAVER, tmp_path)
    own(training(process))
    check = psutil.Process(process.popen.pid)
    process_facts.send([check, *check.children(recursive=True)], getattr(signal, name))
    eventually(lambda: f"heard {name}" in process.stdout)
    process.popen.send_signal(signal.SIGUSR2)  # Signals are passed on in order.
    eventually(lambda: "heard SIGUSR2" in process.stdout)
    (tmp_path / "go").touch()
    assert process.wait() == status, process.stderr
    assert process.stdout.count(f"heard {name}") == 1 and "server has gone" not in process.stderr


def test_a_report_is_there_during_the_wait_and_a_second_interrupt_kills(lab, own, tmp_path):
    report = tmp_path / "report.json"
    process = lab.start(STEPGATE, "check", "--report", report, "--", *SAVER, tmp_path)
    worker = own(training(process))
    process.popen.terminate()
    eventually(report.exists)
    assert json.loads(report.read_text())["outcome"] == "was still running after SIGTERM"
    process.popen.send_signal(signal.SIGINT)
    assert process.wait() == 128 + signal.SIGTERM
    assert survivors([worker]) == [] and json.loads(report.read_text())["findings"] == []


def test_an_error_that_a_signal_causes_is_no_finding(lab, own, tmp_path):
    (tmp_path / "go").touch()
    (tmp_path / "checkpoints").mkdir()
    process = lab.start(STEPGATE, "check", "--", *SAVER, tmp_path)
    own(training(process))
    process.popen.send_signal(signal.SIGUSR1)
    assert process.wait() == 2
    assert "no findings" in process.stderr and "put down to that signal" in process.stderr


def test_a_job_held_at_the_prompt_is_released_to_write_its_checkpoint(tmp_path):
    (tmp_path / "go").touch()
    with Terminal(STEPGATE, "run", "--", *bash('"$@"; true'), *SAVER, str(tmp_path)) as terminal:
        terminal.shows(r"Held .*step 0")
        terminal.prompts()
        terminal.child.kill(signal.SIGTERM)
        terminal.exit_status()
    assert (tmp_path / "checkpoints").read_text() == "handler True\nfinally True\n"


@pytest.mark.parametrize("program", ["run", "check"])
def test_tasks_left_on_purpose_live_on(lab, own, program):
    script = 'nohup sleep 600 & echo nohup $!; setsid sleep 600 & echo setsid $!; "$@"'
    process = lab.start(STEPGATE, program, "--", *bash(script), *JOB)
    tasks = [own(training(process, word)) for word in ("nohup", "setsid")]
    process.finish()
    assert all(map(process_facts.is_running, tasks))


def test_a_rank_whose_launcher_is_killed_is_ended(lab, own):
    process = lab.start(STEPGATE, "run", "--", sys.executable, "-c", WAITING, *JOB, "endless")
    worker = own(training(process, "at step 3"))
    worker.parent().kill()
    assert process.wait() == -signal.SIGKILL
    assert survivors([worker]) == [] and "whose launcher has gone" in process.stderr


@pytest.mark.parametrize("status", [0, 3])
def test_a_rank_that_outlives_its_command_is_ended_only_after_a_failure(own, status):
    ranks = {}
    command = bash(f"sleep 600 & echo $!; exit {status}")
    options = {"keeps_input": False, "captures_output": True}
    job = JobProcess(command, job_environment("unused"), lambda: ranks, **options)
    with job.output:
        rank = own(psutil.Process(int(job.output.readline())))
    ranks[rank.pid] = 2
    assert job.exited.wait(DEADLINE)
    job.end_orphans()
    assert process_facts.is_running(rank) == (status == 0)


@pytest.mark.parametrize(("name", "found"), [("SIGUSR1", 1), ("SIGTERM", 0)])
def test_requests_for_a_checkpoint_excuse_a_hang_only_for_a_time(monkeypatch, name, found):
    server = SimpleNamespace(
        kinds=lambda: [KindInfo(name="hang", breakdown=True)],
        all=lambda: [JobInfo(name="job", state=JOB_STATE_HUNG, findings=1)],
        workers=lambda job: [],
        findings=lambda job: [{"kind": "hang", "warning": False}],
    )
    monkeypatch.setattr(monitor, "Connection", lambda address: SimpleNamespace(jobs=server))
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: now))
    following = monitor.JobMonitor("", [], None)
    for now in (0, 300, 601):
        following.excuse(getattr(signal, name))
        following.refresh()
        assert len(following.findings) == (found and now > 600)
    assert following.is_excusing != found


def test_no_ruined_weight_is_written_when_a_nan_ends_the_job(lab, own, tmp_path):
    script = 'nohup sleep 600 & echo nohup $!; "$@"; echo next'
    process = lab.start(STEPGATE, "check", "--", *bash(script), *SAVER, tmp_path, "nan")
    upload = own(training(process, "nohup"))
    assert process.wait() == 1
    assert (tmp_path / "checkpoints").read_text() == "step True\n" * 3 + "finally True\n"
    assert "heard" not in process.stdout and "next" not in process.stdout
    assert process_facts.is_running(upload)
