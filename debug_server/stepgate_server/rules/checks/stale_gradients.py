"""Gradients that were applied, and then added to. Each worker sees it for itself."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.rules.facts import Facts
from stepgate_server.rules.registry import Kind, Severity, rule
from stepgate_server.rules.reports import merged

KIND = Kind(
    "stale_gradients",
    Severity.HARMFUL,
    "gradients that were applied are added to, not cleared",
    order=50,
    explains=lambda job, cause, effect: effect.kind == "replica_divergence",
    as_effect="the gradient of {subject} was not cleared",
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    """A worker names one weight for each optimizer, and one missing call may spoil them all."""
    found = merged(facts.job, KIND.name)
    for later in found[1:]:
        found[0].consequences.append(f"the gradient of {later.subject} is stale too")
    return found[:1]
