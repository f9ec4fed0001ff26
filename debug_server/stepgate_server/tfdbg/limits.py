"""How much of the server stock workers may use."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

MAX_RUN_BYTES = 1 << 30
"""The tensors kept of one run. Those that do not fit are shown as unavailable."""
MAX_TENSORS_BYTES = 4 << 30
"""The tensors kept of all workers."""
MAX_GRAPH_BYTES = 512 << 20
"""The graphs of one run, as they are sent."""
MAX_CODE_BYTES = 2 << 30
"""The graphs, tracebacks and sources kept of all workers."""
MAX_OPS = 200_000
"""The ops of one run, and the tracebacks of one graph."""

_HEAVY_BYTES = 256 << 10
_Result = TypeVar("_Result")


class Allowance:
    """Bytes that many objects share. Each gives its part back when it is freed."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._lock = threading.RLock()  # A collection may free an owner while the lock is held.

    def take(self, owner: object, size: int) -> bool:
        with self._lock:
            if size > self._left:
                return False
            self._left -= size
        weakref.finalize(owner, self._give_back, size)
        return True

    def _give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


async def weighing(size: int, work: Callable[[], _Result]) -> _Result:
    """Do work on about `size` bytes: on a thread if it could hold up the event loop."""
    return work() if size < _HEAVY_BYTES else await asyncio.to_thread(work)
