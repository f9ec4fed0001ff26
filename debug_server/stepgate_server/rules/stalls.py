"""Notice when some ranks wait in a collective and no rank moves, and find who is missing.

The evidence is gathered early and kept: a timeout or a launcher may end the ranks at any moment.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from stepgate_protos.errors import StepgateError
from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

LOOK_SECONDS = 1.0
"""How long a job stands still before its stacks are asked for, and how often they then are."""
MAX_ASKED = 8
_SILENT_SECONDS, _WORKERS_PER_SILENT_SECOND = 2.0, 200


@dataclass
class Stall:
    waiting: list[int]
    absent: list[int]
    """The ranks that they wait for, the likeliest culprit first."""
    seconds: float = 0.0
    seen_at: float = 0.0
    """When `absent` was judged."""
    declared: bool = False
    """Whether it has lasted long enough to be a hang."""


@dataclass
class Sightings:
    """The ranks' stacks since the job last moved."""

    stacks: dict[int, Stacks] = field(default_factory=dict)
    changed_at: dict[int, float] = field(default_factory=dict)
    asked_at: dict[int, float] = field(default_factory=dict)
    unanswered: dict[int, asyncio.Task[None]] = field(default_factory=dict)

    def awaits(self, rank: int) -> bool:
        return rank in self.unanswered and rank not in self.changed_at


class Stalls:
    def __init__(self) -> None:
        self.stall: Stall | None = None
        self.seen = Sightings()
        self._progress = 0
        self._held_at = -math.inf

    def follow(self, job: Job, patience: float) -> bool:
        """Bring `stall` up to date, and return whether it is going on now."""
        progress = sum(map(_progress, job.workers.values()))
        if progress != self._progress:
            self._progress, self.stall, self.seen = progress, None, Sightings()
        live = job.live()
        if any(worker.stop for worker in live):
            self._held_at = time.monotonic()
        if stall := self.stall:
            waiting = [job.workers[rank] for rank in stall.waiting]
            stall.declared &= all(worker.status.collective.inside for worker in waiting)
            left = any(not w.live and w.left_at > stall.seen_at for w in job.workers.values())
            if stall.declared and left:  # The job is being ended, which changes no verdict.
                return any(worker.live for worker in waiting)
        if not any(worker.status.collective.inside for worker in live):
            return False
        silent = self._silent(job, live)
        idle = (w.status.idle_seconds + silent.get(w.rank, 0) for w in live)
        seconds = min(time.monotonic() - self._held_at, *idle)
        if seconds < min(LOOK_SECONDS, patience / 2):
            return False
        waiting = [w for w in live if w.status.collective.inside and w.rank not in silent]
        if not waiting:
            return False
        absent = _not_in_any(job, waiting)
        if not absent:
            waiting, absent = self._in_another(waiting, look_closer=seconds >= patience / 2)
        if not absent:
            return False
        suspects = [job.workers[rank] for rank in absent[:MAX_ASKED] if rank in job.workers]
        self.look_at([*suspects, waiting[0]], again=True)
        declared = bool(self.stall and self.stall.declared)
        ranks = [worker.rank for worker in waiting]
        self.stall = Stall(ranks, absent, seconds, time.monotonic(), declared)
        return True

    def look_at(self, workers: Iterable[Worker], *, again: bool = False) -> None:
        """Ask for stacks, which a later turn of the rules finds in `seen`."""
        seen, now = self.seen, time.monotonic()
        for worker in workers:
            asked_at = seen.asked_at.get(worker.rank)
            due = asked_at is None or (again and now - asked_at >= LOOK_SECONDS)
            if due and worker.live and worker.rank not in seen.unanswered:
                seen.asked_at[worker.rank] = now
                seen.unanswered[worker.rank] = asyncio.create_task(self._look(worker, seen))

    async def _look(self, worker: Worker, seen: Sightings) -> None:
        with suppress(StepgateError):
            stacks = await worker.stacks()
            if stacks != seen.stacks.get(worker.rank):
                seen.stacks[worker.rank], seen.changed_at[worker.rank] = stacks, time.monotonic()
        seen.changed_at.setdefault(worker.rank, -math.inf)
        del seen.unanswered[worker.rank]

    def _silent(self, job: Job, live: list[Worker]) -> dict[int, float]:
        """A frozen process, or one that holds Python's lock, leaves only an outdated status."""
        newest = max(worker.heard_at for worker in live)
        allowed = max(_SILENT_SECONDS, job.world_size / _WORKERS_PER_SILENT_SECOND)
        return {w.rank: newest - w.heard_at for w in live if newest - w.heard_at > allowed}

    def _in_another(
        self, inside: list[Worker], *, look_closer: bool
    ) -> tuple[list[Worker], list[int]]:
        """Split ranks that all wait into the main body, and the ranks that wait elsewhere."""
        camps = _camps(inside, lambda w: (w.status.collective.name, w.status.collective.count))
        if len(camps) == 1 and look_closer:
            self.look_at(inside)
            if all(worker.rank in self.seen.stacks for worker in inside):
                camps = _camps(inside, lambda w: str(self.seen.stacks[w.rank].training[:1]))
        if len(camps) > 1:
            self.look_at(camp[0] for camp in camps[:MAX_ASKED])
        main, *others = sorted(camps, key=self._claim_to_be_right, reverse=True)
        return main, [worker.rank for camp in reversed(others) for worker in camp]

    def _claim_to_be_right(self, camp: list[Worker]) -> tuple[int, bool, bool, int]:
        """The majority; on a tie, those who go on training, and not those who have left off."""
        status, stacks = camp[0].status, self.seen.stacks.get(camp[0].rank, Stacks())
        return (
            len(camp),
            "backward" in stacks.calling,
            "barrier" not in status.collective.name.lower(),
            status.position.step,
        )


def _progress(worker: Worker) -> int:
    status = worker.status
    return 1 + status.position.step + status.position.run + status.collective.count


def _camps(workers: list[Worker], key: Callable[[Worker], object]) -> list[list[Worker]]:
    camps: dict[object, list[Worker]] = defaultdict(list)
    for worker in sorted(workers, key=lambda worker: worker.rank):
        camps[key(worker)].append(worker)
    return list(camps.values())


def _not_in_any(job: Job, waiting: list[Worker]) -> list[int]:
    """Return the ranks that have gone, else those that are elsewhere, else those never seen."""
    ranks = {worker.rank for worker in waiting}
    furthest = max(worker.status.collective.count for worker in waiting)
    others = [worker for worker in job.workers.values() if worker.rank not in ranks]
    others.sort(key=lambda w: (w.status.collective.count, w.status.position.step, w.rank))
    # A rank that finished after entering this collective is not what it waits for.
    gone = [
        worker.rank
        for worker in others
        if not worker.live and (not worker.status.done or worker.status.collective.count < furthest)
    ]
    elsewhere = [worker.rank for worker in others if worker.live]
    return gone or elsewhere or [rank for rank in range(job.world_size) if rank not in job.workers]
