"""The values that a replay made, within a limit on their size, and a summary of the others."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepgate_common.errors import NoValueError
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_KEPT_BYTES = 2**31


class ReplayValues:
    """Keeps the latest values that fit or, if one is `wanted`, those on either side of it."""

    def __init__(
        self, summarise: Callable[[str, Any], TensorStats], wanted: str | None = None
    ) -> None:
        self.values: dict[str, Any] = {}
        self.summaries: dict[str, TensorStats] = {}
        """Of the values that were dropped."""
        self._summarise = summarise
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
            if self._bytes_after_wanted > MAX_KEPT_BYTES // 2:
                self._drop(name, value)
                return
        self.values[name], self._sizes[name] = value, size
        self._bytes += size
        while self._bytes > MAX_KEPT_BYTES:
            oldest = next(iter(self.values))
            if oldest == self._wanted or len(self.values) == 1:
                break
            self._drop(oldest, self.values.pop(oldest))
            self._bytes -= self._sizes.pop(oldest)

    def _drop(self, name: str, value: Any) -> None:
        with suppress(NoValueError):
            self.summaries[name] = self._summarise(name, value)
