"""What `stepgate check` learned of a command, for the terminal, the JSON file and the page."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

VERSION = 1


@dataclass(frozen=True)
class Examined:
    """Sums over the command's jobs."""

    jobs: int = 0
    ranks: int = 0
    steps: int = 0
    restarts: int = 0
    unseen: list[str] = field(default_factory=list)
    """What could not be seen, a sentence each."""

    def __str__(self) -> str:
        jobs = f" of {self.jobs:,} jobs" * (self.jobs > 1)
        restarts = f", with {count(self.restarts, 'restart')}" * bool(self.restarts)
        return f"{count(self.steps, 'step')} on {count(self.ranks, 'rank')}{jobs}{restarts}"


@dataclass(frozen=True)
class Report:
    """It holds no argument of the command, since any of them may be a secret."""

    outcome: str
    """How the command ended, as in "exited with status 1"."""
    examined: Examined
    findings: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    ignored: int = 0
    programs: list[str] = field(default_factory=list)
    """The scripts that the workers ran, without their folders."""

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @property
    def headline(self) -> str:
        """Never "no findings" where nothing was looked at."""
        seen = self.findings or self.examined.steps
        parts = [count(len(self.findings), "finding") if seen else "nothing was examined"]
        parts += [count(len(self.warnings), "warning")] * bool(self.warnings)
        parts += [f"{self.ignored:,} ignored"] * bool(self.ignored)
        return ", ".join(parts)


def count(number: int, noun: str) -> str:
    return f"{f'{number:,}' if number else 'no'} {noun}{'s' * (number != 1)}"
