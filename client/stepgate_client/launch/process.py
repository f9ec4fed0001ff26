"""The user's command, started so that its Python processes attach themselves."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import psutil

from stepgate_client._processes import GRACE_SECONDS, end_process_tree
from stepgate_client._signals import TERMINATING, handling
from stepgate_protos.errors import StepgateError, quoted

ENDING = (signal.SIGINT, signal.SIGQUIT, *TERMINATING)
_FORWARDED = {*ENDING, signal.SIGUSR1, signal.SIGUSR2}
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_CENSUS_SECONDS = 1.0


class LaunchError(StepgateError):
    """The command could not be started. `status` is what a shell would exit with."""

    def __init__(self, command: Sequence[str], error: OSError | ValueError) -> None:
        reason = getattr(error, "strerror", None) or error
        super().__init__(
            f"Cannot run {quoted(command[0])}: {reason}. "
            "Give a whole command after --, such as: python train.py"
        )
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def job_environment(address: str) -> dict[str, str]:
    """This process's environment, with what makes a script report to `address`."""
    worker = find_spec("stepgate")
    assert worker and worker.origin
    bootstrap = str(Path(worker.origin).parent / "_bootstrap")
    path = os.pathsep.join(filter(None, [bootstrap, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "STEPGATE_ADDRESS": address, "PYTHONPATH": path}


def become(command: Sequence[str], address: str) -> NoReturn:
    """Replaces this process with the command, which so keeps its input, signals and status."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), job_environment(address))
    except (OSError, ValueError) as error:
        raise LaunchError(command, error) from None


def exit_as(status: int) -> NoReturn:
    """Ends this process as the job ended: with its exit status, or by its signal."""
    if status < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core must not replace the job's.
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


class JobProcess:
    """The command, in a session of its own so that Ctrl-C reaches it only through us."""

    def __init__(self, command: Sequence[str], address: str, *, keeps_input: bool) -> None:
        try:
            self._process = subprocess.Popen(
                command,
                env=job_environment(address),
                stdin=None if keeps_input else subprocess.DEVNULL,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise LaunchError(command, error) from None
        self.exited = threading.Event()
        self._family: set[psutil.Process] = set()
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def status(self) -> int:
        """The exit status, or minus the signal. It waits for the exit."""
        return self._process.wait()

    def on_exit(self, action: Callable[[], object]) -> None:
        """Calls `action` on another thread once the command has exited."""

        def wait() -> None:
            self.exited.wait()
            action()

        threading.Thread(target=wait, daemon=True).start()

    @contextmanager
    def receiving_signals(
        self, after: Callable[[], object], *, but: signal.Signals | None = None
    ) -> Iterator[None]:
        """Passes this process's signals on to the job, and calls `after` for those that end one."""

        def forward(number: signal.Signals) -> None:
            with suppress(OSError):
                if number in _FROM_KEYBOARD:
                    os.killpg(self._process.pid, number)
                else:
                    self._process.send_signal(number)
            if number in ENDING:
                after()

        with ExitStack() as stack:
            for number in _FORWARDED - {but}:
                stack.enter_context(handling([number], partial(forward, number)))
            yield

    def close(self) -> None:
        """Ends the command and all that it started, orphans included."""
        with handling(ENDING, lambda: None):
            end_process_tree(self._process)
            left = [member for member in self._family if _is_running(member)]
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(OSError):
                    os.killpg(self._process.pid, number)
                for member in left:
                    with suppress(psutil.Error):
                        member.send_signal(number)
                left = psutil.wait_procs(list(filter(_is_running, left)), GRACE_SECONDS)[1]

    def _follow(self) -> None:
        """Notes descendants while their parents live: a launcher that is killed orphans them."""
        while True:
            try:
                self._process.wait(_CENSUS_SECONDS)
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error):
                    born = psutil.Process(self._process.pid).children(recursive=True)
                    self._family = {*filter(_is_running, self._family), *born}
        self.exited.set()


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
