"""What the workers found for themselves."""

from stepgate_common.history.rows import ids_of, rows_to_proto
from stepgate_common.transport.messages import copy_of
from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job


def reports(job: Job, kind: str) -> list[Finding]:
    """Return what the workers reported of one kind. The rules change only copies of these."""
    return [
        report
        for worker in job.workers.values()
        for report in worker.reports.values()
        if report.kind == kind
    ]


def merged(job: Job, kind: str) -> list[Finding]:
    """Make one finding of what several ranks said alike. A rank is blamed only if it is alone."""
    alike: dict[str, list[Finding]] = {}
    for report in sorted(reports(job, kind), key=lambda report: (report.step, report.rank)):
        if not report.handled:
            alike.setdefault(report.subject, []).append(report)
    findings = []
    for group in alike.values():
        finding, ranks = copy_of(group[0]), {report.rank for report in group}
        if len(ranks) > 1:
            finding.ClearField("rank")
            finding.message += f" This is so on {name_ranks(ranks)}."
        findings.append(finding)
    return findings


def as_warnings(job: Job, kind: str) -> list[Finding]:
    """The same for what someone could mean. Each says how to silence it."""
    findings = merged(job, kind)
    for finding in findings:
        finding.fix += f" If it is meant, give --ignore {kind}."
    return findings


def add_rows(first: Finding, others: list[Finding]) -> None:
    """Join those of one step. Rows that stand out on any rank outrank whole batches."""
    known = [each for each in (first, *others) if each.HasField("rows")]
    if chosen := [each for each in known if not each.whole_batch] or known:
        rows = list(dict.fromkeys(row for each in chosen for row in ids_of(each.rows)))
        omitted, whole = sum(each.rows.omitted for each in chosen), chosen[0].whole_batch
        first.rows.CopyFrom(rows_to_proto(rows))
        first.rows.omitted += omitted
        first.whole_batch = whole
