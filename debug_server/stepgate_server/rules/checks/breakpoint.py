"""The hits of `--break`. Each worker tests the conditions, and reports them."""

from stepgate_common.transport.messages import copy_of
from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import reports

KIND = Kind(
    "breakpoint",
    Severity.WARNING,
    "a condition given with `--break` was met",
    blames="the first that met it",
    order=300,
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    hits: dict[tuple[int, str], list[Finding]] = {}
    for report in sorted(reports(facts.job, KIND.name), key=lambda each: (each.step, each.rank)):
        hits.setdefault((report.step, report.subject), []).append(report)
    findings = []
    for first, *others in hits.values():
        findings.append(copy_of(first))
        if others:
            findings[-1].consequences.append(f"{name_ranks(r.rank for r in others)} met it too")
    return findings
