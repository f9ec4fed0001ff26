"""Stock TensorFlow workers that share an address, so that nothing tells their runs apart."""

from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import reports

KIND = Kind(
    "workers_alike",
    Severity.WASTEFUL,
    "[stock TensorFlow](tensorflow.md) workers cannot be told apart",
    order=40,
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    findings = [copy_of(report) for report in reports(facts.job, KIND.name)]
    for finding in findings:
        finding.ClearField("rank")
    return findings
