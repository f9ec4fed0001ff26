"""An error that ended a rank: the first one raised."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.reports import copy_of, name_ranks, reports


def find(job: Job) -> list[Finding]:
    errors = [report for report in reports(job, "exception") if not report.handled]
    if not errors:
        return []
    errors.sort(key=lambda report: (report.secondary, report.step, report.time))
    root = copy_of(errors[0])
    if others := {report.rank for report in errors} - {root.rank}:
        root.consequences.append(f"{name_ranks(others)} then raised too")
    return [root]
