"""Decide what goes into a recording: every job's steps, findings and stops, with their tensors."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from stepgate_protos.errors import StepgateError
from stepgate_protos.messages import copy_of
from stepgate_protos.recording.writer import EVIDENCE, STEPS, STOPS, RecordingWriter
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Query, Snapshot, SnapshotQuery
from stepgate_server.core.hub import Event, Hub
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State, Worker
from stepgate_server.store.scribe import Scribe, Task

FLUSH_SECONDS = 0.5
WORKERS_SECONDS = 10.0
RANKS_PER_STOP = 4
MAX_STOP_BYTES = 2**25
MAX_SUMMARY_BYTES = 2**24
"""How many bytes of summaries may gather between two flushes."""
_STOP_SHARE = 8
Run = tuple[int, pb.Status, Snapshot]


@dataclass
class _Entry:
    """One job's place in the recording."""

    name: str
    id: int | None = None
    findings: list[bytes] = field(default_factory=list)
    workers_at: float = -WORKERS_SECONDS
    failures: int = 0

    def id_in(self, writer: RecordingWriter) -> int:
        if self.id is None:
            self.id = writer.add_job(self.name)
        return self.id


class Recorder:
    """Listens to a hub, on its event loop. It never waits for the disk."""

    def __init__(self, hub: Hub, folder: str, max_bytes: int) -> None:
        self._hub = hub
        self._scribe = Scribe(RecordingWriter(folder, max_bytes))
        self._stop_bytes = hub.evidence_bytes = min(MAX_STOP_BYTES, max_bytes // _STOP_SHARE)
        self._entries: WeakKeyDictionary[Job, _Entry] = WeakKeyDictionary()
        self._summaries: list[tuple[_Entry, int, pb.Summary]] = []
        self._summary_bytes = self._unheard_steps = 0
        self._fetches: set[asyncio.Task[None]] = set()
        self._clock = asyncio.create_task(self._keep_time())
        hub.listeners.append(self._hear)
        hub.on_summary = self._hear_summary

    def close(self) -> None:
        self._clock.cancel()
        self._flush(everything=True)
        self._scribe.close()

    def _entry(self, job: Job) -> _Entry:
        return self._entries.setdefault(job, _Entry(job.name))

    def _hear_summary(self, job: Job, worker: Worker, summary: pb.Summary) -> None:
        kept = copy_of(summary)
        kept.ClearField("samples")
        if self._summary_bytes + kept.ByteSize() > MAX_SUMMARY_BYTES:
            self._unheard_steps += len(kept.steps)
        else:
            self._summary_bytes += kept.ByteSize()
            self._summaries.append((self._entry(job), worker.rank, kept))

    def _hear(self, event: Event) -> None:
        job = event.job
        if event.kind not in ("resumed", "lost"):
            self._write_job(job, with_workers=True)
        if event.kind == "stopped":
            self._fetch(job, self._save_stop(job))
        elif event.finding is not None and event.finding.kept:
            self._fetch(job, self._save_evidence(job, event.finding))

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            self._flush(everything=False)

    def _flush(self, *, everything: bool) -> None:
        for job in self._hub.jobs.values():
            entry = self._entry(job)
            if not job.ended or entry.failures != self._scribe.failures:
                due = time.monotonic() - entry.workers_at > WORKERS_SECONDS
                self._write_job(job, with_workers=everything or due)
        summaries, size, unheard = self._summaries, self._summary_bytes, self._unheard_steps
        self._summaries, self._summary_bytes, self._unheard_steps = [], 0, 0

        def write(writer: RecordingWriter) -> None:
            writer.add_summaries([(entry.id_in(writer), rank, s) for entry, rank, s in summaries])
            if unheard:
                writer.note_dropped(STEPS, unheard)

        if summaries or unheard:
            steps = sum(len(summary.steps) for _, _, summary in summaries)
            self._scribe.submit(Task(write, STEPS, steps + unheard, size))

    def _write_job(self, job: Job, *, with_workers: bool) -> None:
        entry = self._entry(job)
        again, entry.failures = entry.failures != self._scribe.failures, self._scribe.failures
        if with_workers or again:
            entry.workers_at = time.monotonic()
            workers = [(worker.hello, worker.status) for worker in job.workers.values()]
            self._scribe.submit(Task(lambda w: w.set_workers(entry.id_in(w), workers)))
        packed = [finding.SerializeToString() for finding in (*job.findings, *job.warnings)]
        if again or packed != entry.findings:
            entry.findings, findings = packed, [Finding.FromString(data) for data in packed]
            self._scribe.submit(Task(lambda w: w.set_findings(entry.id_in(w), findings)))

    def _fetch(self, job: Job, saving: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            job.saving -= 1
            self._fetches.discard(task)

        job.saving += 1
        task = asyncio.create_task(saving)
        self._fetches.add(task)
        task.add_done_callback(done)

    async def _save_stop(self, job: Job) -> None:
        held = [worker for worker in job.live() if worker.state is State.HELD]
        held.sort(key=lambda worker: (worker.rank != job.focus, worker.rank))
        held = held[:RANKS_PER_STOP]
        evidence = any(w.own_stop and w.own_stop.reason == pb.REASON_FAULT for w in held)

        async def fetch(worker: Worker) -> Run | None:
            share = 1 if len(held) == 1 else 2 if worker is held[0] else 2 * (len(held) - 1)
            query = Query(snapshot=SnapshotQuery(max_bytes=self._stop_bytes // share))
            status = worker.status
            with suppress(StepgateError):
                return worker.rank, status, (await worker.ask(query)).snapshot
            return None

        if held:
            runs = [run for run in await asyncio.gather(*map(fetch, held)) if run]
            self._write_stop(job, runs, evidence=evidence)

    async def _save_evidence(self, job: Job, finding: Finding) -> None:
        worker, query = job.workers[finding.rank], SnapshotQuery(finding=finding.id)
        try:
            snapshot = (await worker.ask(Query(snapshot=query))).snapshot
        except StepgateError:
            self._write_stop(job, [], evidence=True)
            return
        at = pb.Position(step=finding.step + (finding.phase == "update"), run=snapshot.run)
        at.training = snapshot.graph.training
        if snapshot.HasField("epoch"):
            at.epoch = snapshot.epoch
        stop = pb.Stop(reason=pb.REASON_FAULT, finding=finding.id, op=finding.op)
        stop.location.CopyFrom(finding.location)
        run = worker.rank, pb.Status(position=at, stop=stop), snapshot
        self._write_stop(job, [run], evidence=True)
        query.received = True
        with suppress(StepgateError):
            await worker.ask(Query(snapshot=query))

    def _write_stop(self, job: Job, runs: list[Run], *, evidence: bool) -> None:
        entry, what = self._entry(job), EVIDENCE if evidence else STOPS

        def write(writer: RecordingWriter) -> None:
            if runs:
                writer.add_stop(entry.id_in(writer), runs, evidence=evidence)
            else:
                writer.note_dropped(what, 1)

        self._scribe.submit(Task(write, what, 1, sum(run[2].ByteSize() for run in runs)))
