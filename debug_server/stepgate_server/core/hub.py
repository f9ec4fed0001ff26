"""The hub: every job and console of one server. All of it runs on one event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

from async_timeout import timeout

from stepgate_common.errors import StepgateError
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core import membership
from stepgate_server.core.job import Job
from stepgate_server.core.membership import LOST_SECONDS
from stepgate_server.core.releases import release_if_due
from stepgate_server.core.worker import Port, State, Worker

MAX_LIVE_JOBS = 1000
MAX_ENDED_JOBS = 50
MAX_WORKERS = 10_000
MAX_NAME = 256
MAX_LISTED = 64
MAX_NAMES_KNOWN = 100_000
TICK_SECONDS = 0.5
GOODBYE_SECONDS = 3.0
_GOODBYE_POLL_SECONDS = 0.02
_WORKERS_PER_RULE_SECOND = 2500
_WORKERS_PER_BEAT_SECOND = 200
_MAX_WITHDRAWN_FINDINGS = 1000
_log = logging.getLogger("stepgate.server")


@dataclass(frozen=True)
class Event:
    """Something that happened to a job."""

    kind: str
    """"joined", "stopped", "resumed", "finding", "warning", "lost", "restarted", "ended"."""
    job: Job
    worker: Worker | None = None
    finding: Finding | None = None


@dataclass
class _Told:
    """What listeners have been told of one job."""

    joined: bool = False
    attempt: int = 0
    ruled_at: float = 0.0
    stop: int = 0
    ended: bool = False
    of_failure: bool = False
    verdict: list[Finding] = field(default_factory=list)
    """What the rules last said."""
    findings: set[tuple[object, ...]] = field(default_factory=set)


class Hub:
    """Sorts workers into jobs, runs the rules over them, and tells listeners what changed."""

    def __init__(
        self,
        diagnose: Callable[[Job], list[Finding]],
        *,
        hold: bool = True,
        lost_seconds: float = LOST_SECONDS,
        unattended: bool = False,
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self.consoles = 0
        self.attended_at = 0.0
        self.listeners: list[Callable[[Event], None]] = []
        self.on_summary: Callable[[Job, Worker, pb.Summary], None] | None = None
        self.on_report: Callable[[Job, Worker, Finding], None] | None = None
        self.evidence_bytes = 0
        """How much of a faulty run the workers of new jobs are to keep, for a recording."""
        self.every_op = False
        """Whether the workers of new jobs are to summarise every op as it runs."""
        self._diagnose = diagnose
        self._hold = hold and not unattended
        self._unattended = unattended
        self._lost_seconds = lost_seconds
        self._known: dict[str, tuple[Job, Worker]] = {}
        self._replaced: deque[str] = deque(maxlen=MAX_WORKERS)
        """The incarnations that were still alive when their job was restarted."""
        self._copies: dict[str, int] = {}
        self._told: dict[Job, _Told] = {}
        self._dirty: set[Job] = set()
        self._changed = asyncio.Event()
        self._closed = False

    def join(self, message: pb.LinkRequest, port: Port) -> tuple[Job, Worker]:
        """Admit a worker by its first message. Raises StepgateError to refuse it."""
        hello = message.hello
        _check(hello)
        if self._closed:
            raise StepgateError("The server is shutting down.")
        if known := self._known.get(hello.incarnation):
            job, worker = known
            if worker.port is not None:
                worker.port.close()
        elif hello.incarnation in self._replaced:
            raise StepgateError("Its launcher has started this job again.")
        else:
            if sum(len(job.workers) for job in self.jobs.values() if not job.ended) >= MAX_WORKERS:
                raise StepgateError(f"The server has {MAX_WORKERS} workers. Start another one.")
            job, worker = self._job_for(hello), Worker(hello)
            if replaced := job.workers.get(hello.rank):
                del self._known[replaced.hello.incarnation]
            self._known[hello.incarnation] = job, worker
        worker.receive(pb.LinkRequest(status=message.status))
        worker.status.done = False
        job.attach(worker, port, hello.directive)
        self._told[job].ruled_at = 0.0  # The last verdict may speak of a rank that was replaced.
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
        quiet = job.plan.hold_at is None and not (worker.stop or status.done or job.held)
        urgent = message.findings or _news_view(status) != _news_view(before)
        if urgent or (not quiet and _gate_view(before) != _gate_view(status)):
            self.touch(job)

    def leave(self, job: Job, worker: Worker, port: Port) -> None:
        """Note that a connection has ended. The worker may yet come back on another."""
        if worker.port is port:
            worker.port, worker.left_at = None, time.monotonic()
            if not worker.status.done and not job.plan.aborted and not self._closed:
                worker.state = State.LOST
                self._tell(Event("lost", job, worker))
            self.touch(job)

    def hear_of_death(self, incarnation: str, death: pb.Death) -> None:
        """Take a monitor's word on how a worker died."""
        if incarnation not in self._known:
            return
        job, worker = self._known[incarnation]
        if port := worker.port:  # A child of the worker may be keeping the connection open.
            port.close()
            self.leave(job, worker, port)
        if not worker.status.done:
            worker.status.death.CopyFrom(death)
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
        if job not in self._told or self._closed:
            return
        if not self._unattended:  # There a hold lasts only until `check` has ended the job.
            release_if_due(job, None if self.consoles else self.attended_at)
        job.reconcile(self._findings_of)
        self._announce(job, self._told[job])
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

    async def keep_time(self) -> None:
        """Send heartbeats, notice silent workers, and run the rules. Runs until cancelled."""
        beat_at = ticked_at = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            # Time for which this server was itself frozen is not held against a worker.
            frozen, ticked_at = max(0.0, now - ticked_at - 2 * TICK_SECONDS), now
            jobs = [job for job in self.jobs.values() if not job.ended]
            workers = [(job, worker) for job in jobs for worker in job.live()]
            beat = now - beat_at >= min(5.0, len(workers) / _WORKERS_PER_BEAT_SECOND)
            beat_at = now if beat else beat_at
            for job, worker in workers:
                worker.heard_at += frozen
                self._tend(job, worker, beat=beat)
            for job in jobs:
                self.touch(job)

    async def release_all(self) -> None:
        """Free every worker of every hold and breakpoint, because the server is going away.

        Closing a stream can discard what is unread in it, so each worker's answer is awaited.
        """
        self._closed = True
        self._changed.set()
        workers = [(job.plan, worker) for job in self.jobs.values() for worker in job.live()]
        for plan, worker in workers:
            worker.reach().direct(pb.Directive(skip_step=plan.skip_step, abort=plan.aborted))
        deadline = time.monotonic() + GOODBYE_SECONDS
        while time.monotonic() < deadline and any(w.live and w.status.seq for _, w in workers):
            await asyncio.sleep(_GOODBYE_POLL_SECONDS)
        for _, worker in workers:
            if worker.port is not None:
                worker.port.close()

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

    def _tend(self, job: Job, worker: Worker, *, beat: bool) -> None:
        if (port := worker.port) is None:
            return
        try:
            # A call that keeps Python's lock silences a worker, while gRPC still answers pings.
            if (
                not worker.hello.monitored
                and time.monotonic() - worker.heard_at > self._lost_seconds
            ):
                port.close()
                self.leave(job, worker, port)
            elif beat:
                port.beat(self.consoles > 0)
        except Exception:  # Every other worker's lease depends on the clock.
            self._log_failure(job, "a heartbeat")

    def _findings_of(self, job: Job) -> list[Finding]:
        """Run the rules. If one fails, the job must still stop, move and end."""
        told, now = self._told[job], time.monotonic()
        # While a large job is stopping it is looked at many times a second, and the rules can wait.
        fresh = now - told.ruled_at < (len(job.workers) - 1) / _WORKERS_PER_RULE_SECOND
        if fresh and not job.stopped and not job.ended:
            return told.verdict
        told.ruled_at = now
        try:
            told.verdict = self._diagnose(job)
        except Exception:
            self._log_failure(job, "a rule")
        return told.verdict

    def _log_failure(self, job: Job, what: str) -> None:
        if not self._told[job].of_failure:
            self._told[job].of_failure = True
            _log.exception("%s failed on job %r", what, job.name)

    def _count_console(self, change: int) -> None:
        self.attended_at = time.monotonic()
        if self._unattended:
            return
        self.consoles += change
        for job in () if self._closed else self.jobs.values():
            if not self._hold or job.stops_on_nan:
                job.stops_on_faults = self.consoles > 0
                job.publish()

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
            del self.jobs[old.name], self._told[old]
            for worker in old.workers.values():
                del self._known[worker.hello.incarnation]
        name = self.claim_name(hello.job)
        job = Job(name, hello, hold=self._hold, stops_on_faults=self._hold or self.consoles > 0)
        job.evidence_bytes, job.every_op = self.evidence_bytes, self.every_op
        job.stops_on_nan = self._unattended
        self.jobs[name], self._told[job] = job, _Told()
        return job

    def _restart(self, job: Job, hello: pb.Hello) -> None:
        """Close an attempt. Ranks of it that still live are about to be ended by the launcher."""
        kept = membership.already_restarted(job, hello)
        self._told[job].ruled_at = 0.0
        self.update(job)
        for worker in job.workers.values():
            if worker not in kept:
                del self._known[worker.hello.incarnation]
                if port := worker.port:
                    self._replaced.append(worker.hello.incarnation)
                    port.direct(pb.Directive())
                    port.close()
                    worker.port = None
        job.restart(hello, kept)
        self._told[job].verdict = []

    def _announce(self, job: Job, told: _Told) -> None:
        if not told.joined:
            told.joined = True
            self._tell(Event("joined", job))
        if job.attempt != told.attempt:
            told.attempt = job.attempt
            self._tell(Event("restarted", job))
        verdict = [*job.findings, *job.warnings]
        if len(told.findings) > len(verdict) + _MAX_WITHDRAWN_FINDINGS:
            told.findings &= set(map(_finding_key, verdict))
        for finding in verdict:
            key = _finding_key(finding)
            if key not in told.findings:
                told.findings.add(key)
                self._tell(Event("warning" if finding.warning else "finding", job, finding=finding))
        if job.stop_number != told.stop and (job.complete or job.commanded) and not job.ended:
            told.stop = job.stop_number
            self._tell(Event("stopped" if job.stopped else "resumed", job))
        if job.ended and not told.ended:
            self._tell(Event("ended", job))
        told.ended = job.ended

    def _tell(self, event: Event) -> None:
        for listener in list(self.listeners):
            try:
                listener(event)
            except Exception:
                _log.exception("a listener failed on %s", event.kind)


def _finding_key(finding: Finding) -> tuple[object, ...]:
    place = finding.attempt, finding.rank, finding.step
    return finding.kind, place, finding.subject, finding.warning


def _news_view(status: pb.Status) -> tuple[object, ...]:
    return status.replay.number, status.signals, status.position.first_step


def _gate_view(status: pb.Status) -> tuple[object, ...]:
    return status.seq, status.next_gate, status.stop.number, status.collective, status.done


def _check(hello: pb.Hello) -> None:
    if not hello.incarnation or not hello.job:
        raise StepgateError("The first message must be a hello with an incarnation and a job.")
    if not hello.rank < hello.world_size <= MAX_WORKERS:
        raise StepgateError(
            f"The rank must be below the world size, and that at most {MAX_WORKERS}; "
            f"they are {hello.rank} and {hello.world_size}."
        )
    names = (hello.incarnation, hello.job, hello.launch, hello.host, hello.framework, hello.program)
    lists = (hello.master, hello.master_aliases, hello.launchers, hello.restarts)
    if max(map(len, lists)) > MAX_LISTED:
        raise StepgateError(f"A hello may list {MAX_LISTED} addresses or launchers.")
    if max(map(len, chain(names, *lists))) > MAX_NAME:
        raise StepgateError(f"A job, host or program name may have {MAX_NAME} characters.")
