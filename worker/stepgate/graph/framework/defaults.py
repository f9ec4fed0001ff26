"""Each thread's default graphs and sessions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Any] = []
        self.sessions: list[Any] = []


DEFAULTS = _Defaults()


@contextmanager
def pushed(stack: list[Any], item: Any) -> Iterator[Any]:
    """Keep `item` on `stack` for a block. Interactive sessions may leave out of order."""
    stack.append(item)
    try:
        yield item
    finally:
        for index in range(len(stack) - 1, -1, -1):
            if stack[index] is item:
                del stack[index]
                break


def session_for(element: Any, session: Any) -> Any:
    """Return the session in which `eval` or `run` on a tensor, variable or op takes place."""
    if session is None:
        if not DEFAULTS.sessions:
            raise ValueError(
                f"Cannot evaluate {element.name}: No default session is registered. "
                "Use `with sess.as_default()` or pass `session=sess`."
            )
        session = DEFAULTS.sessions[-1]
    if session.graph is not element.graph:
        raise ValueError(f"Cannot evaluate {element.name}: it is not in the session's graph.")
    return session
