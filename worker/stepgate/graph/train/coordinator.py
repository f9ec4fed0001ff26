"""Stopping a set of threads together."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from stepgate.graph.app import logging
from stepgate.graph.base import errors

STOP_GRACE_SECONDS = 120
_JOIN_POLL_SECONDS = 0.05


class Coordinator:
    """Lets any thread ask all to stop, and hands the first exception to the one that joins."""

    def __init__(
        self, clean_stop_exception_types: Iterable[type[BaseException]] | None = None
    ) -> None:
        if clean_stop_exception_types is None:
            clean_stop_exception_types = [errors.OutOfRangeError]
        self._clean = tuple(clean_stop_exception_types)
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._error: BaseException | None = None
        self._threads: set[threading.Thread] = set()
        self.joined = False

    def request_stop(self, ex: BaseException | tuple[Any, ...] | None = None) -> None:
        """Ask the threads to stop; `ex` is an exception or `sys.exc_info()`."""
        error = ex[1] if isinstance(ex, tuple) else ex
        if isinstance(error, self._clean):
            error = None
        with self._lock:
            if self.joined and error is not None:
                raise error
            if not self._stop.is_set():
                self._error = error
                self._stop.set()

    def clear_stop(self) -> None:
        with self._lock:
            self.joined, self._error = False, None
            self._stop.clear()

    def should_stop(self) -> bool:
        return self._stop.is_set()

    def wait_for_stop(self, timeout: float | None = None) -> bool:
        return self._stop.wait(timeout)

    @contextlib.contextmanager
    def stop_on_exception(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # join() raises it again.
            self.request_stop(error)

    def register_thread(self, thread: threading.Thread) -> None:
        with self._lock:
            self._threads.add(thread)

    def raise_requested_exception(self) -> None:
        if self._error is not None:
            raise self._error

    def join(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: float = STOP_GRACE_SECONDS,
        ignore_live_threads: bool = False,
    ) -> None:
        """Wait for the threads, then raise the exception that stopped them, if one did."""
        with self._lock:
            waiting = self._threads.union(threads or ())
        for thread in waiting:
            while thread.is_alive() and not self.should_stop():
                thread.join(_JOIN_POLL_SECONDS)
        deadline = time.monotonic() + stop_grace_period_secs
        for thread in waiting:
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))
        with self._lock:
            self.joined, self._threads = True, set()
        self.raise_requested_exception()
        if alive := " ".join(sorted(thread.name for thread in waiting if thread.is_alive())):
            message = f"Coordinator stopped with threads still running: {alive}"
            if not ignore_live_threads:
                raise RuntimeError(message)
            logging.info(message)


class LooperThread(threading.Thread):
    """Calls `target` at an interval (or without pause) until the coordinator stops."""

    def __init__(
        self,
        coord: Coordinator,
        timer_interval_secs: float | None,
        target: Callable[..., Any] | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(daemon=True)
        self._coord, self._interval = coord, timer_interval_secs or 0.0
        self._call = (target, args or (), kwargs or {})
        coord.register_thread(self)

    @staticmethod
    def loop(*args: Any, **kwargs: Any) -> "LooperThread":
        """Make a looper from the constructor's arguments, and start it."""
        looper = LooperThread(*args, **kwargs)
        looper.start()
        return looper

    def run(self) -> None:
        with self._coord.stop_on_exception():
            self.start_loop()
            due = time.monotonic()
            while not self._coord.wait_for_stop(due - time.monotonic()):
                due += self._interval
                self.run_loop()
            self.stop_loop()

    def start_loop(self) -> None:
        """Called when the thread starts."""

    def stop_loop(self) -> None:
        """Called when the thread stops."""

    def run_loop(self) -> None:
        target, args, kwargs = self._call
        if target is not None:
            target(*args, **kwargs)
