"""How a kind of finding and its rule are declared. Order, `--ignore` and the docs follow."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.job import Job
from stepgate_server.rules.facts import Facts

Rule = Callable[[Facts], list[Finding]]
"""Returns all that is so now: a finding that it leaves out is withdrawn. It changes nothing."""
_Declared = TypeVar("_Declared", bound=Rule | Callable[[], Rule])


class Severity(IntEnum):
    """Findings are listed in this order."""

    HARMFUL = 0
    """It spoils or ends the job."""
    WASTEFUL = 1
    """It is wrong for certain, and the job still trains."""
    WARNING = 2
    """Someone could mean it. It holds no job, and fails `check` only under `--strict`."""


@dataclass(frozen=True)
class Kind:
    name: str
    severity: Severity
    meaning: str
    """For the manual's table, as is `blames`."""
    blames: str = ""
    order: int = 100
    """Within one severity and step, the lowest is the likeliest cause of the others."""
    explains: Callable[[Job, Finding, Finding], bool] | None = None
    """Whether a finding of this kind is the cause of another, which is no earlier."""
    as_effect: str = ""
    """How it is listed under a cause, with {rank}, {step} and {subject}. Empty if it never is."""
    breakdown: bool = False
    """Whether it says why the ranks stopped, as a signal to the job may also make them."""


KINDS: dict[str, Kind] = {}
RULES: dict[tuple[str, ...], Callable[[], Rule]] = {}
"""What makes each rule for a new job, by the kinds that it finds."""


def rule(*kinds: Kind) -> Callable[[_Declared], _Declared]:
    """Declare a rule: a function, or a class whose instance remembers one attempt of one job."""

    def declare(declared: _Declared) -> _Declared:
        for kind in kinds:
            if KINDS.setdefault(kind.name, kind) is not kind:
                raise ValueError(f"Two rules declare the kind {kind.name}.")
        make = declared if isinstance(declared, type) else lambda: declared
        RULES[tuple(kind.name for kind in kinds)] = make  # type: ignore[assignment]
        return declared

    return declare


def kind_of(finding: Finding) -> Kind:
    """A later release's worker, or its recording, may have a kind that is not declared here."""
    return KINDS.get(finding.kind) or Kind(finding.kind, Severity.WASTEFUL, "")


def in_order() -> list[Kind]:
    return sorted(KINDS.values(), key=lambda kind: (kind.severity, kind.order, kind.name))
