"""Carry on a job that an earlier server began in the same recording."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

from stepgate_common.recording.reader import RecordingReader
from stepgate_common.recording.writer import RecordingWriter
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.worker_pb2 import Hello, Status

_KINDS_AT_A_STEP = ("hang", "lost_worker")
"""The server's own findings that happen at a step. Its others last, and are found again later."""


@dataclass
class StoredJob:
    """A job's row in a recording, and what earlier servers put there. For the writer's thread."""

    job: int
    findings: list[Finding] = field(default_factory=list)
    first_attempt: int = 0
    """The recording's number for what this server counts as attempt 0."""
    _runs: set[tuple[int, ...]] = field(default_factory=set)

    @classmethod
    def find(cls, writer: RecordingWriter, name: str, hellos: Sequence[Hello]) -> "StoredJob":
        """Return that of the job which these workers were in, or else begin a job."""
        if (resumed := writer.resume_job(hellos)) is None:
            return cls(writer.add_job(name))
        job, attempt = resumed
        with closing(RecordingReader(writer.file)) as recording:
            runs = {
                _run_key(stop.attempt, rank, run.status)
                for stop in recording.stops(job)
                for rank, run in stop.runs.items()
            }
            return cls(job, recording.findings(job), attempt, runs)

    def has_run(self, attempt: int, rank: int, status: Status) -> bool:
        return _run_key(self.first_attempt + attempt, rank, status) in self._runs

    def has_finding(self, finding: Finding) -> bool:
        new = self._renumbered(finding)
        return any(_are_one(old, new) for old in self.findings)

    def merged(self, verdict: Sequence[Finding]) -> list[Finding]:
        """Return the earlier findings and this server's, each once, in its fuller form."""
        found = [self._renumbered(finding) for finding in verdict]
        earlier = [
            next((new for new in found if _are_one(old, new) and _is_as_full(new, old)), old)
            for old in self.findings
        ]
        later = (new for new in found if not any(_are_one(old, new) for old in self.findings))
        return [*earlier, *later]

    def _renumbered(self, finding: Finding) -> Finding:
        renumbered = copy_of(finding)
        renumbered.attempt += self.first_attempt
        return renumbered


def _run_key(attempt: int, rank: int, status: Status) -> tuple[int, ...]:
    stop, at = status.stop, status.position
    return attempt, rank, stop.number, stop.finding, at.step, at.run


def _are_one(old: Finding, new: Finding) -> bool:
    if (old.kind, old.warning, old.attempt) != (new.kind, new.warning, new.attempt):
        return False
    both_blame = old.HasField("rank") and new.HasField("rank")
    if old.id and new.id:
        # Until the rank to blame is back, its peers' reports of the same fault stand for it.
        is_nan = old.kind == "non_finite"
        same_report = (old.rank, old.id, old.time) == (new.rank, new.id, new.time)
        return same_report or (is_nan and old.step == new.step and not both_blame)
    same_place = old.step == new.step or old.kind not in _KINDS_AT_A_STEP
    return same_place and (old.rank == new.rank or not both_blame)


def _is_as_full(new: Finding, old: Finding) -> bool:
    if new.HasField("rank") != old.HasField("rank"):
        return new.HasField("rank")
    return new.step == old.step and len(new.consequences) >= len(old.consequences)
