"""Tell a signal that was sent to us alone from one that a scheduler sent to every process."""

from __future__ import annotations

import subprocess
import time
from contextlib import suppress

SPREAD_SECONDS = 0.2
"""How long after us the other processes may get such a signal."""
_MEMORY_SECONDS = 1.0


class BroadcastDetector:
    """Keeps an idle child, which nobody has a reason to signal alone, and which dies of any."""

    def __init__(self) -> None:
        self._died_at: dict[int, float] = {}
        self._child = _idle_child()

    def reached_all(self, number: int) -> bool:
        """Whether the signal that we have just had also went to our children."""
        self.poll(SPREAD_SECONDS * (number not in self._died_at))
        return self._died_at.pop(number, None) is not None

    def poll(self, seconds: float = 0) -> None:
        """Must be called now and then, or an old signal would pass for a new one."""
        now = time.monotonic()
        self._died_at = {n: at for n, at in self._died_at.items() if now - at < _MEMORY_SECONDS}
        with suppress(subprocess.TimeoutExpired):
            self._died_at[-self._child.wait(seconds)] = now
            self.close()
            self._child = _idle_child()

    def close(self) -> None:
        self._child.communicate()


def _idle_child() -> subprocess.Popen[bytes]:
    command = ["/bin/sh", "-c", "ulimit -c 0; read _"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
