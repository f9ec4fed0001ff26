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
    # A worker names one weight for each optimizer, and one missing call may spoil them all.
    explains=lambda job, cause, effect: effect.kind in ("replica_divergence", "stale_gradients"),
    as_effect="the gradient of {subject} was not cleared",
)


@rule(KIND)
def find(facts: Facts) -> list[Finding]:
    return merged(facts.job, KIND.name)
