"""Why a job broke down. An error, a lost rank and a hang bring on one another, so one is chosen."""

import time

from stepgate_common.wording import agree, name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.states import awaits_death
from stepgate_server.rules.checks.breakdown import exception, hang, lost
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import rule

CAUSE_SECONDS = 2.0
"""How long after a broken collective its cause may still be on the way to the server."""


@rule(exception.KIND, hang.KIND, lost.KIND)
class Breakdown:
    def __init__(self) -> None:
        self._broken_at: float | None = None

    def __call__(self, facts: Facts) -> list[Finding]:
        job, errors = facts.job, facts.errors
        self._broken_at = (self._broken_at or time.monotonic()) if errors.of_peers else None
        found = self._root(facts)
        for root in found:
            spared = {root.rank} if root.kind != "hang" else set()
            failed = {report.rank for report in errors.of_peers} - spared
            if failed and (errors.own or root.kind != "exception"):
                root.consequences.append(f"the collective then failed on {name_ranks(failed)}")
            if errors.own and root.kind != "exception":
                raised = name_ranks(report.rank for report in errors.own)
                root.consequences.append(f"{raised} then raised {errors.own[0].subject}")
            if ended := {worker.rank for worker in lost.lost_workers(job)} - errors.ranks - spared:
                root.consequences.append(f"{agree(ended, 'was', 'were')} then ended")
        return found

    def _root(self, facts: Facts) -> list[Finding]:
        job, errors, stall = facts.job, facts.errors, facts.stall
        hung = stall if stall and stall.declared else None
        if errors.own and not (hung and hung.waiting and errors.own[0].rank not in hung.absent):
            found = exception.find(facts)
            if found and hung and hung.waiting and not errors.of_peers:
                found[0].consequences.append(f"{agree(hung.waiting, 'waits', 'wait')} for it")
            return found
        if any(map(awaits_death, job.workers.values())) and hung is None:
            return []
        if hung is None and self._broken_at is not None:
            if not job.ended and time.monotonic() - self._broken_at < CAUSE_SECONDS:
                return []
            explains = stall is not None and stall.waiting and (stall.absent or stall.apart)
            hung = stall if explains else hang.behind_errors(job, errors)
        if gone := lost.find(job, errors, stall):
            return gone
        if hung := hung or (stall if stall and stall.excuse and not errors.of_peers else None):
            return [hang.describe(job, hung, facts.stacks, errors)]
        return exception.find(facts) if errors.of_peers else []
