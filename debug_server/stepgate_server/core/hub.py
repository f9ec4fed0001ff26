"""The hub: every job and console of one server. All of it runs on one event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from async_timeout import timeout

from stepgate_common.errors import StepgateError
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.directory import JobDirectory
from stepgate_server.core.events import Announced, JobEvent
from stepgate_server.core.holds import Unattended
from stepgate_server.core.job import Job
from stepgate_server.core.releases import release_if_due
from stepgate_server.core.verdict import JobVerdict
from stepgate_server.core.worker import Port, State, Worker

GOODBYE_SECONDS = 3.0
_GOODBYE_POLL_SECONDS = 0.02
_WORKERS_PER_RULE_SECOND = 2500
_log = logging.getLogger("stepgate.server")


@dataclass
class _Followed:
    """What the hub keeps beside a job that it has admitted."""

    announced: Announced = field(default_factory=Announced)
    ruled_at: float = 0.0
    failure_logged: bool = False


class Hub:
    """Passes what workers say to their jobs, has the rules run, and tells listeners what changed.

    With `Unattended.NAN`, as under `check`, consoles only read, and nothing is held for their sake.
    """

    def __init__(
        self,
        diagnose: Callable[[Job], JobVerdict],
        unattended: Unattended = Unattended.START_AND_FAULTS,
        *,
        every_op: bool = False,
        orders: pb.StandingOrders | None = None,
    ) -> None:
        self.directory = JobDirectory(self._new_job, self._diagnose_now)
        self.jobs = self.directory.jobs
        self.consoles = 0
        self.attended_at = 0.0
        self.listeners: list[Callable[[JobEvent], None]] = []
        self.on_summary: Callable[[Job, Worker, pb.Summary], None] | None = None
        self.on_report: Callable[[Job, Worker, Finding], None] | None = None
        self.evidence_bytes = 0
        """How much of a faulty run the workers of new jobs are to keep, for a recording."""
        self.requires_token = False
        """Whether every console has shown a token. Only then may one run Python in a worker."""
        self._every_op, self._orders = every_op, orders
        self._diagnose = diagnose
        self._unattended = unattended
        self._followed: WeakKeyDictionary[Job, _Followed] = WeakKeyDictionary()
        self._dirty: set[Job] = set()
        self._changed = asyncio.Event()
        self._closed = False

    def join(self, message: pb.LinkRequest, port: Port) -> tuple[Job, Worker]:
        """Admit a worker by its first message. Raises StepgateError to refuse it."""
        if self._closed:
            raise StepgateError("The server is shutting down.")
        job, worker = self.directory.admit(message.hello)
        if worker.port is not None:
            worker.port.close()
        worker.receive(pb.LinkRequest(status=message.status))
        worker.status.done = False
        job.attach(worker, port, message.hello.directive)
        self._followed[job].ruled_at = 0.0  # The last verdict may speak of a replaced rank.
        port.beat(self.consoles > 0)
        self.touch(job)
        return job, worker

    def receive(self, job: Job, worker: Worker, message: pb.LinkRequest) -> None:
        before = worker.status
        worker.receive(message)
        if self.on_summary and message.HasField("summary"):
            self.on_summary(job, worker, message.summary)
        for finding in message.findings:
            if self.on_report and (report := worker.reports.get(finding.id)):
                self.on_report(job, worker, report)
        status = worker.status
        if before.seq and not status.seq and worker.live and not self._closed:
            job.direct(worker)  # Its lease ran out.
        # A job that is simply running changes nothing that cannot wait for the next tick.
        quiet = job.hold_at is None and not (worker.stop or status.done or job.risks_timeout)
        urgent = message.findings or _news_view(status) != _news_view(before)
        if urgent or (not quiet and _gate_view(before) != _gate_view(status)):
            self.touch(job)

    def leave(self, job: Job, worker: Worker, port: Port) -> None:
        """Note that a connection has ended. The worker may yet come back on another."""
        if worker.port is port:
            worker.port, worker.left_at = None, time.monotonic()
            if not worker.status.done and not job.aborted and not self._closed:
                worker.state = State.LOST
                self._tell(JobEvent("lost", job, worker))
            self.touch(job)

    def hear_of_death(self, incarnation: str, death: pb.Death) -> None:
        """Take a monitor's word on how a worker died."""
        if incarnation not in self.directory.workers:
            return
        job, worker = self.directory.workers[incarnation]
        if port := worker.port:  # A child of the worker may be keeping the connection open.
            port.close()
            self.leave(job, worker, port)
        if not worker.status.done:
            worker.history.collectives.append(copy_of(death.collectives))
            worker.status.death.CopyFrom(death)
            worker.status.death.ClearField("collectives")
            worker.status.position.step = max(death.step, worker.status.position.step)
            worker.status.done = death.HasField("exit_status") and not death.exit_status
            self.touch(job)

    @contextmanager
    def console(self) -> Iterator[None]:
        """Count a console as attached."""
        self._count_console(+1)
        try:
            yield
        finally:
            self._count_console(-1)

    def touch(self, job: Job) -> None:
        """Have a job looked at soon: once, however many of its workers have just spoken."""
        if job not in self._dirty:
            self._dirty.add(job)
            asyncio.get_running_loop().call_later(len(job.workers) * 5e-5, self.update, job)

    def update(self, job: Job) -> None:
        """Bring a job's state and findings up to date, and tell those who wait."""
        self._dirty.discard(job)
        if self.jobs.get(job.name) is not job or job not in self._followed or self._closed:
            return
        if self._unattended is not Unattended.NAN:  # That hold lasts until `check` ends the job.
            release_if_due(job, None if self.consoles else self.attended_at)
        job.reconcile(self._verdict)
        for event in self._followed[job].announced.catch_up(job):
            self._tell(event)
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Wait for a condition on the jobs, and return whether it came true in time."""
        try:
            async with timeout(seconds):
                while not condition():
                    if self._closed:
                        raise StepgateError("The server is shutting down.")
                    await self._changed.wait()
        except asyncio.TimeoutError:
            return False
        return True

    async def release_all(self) -> None:
        """Free every worker of every hold and breakpoint, because the server is going away.

        Closing a stream can discard what is unread in it, so each worker's answer is awaited.
        """
        self._closed = True
        self._changed.set()
        workers = [(job, worker) for job in self.jobs.values() for worker in job.live()]
        for job, worker in workers:
            worker.reach().direct(pb.Directive(skip_step=job.skip_step, abort=job.aborted))
        deadline = time.monotonic() + GOODBYE_SECONDS
        while time.monotonic() < deadline and any(w.live and w.status.seq for _, w in workers):
            await asyncio.sleep(_GOODBYE_POLL_SECONDS)
        for _, worker in workers:
            if worker.port is not None:
                worker.port.close()

    def log_failure(self, job: Job, what: str) -> None:
        """Log the error that is being handled, unless one has been for this job."""
        if not self._followed[job].failure_logged:
            self._followed[job].failure_logged = True
            _log.exception("%s failed on job %r", what, job.name)

    def _new_job(self, name: str, hello: pb.Hello) -> Job:
        job = Job(
            name,
            hello,
            self._unattended,
            attended=self.consoles > 0,
            evidence_bytes=self.evidence_bytes,
            every_op=self._every_op,
            orders=self._orders,
        )
        self._followed[job] = _Followed()
        return job

    def _diagnose_now(self, job: Job) -> None:
        self._followed[job].ruled_at = 0.0
        self.update(job)

    def _verdict(self, job: Job) -> JobVerdict | None:
        """Run the rules. If that fails, the job must still stop, move and end."""
        followed, now = self._followed[job], time.monotonic()
        # While a large job is stopping it is looked at many times a second, and the rules can wait.
        fresh = now - followed.ruled_at < (len(job.workers) - 1) / _WORKERS_PER_RULE_SECOND
        if fresh and not job.stopped and not job.ended:
            return None
        followed.ruled_at = now
        try:
            return self._diagnose(job)
        except Exception:
            self.log_failure(job, "the diagnosis")
            return None

    def _count_console(self, change: int) -> None:
        self.attended_at = time.monotonic()
        if self._unattended is not Unattended.NAN:
            self.consoles += change
            for job in () if self._closed else list(self._followed):
                job.set_attended(self.consoles > 0)

    def _tell(self, event: JobEvent) -> None:
        for listener in list(self.listeners):
            try:
                listener(event)
            except Exception:
                _log.exception("a listener failed on %s", event.kind)


def _news_view(status: pb.Status) -> tuple[object, ...]:
    return status.replay.number, status.signals, status.position.first_step


def _gate_view(status: pb.Status) -> tuple[object, ...]:
    return status.seq, status.next_gate, status.stop.number, status.collective, status.done
