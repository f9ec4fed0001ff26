"""Ranks that wait in a collective which another rank never joins."""

import math
import posixpath
import time

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.job import Job
from stepgate_server.rules.exception import Errors
from stepgate_server.rules.reports import agree, name_ranks, sentence
from stepgate_server.rules.stalls import MAX_ASKED, Sightings, Stall, Stalls

HANG_SECONDS = 60.0
AFTER_A_CRASH_SECONDS = 3.0
# A rank outside any collective may be writing a checkpoint, so it gets more than the usual time.
STANDING_STILL, STILL_WORKING = 2, 4
LONGEST_STEPS = 2
"""A stall is no hang until it has lasted this many times the longest step that ended well."""

_SAME_COLLECTIVES = (
    "Every rank must enter the same collectives in the same order. Give all ranks the same number "
    "of batches, and keep collectives out of branches that depend on the rank or on its data."
)
_ELSEWHERE = (
    "See what that line waits for: `stacks --rank {rank} --locals 0`. If the work is only slow, "
    "raise --hang-after."
)
_LEFT_EARLY = (
    "Give all ranks the same number of batches, and make them decide together when to stop."
)
_NEVER_CAME = "Read that rank's output: it is stuck, or has failed, before its first run."


def watch(job: Job, stalls: Stalls, errors: Errors, patience: float) -> None:
    """Set `job.hung`, and declare the stall a hang once it has lasted too long."""
    if errors.of_peers:
        # The evidence stays as it was. Whoever is left may be the rank that they waited for.
        left = [worker for worker in job.live() if worker.rank not in errors.ranks]
        left.sort(key=lambda worker: worker.status.collective.inside)
        stalls.look_at(left[:MAX_ASKED])
        held = any(worker.stop for worker in job.live())
        idle = min((worker.status.idle_seconds for worker in job.live()), default=0)
        job.hung = not held and idle >= patience
    elif stalls.follow(job, patience) and (stall := stalls.stall):
        stall.declared = stall.declared or _is_overdue(job, stall, stalls, errors, patience)
        job.hung = stall.declared and not any(worker.stop for worker in job.live())
    else:
        job.hung = False


def _is_overdue(job: Job, stall: Stall, stalls: Stalls, errors: Errors, patience: float) -> bool:
    rank = stall.absent[0]
    worker = job.workers.get(rank)
    if worker is None:
        return stall.seconds >= STILL_WORKING * patience
    if not worker.live:
        crashed = rank in errors.ranks
        return stall.seconds >= (min(patience, AFTER_A_CRASH_SECONDS) if crashed else patience)
    if stall.seconds < patience or stalls.seen.awaits(rank):
        return False
    # The first step holds the start-up, which says nothing of later ones.
    if stall.seconds < LONGEST_STEPS * max(worker.history.seconds[1:], default=0):
        return False
    if worker.status.collective.inside:
        return True
    settled = time.monotonic() - stalls.seen.changed_at.get(rank, -math.inf) >= patience
    starting = not worker.status.position.step
    return stall.seconds >= patience * (
        STANDING_STILL if settled and not starting else STILL_WORKING
    )


def behind_errors(job: Job, errors: Errors) -> Stall | None:
    """Find whom the ranks with broken collectives waited for, where no stall was seen first."""
    failed = sorted(errors.ranks)
    count = min(job.workers[rank].status.collective.count for rank in failed)
    step = errors.of_peers[0].step
    absent = [
        worker
        for worker in job.workers.values()
        if worker.rank not in failed
        and worker.status.position.step <= step
        and (worker.status.collective.count < count or not worker.status.collective.inside)
    ]
    absent.sort(key=lambda w: (not w.status.done, w.status.collective.inside, w.rank))
    finished = [worker.rank for worker in absent if worker.status.done]
    unseen = [rank for rank in range(job.world_size) if rank not in job.workers]
    ranks = finished or unseen or [worker.rank for worker in absent]
    return Stall(failed, ranks) if ranks else None


def describe(job: Job, stall: Stall, seen: Sightings, errors: Errors) -> Finding:
    rank, waiter = stall.absent[0], job.workers[stall.waiting[0]]
    collective = waiter.status.collective.name or "a collective"
    finding = Finding(kind="hang", rank=rank, subject=collective, evidence="observed")
    worker, stacks = job.workers.get(rank), seen.stacks.get(rank, Stacks())
    finding.step = (worker or waiter).status.position.step
    if stacks.training:
        finding.location.CopyFrom(stacks.training[0])
    if worker is None:
        state, finding.fix = "never began to train", _NEVER_CAME
    elif worker.status.done and rank not in errors.ranks:
        state, finding.fix = f"exited after {finding.step:,} steps", _LEFT_EARLY
    elif worker.status.collective.inside or rank in errors.ranks:
        other = worker.status.collective.name
        state = f"is in {'another ' * (other == collective)}{other} instead"
        finding.fix = _SAME_COLLECTIVES
    else:
        doing = f"in {stacks.calling}" if stacks.calling else "outside any collective"
        state = f"is stuck {doing}" if stacks.training else "does not answer"
        finding.fix = _ELSEWHERE.format(rank=rank)
    finding.message = (
        f"Rank {rank} did not arrive at {collective}{_place(seen, waiter.rank)}: it {state}."
    )
    if others := stall.absent[1:]:
        finding.message += " " + sentence(f"{name_ranks(others)} did not arrive either")
    finding.consequences.append(f"{agree(stall.waiting, 'waits', 'wait')} in {collective}")
    return finding


def _place(seen: Sightings, rank: int) -> str:
    frames = seen.stacks.get(rank, Stacks()).training
    return f" ({posixpath.basename(frames[0].file)}:{frames[0].line})" if frames else ""
