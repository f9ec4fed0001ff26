"""The one interface through which a debugger watches the engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from stepgate.graph.runtime.executor import PlanRun


class Observer(Protocol):
    """Takes charge of a session's runs."""

    def observe(self, run: PlanRun, fetches: Any, feed_dict: Any) -> None:
        """Call `run.compute()` and then `run.update()`, and let their errors through."""


class _Override(threading.local):
    """Says, once or not at all, who observes this thread's runs in place of the session's own."""

    def __init__(self) -> None:
        self.stack: list[Observer | None] = []


OVERRIDE = _Override()
FOR_NEW_SESSIONS: list[Callable[[], Observer | None]] = []
"""A new session takes the first observer that one of these gives."""


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    """Give this thread's runs to `observer` for a block."""
    OVERRIDE.stack.append(observer)
    try:
        yield
    finally:
        OVERRIDE.stack.pop()


def unobserved() -> AbstractContextManager[None]:
    """Hide this thread's runs from the debugger for a block."""
    return observed_by(None)
