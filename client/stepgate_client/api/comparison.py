"""What `stepgate compare` learned of two traces, for the terminal, the JSON file and the page."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from stepgate_client.api.report import VERSION, Examined, count


@dataclass(frozen=True, repr=False)
class Comparison:
    """It is true if the runs agree, and prints as `stepgate compare` does."""

    runs: list[str]
    """The two folders: A, and then B."""
    steps: list[int]
    """The steps that were compared, by A's numbers."""
    tensors: int
    exact: bool
    examined: Examined
    findings: list[dict[str, Any]]
    """One `runs_differ` finding, or none."""
    differences: list[dict[str, Any]]
    """For each `layer` and `step`, the difference in its `output`, `gradient` and `weight`."""

    @property
    def agree(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.agree

    @property
    def outcome(self) -> str:
        if self.findings:
            return f"The runs part at step {self.findings[0]['step']}."
        first, last = self.steps[0], self.steps[-1]
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        how = "bit for bit" if self.exact else "within rounding"
        return f"The runs agree {how} in {steps}: {count(self.tensors, 'tensor')} compared."

    def as_json(self) -> dict[str, Any]:
        head = {"version": VERSION, "outcome": self.outcome, "agree": self.agree, "warnings": []}
        return head | asdict(self)

    def __repr__(self) -> str:
        from stepgate_client.render.comparison import comparison_text

        return comparison_text(self)

    def _repr_html_(self) -> str:
        from stepgate_client.render.comparison import comparison_html

        return comparison_html(self)
