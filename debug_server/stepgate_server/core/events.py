"""What listeners are told of a job: each thing once."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

from stepgate_common.findings import identity
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

_MAX_WITHDRAWN_FINDINGS = 1000
EventKind = Literal[
    "joined", "stopped", "resumed", "finding", "warning", "lost", "restarted", "ended"
]


@dataclass(frozen=True)
class JobEvent:
    """Something that happened to a job."""

    kind: EventKind
    job: Job
    worker: Worker | None = None
    finding: Finding | None = None


class Announced:
    """What has been told of one job."""

    def __init__(self) -> None:
        self._joined = self._ended = False
        self._attempt = self._stop = 0
        self._findings: set[Hashable] = set()

    def catch_up(self, job: Job) -> Iterator[JobEvent]:
        """Yield what has happened since the last call."""
        if not self._joined:
            self._joined = True
            yield JobEvent("joined", job)
        if job.attempt != self._attempt:
            self._attempt = job.attempt
            yield JobEvent("restarted", job)
        present = {identity(each): each for each in (*job.findings, *job.warnings)}
        if len(self._findings) > len(present) + _MAX_WITHDRAWN_FINDINGS:
            self._findings &= present.keys()
        for key, finding in present.items():
            if key not in self._findings:
                self._findings.add(key)
                yield JobEvent("warning" if finding.warning else "finding", job, finding=finding)
        if job.stop_number != self._stop and not job.joining and not job.ended:
            self._stop = job.stop_number
            yield JobEvent("stopped" if job.stopped else "resumed", job)
        was_ended, self._ended = self._ended, job.ended
        if job.ended and not was_ended:
            yield JobEvent("ended", job)
