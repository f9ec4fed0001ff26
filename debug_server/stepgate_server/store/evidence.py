"""What a server with no `--dir` keeps: only what would otherwise be gone before anyone saw it."""

import asyncio
from weakref import WeakSet

from stepgate_common.files import evidence_folder
from stepgate_common.recording.writer import RecordingWriter
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.worker_pb2 import Summary
from stepgate_server.core.events import JobEvent
from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker
from stepgate_server.rules.registry import kind_of
from stepgate_server.store.recorder import Recorder, is_at_fault
from stepgate_server.store.snapshots import Run, held_workers
from stepgate_server.store.write_queue import Task

EVIDENCE_BYTES = 2**29
_LAST_STEPS = 32


class EvidenceRecorder(Recorder):
    """Nothing is written, not even the folder, until a job has evidence."""

    def __init__(self, hub: Hub) -> None:
        folder = evidence_folder()
        super().__init__(
            hub,
            folder,
            EVIDENCE_BYTES,
            lambda: RecordingWriter(folder, EVIDENCE_BYTES, rolling=True),
        )
        self._written: WeakSet[Worker] = WeakSet()

    def _wants(self, job: Job) -> bool:
        return job in self._entries

    def _wants_stop(self, job: Job) -> bool:
        """The job may be ended from outside long before its hold is."""
        return not self._hub.consoles and is_at_fault(held_workers(job))

    def _hear(self, event: JobEvent) -> None:
        job, finding = event.job, event.finding
        if finding is not None and finding.kept:
            self._entry(job)
            self._write_steps(job)
        elif finding is not None and kind_of(finding).breakdown and not self._hub.consoles:
            self._write_steps(job)
            self._write_job(job, with_workers=True)
            self._fetch(job, self._tell_when_written(job))
        super()._hear(event)

    async def _write_stop(
        self,
        job: Job,
        attempt: int,
        runs: list[Run],
        *,
        evidence: bool,
        finding: Finding | None = None,
    ) -> None:
        self._write_steps(job)
        await super()._write_stop(job, attempt, runs, evidence=evidence, finding=finding)
        await self._tell_when_written(job)

    async def _tell_when_written(self, job: Job) -> None:
        self._flush(everything=False)
        failures = self._writes.failures
        await asyncio.wrap_future(self._writes.submit(Task(lambda writer: None)))
        if failures == self._writes.failures and not job.saved_in:
            self._tell(job)

    def _hear_summary(self, job: Job, worker: Worker, summary: Summary) -> None:
        if worker in self._written:
            super()._hear_summary(job, worker, summary)

    def _write_steps(self, job: Job) -> None:
        """Write what the server remembers. Later steps are written as they come."""
        for worker in job.workers.values():
            if worker not in self._written:
                self._written.add(worker)
                summary, history = worker.history.as_summary(), worker.history
                summary.steps.extend(history.steps[-_LAST_STEPS:])
                summary.seconds.extend(history.seconds[-_LAST_STEPS:])
                summary.load_seconds.extend(history.load_seconds[-_LAST_STEPS:])
                summary.losses.extend(history.losses[-_LAST_STEPS:])
                self._hear_summary(job, worker, summary)
