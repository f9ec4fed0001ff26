"""The clock by which a job's own operations time out. It stands still while the job is held."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class JobClock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: set[int] = set()
        self._state: tuple[float, float | None] = 0.0, None
        """How far it is behind, and the time that it stands at; one value, for lock-free reads."""

    def now(self) -> float:
        behind, stands_at = self._state
        return time.monotonic() - behind if stands_at is None else stands_at

    def hold(self, holder: object, held: bool) -> None:
        """It runs again once nothing holds it."""
        with self._lock:
            (self._holders.add if held else self._holders.discard)(id(holder))
            now = self.now()
            self._state = time.monotonic() - now, now if self._holders else None

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.hold(holder := object(), True)
        try:
            yield
        finally:
            self.hold(holder, False)


JOB_CLOCK = JobClock()
