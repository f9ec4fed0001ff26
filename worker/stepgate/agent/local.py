"""The console in the training script's own terminal.

It runs in a child process, with a server of its own. One socket joins the two: the console sends
the server's address over it, and leaves when the script's end of it closes.
"""

from __future__ import annotations

import atexit
import os
import signal
import socket
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from types import FrameType

from stepgate.agent.identity import discover
from stepgate_common.errors import StepgateError
from stepgate_common.programs import module_command

START_SECONDS = 90.0
EXIT_SECONDS = 5.0

_lock = threading.Lock()
_console: _LocalConsole | None = None


def start_console() -> str:
    """Starts the console, once per process, and returns the address of its server."""
    global _console
    with _lock:
        if _console is None:
            _refuse_several_ranks()
            _console = _LocalConsole()
        return _console.address


def _refuse_several_ranks() -> None:
    size = discover().world_size
    if size > 1:
        raise StepgateError(
            f"This job has {size} workers, which cannot share one terminal. Run `stepgate serve`, "
            'and use tf_debug.TensorBoardDebugWrapperSession(sess, "HOST:6064") instead.'
        )


class _LocalConsole:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._terminal = termios.tcgetattr(0) if os.isatty(0) else None
        self._link, theirs = socket.socketpair()
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with theirs:
            self._process = subprocess.Popen(
                module_command("stepgate_client", "local", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
            )
        atexit.register(self._close)
        # A forked child's copy of the link would keep the console open after the script is gone.
        os.register_at_fork(after_in_child=self._link.close)
        self.address = self._read_address()
        if self._terminal and os.isatty(1):
            self._leave_interrupts_to_console()

    def _read_address(self) -> str:
        self._link.settimeout(START_SECONDS)
        with suppress(OSError), self._link.makefile() as stream:
            if address := stream.readline().strip():
                return address
        self._close()
        raise StepgateError("The Stepgate console did not start. `stepgate serve` may show why.")

    def _leave_interrupts_to_console(self) -> None:
        """Ctrl-C reaches both processes. While the console lives, it alone answers, by pausing."""
        previous = signal.getsignal(signal.SIGINT)
        if not callable(previous) or threading.current_thread() is not threading.main_thread():
            return

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            if self._process.poll() is not None:
                previous(number, frame)

        signal.signal(signal.SIGINT, on_interrupt)

    def _close(self) -> None:
        if os.getpid() != self._owner:
            return
        self._link.close()
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        # A console that was killed had no chance to leave raw mode.
        if self._terminal and self._process.returncode < 0:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._terminal)
