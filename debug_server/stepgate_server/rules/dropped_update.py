"""A NaN or an Inf that the job kept from its weights by itself. It is only a warning."""

from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.reports import reports


def find(job: Job, findings: list[Finding]) -> list[Finding]:
    """Warn of the first, unless it proved to be the start of a fault that has a finding."""
    dropped = [report for report in reports(job, "non_finite") if report.warning]
    if not dropped:
        return []
    first = copy_of(min(dropped, key=lambda report: (report.step, report.secondary, report.rank)))
    if first.secondary:
        first.ClearField("rank")
    lasted = any(found.kind == "non_finite" and found.step <= first.step for found in findings)
    return [] if lasted else [first]
