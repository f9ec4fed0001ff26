"""`stepgate demo`: a real bug hunt, on the graph engine or in a sharded PyTorch job."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepgate_client.api.blocks import Block
from stepgate_client.api.embedded import embedded_server
from stepgate_client.api.results import Notice
from stepgate_client.terminals import has_terminal
from stepgate_common.errors import StepgateError

if TYPE_CHECKING:
    from stepgate_client.launch.process import JobProcess

_FINISH_SECONDS, _LAST_ANSWER_SECONDS = 60.0, 5.0


class Framework(str, Enum):
    GRAPH = "graph"
    TORCH = "torch"


@dataclass(frozen=True)
class _Demo:
    introduction: str
    hunt: dict[str, str]
    """The commands that find the bug, each with what it is for."""
    launch: Callable[[str], tuple[list[str], dict[str, str]]]
    """Gives the command and the variables of a job that reports to this address."""

    def hint(self) -> str:
        lines = (f"  {command:<23} {purpose}" for command, purpose in self.hunt.items())
        ending = "`help` lists all commands, and `exit` ends the demo."
        return "\n".join(["\nFind out where the NaN is born:", *lines, ending])


def _example(name: str) -> str:
    # A wheel holds the examples inside this package; a checkout holds them at its root.
    package = Path(__file__).resolve().parents[1]
    script = package / "examples" / name
    return str(script if script.exists() else package.parents[1] / "examples" / name)


def _own_environment() -> dict[str, str]:
    # Settings meant for the user's own jobs must not steer this one.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("STEPGATE_")}
    return environment | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


def _graph_job(address: str) -> tuple[list[str], dict[str, str]]:
    # The environment's own mpiexec matches its mpi4py, and need not be on the PATH.
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    needs = {"mpi4py": find_spec("mpi4py"), "scikit-learn": find_spec("sklearn"), "MPI": mpiexec}
    if missing := [name for name, found in needs.items() if not found]:
        raise StepgateError(
            f"The demo needs {', '.join(missing)}. In a clone of Stepgate: pip install '.[demo]'"
        )
    worker = [sys.executable, _example("digits.py"), "--debugger", address]
    return [str(mpiexec), "-n", "4", *worker], _own_environment() | {"STEPGATE_JOB": "digits"}


def _torch_job(address: str) -> tuple[list[str], dict[str, str]]:
    from stepgate_client.launch.process import job_environment

    if not find_spec("torch"):
        raise StepgateError("This demo needs PyTorch 2.6 or later: pip install torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    return [*torchrun, _example("torch_fsdp.py")], job_environment(address, _own_environment())


_DEMOS = {
    Framework.GRAPH: _Demo(
        "Training a digit classifier on 4 workers. Its loss is about to go NaN.",
        {
            "run -f has_inf_or_nan": "train until a tensor holds a NaN or an Inf",
            "why": "trace it back from the loss",
            "pt Softmax -s": "look at a tensor",
            "workers": "see every rank",
        },
        _graph_job,
    ),
    Framework.TORCH: _Demo(
        "Fine-tuning a small GPT on 2 ranks, under FSDP2. Its loss is about to go NaN.",
        {
            "continue": "train until something goes wrong",
            "batch": "list the step's dataset rows, worst first",
            "pt sum_1": "print the divisor",
            "p data.prompts[333]": "read the script's own variables",
            "skip": "drop the bad update; `continue` then trains on",
        },
        _torch_job,
    ),
}


def demo(
    framework: Annotated[
        Framework,
        typer.Argument(help="`graph`: 4 workers on the numpy engine. `torch`: a GPT under FSDP2."),
    ] = Framework.GRAPH,
) -> None:
    """Hunt a real NaN in a job of several workers.

    With no terminal, the hunt plays through by itself.
    """
    with embedded_server() as address:
        (_run_prompt if has_terminal() else _play)(_DEMOS[framework], address)


@contextmanager
def _job(
    chosen: _Demo, address: str, on_line: Callable[[str], None], on_end: Callable[[int], None]
) -> Iterator[JobProcess]:
    """Runs the job away from the terminal, which is the console's, and hands on what it prints."""
    from stepgate_client.launch.process import JobProcess

    job = JobProcess(*chosen.launch(address), keeps_input=False, captures_output=True)
    leaving = threading.Event()

    def relay() -> None:
        assert job.output
        with job.output, suppress(OSError):
            for line in job.output:
                if not leaving.is_set():
                    on_line(line.rstrip())
        job.exited.wait()
        if not leaving.is_set():
            on_end(job.status)

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    try:
        yield job
        if job.exited.is_set():
            relaying.join(_FINISH_SECONDS)
    finally:
        leaving.set()
        if not job.exited.is_set():
            job.end()


def _raise_if_failed(job: JobProcess) -> None:
    if job.exited.is_set() and job.status:
        raise StepgateError(f"The demo's job ended with status {job.status}.")


def _run_prompt(chosen: _Demo, address: str) -> None:
    from stepgate_client.console.interactive import interactive_console
    from stepgate_client.console.news import JOB_OUTPUT

    with interactive_console(address) as console:

        def show(line: str) -> None:
            console.news.post(Notice("", JOB_OUTPUT, [Block("output", "text", line)]))

        def ended(status: int) -> None:
            if status:
                console.close()

        console.output.say(chosen.introduction)
        with _job(chosen, address, show, ended) as job:
            console.execute("wait")
            if not console.closed:
                console.output.say(chosen.hint())
            console.interact()
            _raise_if_failed(job)


def _play(chosen: _Demo, address: str) -> None:
    from stepgate_client.console.batch import attach_quietly, run_commands
    from stepgate_client.console.output import ConsoleOutput

    output = ConsoleOutput()
    output.say(chosen.introduction)
    hunted = threading.Event()

    def ended(status: int) -> None:
        # A job that trained with no debugger ends well, and the hunt would wait for it for ever.
        if status or not hunted.wait(_LAST_ANSWER_SECONDS):
            connection.close()

    with attach_quietly(address) as connection, _job(chosen, address, output.say, ended) as job:
        played = run_commands(connection, ["wait", *chosen.hunt, "detach"], output, echo=True)
        hunted.set()
        if played:
            job.exited.wait(_FINISH_SECONDS)
        _raise_if_failed(job)
        if not played and job.exited.is_set():
            raise StepgateError("The demo's job ended before the hunt did. Its output says why.")
        if not played or not job.exited.is_set():
            raise typer.Exit(1)
