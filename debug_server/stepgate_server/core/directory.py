"""A server's jobs by name and its workers by incarnation, within their limits."""

from collections import deque
from collections.abc import Callable
from itertools import chain

from stepgate_common.errors import StepgateError
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.core import membership
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

MAX_LIVE_JOBS = 1000
MAX_ENDED_JOBS = 50
MAX_WORKERS = 10_000
MAX_NAME = 256
MAX_LISTED = 64
MAX_NAMES_KNOWN = 100_000


class JobDirectory:
    def __init__(
        self, new_job: Callable[[str, pb.Hello], Job], before_restart: Callable[[Job], None]
    ) -> None:
        self.jobs: dict[str, Job] = {}
        """Oldest first."""
        self.workers: dict[str, tuple[Job, Worker]] = {}
        self._new_job = new_job
        self._before_restart = before_restart
        self._replaced: deque[str] = deque(maxlen=MAX_WORKERS)
        """The incarnations that were still alive when their job was restarted."""
        self._copies: dict[str, int] = {}

    def admit(self, hello: pb.Hello) -> tuple[Job, Worker]:
        """Find or make a process's job and worker. Raises StepgateError to refuse it."""
        _check(hello)
        if known := self.workers.get(hello.incarnation):
            return known
        if hello.incarnation in self._replaced:
            raise StepgateError("Its launcher has started this job again.")
        if sum(len(job.workers) for job in self.jobs.values() if not job.ended) >= MAX_WORKERS:
            raise StepgateError(f"The server has {MAX_WORKERS} workers. Start another one.")
        job, worker = self._job_for(hello), Worker(hello)
        if replaced := job.workers.get(hello.rank):
            del self.workers[replaced.hello.incarnation]
        self.workers[hello.incarnation] = job, worker
        return job, worker

    def claim_name(self, wanted: str) -> str:
        """Return a name for a new job, numbered if another job has had it.

        A name is not used again, or what was meant for a forgotten job would reach the new one.
        """
        copy = self._copies.pop(wanted, 0) + 1
        while (name := wanted if copy == 1 else f"{wanted}#{copy}") in self.jobs:
            copy += 1
        self._copies[wanted] = copy
        if len(self._copies) > MAX_NAMES_KNOWN:
            del self._copies[next(iter(self._copies))]
        return name

    def _job_for(self, hello: pb.Hello) -> Job:
        if job := membership.job_with_seat(reversed(self.jobs.values()), hello):
            return job
        if job := membership.restarted_job(reversed(self.jobs.values()), hello):
            self._restart(job, hello)
            return job
        ended = [job for job in self.jobs.values() if job.ended]
        if len(self.jobs) - len(ended) >= MAX_LIVE_JOBS:
            raise StepgateError(f"The server has {MAX_LIVE_JOBS} jobs. Start another one.")
        for old in ended[: max(0, len(ended) + 1 - MAX_ENDED_JOBS)]:
            del self.jobs[old.name]
            for worker in old.workers.values():
                del self.workers[worker.hello.incarnation]
        name = self.claim_name(hello.job)
        job = self.jobs[name] = self._new_job(name, hello)
        return job

    def _restart(self, job: Job, hello: pb.Hello) -> None:
        """Close an attempt. Ranks of it that still live are about to be ended by the launcher."""
        kept = membership.already_restarted(job, hello)
        self._before_restart(job)
        for worker in job.workers.values():
            if worker not in kept:
                del self.workers[worker.hello.incarnation]
                if port := worker.port:
                    self._replaced.append(worker.hello.incarnation)
                    port.direct(pb.Directive())
                    port.close()
                    worker.port = None
        job.restart(hello, kept)


def _check(hello: pb.Hello) -> None:
    if not hello.incarnation or not hello.job:
        raise StepgateError("The first message must be a hello with an incarnation and a job.")
    if not hello.rank < hello.world_size <= MAX_WORKERS:
        raise StepgateError(
            f"The rank must be below the world size, and that at most {MAX_WORKERS}; "
            f"they are {hello.rank} and {hello.world_size}."
        )
    names = (hello.incarnation, hello.job, hello.launch, hello.host, hello.framework, hello.program)
    lists = (hello.master, hello.master_aliases, hello.launchers, hello.restarts, hello.offers)
    if max(map(len, lists)) > MAX_LISTED:
        raise StepgateError(f"A hello may list {MAX_LISTED} addresses, launchers or offers.")
    if max(map(len, chain(names, *lists))) > MAX_NAME:
        raise StepgateError(f"A job, host or program name may have {MAX_NAME} characters.")
