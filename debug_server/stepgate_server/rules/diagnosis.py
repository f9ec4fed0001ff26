"""Gather the facts about a job, run every rule on them, and put what they find in order."""

import logging
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from stepgate_common.control.gate import HANG_SECONDS
from stepgate_common.language.ignores import Ignore
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.core.verdict import JobVerdict
from stepgate_server.rules import causes
from stepgate_server.rules.errors import uncaught_errors
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import KINDS, RULES, Rule, Severity, kind_of
from stepgate_server.rules.reports import merged
from stepgate_server.rules.samples import Rounds
from stepgate_server.rules.stalls.timing import is_hung
from stepgate_server.rules.stalls.tracking import Stalls

MAX_UNDECLARED_KINDS = 20
_log = logging.getLogger("stepgate.server")


class Diagnoser:
    """Called a few times a second for each job."""

    def __init__(self, hang_seconds: float = HANG_SECONDS, ignores: Sequence[Ignore] = ()) -> None:
        self._hang_seconds, self._ignores = hang_seconds, ignores
        self._attempts: WeakKeyDictionary[Job, _Attempt] = WeakKeyDictionary()

    def __call__(self, job: Job) -> JobVerdict:
        if (attempt := self._attempts.get(job)) is None or attempt.number != job.attempt:
            attempt = self._attempts[job] = _Attempt(job.attempt)
        return attempt.diagnose(job, self._hang_seconds, self._ignores)


class _Attempt:
    """What is remembered of one attempt of a job."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._rules = {kinds: make() for kinds, make in RULES.items()}
        self._found: dict[tuple[str, ...], list[Finding]] = {}
        self._failed: list[str] = []
        self._rounds = Rounds()
        self._stalls = Stalls()

    def diagnose(self, job: Job, hang_seconds: float, ignores: Sequence[Ignore]) -> JobVerdict:
        rounds, errors, stalls = list(self._rounds.take(job)), uncaught_errors(job), self._stalls
        stalls.seen.take_answers()
        hung = is_hung(job, stalls, errors, hang_seconds)
        facts = Facts(job, rounds, self._rounds.group_of, errors, stalls.stall, stalls.seen, hung)
        found = [each for rule in self._rules.items() for each in self._run(*rule, facts)]
        found += _undeclared(job)
        for finding in found:
            finding.warning |= kind_of(finding).severity is Severity.WARNING
            finding.evidence = finding.evidence or "observed"
        return JobVerdict(
            causes.arrange(job, found, ignores), hung, stalls.seen.take_requests(), self._failed
        )

    def _run(self, kinds: tuple[str, ...], rule: Rule, facts: Facts) -> list[Finding]:
        """A rule that fails keeps its last findings, and stops no other."""
        try:
            self._found[kinds] = list(rule(facts))
        except Exception:
            if kinds[0] not in self._failed:
                self._failed += kinds
                _log.exception("the rule for %s failed on job %r", kinds[0], facts.job.name)
        return [copy_of(finding) for finding in self._found.get(kinds, ())]


def _undeclared(job: Job) -> list[Finding]:
    """What a later release's workers found is passed on as they said it."""
    kinds = {report.kind for worker in job.workers.values() for report in worker.reports.values()}
    unknown = sorted(kinds - {"", *KINDS})[:MAX_UNDECLARED_KINDS]
    return [finding for kind in unknown for finding in merged(job, kind)]
