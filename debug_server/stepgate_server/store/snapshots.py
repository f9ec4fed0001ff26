"""Ask workers for the runs that a recording keeps: held ones, and faulty ones they went on from."""

import asyncio
from contextlib import suppress

from stepgate_common.errors import StepgateError
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Query, Snapshot, SnapshotQuery
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State, Worker

RANKS_PER_STOP = 4
MAX_WAITING_ERRORS = 16
Run = tuple[int, pb.Status, Snapshot]
ReportKey = tuple[int, float, int, int]


def report_key(finding: Finding) -> ReportKey:
    """Names a worker's report, the earliest first. A restarted rank uses the same ids again."""
    return finding.step, finding.time, finding.rank, finding.id


def held_workers(job: Job) -> list[Worker]:
    """Return those whose runs make up a stop, the cause first."""
    held = [worker for worker in job.live() if worker.state is State.HELD]
    held.sort(key=lambda worker: (worker.rank != job.focus, worker.rank))
    return held[:RANKS_PER_STOP]


async def held_runs(held: list[Worker], max_bytes: int) -> list[Run]:
    """The first worker has half of `max_bytes`, and the others share the rest."""

    async def fetch(worker: Worker) -> Run | None:
        share = 1 if len(held) == 1 else 2 if worker is held[0] else 2 * (len(held) - 1)
        query = Query(snapshot=SnapshotQuery(max_bytes=max_bytes // share))
        status = worker.status
        with suppress(StepgateError):
            return worker.rank, status, (await worker.ask(query)).snapshot
        return None

    return [run for run in await asyncio.gather(*map(fetch, held)) if run]


class KeptRuns:
    """An error is a finding only once its rank has gone, so its run is fetched at the report."""

    def __init__(self) -> None:
        self._errors: dict[tuple[Job, ReportKey], asyncio.Task[Run | None]] = {}

    def hear(self, job: Job, worker: Worker, report: Finding) -> None:
        if report.kind != "exception" or not report.kept:
            return
        key = report_key(report)
        if report.handled:
            self._errors.pop((job, key), None)
        elif (job, key) not in self._errors:
            rivals = sorted(other for each, other in self._errors if each is job)
            if len(rivals) >= RANKS_PER_STOP:  # The first error is the one to blame.
                if key > rivals[-1]:
                    return
                del self._errors[job, rivals[-1]]
            self._errors[job, key] = asyncio.create_task(_kept_run(worker, report))
            if len(self._errors) > MAX_WAITING_ERRORS:
                del self._errors[next(iter(self._errors))]

    def take(self, job: Job, finding: Finding) -> asyncio.Task[Run | None]:
        """Return the fetching of a finding's run, which gives None if the worker has it no more."""
        key = report_key(finding)
        fetching = self._errors.pop((job, key), None)
        return fetching or asyncio.create_task(_kept_run(_reporter(job, finding), finding))

    def forget(self, job: Job) -> None:
        self._errors = {key: run for key, run in self._errors.items() if key[0] is not job}


def _reporter(job: Job, finding: Finding) -> Worker | None:
    """A finding that blames no rank still began as some worker's report."""
    for worker in job.workers.values():
        report = worker.reports.get(finding.id)
        may_be = not finding.HasField("rank") or finding.rank == worker.rank
        if may_be and report is not None and report.time == finding.time:
            return worker
    return None


async def _kept_run(worker: Worker | None, finding: Finding) -> Run | None:
    if worker is None:
        return None
    query = SnapshotQuery(finding=finding.id)
    try:
        snapshot = (await worker.ask(Query(snapshot=query))).snapshot
    except StepgateError:
        return None
    query.received = True
    with suppress(StepgateError):
        await worker.ask(Query(snapshot=query))
    at = pb.Position(step=finding.step + (finding.phase == "update"), run=snapshot.run)
    at.training = snapshot.graph.training
    if snapshot.HasField("epoch"):
        at.epoch = snapshot.epoch
    stop = pb.Stop(reason=pb.REASON_FAULT, finding=finding.id, op=finding.op)
    stop.location.CopyFrom(finding.location)
    return worker.rank, pb.Status(position=at, stop=stop), snapshot
