"""The rules: one file for each diagnosis.

They run a few times a second. Those that need more than a job's present state keep a small digest
of what they have seen, so that a finding outlives the history that showed it.
"""

from weakref import WeakKeyDictionary

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules import (
    causes,
    dropped_update,
    non_finite,
    not_updated,
    stale_gradients,
    workers_alike,
)
from stepgate_server.rules.breakdown import Breakdown
from stepgate_server.rules.duplicate_data import Duplicates
from stepgate_server.rules.hang import HANG_SECONDS
from stepgate_server.rules.replica_divergence import Divergence
from stepgate_server.rules.samples import Rounds
from stepgate_server.rules.straggler import Stragglers

__all__ = ["HANG_SECONDS", "diagnose"]


class _Casebook:
    """What the rules remember of one attempt of a job."""

    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        self.rounds = Rounds()
        self.divergence = Divergence()
        self.duplicates = Duplicates()
        self.stragglers = Stragglers()
        self.breakdown = Breakdown()


_casebooks: WeakKeyDictionary[Job, _Casebook] = WeakKeyDictionary()


def diagnose(job: Job, hang_seconds: float = HANG_SECONDS) -> list[Finding]:
    """Return a job's findings, root cause first, then its warnings, and set `job.hung`."""
    if (book := _casebooks.get(job)) is None or book.attempt != job.attempt:
        book = _casebooks[job] = _Casebook(job.attempt)
    for entry in book.rounds.take(job):
        book.divergence.see(entry)
        book.duplicates.see(entry)
    findings = [
        *non_finite.find(job),
        *book.breakdown.find(job, hang_seconds),
        *book.divergence.find(job),
        *stale_gradients.find(job),
        *not_updated.find(job),
        *book.duplicates.find(job),
        *book.stragglers.find(job, book.rounds.group_of),
        *workers_alike.find(job),
    ]
    warnings = [finding for finding in findings if finding.warning]
    findings = [finding for finding in findings if not finding.warning]
    return [*causes.arrange(job, findings), *dropped_update.find(job, findings), *warnings]
