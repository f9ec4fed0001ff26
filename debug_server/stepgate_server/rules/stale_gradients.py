"""Gradients that were applied, and then added to. Each worker sees it for itself."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.reports import merged


def find(job: Job) -> list[Finding]:
    """A worker names one weight for each optimizer, and one missing call may spoil them all."""
    found = merged(job, "stale_gradients")
    for later in found[1:]:
        found[0].consequences.append(f"the gradient of {later.subject} is stale too")
    return found[:1]
