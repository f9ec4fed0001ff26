"""The errors that no script caught: a rank's own, and those that a peer brought on."""

import re
from dataclasses import dataclass

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.reports import reports

_TRANSPORT = re.compile(
    r"gloo|nccl|process ?group|\bDist\w*Error|\bMPI|collective|TCPStore|monitored ?barrier",
    re.IGNORECASE,
)
_BROKEN = re.compile(
    r"(closed|reset) by (remote )?peer|timed? ?out|broken pipe|(read|write) error|socket closed"
    r"|remote (process|error)|aborted|was likely closed|failed to (recv|send|pass)",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)


@dataclass(frozen=True)
class Errors:
    """The errors that no script caught, each list with the earliest first."""

    own: list[Finding]
    of_peers: list[Finding]
    """Those that only say that another rank did not answer, or has gone."""

    @property
    def ranks(self) -> set[int]:
        return {report.rank for report in (*self.own, *self.of_peers)}

    @property
    def has_timeout(self) -> bool:
        """Whether some rank gave up waiting, as against finding its connection closed."""
        return any(_TIMED_OUT.search(report.message) for report in self.of_peers)


def uncaught_errors(job: Job) -> Errors:
    errors = Errors([], [])
    for report in sorted(reports(job, "exception"), key=lambda each: (each.step, each.time)):
        if not report.handled:
            (errors.of_peers if is_of_peer(job, report) else errors.own).append(report)
    return errors


def is_of_peer(job: Job, report: Finding) -> bool:
    """Whether an error only says that another rank did not answer, or has gone."""
    broken = _TRANSPORT.search(report.message) and _BROKEN.search(report.message)
    return report.secondary or bool(broken and job.world_size > 1)
