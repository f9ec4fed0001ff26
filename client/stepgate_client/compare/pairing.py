"""Line up the tensors of two steps: by name, by module and op, and by what ops were given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from stepgate_client.compare.gaps import Gap, gap_between
from stepgate_client.compare.runs import (
    BACKWARD,
    BUFFER,
    BY_NAME,
    FORWARD,
    INPUT,
    LOSS,
    OUTPUT,
    STATE,
    WEIGHT,
    Item,
    MergedStep,
)

SAME_THING = 0.3
"""Where a module's ops differ, two of one kind are paired only within this gap."""
MAX_SEARCHED = 256
"""Renamed weights and inputs are looked for by their values among at most this many."""
MAX_ALIGNED = 4096
"""The same for the ops of a module whose ops differ."""


def renamed_weights(guide: MergedStep, other: MergedStep) -> dict[str, str]:
    """Return the guide's name for each of the other's variables and modules that has another."""
    ours, theirs = guide.named(WEIGHT, BUFFER), other.named(WEIGHT, BUFFER)
    left = [item for name, item in ours.items() if name not in theirs and item.pieces]
    right = [item for name, item in theirs.items() if name not in ours and item.pieces]
    if [(i.role, i.pieces[0].shape) for i in left] == [(i.role, i.pieces[0].shape) for i in right]:
        pairs = list(zip(left, right, strict=True))
    else:
        pairs = list(_nearest(left, right, alike=False, within=SAME_THING / 10))
    names: dict[str, str] = {}
    for one, two in pairs:
        for separator in "./":
            new, old = one.name, two.name
            while new and old:
                names.setdefault(old, new)
                new, old = new.rpartition(separator)[0], old.rpartition(separator)[0]
    return names


def _nearest(
    left: Sequence[Item], right: Sequence[Item], *, alike: bool, within: float
) -> Iterator[tuple[Item, Item]]:
    free = list(right[:MAX_SEARCHED])
    for one in left[:MAX_SEARCHED]:
        gaps = ((gap_between(one, two, alike=alike), two) for two in free)
        near = [(gap.size, two) for gap, two in gaps if gap is not None and gap.size < within]
        if near:
            free.remove(found := min(near, key=lambda pair: pair[0])[1])
            yield one, found


class Pairing:
    """Maps the guide's tensors to the other run's. The guide is the run that shows more."""

    def __init__(self, guide: MergedStep, other: MergedStep, renamed: dict[str, str]) -> None:
        self.guide, self.other = guide, other
        self.pairs: dict[Item, Item] = {}
        self.taken: set[Item] = set()
        self.in_step: set[Item] = set()
        """The guide's ops whose module runs the same ops in both runs."""
        self.alike = _split_alike(guide, other)
        """Whether ranks and micro-batches can be compared one by one."""
        self._renamed = renamed
        self._pair_variables()
        self._pair_modules()
        self._pair_inputs_of_ops()
        self._pair_other_inputs()
        self._pair_backward_ops()

    def gap(self, item: Item) -> Gap | None:
        other = self.pairs.get(item)
        return None if other is None else gap_between(item, other, alike=self.alike)

    def _pair(self, one: Item, two: Item) -> None:
        if one not in self.pairs and two not in self.taken:
            self.pairs[one] = two
            self.taken.add(two)

    def _pair_variables(self) -> None:
        def key(item: Item, renamed: dict[str, str]) -> Hashable:
            facts = item.facts
            if item.role == STATE and facts.module:
                return STATE, renamed.get(facts.module, facts.module), facts.op
            return item.role, item.group if item.role == LOSS else renamed.get(item.name, item.name)

        roles = (*BY_NAME, LOSS)
        theirs = {key(item, self._renamed): item for item in self.other.items if item.role in roles}
        for item in self.guide.items:
            if item.role in roles and (two := theirs.get(key(item, {}))) is not None:
                self._pair(item, two)

    def _pair_modules(self) -> None:
        theirs = _by_module(self.other, self._renamed)
        for place, left in _by_module(self.guide, {}).items():
            right = theirs.get(place, [])
            kinds = [[(i.facts.op, i.facts.output) for i in side] for side in (left, right)]
            if kinds[0] == kinds[1]:
                self.in_step.update(left)
                for one, two in zip(left, right, strict=True):
                    self._pair(one, two)
                continue
            first, second = (each[:MAX_ALIGNED] for each in kinds)
            matcher = SequenceMatcher(None, first, second, autojunk=False)
            for i, j, count in matcher.get_matching_blocks():
                for one, two in zip(left[i : i + count], right[j : j + count], strict=True):
                    if self._are_the_same_thing(one, two):
                        self._pair(one, two)

    def _are_the_same_thing(self, one: Item, two: Item) -> bool:
        weights = (self.pairs.get(each) for each in one.inputs if each.role == WEIGHT)
        if one.role == OUTPUT or any(each in two.inputs for each in weights):
            return True
        gap = gap_between(one, two, alike=self.alike)
        return gap is not None and gap.size < SAME_THING

    def _pair_inputs_of_ops(self) -> None:
        """What two ops of one kind were given should agree, whichever ops made it."""
        for one in reversed(self.guide.items):
            two = self.pairs.get(one)
            if two is None or one.facts.op != two.facts.op or len(one.inputs) != len(two.inputs):
                continue
            for given, theirs in zip(one.inputs, two.inputs, strict=True):
                made = given.role in (INPUT, FORWARD) and theirs.role in (INPUT, FORWARD)
                if made and given not in self.pairs and not one.facts.opaque:
                    self._pair_if_comparable(given, theirs)

    def _pair_if_comparable(self, one: Item, two: Item) -> None:
        if gap_between(one, two, alike=self.alike) is not None:
            self._pair(one, two)

    def _pair_other_inputs(self) -> None:
        def unpaired() -> tuple[list[Item], list[Item]]:
            return (
                [i for i in self.guide.items if i.role == INPUT and i not in self.pairs],
                [i for i in self.other.items if i.role == INPUT and i not in self.taken],
            )

        theirs = {item.name: item for item in unpaired()[1]}
        for one in unpaired()[0]:
            if one.name in theirs:
                self._pair_if_comparable(one, theirs[one.name])
        for one, two in list(_nearest(*unpaired(), alike=self.alike, within=SAME_THING / 10)):
            self._pair(one, two)
        left, right = unpaired()
        for one, two in zip(left, right, strict=True) if len(left) == len(right) else ():
            self._pair_if_comparable(one, two)

    def _pair_backward_ops(self) -> None:
        theirs = _by_forward_op(self.other)
        for forward, left in _by_forward_op(self.guide).items():
            two = self.pairs.get(forward)
            right = theirs.get(two, []) if two and two.facts.op == forward.facts.op else []
            if [i.facts.op for i in left] == [i.facts.op for i in right]:
                for pair in zip(left, right, strict=True):
                    self._pair(*pair)


def _by_module(step: MergedStep, renamed: dict[str, str]) -> dict[Hashable, list[Item]]:
    found: dict[Hashable, list[Item]] = defaultdict(list)
    for item in step.items:
        if item.role in (FORWARD, OUTPUT):
            module = renamed.get(item.facts.module, item.facts.module)
            found[item.role, item.group, module, item.facts.call].append(item)
    return found


def _by_forward_op(step: MergedStep) -> dict[Item, list[Item]]:
    found: dict[Item, list[Item]] = defaultdict(list)
    for item in step.items:
        if item.role == BACKWARD and item.forward is not None:
            found[item.forward].append(item)
    return found


def _split_alike(one: MergedStep, two: MergedStep) -> bool:
    """It is not so if one batch's rows are dealt out in another order."""
    if (one.ranks, one.micro_batches) != (two.ranks, two.micro_batches):
        return False
    inputs = [[i for i in step.items if i.role == INPUT and i.size > 1] for step in (one, two)]
    pairs = list(zip(*inputs, strict=False))[:MAX_SEARCHED]
    if pairs and [p[:3] for p in pairs[0][0].pieces] != [p[:3] for p in pairs[0][1].pieces]:
        return False

    def agree(pair: tuple[Item, Item], *, alike: bool) -> bool:
        gap = gap_between(*pair, alike=alike)
        return gap is not None and gap.size < 1e-6

    return not pairs or any(agree(p, alike=True) or not agree(p, alike=False) for p in pairs)
