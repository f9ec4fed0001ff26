"""Trainable weights that never change. Each worker sees it for itself, and reports it."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import merged

KIND = Kind(
    "not_updated",
    Severity.WASTEFUL,
    "a trainable weight never changes",
    order=10,
    as_effect="{subject} did not change",
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    return merged(facts.job, KIND.name)
