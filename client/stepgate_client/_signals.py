"""Signal handlers that last for one block of code."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

TERMINATING = (signal.SIGTERM, signal.SIGHUP)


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
