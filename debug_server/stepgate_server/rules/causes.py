"""Put findings in order, root cause first, and list under a cause the findings that it explains."""

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.registry import kind_of


def arrange(job: Job, findings: list[Finding]) -> list[Finding]:
    """Warnings come last. They explain nothing, and nothing explains them."""
    roots: list[Finding] = []
    for finding in sorted((each for each in findings if not each.warning), key=_precedence):
        if cause := next((root for root in roots if _explains(job, root, finding)), None):
            effect = kind_of(finding).as_effect
            cause.consequences.append(
                effect.format(rank=finding.rank, step=finding.step, subject=finding.subject)
            )
        else:
            roots.append(finding)
    warnings = (each for each in findings if each.warning)
    return roots + sorted(warnings, key=lambda each: (kind_of(each).severity, kind_of(each).order))


def _precedence(finding: Finding) -> tuple[int, int, int]:
    kind = kind_of(finding)
    return kind.severity, finding.step, kind.order


def _explains(job: Job, cause: Finding, effect: Finding) -> bool:
    explains = kind_of(cause).explains
    possible = kind_of(effect).as_effect and effect.step >= cause.step
    return bool(possible and explains and explains(job, cause, effect))
