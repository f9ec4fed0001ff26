"""Hear of an error that ends the script."""

import sys
from collections.abc import Callable
from types import TracebackType


def on_uncaught(callback: Callable[[BaseException], None]) -> None:
    """Call this after the hook that is there now has shown the error."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            previous(kind, error, trace)
        finally:
            callback(error)

    sys.excepthook = hook
