"""Pair up the collectives that the ranks of each group have begun."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.worker_pb2 import CollectiveCall, CollectiveRun
from stepgate_server.core.job import Job

MAX_PLACES = 2**16
"""Of all groups together, the latest this many collectives can still be paired."""
MAX_CALLS = 8192
MAX_GROUPS = 4096
_FEWEST_PLACES, _CONFIRMED_RUNS = 256, 64
_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class Side(NamedTuple):
    """One rank's call."""

    rank: int
    step: int
    call: CollectiveCall
    is_usual: bool
    """Whether the group agreed on this call at an earlier place, just after the same one."""


@dataclass
class _GroupLog:
    first: dict[int, tuple[int, int, int, int]] = field(default_factory=dict)
    """By place: the id, the count of unseen ones, the rank and the step of the first to report."""
    confirmed: dict[int, list[int]] = field(default_factory=dict)
    """Whole runs that two ranks agree on, by their first place. Most ranks send the very same."""
    agreed: dict[tuple[int, int], int] = field(default_factory=dict)
    """Where ranks first agreed on each call, by the one before it and itself."""
    seconded: dict[int, None] = field(default_factory=dict)
    """The places at which another rank has made the same call as the first to report."""


class Pairs:
    """Takes each log from its worker's history once."""

    def __init__(self) -> None:
        self._calls: dict[int, CollectiveCall] = {}
        self._groups: dict[int, _GroupLog] = {}

    def differing(self, job: Job) -> Iterator[tuple[tuple[int, int], Side, Side]]:
        """Yield the group and the place of each new pair whose calls differ, and both calls."""
        runs = []
        for worker in job.workers.values():
            while worker.history.collectives:
                log = worker.history.collectives.popleft()
                self._calls.update((call.id, copy_of(call)) for call in log.calls)
                runs += [(worker.rank, run) for run in log.runs]
        for rank, run in sorted(runs, key=lambda each: each[1].first):
            if run.group in self._groups or len(self._groups) < MAX_GROUPS:
                yield from self._compare(self._groups.setdefault(run.group, _GroupLog()), rank, run)
        self._calls = latest(self._calls, MAX_CALLS)

    def is_seconded(self, where: tuple[int, int]) -> bool:
        """Whether the first rank to report at a group's place is not alone with its call."""
        return where[1] in self._groups[where[0]].seconded

    def _compare(
        self, log: _GroupLog, rank: int, run: CollectiveRun
    ) -> Iterator[tuple[tuple[int, int], Side, Side]]:
        calls, unseen, step = run.calls[:], run.unseen, run.step
        if log.confirmed.get(run.first) == calls:
            return
        matched = 0
        for place, call in enumerate(calls, run.first):
            other, other_unseen, other_rank, other_step = log.first.setdefault(
                place, (call, unseen, rank, step)
            )
            if other_rank == rank or other_unseen != unseen:
                continue
            before = log.first.get(place - 1, (0,))[0]
            if other == call:
                matched += 1
                log.seconded[place] = None
                if len(log.agreed) < MAX_CALLS:
                    log.agreed.setdefault((before, call), place)
            elif call in self._calls and other in self._calls:
                sides = (other_rank, other_step, other), (rank, step, call)
                one, two = (
                    Side(r, s, self._calls[c], log.agreed.get((before, c), place) < place)
                    for r, s, c in sides
                )
                yield (run.group, place), one, two
        if matched == len(calls):
            log.confirmed[run.first] = calls
            log.confirmed = latest(log.confirmed, _CONFIRMED_RUNS)
        places = max(_FEWEST_PLACES, MAX_PLACES // len(self._groups))
        log.first, log.seconded = latest(log.first, places), latest(log.seconded, places)


def latest(items: dict[_Key, _Item], count: int) -> dict[_Key, _Item]:
    """Return the items, or if they are over `count`, the latest half of that."""
    return dict(list(items.items())[-count // 2 :]) if len(items) > count else items
