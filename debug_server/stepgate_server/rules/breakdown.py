"""Why a job broke down. An error, a lost rank and a hang bring on one another, so one is chosen."""

import time

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job, awaits_death
from stepgate_server.rules import exception, hang, lost
from stepgate_server.rules.exception import Errors
from stepgate_server.rules.reports import agree, name_ranks
from stepgate_server.rules.stalls import Stalls

CAUSE_SECONDS = 2.0
"""How long after a broken collective its cause may still be on the way to the server."""


class Breakdown:
    def __init__(self) -> None:
        self._stalls = Stalls()
        self._broken_at: float | None = None

    def find(self, job: Job, hang_seconds: float) -> list[Finding]:
        errors = exception.gather(job)
        hang.watch(job, self._stalls, errors, hang_seconds)
        self._broken_at = (self._broken_at or time.monotonic()) if errors.of_peers else None
        found = self._root(job, errors)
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

    def _root(self, job: Job, errors: Errors) -> list[Finding]:
        stall, seen = self._stalls.stall, self._stalls.seen
        hung = stall if stall and stall.declared else None
        if errors.own and not (hung and hung.waiting and errors.own[0].rank not in hung.absent):
            found = exception.find(job, errors)
            if found and hung and hung.waiting and not errors.of_peers:
                found[0].consequences.append(f"{agree(hung.waiting, 'waits', 'wait')} for it")
            return found
        if any(map(awaits_death, job.workers.values())) and hung is None:
            return []
        if hung is None and self._broken_at is not None:
            if not job.ended and time.monotonic() - self._broken_at < CAUSE_SECONDS:
                return []
            has_culprit = stall is not None and stall.waiting and stall.absent
            hung = stall if has_culprit else hang.behind_errors(job, errors)
        if gone := lost.find(job, errors, stall):
            return gone
        if hung := hung or (stall if stall and stall.excuse and not errors.of_peers else None):
            return [hang.describe(job, hung, seen, errors)]
        return exception.find(job, errors) if errors.of_peers else []
