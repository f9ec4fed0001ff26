"""Messages by step, within a size: the batches and the layer samples of one rank."""

from collections.abc import Collection

_ENTRY_BYTES = 128
_FEWEST = 8


class Details:
    """Those at marked steps stay. Of the rest the oldest go, or if `spread`, every other one."""

    def __init__(self, max_bytes: int, *, spread: bool) -> None:
        self.by_step: dict[int, bytes] = {}
        self._max_bytes, self._spread = max_bytes, spread
        self._bytes = 0

    def add(self, step: int, data: bytes, marks: Collection[int]) -> None:
        if step in self.by_step:
            self._drop(step)
        self.by_step[step] = data
        self._bytes += len(data) + _ENTRY_BYTES
        if self._bytes > self._max_bytes:
            self._make_room(marks)

    def before(self, step: float, count: int) -> list[int]:
        """Return the latest steps before that one, oldest first."""
        return sorted(each for each in self.by_step if each < step)[-count:]

    def _make_room(self, marks: Collection[int]) -> None:
        steps = sorted(step for step in self.by_step if step not in marks)
        if len(steps) < _FEWEST:
            return
        older = steps[: len(steps) * 3 // 4]
        if self._spread:
            # Those that lie closest go, or the start of a long run would be thinned to nothing.
            gap = 2 * (older[-1] - older[0]) / (len(older) - 1)
            firsts = {(step - older[0]) // gap: step for step in reversed(older)}
            gone = set(older) - set(firsts.values())
        else:
            gone = set(older[: len(steps) // 4])
        for step in gone:
            self._drop(step)
        self.by_step = dict(self.by_step.items())  # A dict never shrinks by itself.

    def _drop(self, step: int) -> None:
        self._bytes -= len(self.by_step.pop(step)) + _ENTRY_BYTES
