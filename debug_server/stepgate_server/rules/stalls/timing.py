"""When a stall has lasted long enough to be a hang, and what may excuse one that has."""

import time

from stepgate_protos.v1.inspect_pb2 import Stacks
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.rules.errors import Errors
from stepgate_server.rules.stalls.stacks import StackSamples
from stepgate_server.rules.stalls.tracking import MAX_ASKED, Stall, Stalls

AFTER_A_CRASH_SECONDS = 3.0
STANDING_STILL, STILL_WORKING = 2, 4
"""How many times `--hang-after` a rank is allowed outside any collective."""
LONGEST_STEPS = 2
"""A stall is no hang until it has lasted this many times the longest step that ended well."""
NO_TIMEOUT_SECONDS = 1800.0
"""For how long an excuse holds in a job that has no timeout of its own."""
FIRST_STEPS = 2
_COMPUTING = "computing"


def is_hung(job: Job, stalls: Stalls, errors: Errors, hang_seconds: float) -> bool:
    """Follow the stall, and declare it a hang once it has lasted too long."""
    held = any(worker.stop for worker in job.live())
    if errors.of_peers:
        # The evidence stays as it was. Whoever is left may be the rank that they waited for.
        left = [worker for worker in job.live() if worker.rank not in errors.ranks]
        left.sort(key=lambda worker: worker.status.collective.inside)
        stalls.seen.look_at(left[:MAX_ASKED])
        idle = min((worker.status.idle_seconds for worker in job.live()), default=0)
        return not held and idle >= hang_seconds
    if stalls.follow(job, hang_seconds) and (stall := stalls.stall):
        _judge(job, stall, stalls.seen, errors, hang_seconds)
        return stall.declared and not held
    return False


def _judge(job: Job, stall: Stall, seen: StackSamples, errors: Errors, hang_seconds: float) -> None:
    """Declare a stall a hang, or give it an excuse, if it has lasted."""
    if stall.declared or not _is_overdue(job, stall, seen, errors, hang_seconds):
        return
    waiting = [job.workers[rank] for rank in stall.waiting]
    suspects = (stall.absent or stall.waiting)[:MAX_ASKED]
    excuses = [
        _silent_excuse(job.workers[rank], waiting)
        if rank in stall.silent
        else _excuse(job, rank, waiting, seen, hang_seconds)
        for rank in suspects
    ]
    timeouts = filter(None, (worker.status.timeout_seconds for worker in waiting))
    # A process that nobody waits for may compute, or do other work, for as long as it likes.
    aside = any(seen.stacks.get(rank, Stacks()).other_work for rank in suspects)
    endless = not waiting and (aside or _COMPUTING in excuses)
    if any(excuses) and (endless or stall.seconds < min(timeouts, default=NO_TIMEOUT_SECONDS)):
        stall.excuse = next(filter(None, excuses))
    else:
        stall.declared = True


def _is_overdue(
    job: Job, stall: Stall, seen: StackSamples, errors: Errors, hang_seconds: float
) -> bool:
    rank = (stall.absent or stall.waiting)[0]
    worker = job.workers.get(rank)
    if worker is None or worker.status.switched_off:
        return stall.seconds >= STILL_WORKING * hang_seconds
    if not worker.live:
        crashed = rank in errors.ranks
        return stall.seconds >= (
            min(hang_seconds, AFTER_A_CRASH_SECONDS) if crashed else hang_seconds
        )
    if stall.seconds < hang_seconds or seen.awaits(rank):
        return False
    # The first step holds the start-up, which says nothing of later ones.
    if stall.seconds < LONGEST_STEPS * max(worker.history.seconds[1:], default=0):
        return False
    if not stall.waiting:
        suspects = [job.workers[each] for each in stall.absent[:MAX_ASKED]]
        expected = all(_is_expected_to_move(each, seen) for each in suspects)
        return expected and stall.seconds >= STILL_WORKING * hang_seconds
    if not stall.absent:
        return bool(stall.apart) or stall.seconds >= STILL_WORKING * hang_seconds
    if worker.status.collective.inside and rank not in stall.silent:
        return True
    settled = time.monotonic() - seen.changed_at[rank] >= hang_seconds and worker.steps_done
    return stall.seconds >= hang_seconds * (STANDING_STILL if settled else STILL_WORKING)


def _is_expected_to_move(worker: Worker, seen: StackSamples) -> bool:
    """A process at a prompt is not stuck, nor is one that has shown no sign of training."""
    if (stacks := seen.stacks.get(worker.rank)) is None:
        return worker.hello.monitored  # It does not answer.
    if stacks.interactive:
        return False
    return stacks.loading or worker.status.position.in_step or bool(worker.steps_done)


def _excuse(
    job: Job, rank: int, waiting: list[Worker], seen: StackSamples, hang_seconds: float
) -> str:
    worker = job.workers.get(rank)
    if worker is None or worker.status.switched_off:
        if not waiting:
            return ""
        # Once a group is made, every rank is known to have come, though not all may be debugged.
        forming = waiting[0].status.collective.name == "init_process_group"
        unknown = rank == 0 if forming else bool(waiting[0].status.timeout_seconds)
        return "at work that cannot be seen" * unknown
    stacks, status = seen.stacks.get(rank, Stacks()), worker.status
    if not worker.live or (status.collective.inside and worker not in waiting):
        return ""
    if stacks.long_task == "compiling" or (stacks.long_task and not status.collective.inside):
        return stacks.long_task
    if status.collective.inside:
        return ""
    if stacks.other_work and not waiting:
        return stacks.other_work
    if seen.writes(rank, hang_seconds):
        return "writing files"
    computing = seen.computes(rank, hang_seconds)
    if status.position.in_step or stacks.loading:
        return _COMPUTING * (computing and worker.steps_done < FIRST_STEPS)
    # By custom, rank 0 evaluates and prepares data while the others wait.
    if computing and (rank == 0 or not waiting or not worker.steps_done):
        return _COMPUTING
    return "at work of its own" * (
        _at_barrier(waiting) and rank == 0 and bool(status.timeout_seconds)
    )


def _silent_excuse(worker: Worker, waiting: list[Worker]) -> str:
    may_be_saving = worker.hello.monitored and (worker.rank == 0 or _at_barrier(waiting))
    return "in a long call that keeps Python's lock" * may_be_saving


def _at_barrier(waiting: list[Worker]) -> bool:
    return any("barrier" in each.status.collective.name for each in waiting)
