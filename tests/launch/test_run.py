"""`stepgate run`, and the bootstrap that it shares with `check`."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil

from stepgate_client.launch.process import job_environment
from tests.client.programs import Terminal, survivors
from tests.support.processes import DEADLINE, STEPGATE, eventually

JOB = [sys.executable, str(Path(__file__).parent / "job.py")]
RUN = [STEPGATE, "run", "--"]


def test_with_no_input_the_job_runs_to_its_end_and_findings_are_printed(lab):
    process = lab.start(*RUN, *JOB, "raise")
    assert process.wait() == 1
    assert process.stdout.startswith("at step 3") and process.stdout.count("\n") == 1
    assert "exception  rank 0 · step 3" in process.stderr


def test_a_finding_that_the_console_showed_is_not_printed_again(lab):
    process = lab.start(STEPGATE, "run", "-c", "continue", "--", *JOB, "raise")
    assert process.wait() == 1
    assert (process.stdout + process.stderr).count("exception  rank 0 · step 3") == 1


def test_an_ignored_finding_is_not_printed(lab, tmp_path):
    (tmp_path / "pyproject.toml").write_text('tool.stepgate.ignore = ["exception"]')
    process = lab.start(*RUN, *JOB, "raise", cwd=tmp_path)
    assert process.wait() == 1
    assert "exception  rank" not in process.stderr and "1 ignored" in process.stderr


def test_piped_input_is_the_scripts(lab):
    process = lab.start(*RUN, sys.executable, "-c", "print(input())", stdin=subprocess.PIPE)
    process.popen.communicate(b"step 2\n", DEADLINE)
    assert process.finish() == "step 2\n" and "unread" not in process.stderr
    process = lab.start(*RUN, "true", stdin=subprocess.PIPE)
    process.popen.communicate(b"step 2\n", DEADLINE)
    assert "give `-c -`" in process.stderr


def test_commands_and_the_exit_status(lab):
    commands = ["-c", "step", "-c", "-"]
    process = lab.start(STEPGATE, "run", *commands, *JOB, "exit", stdin=subprocess.PIPE)
    process.popen.stdin.write(b"step\r\npt w\n")
    process.popen.stdin.close()
    assert process.wait() == 7
    shown = process.stdout
    assert shown.index("· step 2") < shown.index("float32[2]") < shown.index("at step 3")


def test_the_prompt(lab):
    with Terminal(*RUN, *JOB, "exit") as terminal:
        terminal.shows(r"Held .*step 0")
        terminal.enter("step 2")
        terminal.shows(r"Held .*step 2")
        terminal.enter("exit")
        assert terminal.exit_status() == 7
        assert "at step 3" in terminal.text


def test_arguments_are_kept_a_signal_is_passed_on_and_orphans_are_ended(lab):
    script = (
        "import subprocess, sys, signal\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import signal; signal.pause()'])\n"
        "print(child.pid, sys.argv[1:], flush=True)\n"
        "signal.pause()"
    )
    process = lab.start(*RUN, sys.executable, "-c", script, "a b", "--", "--help")
    pid, arguments = eventually(lambda: "\n" in process.stdout and process.stdout).split(" ", 1)
    family = psutil.Process(process.popen.pid).children(recursive=True)
    assert arguments == "['a b', '--', '--help']\n" and int(pid) in [each.pid for each in family]
    process.popen.terminate()
    assert process.wait() == -signal.SIGTERM
    assert survivors(family) == []


def test_a_remote_server(lab):
    server = lab.server()
    process = lab.start(STEPGATE, "run", "--debugger", server.address, *JOB)
    console = lab.console(server)
    assert console("wait")["stop"]["reason"] == "start"
    console("detach")
    assert process.finish() == f"at step 3 {process.popen.pid}\ntrained\n"


def test_a_missing_program(lab):
    process = lab.start(STEPGATE, "run", "--debugger", "127.0.0.1:1", "no-such-program")
    assert process.wait() == 127 and "Traceback" not in process.stderr


def bootstrapped(python, script):
    env = job_environment("127.0.0.1:1")
    options = {"capture_output": True, "text": True, "timeout": DEADLINE, "check": True}
    return subprocess.run([python, "-c", script], env=env, **options)


def test_the_users_sitecustomize_runs_and_little_is_imported(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = (
        "import sitecustomize, sys\n"
        "print(sitecustomize.MINE, any('_bootstrap' in entry for entry in sys.path),\n"
        "      sys.modules['stepgate._connection']._hooked, {'grpc', 'numpy'} & set(sys.modules))"
    )
    done = bootstrapped(sys.executable, script)
    assert (done.stdout, done.stderr) == ("mine False True set()\n", "")


def test_a_python_with_no_stepgate_warns_once_and_runs(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path, symlinks=True)
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)'])"
    done = bootstrapped(os.fspath(tmp_path / "bin" / "python"), script)
    assert done.stdout == "1\n"
    assert done.stderr.count("\n") == 1 and "cannot load Stepgate" in done.stderr
