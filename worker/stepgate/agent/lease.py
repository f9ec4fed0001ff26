"""How long a worker obeys a server that has gone silent."""

import time

MAX_DOUBT_SECONDS = 5.0


class Lease:
    """Its last part must be seen to pass.

    A process that was suspended, or kept from Python's lock, finds on waking that it has heard
    nothing for long. Its link needs a moment to read what the server sent meanwhile.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._doubt_seconds = min(MAX_DOUBT_SECONDS, seconds / 4)
        self._heard_at = time.monotonic()
        self._doubted_at = 0.0

    def renew(self) -> None:
        self._heard_at = time.monotonic()

    def shorten(self, seconds: float) -> None:
        self.seconds = min(self.seconds, seconds)
        self._doubt_seconds = min(self._doubt_seconds, self.seconds / 4)

    def has_run_out(self) -> bool:
        now, heard_at = time.monotonic(), self._heard_at
        if now - heard_at <= self.seconds - self._doubt_seconds:
            return False
        if self._doubted_at <= heard_at:
            self._doubted_at = now
        return now - self._doubted_at >= self._doubt_seconds
