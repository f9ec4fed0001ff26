"""When two findings are the same one, seen at two times, and which steps they mark."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from stepgate_protos.v1.finding_pb2 import Finding

MAX_MARKED = 128
EVALUATION = "output"
"""The subject of a NaN that a run which trains nothing has returned."""
_FIELDS = ("kind", "attempt", "rank", "step", "subject", "warning")


def identity(finding: Finding | Mapping[str, Any]) -> Hashable:
    """Return what stays the same while a finding of one job gathers its consequences.

    A message and its row have the same identity.
    """
    if isinstance(finding, Finding):
        finding = {field.name: value for field, value in finding.ListFields()}
    # A hang's subject is whatever the rank was last seen to call.
    fields = (name for name in _FIELDS if (name, finding.get("kind")) != ("subject", "hang"))
    return tuple(_plain(name, finding.get(name)) for name in fields)


def least_needed(reports: Mapping[int, Finding]) -> int:
    """Return the id of the one to drop from a worker's. The first findings hold the root cause."""
    return max(reports, key=lambda key: (reports[key].handled, reports[key].warning, key))


def marked_steps(findings: Iterable[Finding]) -> dict[int, None]:
    """Return the steps around which history keeps its detail, the most important first."""
    steps = [finding.step for finding in findings if finding.HasField("step")]
    return dict.fromkeys(list(dict.fromkeys(steps))[:MAX_MARKED])


def _plain(name: str, value: Any) -> str:
    """A rank or a step of 0 differs from none. In the other fields the two mean the same."""
    return repr(value if name in ("rank", "step") else value or None)
