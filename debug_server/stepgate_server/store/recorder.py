"""Decide what goes into a recording: every job's steps, findings and stops, with their tensors."""

import asyncio
import shlex
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from stepgate_common.recording.writer import EVIDENCE, STEPS, STOPS, RecordingWriter
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.events import JobEvent
from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.logs import log_warning
from stepgate_server.store.rejoining import StoredJob
from stepgate_server.store.snapshots import (
    KeptRuns,
    ReportKey,
    Run,
    held_runs,
    held_workers,
    report_key,
)
from stepgate_server.store.write_queue import Task, WriteQueue

FLUSH_SECONDS = 0.5
WORKERS_SECONDS = 10.0
MAX_STOP_BYTES = 2**25
MAX_UNWRITTEN_SUMMARY_BYTES = 2**26
"""How many bytes of summaries may gather between two flushes."""
_STOP_SHARE = 8


@dataclass
class _JobInRecording:
    """One job's place in the recording."""

    name: str
    hellos: list[pb.Hello]
    """Its workers, as they were last written."""
    findings: list[bytes] = field(default_factory=list)
    workers_at: float = -WORKERS_SECONDS
    failures: int = 0
    stop: list[tuple[str, int]] = field(default_factory=list)
    """The processes and stop numbers of the last stop that was asked for."""
    kept: set[ReportKey] = field(default_factory=set)
    """The findings whose runs were asked for."""
    has_stop: bool = False
    _stored: StoredJob | None = None

    def stored_in(self, writer: RecordingWriter) -> StoredJob:
        self._stored = self._stored or StoredJob.find(writer, self.name, self.hellos)
        return self._stored

    def id_in(self, writer: RecordingWriter) -> int:
        return self.stored_in(writer).job

    def attempt_in(self, writer: RecordingWriter, attempt: int) -> int:
        return self.stored_in(writer).first_attempt + attempt


class Recorder:
    """Listens to a hub, on its event loop. It never waits for the disk."""

    def __init__(
        self, hub: Hub, folder: Path, max_bytes: int, open_writer: Callable[[], RecordingWriter]
    ) -> None:
        self._hub = hub
        self._folder = folder
        self._writes = WriteQueue(open_writer)
        self._stop_bytes = hub.evidence_bytes = min(MAX_STOP_BYTES, max_bytes // _STOP_SHARE)
        self._entries: WeakKeyDictionary[Job, _JobInRecording] = WeakKeyDictionary()
        self._kept = KeptRuns()
        self._summaries: list[tuple[_JobInRecording, int, int, pb.Summary]] = []
        self._summary_bytes = self._unheard_steps = 0
        self._fetches: set[asyncio.Task[None]] = set()
        self._clock = asyncio.create_task(self._keep_time())
        hub.listeners.append(self._hear)
        hub.on_summary, hub.on_report = self._hear_summary, self._kept.hear

    def close(self) -> None:
        self._clock.cancel()
        self._flush(everything=True)
        self._writes.close()

    def save_stop(self, job: Job) -> None:
        """Begin to save where a job is held, unless that is done. `job.saving` tells the end."""
        entry, held = self._entry(job), held_workers(job)
        stop = [(worker.hello.incarnation, worker.status.stop.number) for worker in held]
        if held and stop != entry.stop and not _has_kept_run(held[0]):
            entry.stop = stop
            self._write_job(job, with_workers=True)
            self._fetch(job, self._save_stop(job, held))

    def tell_of_evidence(self, job: Job) -> None:
        """Tell the log and the job's consoles where its evidence is."""
        if not job.saved_in and self._entry(job).has_stop:
            self._tell(job)

    def _tell(self, job: Job) -> None:
        job.saved_in = shlex.quote(str(self._folder))
        words = (
            f"The evidence of job {job.name!r} is saved. To see it: stepgate open {job.saved_in}"
        )
        log_warning("evidence", words, job=job.name, folder=self._folder)

    def _wants(self, job: Job) -> bool:
        """Whether this job goes into the recording."""
        return True

    def _wants_stop(self, job: Job) -> bool:
        return True

    def _entry(self, job: Job) -> _JobInRecording:
        if job not in self._entries:
            self._entries[job] = _JobInRecording(
                job.name, [each.hello for each in job.workers.values()]
            )
        return self._entries[job]

    def _hear_summary(self, job: Job, worker: Worker, summary: pb.Summary) -> None:
        kept = copy_of(summary)
        kept.ClearField("samples")
        kept.ClearField("collectives")
        if self._summary_bytes + kept.ByteSize() > MAX_UNWRITTEN_SUMMARY_BYTES:
            self._unheard_steps += len(kept.steps)
        else:
            self._summary_bytes += kept.ByteSize()
            self._summaries.append((self._entry(job), job.attempt, worker.rank, kept))

    def _hear(self, event: JobEvent) -> None:
        job = event.job
        if event.kind == "stopped" and self._wants_stop(job):
            self.save_stop(job)
        if event.kind not in ("resumed", "lost") and self._wants(job):
            self._write_job(job, with_workers=True)
        if event.kind in ("ended", "restarted"):
            self._kept.forget(job)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            self._flush(everything=False)

    def _flush(self, *, everything: bool) -> None:
        for job in filter(self._wants, self._hub.jobs.values()):
            entry = self._entry(job)
            if not job.ended or entry.failures != self._writes.failures:
                due = time.monotonic() - entry.workers_at > WORKERS_SECONDS
                self._write_job(job, with_workers=everything or due)
        summaries, size, unheard = self._summaries, self._summary_bytes, self._unheard_steps
        self._summaries, self._summary_bytes, self._unheard_steps = [], 0, 0

        def write(writer: RecordingWriter) -> None:
            writer.add_summaries(
                [
                    (entry.id_in(writer), entry.attempt_in(writer, attempt), rank, summary)
                    for entry, attempt, rank, summary in summaries
                ]
            )
            if unheard:
                writer.note_dropped(STEPS, unheard)

        if summaries or unheard:
            steps = sum(len(summary.steps) for *_, summary in summaries)
            self._writes.submit(Task(write, STEPS, steps + unheard, size))

    def _write_job(self, job: Job, *, with_workers: bool) -> None:
        entry, hellos = self._entry(job), [worker.hello for worker in job.workers.values()]
        again, entry.failures = entry.failures != self._writes.failures, self._writes.failures
        # A later server knows the job by its processes, so a new one is written at once.
        if with_workers or again or hellos != entry.hellos:
            entry.workers_at, entry.hellos = time.monotonic(), hellos
            workers = [(worker.hello, worker.status) for worker in job.workers.values()]
            attempt = job.attempt
            self._writes.submit(
                Task(lambda w: w.set_workers(entry.id_in(w), workers, entry.attempt_in(w, attempt)))
            )
        packed = [finding.SerializeToString() for finding in (*job.findings, *job.warnings)]
        if again or packed != entry.findings:
            entry.findings, verdict = packed, [Finding.FromString(data) for data in packed]
            self._writes.submit(
                Task(lambda w: w.set_findings(entry.id_in(w), entry.stored_in(w).merged(verdict)))
            )
            for finding in verdict:
                if finding.kept and report_key(finding) not in entry.kept:
                    entry.kept.add(report_key(finding))
                    self._fetch(job, self._save_kept(job, finding, self._kept.take(job, finding)))

    def _fetch(self, job: Job, saving: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            job.saving -= 1
            self._fetches.discard(task)
            self._hub.touch(job)

        job.saving += 1
        task = asyncio.create_task(saving)
        self._fetches.add(task)
        task.add_done_callback(done)

    async def _save_stop(self, job: Job, held: list[Worker]) -> None:
        attempt, evidence = job.attempt, is_at_fault(held)
        runs = await held_runs(held, self._stop_bytes)
        await self._write_stop(job, attempt, runs, evidence=evidence)

    async def _save_kept(self, job: Job, finding: Finding, fetching: Awaitable[Run | None]) -> None:
        run = await fetching
        await self._write_stop(
            job, finding.attempt, [run] if run else [], evidence=True, finding=finding
        )

    async def _write_stop(
        self,
        job: Job,
        attempt: int,
        runs: list[Run],
        *,
        evidence: bool,
        finding: Finding | None = None,
    ) -> None:
        entry, what = self._entry(job), EVIDENCE if evidence else STOPS

        def write(writer: RecordingWriter) -> bool:
            stored = entry.stored_in(writer)
            # A worker that rejoins is still at its stop, and sends its findings again.
            if finding is None or stored.has_finding(finding):
                known = [stored.has_run(attempt, rank, status) for rank, status, _ in runs]
                if all(known) and (runs or finding):
                    return True
            if not runs:
                writer.note_dropped(what, 1)
                return False
            number = entry.attempt_in(writer, attempt)
            return writer.add_stop(stored.job, runs, evidence=evidence, attempt=number) is not None

        task = Task(write, what, 1, sum(run[2].ByteSize() for run in runs))
        entry.has_stop |= bool(await asyncio.wrap_future(self._writes.submit(task)))


def _has_kept_run(worker: Worker) -> bool:
    """Such a run is saved with its finding, and the hold may end before it could be asked for."""
    report = worker.reports.get(worker.status.stop.finding)
    return report is not None and report.kept


def is_at_fault(held: list[Worker]) -> bool:
    return any(worker.own_stop and worker.own_stop.reason == pb.REASON_FAULT for worker in held)
