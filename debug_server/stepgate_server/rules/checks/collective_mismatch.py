"""Ranks that pair up collectives which are not the same one.

Collectives of two kinds never pair up. The ranks wait, and that is a `hang`.
"""

import posixpath
from dataclasses import dataclass

from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding, Location
from stepgate_protos.v1.worker_pb2 import CollectiveCall
from stepgate_server.rules.collectives import MAX_CALLS, Pairs, Side, latest
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule

KIND = Kind(
    "collective_mismatch",
    Severity.HARMFUL,
    "ranks pair up collectives that are not the same one",
    blames="the odd one out, or the one that left the usual order",
    order=5,
    explains=lambda job, cause, effect: True,
)
SOON_AFTER = 8
"""Ranks that begin different kinds within this many collectives were put out of step by it."""
_OF_LAYERS = (
    "Under FSDP every rank must call the same modules in the same order. Call a module that a "
    "batch does not need on a dummy input, and multiply its result by 0."
)
_OF_TENSORS = (
    "Give the collective a tensor of the same size and dtype, and the same root, on every rank."
)
_SAME_ORDER = "Have every rank make the same reductions in the same order."
_OF_PATHS = f"{_SAME_ORDER} If these two are meant to meet, give --ignore collective_mismatch."


@dataclass
class _Mismatch:
    where: tuple[int, int]
    first: Side
    others: dict[int, Side]
    is_certain: bool
    is_seconded: bool = False
    """Whether another rank sides with `first`."""


@rule(KIND)
class Mismatches:
    """A job gets one, the earliest of the first group to have any: later pairs are out of step."""

    def __init__(self) -> None:
        self._pairs = Pairs()
        self._found: dict[bool, _Mismatch] = {}
        self._parted: dict[int, int] = {}
        """By group, the place at which its ranks began collectives of two kinds."""
        self._other_lines: dict[tuple[int, int], bool] = {}
        """Where a call differs from the first one only in its path, and whether harmlessly so."""

    def __call__(self, facts: Facts) -> list[Finding]:
        for where, first, other in self._pairs.differing(facts.job):
            a, b = first.call, other.call
            if where[1] >= self._parted.get(where[0], where[1] + 1):
                continue
            certain = a.payload != b.payload or bool(a.layer and b.layer and a.layer != b.layer)
            if a.kind != b.kind:
                self._parted[where[0]] = where[1]
                continue
            harmless = not certain and not _are_unlike(a, b)
            if not certain:
                self._other_lines[where] = harmless or self._other_lines.get(where, False)
            if not harmless:
                self._note(_Mismatch(where, first, {other.rank: other}, certain))
        for each in self._found.values():
            each.is_seconded |= self._is_seconded(each)
        self._other_lines = latest(self._other_lines, MAX_CALLS)
        shown = self._found.get(True) or self._found.get(False)
        if shown is None:
            return []
        group, place = shown.where
        parted = place < self._parted.get(group, 0) <= place + SOON_AFTER
        return [_describe(shown, parted=parted)]

    def _note(self, new: _Mismatch) -> None:
        known = self._found.setdefault(new.is_certain, new)
        if known.where == new.where:
            known.others.update(new.others)
        elif known.where[0] == new.where[0] and new.where < known.where:
            self._found[new.is_certain] = new

    def _is_seconded(self, mismatch: _Mismatch) -> bool:
        harmless = self._other_lines.get(mismatch.where)
        alike = harmless is not None and (harmless or mismatch.is_certain)
        return alike or self._pairs.is_seconded(mismatch.where)


def _are_unlike(one: CollectiveCall, other: CollectiveCall) -> bool:
    """Two reductions are meant to meet if their paths part in the arms of one choice."""
    if not (one.own_reduction and other.own_reduction):
        return False
    paths = (list(zip(each.frames, each.branches, strict=False))[::-1] for each in (one, other))
    for (a, arms), (b, other_arms) in zip(*paths, strict=False):
        if posixpath.basename(a.file) != posixpath.basename(b.file) or a.function != b.function:
            return False  # The ranks run different programs.
        if a.line != b.line:
            mine, theirs = (
                dict(each.partition(":")[::2] for each in text.split())
                for text in (arms, other_arms)
            )
            return all(theirs.get(choice, arm) == arm for choice, arm in mine.items())
    return False


def _odd_one(mismatch: _Mismatch) -> Side | None:
    """Return the rank that is alone against all others, or of two, the one whose call is new."""
    first, (other, *rest) = mismatch.first, mismatch.others.values()
    if mismatch.is_seconded:
        return None if rest else other
    if rest:
        calls = (each.call for each in (other, *rest))
        forms = {(call.payload, call.layer) if mismatch.is_certain else call.id for call in calls}
        return first if len(forms) == 1 else None
    if first.is_usual == other.is_usual:
        return None
    return other if first.is_usual else first


def _describe(mismatch: _Mismatch, *, parted: bool) -> Finding:
    first, others, odd = mismatch.first, list(mismatch.others.values()), _odd_one(mismatch)
    shown = odd or min(first, others[0], key=lambda side: (side.is_usual, side.rank))
    peer = first if shown is not first else others[0]
    finding = Finding(kind=KIND.name, step=min(first.step, others[0].step), subject=first.call.kind)
    finding.message = (
        f"Rank {shown.rank}'s {_words(shown.call)} meets rank {peer.rank}'s {_words(peer.call)}."
    )
    if odd is not None:
        finding.rank = odd.rank
    if len(others) > 1:
        finding.consequences.append(f"{name_ranks(mismatch.others)} differ from rank {first.rank}")
    for side in (shown, peer):
        finding.stacks.add(ranks=[side.rank], calling=side.call.kind, frames=side.call.frames)
    if shown.call.frames:
        finding.location.CopyFrom(_first_difference(shown.call, peer.call))
    of_layers = shown.call.layer != peer.call.layer
    finding.fix = _OF_LAYERS if of_layers else _OF_TENSORS if mismatch.is_certain else _OF_PATHS
    if parted and not mismatch.is_certain:
        finding.message += " From there on the ranks are out of step."
        finding.fix = _SAME_ORDER
    elif not mismatch.is_certain:
        finding.warning = True
        finding.message += " They are reached by different paths, so they may reduce unlike things."
    return finding


def _first_difference(own: CollectiveCall, other: CollectiveCall) -> Location:
    """Two calls of one helper differ only in where the helper is called from."""
    pairs = zip(own.frames, other.frames, strict=False)
    return next((a for a, b in pairs if (a.file, a.line) != (b.file, b.line)), own.frames[0])


def _words(call: CollectiveCall) -> str:
    lines = ", from ".join(f"line {at.line}" for at in call.frames[:2])
    return (
        call.kind
        + f" of {call.payload}" * bool(call.payload)
        + f" for {call.layer}" * bool(call.layer)
        + f" ({lines})" * bool(lines)
    )
