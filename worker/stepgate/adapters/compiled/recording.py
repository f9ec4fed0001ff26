"""The values that a replay made, within a limit on their size."""

from typing import Any

MAX_RECORDED_BYTES = 2**31


class Recording:
    """Keeps the latest values that fit or, if one is `wanted`, those on either side of it."""

    def __init__(self, wanted: str | None = None) -> None:
        self.values: dict[str, Any] = {}
        self.made: set[str] = set()
        """Every tensor that the replay made, kept or not."""
        self._wanted = wanted
        self._sizes: dict[str, int] = {}
        self._bytes = self._bytes_after_wanted = 0

    def add(self, name: str, value: Any, size: int) -> None:
        past_wanted = self._wanted in self.made
        self.made.add(name)
        if past_wanted:
            self._bytes_after_wanted += size
            if self._bytes_after_wanted > MAX_RECORDED_BYTES // 2:
                return
        self.values[name], self._sizes[name] = value, size
        self._bytes += size
        while self._bytes > MAX_RECORDED_BYTES:
            oldest = next(iter(self.values))
            if oldest == self._wanted or len(self.values) == 1:
                break
            del self.values[oldest]
            self._bytes -= self._sizes.pop(oldest)
