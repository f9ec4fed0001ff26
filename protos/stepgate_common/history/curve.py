"""One figure over a whole run. Old steps are thinned, so that its shape fits a fixed size."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_MARKS = 16
"""Around this many steps, those of the first findings and warnings, nothing is thinned."""
FEWEST_POINTS = 64


class Curve:
    """Of `limit` points, a quarter are for the latest steps and a quarter for those near marks.

    Each older stretch of steps keeps its lowest and its highest value, and the first and the last
    that is not finite, each with its own step.
    """

    __slots__ = ("limit", "steps", "stretch", "thinned_before", "values")

    def __init__(self, limit: int) -> None:
        self.limit = max(FEWEST_POINTS, limit)
        self.steps, self.values = array("Q"), array("f")
        self.stretch, self.thinned_before = 1, 0

    def extend(self, steps: Sequence[int], values: Iterable[float], marks: Collection[int]) -> None:
        """Add rising steps. They replace what it has from their first to their last."""
        if self.steps and steps[0] <= self.steps[-1]:
            cut = slice(bisect_left(self.steps, steps[0]), bisect_right(self.steps, steps[-1]))
            self.steps[cut], self.values[cut] = array("Q", steps), array("f", values)
        else:
            self.steps.extend(steps)
            self.values.extend(values)
        if len(self.steps) > self.limit:
            self._thin(marks, self.limit // 4, self.limit // 4)

    def at(self, step: int) -> float | None:
        place = bisect_left(self.steps, step)
        return self.values[place] if place < len(self.steps) and self.steps[place] == step else None

    def last_by(self, step: float) -> tuple[int, float] | None:
        """Return the latest point that is at that step or before it."""
        place = bisect_right(self.steps, step) - 1
        return None if place < 0 else (self.steps[place], self.values[place])

    def between(
        self, first: float, last: float, limit: int, marks: Collection[int] = ()
    ) -> "Curve":
        """Return a copy of those steps, thinned evenly if they are more than `limit`."""
        part, cut = (
            Curve(limit),
            slice(bisect_left(self.steps, first), bisect_right(self.steps, last)),
        )
        part.steps, part.values = self.steps[cut], self.values[cut]
        if part.steps and part.steps[0] < self.thinned_before:
            part.stretch, part.thinned_before = self.stretch, self.thinned_before
        if len(part.steps) > part.limit:
            part._thin(marks, 1, part.limit * 3 // 4 - 2)
        return part

    def peak(self) -> tuple[int, float] | None:
        """Return the step and the value of the highest finite point."""
        values = np.array(self.values)
        if not (finite := np.isfinite(values)).any():
            return None
        place = int(np.where(finite, values, -math.inf).argmax())
        return self.steps[place], self.values[place]

    def _thin(self, marks: Collection[int], latest: int, room: int) -> None:
        steps, values = np.array(self.steps), np.array(self.values)
        kept = np.zeros(len(steps), bool)
        kept[0] = kept[-latest:] = True
        radius = self.limit // (8 * MAX_MARKS + 8)
        for mark in list(marks)[:MAX_MARKS]:
            place = bisect_left(self.steps, mark)
            kept[max(0, place - radius) : place + radius + 1] = True
        old = np.flatnonzero(~kept)
        while len(chosen := _extremes(steps[old] // np.uint64(self.stretch), values[old])) > room:
            self.stretch *= 2
            old = old[chosen]
        kept[old[chosen]] = True
        self.thinned_before = max(self.thinned_before, self.steps[-latest])
        self.steps, self.values = (
            array("Q", steps[kept].tobytes()),
            array("f", values[kept].tobytes()),
        )


def _extremes(stretches: NDArray[Any], values: NDArray[Any]) -> NDArray[np.intp]:
    """Return the places to keep. The finite values and the others are thinned apart."""
    finite = np.isfinite(values)
    order = np.lexsort((np.where(finite, values, 0), finite, stretches))
    changes = (np.diff(stretches[order]) != 0) | np.diff(finite[order])
    ends = np.ones(len(order), bool)
    ends[1:-1] = changes[:-1] | changes[1:]
    return np.sort(order[ends])
