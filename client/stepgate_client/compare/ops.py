"""Follow the differences through one step's ops, from its inputs to its gradients.

A tensor is suspect if its gap is more than rounding explains, and the first on a path is that
path's origin. A difference that a later tensor no longer shows was harmless, as when one run sums a
loss and divides later. An origin is a fault once it reaches the loss or a gradient; or, if it is
slight, once it leaves its module.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from stepgate_client.compare.gaps import Gap, gap_between
from stepgate_client.compare.pairing import Pairing
from stepgate_client.compare.rounding import NARROW, Expectation, expect, rounding_of
from stepgate_client.compare.runs import (
    BACKWARD,
    FORWARD,
    GRADIENT,
    LOSS,
    OUTPUT,
    UPDATED,
    VARIABLES,
    WEIGHT,
    Item,
)

FADING = 3
"""A gap is an estimate, so one that seems to shrink faster than this at an op is not believed."""
CANCELLED = 300
"""A difference that has shrunk this many times, to within rounding, has gone."""
MOST_FOR_GRADIENTS = {False: 0.05, True: 0.4}
"""From weights that agree, no rounding moves most gradients further. The key: is a type narrow?"""


class Disagreement(NamedTuple):
    """Where two runs part."""

    item: Item
    gap: Gap
    limit: float
    """The most that rounding would explain."""
    reached: Item | None = None
    """The loss or gradient that it was followed to."""


class OpWalk:
    """With `rescaled`, one run's backward pass may be a multiple of the other's, as under DDP."""

    def __init__(self, pairing: Pairing, *, exact: bool, rescaled: bool = True) -> None:
        self.pairing = pairing
        self.gaps: dict[Item, Gap] = {}
        self.levels: dict[Item, float] = {}
        """The gap that each tensor hands on: as measured, or else as expected."""
        self.origins: dict[Item, Disagreement] = {}
        self.negligible: set[Item] = set()
        """Gradients that are nothing but rounding, as that of a key's bias is."""
        self._exact = exact
        self._faults: list[Disagreement] = []
        self._jumps: list[tuple[float, Disagreement]] = []
        self._latest: Disagreement | None = None
        self._highest = 0.0
        items = pairing.guide.items
        self.matter = _leading_to(i for i in items if i.role in (LOSS, BACKWARD, GRADIENT))
        self.epsilon = max((i.facts.epsilon for i in (*items, *pairing.other.items)), default=0.0)
        self._scales = self._backward_scales(rescaled)
        self._measure()
        weights = [self.gaps[i].size for i in items if i.role == WEIGHT and i in self.gaps]
        self._usual_weight = statistics.median(weights or [0.0])
        gradients = [i for i in items if i.role == GRADIENT and i in self.gaps and i.rms]
        self._gradient_rms = statistics.median([i.rms for i in gradients] or [0.0])
        self.usual_gradient = statistics.median([self.gaps[i].size for i in gradients] or [0.0])
        for item in items:
            if item.role in VARIABLES:
                gap = self.gaps.get(item)
                self.levels[item] = self._usual_weight if gap is None else gap.size
            elif item.role != UPDATED:
                self._visit(item)

    def first_fault(self) -> Disagreement | None:
        if self._faults:
            return min(self._faults, key=lambda fault: fault.item.order)
        # Several steps, each within its limit, can add up to more than rounding ever does.
        most = MOST_FOR_GRADIENTS[self.epsilon > NARROW]
        if self._jumps and self.usual_gradient > most and self._usual_weight < most / 1000:
            return max(self._jumps, key=lambda jump: jump[0])[1]
        return None

    def _backward_scales(self, rescaled: bool) -> tuple[float, ...]:
        pairing = self.pairing
        by_ranks = pairing.other.ranks / pairing.guide.ranks
        for item in pairing.guide.items if rescaled and not self._exact else ():
            if item.role == BACKWARD and item.size > 1 and (gap := pairing.gap(item)) is not None:
                usual = min(abs(gap.ratio / each - 1) for each in (1, by_ranks))
                if gap.is_scaling and usual > 0.01:
                    return (gap.ratio,)
                break
        return tuple({1.0, by_ranks})

    def _measure(self) -> None:
        alike = self.pairing.alike
        for item, other in self.pairing.pairs.items():
            if item.role == LOSS:
                by_ranks = self.pairing.other.ranks / self.pairing.guide.ranks
                scales = [
                    1.0,
                    *(s / r for s in self._scales for r in (1, by_ranks) if s not in (1, by_ranks)),
                ]
                ways = {alike, alike and self._exact}
                gaps = [gap_between(item, other, alike=a, scales=scales, mean=False) for a in ways]
                gap = min(filter(None, gaps), key=lambda each: each.size, default=None)
            else:
                scales = list(self._scales) if item.role == BACKWARD else [1.0]
                gap = gap_between(item, other, alike=alike, scales=scales)
            if gap is not None:
                self.gaps[item] = gap

    def _visit(self, item: Item) -> None:
        read = list(item.inputs)
        if item.forward is not None:  # A backward op reads what its forward op saved.
            read += [item.forward, *item.forward.inputs]
        given = [(_seen(each), self.levels.get(each, self._highest)) for each in read]
        origin = min(
            (self.origins[each] for each in read if each in self.origins),
            key=lambda each: each.item.order,
            default=None,
        )
        if item.facts.received or (item.role == GRADIENT and not read):  # Its path was not seen.
            given, origin = [(item, self._highest)], self._latest
        other, gap = self.pairing.pairs.get(item), self.gaps.get(item)
        epsilon = max(
            each.facts.epsilon for each in (item, other or item, *map(_seen, item.inputs))
        )
        tainted = origin is not None
        expected = expect(item, epsilon, given, tainted=tainted)
        if gap is None:
            self.levels[item] = expected.gap
            if origin is not None:
                self.origins[item] = origin
        elif self._is_suspect(item, gap, expected, tainted=tainted):
            self.levels[item] = expected.plain
            limit = 0.0 if self._exact else expected.limit
            self.origins[item] = self._latest = origin = origin or Disagreement(item, gap, limit)
            self._confirm(item, origin, epsilon)
        elif origin and gap.size > max(1.5 * expected.plain, origin.gap.size / CANCELLED):
            # It may only be diluted, as by a residual connection, and show again further on.
            self.levels[item] = expected.plain
            if item.role not in (LOSS, GRADIENT):
                self.origins[item] = origin
        else:
            made = [level for each, level in given if each.role not in VARIABLES]
            faded = min(max(made, default=0.0), expected.gap) / FADING
            self.levels[item] = max(gap.size, faded * (not item.is_exact))
            if item.size > 1 and item.axes > 1:
                self._highest = max(self._highest, gap.size)
            if gap.size and item in self.matter and item not in self.negligible:
                found = Disagreement(item, gap, expected.plain_limit)
                self._jumps.append((gap.size / expected.plain_limit, found))
        if gap and other and not tainted and self._is_retuned(item, other, gap, epsilon):
            self._faults.append(Disagreement(item, gap, expected.limit))

    def _is_suspect(self, item: Item, gap: Gap, expected: Expectation, *, tainted: bool) -> bool:
        if self._exact:
            return not gap.same_bits
        usual, margin, _ = rounding_of(self.epsilon)
        if item.role == GRADIENT and math.isfinite(gap.size):
            largest = max(item.rms, self.pairing.pairs[item].rms)
            if largest < 10 * usual * self._gradient_rms:
                self.negligible.add(item)
            noise = max(usual, min(self.usual_gradient, expected.gap))
            if gap.size * largest <= margin * noise * self._gradient_rms:
                return False
        return gap.size > (expected.plain_limit if tainted else expected.limit)

    def _confirm(self, item: Item, origin: Disagreement, epsilon: float) -> None:
        first = origin.item
        if item.role in (LOSS, GRADIENT):
            self._faults.append(origin._replace(reached=item))
        elif self._exact:
            self._faults += [origin] * (item in self.matter)
        elif item.role in (FORWARD, OUTPUT) and origin.gap.size < rounding_of(epsilon).slight:
            left = item.role == OUTPUT or item.facts.module != first.facts.module
            made = item.inputs[0] if item.role == OUTPUT else item
            self._faults += [origin] * (left and made in self.matter)

    def _is_retuned(self, item: Item, other: Item, gap: Gap, epsilon: float) -> bool:
        """Another constant, such as an epsilon, is a fault even if it moves less than rounding."""
        sure = item in self.pairing.in_step and item in self.matter
        sure &= not (gap.summed and item.size == 1)  # A loss is divided by the number of its parts.
        slight = 0 < gap.size < rounding_of(epsilon).slight
        return sure and slight and bool(changed_settings(item, other))


def _seen(item: Item) -> Item:
    """A backward op that only reshapes has no sketch, and its input has the same elements."""
    while item.role == BACKWARD and not item.pieces and len(item.inputs) == 1:
        if item.inputs[0].order >= item.order:
            break
        item = item.inputs[0]
    return item


def changed_settings(one: Item, other: Item) -> list[tuple[str, str, str]]:
    """Return each setting that both have, but with other values."""
    ours, theirs = one.facts.settings, other.facts.settings
    shared = sorted(key for key in ours if key in theirs)
    return [(key, ours[key], theirs[key]) for key in shared if _differ(ours[key], theirs[key])]


def _differ(one: str, other: str) -> bool:
    try:
        pairs = zip(one.split(","), other.split(","), strict=True)
        return one != other and not all(
            math.isclose(float(a), float(b), rel_tol=1e-6) or max(float(a), float(b)) < -9e8
            for a, b in pairs
        )
    except ValueError:
        return one != other


def _leading_to(ends: Iterable[Item]) -> set[Item]:
    """Return these, and all that they were computed from. A metric is not among them."""
    found, pending = set[Item](), list(ends)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += [*item.inputs, item.forward] if item.forward else item.inputs
    return found
