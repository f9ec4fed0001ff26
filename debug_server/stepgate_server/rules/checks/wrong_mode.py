"""A model in the wrong one of its two modes. Each worker sees it for itself."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import as_warnings

KIND = Kind(
    "wrong_mode",
    Severity.WARNING,
    "the model trains in `eval()`, or is validated in `train()`",
    order=135,
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    return as_warnings(facts.job, KIND.name)
