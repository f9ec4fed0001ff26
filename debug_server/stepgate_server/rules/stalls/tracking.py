"""Notice when no rank moves, and find for whom those in a collective are waiting.

The evidence is gathered early and kept: a timeout or a launcher may end the ranks at any moment.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.rules.stalls.stacks import SAMPLE_SECONDS, StackSamples

MAX_ASKED, MAX_SURVEYED = 8, 256
"""How many ranks are asked for their stacks again and again, and how many once."""
_SAMPLES_PER_HANG_TIME = 10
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
    apart: Sequence[list[int]] = ()
    """The ranks at each place, if they wait in several and nothing tells which is wrong."""


class Stalls:
    def __init__(self) -> None:
        self.stall: Stall | None = None
        self.seen = StackSamples()
        self._progress = 0
        self._held_at = -math.inf
        self._earlier_signals = 0
        """How many signals the ranks had handled when the stall was first noticed."""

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
        if seconds < (min(SAMPLE_SECONDS, hang_seconds / 2) if waiting else hang_seconds / 2):
            return False
        absent = _awaited(job, waiting) if waiting else sorted(worker.rank for worker in live)
        apart: list[list[int]] = []
        if not absent:
            groups = self._by_place(waiting, by_line=seconds >= hang_seconds / 2)
            waiting, absent, apart = self._split(groups)
        waiting.sort(key=lambda w: (not any(_needs(w, rank) for rank in absent[:1]), w.rank))
        suspects = [job.workers[rank] for rank in absent[:MAX_ASKED] if rank in job.workers]
        every = max(SAMPLE_SECONDS, min(seconds, hang_seconds) / _SAMPLES_PER_HANG_TIME)
        self.seen.look_at([*suspects, *waiting[:1]], every=every)
        if seconds >= hang_seconds / 2:
            self.seen.look_at(live[:MAX_SURVEYED])
        ranks = [worker.rank for worker in waiting]
        declared = bool(self.stall and self.stall.declared and self.stall.waiting == ranks)
        if self.stall is None:
            self._earlier_signals = _signals(job)
        now = time.monotonic()
        self.stall = Stall(ranks, absent, seconds, now, declared, silent=silent, apart=apart)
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
            elif self._was_only_slow(job, stall, worker):
                self.stall = None
                return False
        return stall.declared and bool(left)

    def _was_only_slow(self, job: Job, stall: Stall, worker: Worker) -> bool:
        """Whether a rank that has left did so in good order, and so ended the stall."""
        if not worker.status.done or worker.status.interrupted or job.aborted:
            return False
        if not stall.declared:
            return not stall.waiting or worker.rank in stall.waiting
        return not stall.waiting and _signals(job) <= self._earlier_signals

    def _silent(self, job: Job, live: list[Worker]) -> dict[int, float]:
        """A frozen process, or one that holds Python's lock, leaves only an outdated status."""
        newest = max(worker.heard_at for worker in live)
        if all(w.hello.monitored for w in live) and time.monotonic() - newest > _ALL_SILENT_SECONDS:
            newest = time.monotonic()
        allowed = max(_SILENT_SECONDS, job.world_size / _WORKERS_PER_SILENT_SECOND)
        return {w.rank: newest - w.heard_at for w in live if newest - w.heard_at > allowed}

    def _by_place(self, inside: list[Worker], *, by_line: bool) -> list[list[Worker]]:
        """Group ranks that all wait by their collective, or if that is one, by their line."""
        groups = _grouped(inside, _collective_of)
        if len(groups) == 1 and by_line:
            self.seen.look_at(inside)
            if all(worker.rank in self.seen.stacks for worker in inside):
                groups = _grouped(inside, lambda w: str(self.seen.stacks[w.rank].training[:1]))
        if len(groups) > 1:
            self.seen.look_at(ranks_alike[0] for ranks_alike in groups[:MAX_ASKED])
        return groups

    def _split(self, groups: list[list[Worker]]) -> tuple[list[Worker], list[int], list[list[int]]]:
        """Return a stall's `waiting`, `absent` and `apart`."""
        inside = [worker for ranks_alike in groups for worker in ranks_alike]
        claims = {each[0].rank: self._claim_to_be_right(each, len(inside)) for each in groups}
        main, *others = sorted(groups, key=lambda each: claims[each[0].rank], reverse=True)
        absent = [w.rank for each in reversed(others) for w in each if _needs(main[0], w.rank)]
        rivals = (each for each in others if claims[each[0].rank] == claims[main[0].rank])
        if any(_needs(main[0], worker.rank) for each in rivals for worker in each):
            return inside, [], [[worker.rank for worker in each] for each in groups]
        return main, absent, []

    def _claim_to_be_right(self, ranks_alike: list[Worker], waiting: int) -> tuple[int, ...]:
        """The majority; then those who go on training; then those who wait for more ranks."""
        status, stacks = ranks_alike[0].status, self.seen.stacks.get(ranks_alike[0].rank, Stacks())
        return (
            len(ranks_alike),
            "backward" in stacks.calling,
            "barrier" not in status.collective.name.lower(),
            status.position.step,
            min(len(status.collective.ranks) or waiting, waiting),
        )


def _progress(worker: Worker) -> int:
    status = worker.status
    return 1 + status.moves + status.position.step + status.position.run + status.collective.count


def _signals(job: Job) -> int:
    return sum(worker.status.signals for worker in job.workers.values())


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
