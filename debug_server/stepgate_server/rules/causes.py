"""Put findings in order, root cause first, and list under a cause the findings that it explains."""

import math

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job

NEAR_STEPS = 10
_ORDER = ("non_finite", "exception", "lost_worker", "hang", "stale_gradients", "replica_divergence")
"""The kinds that can bring on others. Within one step, the earlier is the likelier cause."""
_EFFECTS = {
    "replica_divergence": "the replicas' weights came apart at step {step}",
    "not_updated": "{subject} did not change",
    "stale_gradients": "the gradient of {subject} was not cleared",
    "exception": "rank {rank} raised {subject} at step {step}",
    "hang": "the job hung at step {step}",
}


def arrange(job: Job, findings: list[Finding]) -> list[Finding]:
    roots: list[Finding] = []
    for finding in sorted(findings, key=_precedence):
        if cause := next((root for root in roots if _explains(job, root, finding)), None):
            effect = _EFFECTS[finding.kind]
            cause.consequences.append(
                effect.format(rank=finding.rank, step=finding.step, subject=finding.subject)
            )
        else:
            roots.append(finding)
    return roots


def _precedence(finding: Finding) -> tuple[bool, int, int]:
    """What only wastes effort comes after what spoils or ends the job."""
    harmful = finding.kind in _ORDER
    return not harmful, finding.step, _ORDER.index(finding.kind) if harmful else 0


def _explains(job: Job, cause: Finding, effect: Finding) -> bool:
    if effect.kind not in _EFFECTS or effect.step < cause.step:
        return False
    if cause.kind == "non_finite":
        lasting = effect.kind == "replica_divergence" or _loss_is_spoiled(job, effect.rank)
        return lasting or effect.step <= cause.step + NEAR_STEPS
    if cause.kind == "replica_divergence":
        # A weight that only one rank leaves alone is how the replicas came apart.
        return effect.kind == "not_updated" and effect.HasField("rank")
    return cause.kind == "stale_gradients" and effect.kind == "replica_divergence"


def _loss_is_spoiled(job: Job, rank: int) -> bool:
    worker = job.workers.get(rank)
    return worker is not None and not all(map(math.isfinite, worker.history.losses[-1:]))
