"""A loader that repeats itself. Each worker sees it for itself."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import as_warnings

KIND = Kind(
    "repeated_data",
    Severity.WARNING,
    "the job sees the same samples again when it means to see new ones",
    order=150,
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    return as_warnings(facts.job, KIND.name)
