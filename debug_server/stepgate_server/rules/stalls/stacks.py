"""The ranks' stacks during a stall, and the signs of work that come with them."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable

from stepgate_protos.v1.finding_pb2 import RankStack
from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.worker import Worker

SAMPLE_SECONDS = 1.0
"""How long a job stands still before its stacks are asked for, and how often they then are."""
MAX_KEPT_STACKS, MAX_KEPT_FRAMES = 8, 12
_BUSY_CORES, _WRITTEN_BYTES_A_SECOND = 0.2, 2**16


class StackSamples:
    """What has been seen since the job last moved."""

    def __init__(self) -> None:
        self.stacks: dict[int, Stacks] = {}
        self.changed_at: dict[int, float] = defaultdict(lambda: -math.inf)
        self._computed_at: dict[int, float] = defaultdict(lambda: -math.inf)
        self._wrote_at: dict[int, float] = defaultdict(lambda: -math.inf)
        self._answered_at: dict[int, float] = {}
        self._compared: set[int] = set()
        """The ranks that have answered twice, or failed to answer."""
        self._unanswered: dict[int, Worker] = {}
        self._requests: list[Worker] = []

    def awaits(self, rank: int) -> bool:
        """Whether a rank's first two answers, which it takes to see work, are still to come."""
        if rank in self._compared:
            return False
        age = time.monotonic() - self._answered_at.get(rank, -math.inf)
        return rank in self._unanswered or age < 2 * SAMPLE_SECONDS

    def computes(self, rank: int, seconds: float) -> bool:
        """Whether it used the processor within that long of its last answer."""
        return self._answered_at.get(rank, 0) - self._computed_at[rank] < seconds

    def writes(self, rank: int, seconds: float) -> bool:
        return self._answered_at.get(rank, 0) - self._wrote_at[rank] < seconds

    def look_at(self, workers: Iterable[Worker], *, every: float = math.inf) -> None:
        """Note that these ranks' stacks are wanted. A later turn of the rules finds them here."""
        now = time.monotonic()
        for worker in workers:
            # From the answer, or a slow one would leave no time for work before the next.
            last = self._answered_at.get(worker.rank)
            due = last is None or now - last >= every
            if due and worker.live and worker.rank not in self._unanswered:
                self._unanswered[worker.rank] = worker
                self._requests.append(worker)

    def take_requests(self) -> list[Worker]:
        requests, self._requests = self._requests, []
        return requests

    def take_answers(self) -> None:
        for rank, worker in list(self._unanswered.items()):
            if answer := worker.stack_answer:
                if answer.stacks is not None:
                    self._note(rank, answer.stacks, answer.at)
                if answer.stacks is None or rank in self._answered_at:
                    self._compared.add(rank)
                self._answered_at[rank] = answer.at
                del self._unanswered[rank]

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

    def _note(self, rank: int, new: Stacks, at: float) -> None:
        old, self.stacks[rank] = self.stacks.get(rank), new
        if old is None or _place(new) != _place(old):
            self.changed_at[rank] = at
        if old is not None:
            seconds = at - self._answered_at[rank]
            if new.cpu_seconds - old.cpu_seconds > _BUSY_CORES * seconds:
                self._computed_at[rank] = at
            if new.written_bytes - old.written_bytes > _WRITTEN_BYTES_A_SECOND * seconds:
                self._wrote_at[rank] = at


def _place(stacks: Stacks) -> tuple[object, ...]:
    return list(stacks.training), stacks.calling, stacks.loader
