"""`stepgate trace`: run a command whose workers write their steps to a folder, and then stop."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from stepgate_client.compare.runs import TracedRun, TraceError
from stepgate_client.launch.monitor import POLL_SECONDS
from stepgate_client.launch.process import JobProcess, describe_status, job_environment
from stepgate_client.signals import PASSED_ON, handling_each
from stepgate_common.traces.files import (
    FOLDER_VARIABLE,
    STEPS_VARIABLE,
    StepRange,
    files_in,
    parse_steps,
)

_NOTHING = (
    "No step was traced. A step ends with an optimizer's update, and a JAX or TensorFlow step "
    "must be wrapped in stepgate.watch."
)


def trace(
    command: Sequence[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    *,
    steps: str = "",
    overwrite: bool = False,
) -> list[int]:
    """Run a training command, record its `steps` in a folder, end it, and return those steps.

    `steps` is such as "100:105"; by default the job's first 5. Raises TraceError if the folder
    holds a trace already, if the command fails before the last of them, or if it makes none.
    """
    if isinstance(command, str) or not command:
        raise TypeError('Give the command as a list of words, such as ["python", "train.py"].')
    wanted = parse_steps(steps)
    path, old = _prepared(os.fspath(folder), overwrite)
    variables = {FOLDER_VARIABLE: str(path), STEPS_VARIABLE: steps}
    with _set_aside(path, old):
        status = _run([os.fspath(word) for word in command], variables)
        done = list(files_in(path))
    if status and not _is_whole(path, wanted):
        kept = f"Steps {done[0]} to {done[-1]} are in {folder}." if done else "No step was traced."
        raise TraceError(f"The command {describe_status(status)}. {kept}")
    if not done:
        asked = f"The job made none of the steps {wanted.start}:{wanted.stop}. Check --steps."
        raise TraceError(_NOTHING if wanted.relative else asked)
    return done


def _prepared(folder: str, overwrite: bool) -> tuple[Path, list[Path]]:
    """Return the folder, and the files of an older trace in it."""
    if not folder.strip():
        raise TraceError("The folder's name is empty. Give one, such as: --dir before")
    path = Path(os.path.expanduser(folder)).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        old = [file for ranks in files_in(path).values() for file in ranks.values()]
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TraceError(f"Cannot make the folder {folder}: {reason}. Choose another.") from None
    if not os.access(path, os.W_OK):
        raise TraceError(f"Cannot write to {folder}. Choose a folder that is writable.")
    if old and not overwrite:
        raise TraceError(f"{folder} holds a trace already. Choose another, or give --overwrite.")
    return path, old


@contextmanager
def _set_aside(path: Path, old: list[Path]) -> Iterator[None]:
    """Keep an older trace out of the way, and put it back unless a new step takes its place."""
    if not old:
        yield
        return
    try:
        aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=path))
        for file in old:
            with suppress(FileNotFoundError):  # Another machine's `trace` may share the folder.
                file.rename(aside / file.name)
    except OSError as error:
        raise TraceError(
            f"Cannot replace the trace in {path}: {error.strerror}. Choose another folder."
        ) from None
    try:
        yield
    finally:
        if not files_in(path):
            for file in aside.iterdir():
                file.rename(path / file.name)
        shutil.rmtree(aside, ignore_errors=True)


def _run(command: Sequence[str], variables: dict[str, str]) -> int:
    job = JobProcess(command, job_environment("") | variables, keeps_input=True)
    hears = threading.current_thread() is threading.main_thread()
    try:
        with handling_each(PASSED_ON, job.pass_on) if hears else nullcontext():
            while not job.exited.wait(POLL_SECONDS) and not job.insisted:
                pass
    finally:
        if not job.exited.is_set():
            job.end()
    return job.status


def _is_whole(path: Path, wanted: StepRange) -> bool:
    """A job that is ended in mid-run may fail as it shuts down, which does its trace no harm."""
    try:
        steps = TracedRun(path).steps
    except TraceError:
        return False
    return len(steps) >= wanted.stop if wanted.relative else steps[-1] == wanted.stop - 1
