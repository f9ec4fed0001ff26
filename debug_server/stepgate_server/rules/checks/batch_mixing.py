"""One example's output depends on another's input. Each worker sees it for itself."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import as_warnings

KIND = Kind(
    "batch_mixing", Severity.WARNING, "one example's output depends on another's input", order=120
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    return as_warnings(facts.job, KIND.name)
