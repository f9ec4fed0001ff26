"""Which job a new process belongs to: one that is gathering, or one that is being restarted."""

import time
from collections.abc import Iterable

from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

LOST_SECONDS = 30.0
LATECOMER_SECONDS = 10.0


def job_with_seat(jobs: Iterable[Job], hello: pb.Hello) -> Job | None:
    """Return the job that this process completes, or in which it alone is restarted."""
    key = (hello.job, hello.launch, hello.world_size)
    fitting = (job for job in jobs if job.key == key and _has_seat(job, hello))
    return next((job for job in fitting if _shares_master(job, hello)), None)


def restarted_job(jobs: Iterable[Job], hello: pb.Hello) -> Job | None:
    """Return the job that this process's launcher has started again."""
    for job in jobs:
        same = job.workers[job.focus].hello.program == hello.program
        if same and not job.launchers.isdisjoint(hello.restarts):
            # A launcher ends its own ranks first. Beside live ones, this is a child of theirs.
            old = set(job.live()) - set(already_restarted(job, hello))
            if all(set(w.hello.launchers).isdisjoint(hello.restarts) for w in old):
                return job
    return None


def already_restarted(job: Job, hello: pb.Hello) -> list[Worker]:
    """Return the workers of the new attempt that took seats which the old one never filled."""
    if job.key != (hello.job, hello.launch, hello.world_size):
        return []
    first_left = min((w.left_at for w in job.workers.values() if w.left_at), default=None)
    newer = [w for w in job.live() if first_left is not None and w.joined_at > first_left]
    return [worker for worker in newer if worker.rank != hello.rank and not worker.steps_done]


def _has_seat(job: Job, hello: pb.Hello) -> bool:
    seated = job.workers.get(hello.rank)
    if seated is None:
        return bool(job.live()) or _awaits_peers(job)
    if not job.launchers.isdisjoint(hello.restarts):  # Such a launcher restarts every rank.
        return False
    # After an abort, the same rank again is the next launch, which was not aborted.
    return not seated.live and not job.aborted and bool(job.live())


def _awaits_peers(job: Job) -> bool:
    """A rank that fails at once, or whose link is cut, may be gone before its peers have come."""
    now = time.monotonic()
    return any(
        (worker.reports and now - worker.heard_at < LATECOMER_SECONDS)
        or (not worker.status.done and not job.aborted and now - worker.left_at < LOST_SECONDS)
        for worker in job.workers.values()
    )


def _shares_master(job: Job, hello: pb.Hello) -> bool:
    """Aliases are never matched with aliases: any two hosts may share a private address."""
    if not hello.master:
        return True
    mine, also = set(hello.master), {*hello.master, *hello.master_aliases}
    peers = (worker.hello for worker in job.workers.values())
    return any(also.intersection(p.master) or mine.intersection(p.master_aliases) for p in peers)
