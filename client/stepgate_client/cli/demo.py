"""`stepgate demo`: a real bug hunt on four workers."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import typer

from stepgate_client.api.blocks import Block
from stepgate_client.api.embedded import embedded_server
from stepgate_client.api.results import Notice
from stepgate_client.terminals import has_terminal
from stepgate_common.errors import StepgateError

WORKERS = 4
_FINISH_SECONDS, _LAST_ANSWER_SECONDS = 60.0, 5.0
_INTRODUCTION = f"Training a digit classifier on {WORKERS} workers. Its loss is about to go NaN."
_HINT = """
Find out where the NaN is born:
  run -f has_inf_or_nan   train until a tensor holds a NaN or an Inf
  why                     trace it back from the loss
  pt Softmax -s           look at a tensor
  workers                 see every rank
`help` lists all commands, and `exit` ends the demo."""
_HUNT = ("wait", "run -f has_inf_or_nan", "why", "pt Softmax -s", "workers", "detach")


def demo() -> None:
    """Hunt a real NaN in a job of four workers.

    With no terminal, the hunt plays through by itself.
    """
    command = _job_command()
    with embedded_server() as address:
        if has_terminal():
            _run_prompt(command, address)
        else:
            _play(command, address)


def _job_command() -> list[str]:
    # The environment's own mpiexec matches its mpi4py, and need not be on the PATH.
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    needs = {"mpi4py": find_spec("mpi4py"), "scikit-learn": find_spec("sklearn"), "MPI": mpiexec}
    if missing := [name for name, found in needs.items() if not found]:
        raise StepgateError(
            f"The demo needs {', '.join(missing)}. In a clone of Stepgate: pip install '.[demo]'"
        )
    # A wheel holds the example inside this package; a checkout holds it at its root.
    package = Path(__file__).resolve().parents[1]
    script = package / "examples" / "digits.py"
    if not script.exists():
        script = package.parents[1] / "examples" / "digits.py"
    return [str(mpiexec), "-n", str(WORKERS), sys.executable, "-u", str(script)]


@contextmanager
def _job(
    command: list[str], address: str, on_line: Callable[[str], None], on_end: Callable[[int], None]
) -> Iterator[subprocess.Popen[str]]:
    """Runs the job away from the terminal, which is the console's, and hands on what it prints."""
    from stepgate_client.launch.process_tree import end_process_tree

    # Settings meant for the user's own jobs must not steer this one.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("STEPGATE_")}
    job = subprocess.Popen(
        [*command, "--debugger", address],
        env=environment | {"OMP_NUM_THREADS": "1", "STEPGATE_JOB": "digits"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    leaving = threading.Event()

    def relay() -> None:
        assert job.stdout
        with job.stdout, suppress(OSError):
            for line in job.stdout:
                if not leaving.is_set():
                    on_line(line.rstrip())
        status = job.wait()
        if not leaving.is_set():
            on_end(status)

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    try:
        yield job
        if job.poll() is not None:
            relaying.join(_FINISH_SECONDS)
    finally:
        leaving.set()
        end_process_tree(job)


def _run_prompt(command: list[str], address: str) -> None:
    from stepgate_client.console.interactive import interactive_console
    from stepgate_client.console.news import JOB_OUTPUT

    with interactive_console(address) as console:

        def show(line: str) -> None:
            console.news.post(Notice("", JOB_OUTPUT, [Block("output", "text", line)]))

        def ended(status: int) -> None:
            if status:
                console.close()

        console.output.say(_INTRODUCTION)
        with _job(command, address, show, ended) as job:
            console.execute("wait")
            if not console.closed:
                console.output.say(_HINT)
            console.interact()
            if job.poll():
                raise StepgateError(f"The demo's job ended with status {job.returncode}.")


def _play(command: list[str], address: str) -> None:
    from stepgate_client.console.batch import attach_quietly, run_commands
    from stepgate_client.console.output import ConsoleOutput

    output = ConsoleOutput()
    output.say(_INTRODUCTION)
    hunted = threading.Event()

    def ended(status: int) -> None:
        # A job that trained with no debugger ends well, and the hunt would wait for it for ever.
        if status or not hunted.wait(_LAST_ANSWER_SECONDS):
            connection.close()

    with attach_quietly(address) as connection, _job(command, address, output.say, ended) as job:
        played = run_commands(connection, _HUNT, output, echo=True)
        hunted.set()
        if played:
            with suppress(subprocess.TimeoutExpired):
                job.wait(_FINISH_SECONDS)
        if job.poll():
            raise StepgateError(f"The demo's job ended with status {job.returncode}.")
        if not played and job.returncode == 0:
            raise StepgateError("The demo's job ended before the hunt did. Its output says why.")
        if not played or job.returncode is None:
            raise typer.Exit(1)
