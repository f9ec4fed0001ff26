"""Put findings in order, root cause first, and list under a cause the findings that it explains."""

from collections.abc import Sequence

from stepgate_common.language.ignores import Ignore
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.registry import kind_of


def arrange(job: Job, findings: list[Finding], ignores: Sequence[Ignore]) -> list[Finding]:
    """Warnings come last. They and ignored findings explain nothing, and nothing explains them."""
    roots: list[Finding] = []
    causes: list[Finding] = []
    for finding in sorted((each for each in findings if not each.warning), key=_precedence):
        if any(ignore.matches(finding) for ignore in ignores):
            roots.append(finding)
        elif cause := next((each for each in causes if _explains(job, each, finding)), None):
            effect = kind_of(finding).as_effect
            cause.consequences.append(
                effect.format(rank=finding.rank, step=finding.step, subject=finding.subject)
            )
        else:
            roots.append(finding)
            causes.append(finding)
    warnings = (each for each in findings if each.warning)
    return roots + sorted(warnings, key=lambda each: (kind_of(each).severity, kind_of(each).order))


def _precedence(finding: Finding) -> tuple[int, int, int]:
    kind = kind_of(finding)
    return kind.severity, finding.step, kind.order


def _explains(job: Job, cause: Finding, effect: Finding) -> bool:
    explains = kind_of(cause).explains
    possible = kind_of(effect).as_effect and effect.step >= cause.step
    return bool(possible and explains and explains(job, cause, effect))
