"""Notice that the script has been told to end, and leave its signal handlers their effect."""

import functools
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
ENDING = frozenset(getattr(signal, name) for name in _NAMES if hasattr(signal, name))
_HANDLED = (*ENDING, signal.SIGALRM)


class Signals:
    """Python writes to one descriptor at each signal that has a handler, even in a long C call."""

    def __init__(self) -> None:
        self._count = 0
        self._pipe: tuple[int, int] | None = None
        self._theirs = -1
        self._handlers: set[CodeType] = set()
        self._deferred: dict[int, Any] = {}
        self.waiting: dict[int, FrameType | None] = {}
        """The signals that have come while their handlers are deferred."""
        self.waiting_since = 0.0

    def listen(self) -> None:
        """Take that descriptor, unless the script uses it, as asyncio does."""
        if (theirs := self._take()) is not None:
            signal.set_wakeup_fd(theirs)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take it for a while in any case, and pass on what comes."""
        if (theirs := self._take()) is None:
            yield
            return
        self._theirs = theirs
        try:
            yield
        finally:
            signal.set_wakeup_fd(theirs)
            self.count()
            self._theirs = -1

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Run the script's handlers only when this block is over."""
        if self._deferred or threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = {number: signal.getsignal(number) for number in _HANDLED}
        self._deferred = {
            number: handler
            for number, handler in handlers.items()
            if callable(handler) and handler is not signal.default_int_handler
        }
        try:
            for number in self._deferred:
                signal.signal(number, self._defer)
            yield
        finally:
            for number, handler in self._deferred.items():
                signal.signal(number, handler)
            self._deferred, waiting, self.waiting = {}, self.waiting, {}
            for number, frame in waiting.items():
                handlers[number](number, frame)  # type: ignore[operator, misc]

    def _defer(self, number: int, frame: FrameType | None) -> None:
        if not self.waiting:
            self.waiting_since = time.monotonic()
        self.waiting[number] = frame

    def count(self) -> int:
        """Return how many signals have come that ask a job to end, or to save its work."""
        with suppress(OSError):
            numbers = os.read(self._pipe[0], 4096) if self._pipe else b""
            self._count += sum(map(self._asks_to_end, numbers))
            if numbers and self._theirs != -1:
                os.write(self._theirs, numbers)
        return self._count

    def let_through(self, error: BaseException) -> None:
        """Raise an error again if a handler of the script's raised it, while our code ran."""
        self._note_handlers()
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if not self._handlers.isdisjoint(codes):
            raise error

    def forget(self) -> None:
        """A forked child's signals are not the worker's."""
        if pipe := self._pipe:
            self._pipe, self._count = None, 0
            if (present := signal.set_wakeup_fd(-1)) != pipe[1]:
                with suppress(OSError, ValueError):
                    signal.set_wakeup_fd(present)

    def _take(self) -> int | None:
        """Return the script's own descriptor, if it had one."""
        self._note_handlers()  # One may take itself off before it raises.
        if threading.current_thread() is not threading.main_thread():
            return None
        if self._pipe is None:
            for end in (pipe := os.pipe()):
                os.set_blocking(end, False)
            self._pipe = pipe  # Only now, since the link's thread would wait in a blocking one.
        previous = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
        return None if previous in (-1, self._pipe[1]) else previous

    def _note_handlers(self) -> None:
        self._handlers.update(filter(None, map(_code_of, map(self._handler, _HANDLED))))

    def _handler(self, number: int) -> Any:
        return self._deferred.get(number) or signal.getsignal(number)

    def _asks_to_end(self, number: int) -> bool:
        """Ctrl-C ends a hold by itself, or else is meant for a console in the same terminal."""
        if number != signal.SIGINT:
            return number in ENDING
        handler = self._handler(number)
        ours = str(getattr(handler, "__module__", "")).startswith("stepgate.")
        return handler is not signal.default_int_handler and not ours


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


signals = Signals()
os.register_at_fork(after_in_child=signals.forget)
