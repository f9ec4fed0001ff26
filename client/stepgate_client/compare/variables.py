"""Compare the weights and the optimizer's state as a step begins, and the update that ends it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from stepgate_client.compare.gaps import Gap, gap_between
from stepgate_client.compare.ops import Disagreement, OpWalk, changed_settings
from stepgate_client.compare.rounding import rounding_of
from stepgate_client.compare.runs import (
    BUFFER,
    FORWARD,
    STATE,
    UPDATED,
    WEIGHT,
    Item,
    MergedStep,
    Piece,
    estimated_squares,
)

ANY_WEIGHT = 0.05
"""An optimizer such as Adam scales up gradients that are only rounding, by at most this much."""


class Variables:
    """What is remembered from one compared step to the next."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self._ended_with: dict[str, float] | None = None
        self._gradient_levels: dict[str, float] = {}
        self._forward_level = 0.0

    def before_step(self, walk: OpWalk) -> Disagreement | None:
        pairing, found = walk.pairing, None
        if self._ended_with is None:
            found = next(self._at_start(walk), None) or _lost_state(walk)
        else:
            found = next(self._changed_between_steps(walk, self._ended_with), None)
        items = pairing.guide.items
        self._ended_with = {
            i.name: walk.gaps[i].size
            for i in items
            if i.role in (WEIGHT, BUFFER, UPDATED) and i in walk.gaps
        }
        levels = (
            walk.levels[item]
            for item in items
            if item.role == FORWARD or (item.facts.opaque and item in walk.levels)
        )
        self._forward_level = max(levels, default=0.0)
        return found

    def _limit(self, walk: OpWalk, item: Item) -> float:
        return 2 * max(item.facts.epsilon, walk.pairing.pairs[item].facts.epsilon)

    def _exceeds(self, gap: Gap, limit: float) -> bool:
        return not gap.same_bits if self._exact else gap.size > limit

    def _at_start(self, walk: OpWalk) -> Iterator[Disagreement]:
        """Where both traces begin in mid-run, the rounding of earlier steps has added up."""
        pairing = walk.pairing
        fresh = pairing.guide.is_first or pairing.other.is_first
        for role in (WEIGHT, STATE, BUFFER) if pairing.alike else (WEIGHT, STATE):
            items = [i for i in pairing.guide.items if i.role == role and i in walk.gaps]
            drift = 0.0 if fresh else min(0.3, 30 * math.sqrt(walk.epsilon))
            usual = statistics.median([walk.gaps[item].size for item in items] or [0.0])
            for item in items:
                limit = max(self._limit(walk, item), drift)
                noise = not fresh and usual <= drift and item.axes <= 1 and item.size > 1
                if self._exceeds(gap := walk.gaps[item], math.inf if noise else limit):
                    yield Disagreement(item, gap, 0.0 if self._exact else limit)

    def _changed_between_steps(
        self, walk: OpWalk, ended: dict[str, float]
    ) -> Iterator[Disagreement]:
        for item in walk.pairing.guide.items:
            judged = item.role == WEIGHT or (item.role == BUFFER and walk.pairing.alike)
            if judged and item.name in ended and item in walk.gaps:
                usual, margin, _ = rounding_of(walk.epsilon)
                written = self._forward_level * (item.role == BUFFER)
                limit = margin * (ended[item.name] + usual + written)
                if item.role == BUFFER:  # A running mean may be a sum that cancels.
                    limit /= min(1.0, item.rms or 1.0)
                if self._exceeds(gap := walk.gaps[item], limit):
                    yield Disagreement(item, gap, 0.0 if self._exact else limit)

    def update(self, walk: OpWalk) -> Disagreement | None:
        """Compare what the update added to each weight."""
        pairing = walk.pairing
        before, theirs = pairing.guide.named(WEIGHT), pairing.other.named(WEIGHT)
        changes: list[tuple[Disagreement, float]] = []
        retuned = None
        for item in pairing.guide.items:
            if item.role != UPDATED or item not in walk.gaps:
                continue
            other = pairing.pairs[item]
            ours, its = _change(before.get(item.name), item), _change(theirs.get(other.name), other)
            gap = gap_between(ours, its, alike=pairing.alike) if ours and its else None
            if ours is None or its is None or gap is None:
                continue
            seen = max([walk.levels.get(each, 0.0) for each in item.inputs], default=1e-3)
            level = self._gradient_levels[item.name] = max(
                seen,
                self._gradient_levels.get(item.name, 0.0),
                walk.levels[before[item.name]] * (not item.facts.opaque and item.axes > 1),
            )
            # The weight is rounded as it is written, which can be much of a small update.
            stored = self._limit(walk, item) * item.rms / (max(ours.rms, its.rms) or math.inf)
            limit = stored + max(
                5 * math.sqrt(level), 100 * rounding_of(item.facts.epsilon).usual * (not level)
            )
            found = Disagreement(item, gap, limit)
            if self._exact and not walk.gaps[item].same_bits:
                return found._replace(limit=0.0)
            settings = [each for each in changed_settings(item, other) if each[0] != "optimizer"]
            retuned = retuned or (found if settings else None)
            changes.append((found, stored))
        return _in_one_optimizer(walk) or retuned or _another_update(changes)


def _in_one_optimizer(walk: OpWalk) -> Disagreement | None:
    """A weight moves in one run, and no optimizer of the other has it."""
    pairs, steps = walk.pairing.pairs, (walk.pairing.guide, walk.pairing.other)
    ours, theirs = (step.named(UPDATED) for step in steps)
    for weight in steps[0].named(WEIGHT).values() if ours and theirs else ():
        if (twin := pairs.get(weight)) is None:
            continue
        mine, its = ours.get(weight.name), theirs.get(twin.name)
        moved = _change(weight, mine) if mine else its and _change(twin, its)
        if (mine is None) != (its is None) and moved and moved.rms:
            pairs[mine or weight] = its or twin
            return Disagreement(mine or weight, Gap(1.0, 0.0, 1.0), 0.0)
    return None


def _another_update(changes: list[tuple[Disagreement, float]]) -> Disagreement | None:
    if not changes:
        return None
    for found, _ in changes:
        if found.item.axes > 1 and found.gap.size > max(ANY_WEIGHT, found.limit):
            return found
    beyond = [found for found, _ in changes if found.gap.size > found.limit]
    scaled = [
        found._replace(limit=stored)
        for found, stored in changes
        if found.gap.is_scaling and found.gap.size > max(1e-3, stored)
    ]
    return next((each[0] for each in (beyond, scaled) if 2 * len(each) > len(changes)), None)


def _change(before: Item | None, after: Item) -> Item | None:
    if before is None or [p[:3] for p in before.pieces] != [p[:3] for p in after.pieces]:
        return None
    pieces = []
    for old, new in zip(before.pieces, after.pieces, strict=True):
        change = new.projections - old.projections
        pieces.append(Piece(*new[:3], change, estimated_squares(change), new.nan))
    return Item(after.facts, after.group, after.at, pieces=pieces)


def _lost_state(walk: OpWalk) -> Disagreement | None:
    """One optimizer has a state for a weight, and the other has none yet."""
    pairing = walk.pairing
    weights = {
        i.name: pairing.pairs[i].name
        for i in pairing.guide.items
        if i in pairing.pairs and i.role == WEIGHT
    }
    ours, theirs = _states(pairing.guide), _states(pairing.other)
    for name, left in ours.items():
        right = theirs.get(weights.get(name, ""), [])
        for empty, full in ((left, right), (right, left)):
            if empty and not any(i.facts.op for i in empty) and any(i.rms for i in full):
                pairing.pairs[left[-1]] = right[-1]
                return Disagreement(left[-1], Gap(1.0, 0.0, 1.0), 0.0)
    return None


def _states(step: MergedStep) -> dict[str, list[Item]]:
    found: dict[str, list[Item]] = {}
    for item in step.items:
        if item.role == STATE and item.facts.module:
            found.setdefault(item.facts.module, []).append(item)
    return found
