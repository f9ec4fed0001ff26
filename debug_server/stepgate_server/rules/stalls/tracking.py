"""Notice when no rank moves, and find for whom those in a collective are waiting.

The evidence is gathered early and kept: a timeout or a launcher may end the ranks at any moment.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.rules.stalls.stacks import LOOK_SECONDS, StackSamples

MAX_ASKED, MAX_SURVEYED = 8, 256
"""How many ranks are asked for their stacks again and again, and how many once."""
_LOOKS_PER_HANG_TIME = 10
_SILENT_SECONDS, _WORKERS_PER_SILENT_SECOND = 2.0, 200
_ALL_SILENT_SECONDS = 10.0
_NEAR_TIMEOUT = 0.8


@dataclass
class Stall:
    waiting: list[int]
    """The ranks in a collective, one that needs the likeliest culprit first."""
    absent: list[int]
    """The ranks that they wait for, the likeliest culprit first. With none waiting, all ranks."""
    seconds: float = 0.0
    seen_at: float = 0.0
    """When `absent` was judged."""
    declared: bool = False
    """Whether it has lasted long enough to be a hang."""
    excuse: str = ""
    """If it has lasted that long and is no hang yet, what the absent rank may be doing."""
    silent: Collection[int] = ()
    """The ranks that are alive and say nothing. Their last status is out of date."""


class Stalls:
    def __init__(self) -> None:
        self.stall: Stall | None = None
        self.seen = StackSamples()
        self._progress = 0
        self._held_at = -math.inf

    def follow(self, job: Job, hang_seconds: float) -> bool:
        """Bring `stall` up to date, and return whether it is going on now."""
        progress = sum(map(_progress, job.workers.values()))
        if progress != self._progress:
            self._progress, self.stall, self.seen = progress, None, StackSamples()
        live = job.live()
        if any(worker.stop for worker in live):
            self._held_at = time.monotonic()
        if (stall := self.stall) and self._is_settled(job, stall):
            return any(job.workers[rank].live for rank in stall.waiting or stall.absent)
        if not live:
            return False
        silent = self._silent(job, live)
        idle = (w.status.idle_seconds + silent.get(w.rank, 0) for w in live)
        seconds = min(time.monotonic() - self._held_at, *idle)
        waiting = [w for w in live if w.status.collective.inside and w.rank not in silent]
        if seconds < (min(LOOK_SECONDS, hang_seconds / 2) if waiting else hang_seconds / 2):
            return False
        absent = _awaited(job, waiting) if waiting else sorted(worker.rank for worker in live)
        if not absent:
            waiting, absent = self._in_another(waiting, look_closer=seconds >= hang_seconds / 2)
        waiting.sort(key=lambda w: (not any(_needs(w, rank) for rank in absent[:1]), w.rank))
        suspects = [job.workers[rank] for rank in absent[:MAX_ASKED] if rank in job.workers]
        every = max(LOOK_SECONDS, min(seconds, hang_seconds) / _LOOKS_PER_HANG_TIME)
        self.seen.look_at([*suspects, *waiting[:1]], every=every)
        if seconds >= hang_seconds / 2:
            self.seen.look_at(live[:MAX_SURVEYED])
        ranks = [worker.rank for worker in waiting]
        declared = bool(self.stall and self.stall.declared and self.stall.waiting == ranks)
        self.stall = Stall(ranks, absent, seconds, time.monotonic(), declared, silent=silent)
        return True

    def _is_settled(self, job: Job, stall: Stall) -> bool:
        """Whether a hung job is being ended, which changes no verdict."""
        waiting = [job.workers[rank] for rank in stall.waiting]
        stall.declared &= all(worker.status.collective.inside for worker in waiting)
        left = [w for w in job.workers.values() if not w.live and w.left_at > stall.seen_at]
        for worker in left:
            status = worker.status
            if worker.lost and worker in waiting and status.timeout_seconds:  # NCCL aborts it.
                stall.declared |= stall.seconds >= _NEAR_TIMEOUT * status.timeout_seconds
            elif status.done and not (waiting or _was_ended(worker) or job.aborted):
                self.stall = None  # It was only slow.
                return False
        return stall.declared and bool(left)

    def _silent(self, job: Job, live: list[Worker]) -> dict[int, float]:
        """A frozen process, or one that holds Python's lock, leaves only an outdated status."""
        newest = max(worker.heard_at for worker in live)
        if all(w.hello.monitored for w in live) and time.monotonic() - newest > _ALL_SILENT_SECONDS:
            newest = time.monotonic()
        allowed = max(_SILENT_SECONDS, job.world_size / _WORKERS_PER_SILENT_SECOND)
        return {w.rank: newest - w.heard_at for w in live if newest - w.heard_at > allowed}

    def _in_another(
        self, inside: list[Worker], *, look_closer: bool
    ) -> tuple[list[Worker], list[int]]:
        """Split ranks that all wait into the main body, and the ranks that wait elsewhere."""
        groups = _grouped(inside, _collective_of)
        if len(groups) == 1 and look_closer:
            self.seen.look_at(inside)
            if all(worker.rank in self.seen.stacks for worker in inside):
                groups = _grouped(inside, lambda w: str(self.seen.stacks[w.rank].training[:1]))
        if len(groups) > 1:
            self.seen.look_at(ranks_alike[0] for ranks_alike in groups[:MAX_ASKED])
        main, *others = sorted(groups, key=self._claim_to_be_right, reverse=True)
        absent = [worker.rank for ranks_alike in reversed(others) for worker in ranks_alike]
        return main, [rank for rank in absent if _needs(main[0], rank)]

    def _claim_to_be_right(self, ranks_alike: list[Worker]) -> tuple[int, bool, bool, int]:
        """The majority; on a tie, those who go on training, and not those who have left off."""
        status, stacks = ranks_alike[0].status, self.seen.stacks.get(ranks_alike[0].rank, Stacks())
        return (
            len(ranks_alike),
            "backward" in stacks.calling,
            "barrier" not in status.collective.name.lower(),
            status.position.step,
        )


def _progress(worker: Worker) -> int:
    status = worker.status
    return 1 + status.moves + status.position.step + status.position.run + status.collective.count


def _was_ended(worker: Worker) -> bool:
    return worker.status.interrupted or bool(worker.status.signals)


def _needs(worker: Worker, rank: int) -> bool:
    peers = worker.status.collective.ranks
    return not peers or rank in peers


def _collective_of(worker: Worker) -> tuple[object, ...]:
    status = worker.status
    places = [(g.name, g.completed) for g in status.groups if g.completed < g.issued]
    own = status.collective.count if not places else places[0]
    return status.collective.name, tuple(status.collective.ranks), own


def _grouped(workers: list[Worker], key: Callable[[Worker], object]) -> list[list[Worker]]:
    groups: dict[object, list[Worker]] = defaultdict(list)
    for worker in sorted(workers, key=lambda worker: worker.rank):
        groups[key(worker)].append(worker)
    return list(groups.values())


def _awaited(job: Job, waiting: list[Worker]) -> list[int]:
    """Return the ranks that are needed and wait for nobody themselves.

    They are those that have gone, else those that are elsewhere, else those never seen.
    """
    needs = [worker.status.collective.ranks for worker in waiting]
    needed = set().union(*needs) if all(needs) else set(range(job.world_size))
    needed -= {worker.rank for worker in waiting}
    furthest = max(worker.status.collective.count for worker in waiting)
    groups = {g.name for w in waiting for g in w.status.groups if g.completed < g.issued}

    def how_far(worker: Worker) -> tuple[int, ...]:
        status = worker.status
        issued = sum(group.issued for group in status.groups if group.name in groups)
        return status.collective.count, issued, status.position.step, worker.rank

    others = sorted((job.workers[rank] for rank in needed & job.workers.keys()), key=how_far)
    finished = [w for w in others if w.status.done and not w.status.switched_off]
    # A rank that finished after entering this collective is not what it waits for.
    early = [w for w in finished if w.status.collective.count < furthest]
    gone = [w for w in others if w.lost or w in early]
    elsewhere = [worker for worker in others if worker.live]
    unseen = sorted(needed - {w.rank for w in others if not w.status.switched_off})
    return [w.rank for w in gone or elsewhere] or unseen or [w.rank for w in finished]
