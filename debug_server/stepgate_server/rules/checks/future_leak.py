"""A next-token model that can see later positions. Each worker sees it for itself."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import as_warnings

KIND = Kind(
    "future_leak",
    Severity.WARNING,
    "in a next-token model, an output depends on a later position",
    order=125,
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    return as_warnings(facts.job, KIND.name)
