"""Ranks that pair up collectives which are not the same one.

Collectives of two kinds never pair up. The ranks wait, and that is a `hang`.
"""

import posixpath
from dataclasses import dataclass

from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.worker_pb2 import CollectiveCall
from stepgate_server.rules.collectives import Pairs, Side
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
_OF_LAYERS = (
    "Under FSDP every rank must call the same modules in the same order. Call a module that a "
    "batch does not need on a dummy input, and multiply its result by 0."
)
_OF_TENSORS = (
    "Give the collective a tensor of the same size and dtype, and the same root, on every rank."
)
_OF_PATHS = (
    "Have every rank make the same reductions in the same order. If these two are meant to meet, "
    "give --ignore collective_mismatch."
)


@dataclass
class _Mismatch:
    where: tuple[int, int]
    first: Side
    others: dict[int, Side]
    is_certain: bool


@rule(KIND)
class Mismatches:
    """Only a group's first counts: all later pairs may be out of step."""

    def __init__(self) -> None:
        self._pairs = Pairs()
        self._found: dict[bool, _Mismatch] = {}
        self._parted: dict[int, int] = {}
        """By group, the place at which its ranks began collectives of two kinds."""

    def __call__(self, facts: Facts) -> list[Finding]:
        for where, first, other in self._pairs.differing(facts.job):
            a, b = first.call, other.call
            if where[1] >= self._parted.get(where[0], where[1] + 1):
                continue
            certain = a.payload != b.payload or bool(a.layer and b.layer and a.layer != b.layer)
            if a.kind != b.kind:
                self._parted[where[0]] = where[1]
            elif certain or _are_unlike(a, b):
                known = self._found.setdefault(certain, _Mismatch(where, first, {}, certain))
                if known.where == where:
                    known.others[other.rank] = other
        earliest = sorted(self._found.values(), key=lambda each: not each.is_certain)[:1]
        return [_describe(each, facts) for each in earliest]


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


def _describe(mismatch: _Mismatch, facts: Facts) -> Finding:
    first, others = mismatch.first, list(mismatch.others.values())
    odd: Side | None = None
    if first.is_usual != others[0].is_usual:
        odd = others[0] if first.is_usual else first
    elif facts.job.world_size > 2 and len(others) == facts.job.world_size - 1:
        odd = first if len({each.call.id for each in others}) == 1 else None
    shown = odd or min(first, others[0], key=lambda side: side.rank)
    peer = first if shown is not first else others[0]
    finding = Finding(kind=KIND.name, step=min(first.step, others[0].step), subject=first.call.kind)
    finding.message = (
        f"Rank {shown.rank}'s {_words(shown.call)} meets rank {peer.rank}'s {_words(peer.call)}."
    )
    if odd is not None and (odd is first or len(others) == 1):
        finding.rank = odd.rank
    if len(others) > 1:
        finding.consequences.append(f"{name_ranks(mismatch.others)} differ from rank {first.rank}")
    for side in (shown, peer):
        finding.stacks.add(ranks=[side.rank], calling=side.call.kind, frames=side.call.frames)
    if shown.call.frames:
        finding.location.CopyFrom(shown.call.frames[0])
    of_layers = shown.call.layer != peer.call.layer
    finding.fix = _OF_LAYERS if of_layers else _OF_TENSORS if mismatch.is_certain else _OF_PATHS
    if not mismatch.is_certain:
        finding.warning = True
        finding.message += " They are reached by different paths, so they may reduce unlike things."
    return finding


def _words(call: CollectiveCall) -> str:
    lines = ", from ".join(f"line {at.line}" for at in call.frames[:2])
    return (
        call.kind
        + f" of {call.payload}" * bool(call.payload)
        + f" for {call.layer}" * bool(call.layer)
        + f" ({lines})" * bool(lines)
    )
