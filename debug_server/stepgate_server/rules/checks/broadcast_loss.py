"""Predictions and targets that broadcast against each other. Each worker sees it for itself."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import as_warnings

KIND = Kind(
    "broadcast_loss",
    Severity.WARNING,
    "predictions and targets broadcast, so every example meets every target",
    order=110,
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    return as_warnings(facts.job, KIND.name)
