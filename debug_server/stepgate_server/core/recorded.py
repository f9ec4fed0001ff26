"""A job that is gone, shown from its recording: it stands at one recorded stop at a time."""

import math
from collections.abc import AsyncGenerator, Callable, Mapping

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_common.inspection.inspector import Inspector
from stepgate_common.recording.reader import RecordedRun, RecordedStop, RecordingReader
from stepgate_common.tensors.codec import encode
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer, Query
from stepgate_protos.v1.tensor_pb2 import TensorChunk
from stepgate_server.core.history import RECORDED, History
from stepgate_server.core.job import Job
from stepgate_server.core.verdict import JobVerdict
from stepgate_server.core.worker import State, Worker

_CANNOT_RUN = "A recording cannot run. `stops` lists its stops; `goto` goes to one."


class RecordedPort:
    """Answers for a worker, from the run that it recorded at the present stop."""

    def __init__(self, recording: RecordingReader, run: RecordedRun) -> None:
        self.refusals: Mapping[Capability, str] = {}
        self._recording, self._run = recording, run
        self._opened: Inspector | None = None

    def direct(self, directive: pb.Directive) -> None:
        """There is nobody to direct."""

    def beat(self, attended: bool) -> None:
        """There is no lease."""

    def close(self) -> None:
        """There is no connection."""

    async def ask(self, query: Query) -> Answer:
        answer = self._inspector().answer(query)
        assert isinstance(answer, Answer)
        return answer

    async def read(self, query: Query) -> AsyncGenerator[TensorChunk, None]:
        value = self._inspector().answer(query)
        if isinstance(value, Answer):
            raise StepgateError(value.error)
        for chunk in encode(value):
            yield chunk

    def _inspector(self) -> Inspector:
        self._opened = self._opened or self._recording.inspect(self._run)
        return self._opened


class RecordedJob(Job):
    """It opens at the stop of its first finding, or else at its last stop."""

    def __init__(self, name: str, recording: RecordingReader, job: int) -> None:
        self._last = {hello.rank: _as_it_ended(hello, at) for hello, at in recording.workers(job)}
        super().__init__(name, next(iter(self._last.values())).hello)
        self.recording = recording
        self._set_findings(recording.findings(job))
        self._commanded = True
        self.stops = [
            stop for stop in recording.stops(job) if stop.runs.keys() <= self._last.keys()
        ]
        self._number, self._id = 0, job
        self.attempt = recording.last_attempt(job)
        self._shown_attempt: int | None = None
        self.workers = {rank: _as_it_ended(w.hello, w.status) for rank, w in self._last.items()}
        if self.stops:
            evidence = sorted(
                (stop for stop in self.stops if stop.evidence), key=self._is_of_warning
            )
            self.go_to(evidence[0] if evidence else self.stops[-1])
        else:
            self.ended_at = math.inf
            self._load_histories(self.attempt)

    @property
    def stop_number(self) -> int:
        return self._number

    @property
    def latest_workers(self) -> Mapping[int, Worker]:
        return self._last

    def require(self, capability: Capability) -> None:
        """It offers only the stacks that its findings kept."""
        if capability in (Capability.MOVE, Capability.ABORT):
            raise UnsupportedError(_CANNOT_RUN)
        if capability is not Capability.STACKS:
            raise UnsupportedError("That needs a live job, and this is a recording.")

    def reconcile(self, diagnose: Callable[[Job], JobVerdict | None]) -> None:
        """Nothing happens to a recording."""

    def go_to(self, stop: RecordedStop) -> None:
        """Show a stop. A rank that recorded no run there is shown as it ended."""
        self._number, self.stopped, self.focus = stop.id, True, next(iter(stop.runs))
        self._load_histories(stop.attempt)
        for rank, worker in self.workers.items():
            worker.forget_index()
            if run := stop.runs.get(rank):
                run.status.stop.number = stop.id
                worker.status, worker.state = run.status, State.HELD
                worker.port = RecordedPort(self.recording, run)
                worker.reports = self._reports_of(rank, stop.attempt)
            else:
                worker.status, worker.state, worker.port = self._last[rank].status, State.DONE, None

    def _reports_of(self, rank: int, attempt: int) -> dict[int, Finding]:
        """One that blames no rank may have come from any, so a rank's own takes its place."""
        found = [f for f in (*self.findings, *self.warnings) if f.id and f.attempt == attempt]
        own = {f.id: f for f in found if f.HasField("rank") and f.rank == rank}
        return {f.id: f for f in found if not f.HasField("rank")} | own

    def _is_of_warning(self, stop: RecordedStop) -> bool:
        return any(
            self._reports_of(rank, stop.attempt).get(run.status.stop.finding, Finding()).warning
            for rank, run in stop.runs.items()
        )

    def _load_histories(self, attempt: int) -> None:
        if attempt == self._shown_attempt:
            return
        self._shown_attempt = attempt
        for rank, worker in self.workers.items():
            history = worker.history = History(worker.hello.world_size, self.marks, RECORDED)
            # A step that was made twice is the shown attempt's, or else the latest's.
            attempts = self.recording.attempts(self._id, rank)
            for each in sorted(attempts, key=lambda each: (each == attempt, each)):
                for summary in self.recording.summaries(self._id, rank, each):
                    history.add(summary)


def _as_it_ended(hello: pb.Hello, status: pb.Status) -> Worker:
    hello.world_size = max(hello.world_size, 1)
    worker = Worker(hello)
    worker.status, worker.heard_at = status, math.inf
    worker.state = State.DONE if status.done else State.LOST
    return worker
