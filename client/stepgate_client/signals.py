"""Signal handlers that last for one block of code."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

TERMINATING = (signal.SIGTERM, signal.SIGHUP)
FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
ENDING = (*FROM_KEYBOARD, *TERMINATING)
PASSED_ON = frozenset({*ENDING, signal.SIGUSR1, signal.SIGUSR2})
"""What `run` and `check` pass on to their job."""


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[], object]) -> Iterator[None]:
    """Calls `handler` on each of the signals. Under nohup, SIGHUP stays ignored."""
    previous = {
        number: signal.signal(number, lambda *_: handler())
        for number in signals
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def handling_each(
    signals: Iterable[signal.Signals], handler: Callable[[signal.Signals], object]
) -> Iterator[None]:
    """The same, for a handler that wants to know which signal came."""
    with ExitStack() as stack:
        for number in signals:
            stack.enter_context(handling([number], partial(handler, number)))
        yield
