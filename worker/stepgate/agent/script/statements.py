"""`py`: run real Python in one of the script's frames, where the worker has allowed that."""

import ctypes
import io
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from types import CodeType, FrameType

from stepgate.agent.signals import signals
from stepgate_common.errors import StepgateError
from stepgate_common.transport.access import ALLOW_PYTHON, WHILE_OWN
from stepgate_common.transport.address import Address
from stepgate_common.transport.channels import has_token
from stepgate_common.transport.private_servers import find_offer

MAX_OUTPUT = 2**15
SECONDS = 60.0
_FILE = "<py>"


def refuse_unless_allowed(server: Address) -> None:
    """The variable is 1 for any server, or the address of the only one that may.

    What `run` grants ends with its server, since anyone may then take the port.
    """
    granted = ["1", "true", str(server), *[f"{WHILE_OWN}{server}"] * bool(find_offer(server))]
    if os.environ.get(ALLOW_PYTHON, "").strip().lower() not in granted:
        raise StepgateError(
            f"This worker does not run Python for a console. Start it with {ALLOW_PYTHON}=1, or "
            "under `stepgate run` with no --debugger. `p` reads values without that."
        )
    if not has_token(server):
        raise StepgateError(
            "This worker has no token, so it cannot tell that its server requires one, and runs no "
            "Python for it. Give it STEPGATE_TOKEN_FILE."
        )


class _Printed(io.StringIO):
    """Keeps what the held thread prints. Other threads print where they did."""

    def __init__(self) -> None:
        super().__init__()
        self._thread, self._others = threading.get_ident(), sys.stdout

    def write(self, text: str) -> int:
        if threading.get_ident() != self._thread:
            return self._others.write(text)
        super().write(text[: max(0, MAX_OUTPUT + 1 - self.tell())])
        return len(text)

    def text(self) -> str:
        whole = self.getvalue().encode(errors="backslashreplace").decode()
        return whole[:MAX_OUTPUT].rstrip("\n") + "\n(The rest is cut.)" * (len(whole) > MAX_OUTPUT)


class _TooSlow(BaseException):
    """Not an Exception, so that the statement's own handlers let it through."""


def run_statement(text: str, frame: FrameType) -> str:
    """Return what it printed, and its value if it has one. Its errors are raised as ours."""
    before, output = dict(frame.f_locals), _Printed()
    # One namespace, since a comprehension or a lambda could not see the locals in a second.
    space = frame.f_globals if frame.f_locals is frame.f_globals else {**frame.f_globals, **before}
    start = dict(space)
    try:
        with redirect_stdout(output), _time_limit():
            if (value := eval(_compiled(text), space)) is not None:
                print(repr(value))
    except _TooSlow:
        raise StepgateError(f"The statement was stopped after {SECONDS:g} s.") from None
    except (Exception, SystemExit) as error:
        signals.let_through(error)
        told = "".join(traceback.format_exception_only(error)).strip()[:MAX_OUTPUT]
        printed = f"{output.text()}\n{told}".strip()
        raise StepgateError(printed.encode(errors="backslashreplace").decode()) from None
    finally:
        if space is not frame.f_globals:
            _assign(frame, {k: v for k, v in space.items() if k not in start or start[k] is not v})
    return output.text()


def _compiled(text: str) -> CodeType:
    with suppress(SyntaxError):
        return compile(text, _FILE, "eval")
    return compile(text, _FILE, "exec")


def _assign(frame: FrameType, changed: dict[str, object]) -> None:
    """A global stays one. A new name is kept in the frame, for the next statement."""
    code, space = frame.f_code, frame.f_locals
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *space}
    for name, value in changed.items():
        (frame.f_globals if name in frame.f_globals and name not in own else space)[name] = value
    if sys.version_info < (3, 13):  # Until then `f_locals` is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@contextmanager
def _time_limit() -> Iterator[None]:
    """A call that is inside C code is stopped only as it returns."""
    thread, lock, running = ctypes.c_ulong(threading.get_ident()), threading.Lock(), [True]

    def interrupt() -> None:
        with lock:
            if running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_TooSlow))

    timer = threading.Timer(SECONDS, interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        with lock:
            running.clear()
        timer.cancel()
