"""The ranks' stacks during a stall, and the signs of work that come with them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from stepgate_common.errors import StepgateError
from stepgate_protos.v1.finding_pb2 import RankStack
from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.worker import Worker

LOOK_SECONDS = 1.0
"""How long a job stands still before its stacks are asked for, and how often they then are."""
MAX_KEPT_STACKS, MAX_KEPT_FRAMES = 8, 12
_BUSY_CORES, _WRITTEN_BYTES_A_SECOND = 0.2, 2**16


class Sightings:
    """What has been seen since the job last moved."""

    def __init__(self) -> None:
        self.stacks: dict[int, Stacks] = {}
        self.changed_at: dict[int, float] = defaultdict(lambda: -math.inf)
        self._computed_at: dict[int, float] = defaultdict(lambda: -math.inf)
        self._wrote_at: dict[int, float] = defaultdict(lambda: -math.inf)
        self._asked_at: dict[int, float] = {}
        self._answered_at: dict[int, float] = {}
        self._unanswered: dict[int, asyncio.Task[None]] = {}

    def awaits(self, rank: int) -> bool:
        """Whether the first question to a rank is still open."""
        return rank in self._unanswered and rank not in self._answered_at

    def computes(self, rank: int, seconds: float) -> bool:
        """Whether it used the processor within that long of our last look at it."""
        return self._answered_at.get(rank, 0) - self._computed_at[rank] < seconds

    def writes(self, rank: int, seconds: float) -> bool:
        return self._answered_at.get(rank, 0) - self._wrote_at[rank] < seconds

    def look_at(self, workers: Iterable[Worker], *, every: float = math.inf) -> None:
        """Ask for stacks, which a later turn of the rules finds here."""
        now = time.monotonic()
        for worker in workers:
            asked_at = self._asked_at.get(worker.rank)
            due = asked_at is None or now - asked_at >= every
            if due and worker.live and worker.rank not in self._unanswered:
                self._asked_at[worker.rank] = now
                self._unanswered[worker.rank] = asyncio.create_task(self._look(worker))

    def grouped(self, first: Iterable[int]) -> list[RankStack]:
        """Return each distinct stack once, beginning with those of some ranks."""
        found: dict[bytes, RankStack] = {}
        for rank in dict.fromkeys([*first, *sorted(self.stacks)]):
            if (seen := self.stacks.get(rank)) is not None:
                own = RankStack(calling=seen.calling, frames=seen.training[:MAX_KEPT_FRAMES])
                for stack in [seen.loader] * seen.HasField("loader") + [own]:
                    if (key := stack.SerializeToString()) not in found:
                        found[key] = RankStack.FromString(key)
                    found[key].ranks.append(rank)
        return list(found.values())[:MAX_KEPT_STACKS]

    async def _look(self, worker: Worker) -> None:
        rank = worker.rank
        with suppress(StepgateError):
            new, old = await worker.stacks(work=True), self.stacks.get(rank)
            now, self.stacks[rank] = time.monotonic(), new
            if old is None or _place(new) != _place(old):
                self.changed_at[rank] = now
            if old is not None:
                seconds = max(now - self._answered_at[rank], LOOK_SECONDS / 2)
                if new.cpu_seconds - old.cpu_seconds > _BUSY_CORES * seconds:
                    self._computed_at[rank] = now
                if new.written_bytes - old.written_bytes > _WRITTEN_BYTES_A_SECOND * seconds:
                    self._wrote_at[rank] = now
        self._answered_at[rank] = time.monotonic()
        del self._unanswered[rank]


def _place(stacks: Stacks) -> tuple[object, ...]:
    return list(stacks.training), stacks.calling, stacks.loader
