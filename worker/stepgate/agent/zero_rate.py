"""A schedule that has run out, so that much of the job trains at a learning rate of 0."""

from stepgate_protos.v1.finding_pb2 import Finding

FEWEST_STEPS = 16
LEAST_SHARE = 0.25
NEXT_TO_NOTHING = 1e-7
"""A rate below this share of its peak counts as 0."""


class ZeroRate:
    """A rate that warms up from 0, or only ends there, is at 0 for too few steps to count."""

    def __init__(self) -> None:
        self._peak = 0.0
        self._steps = self._zeros = 0
        self._since = 0
        self._told_at = 0
        self._finding: Finding | None = None

    def add(self, step: int, rate: float) -> Finding | None:
        """Take a step's highest rate. Return the finding if it is new, grown or withdrawn."""
        self._steps += 1
        if rate > self._peak * NEXT_TO_NOTHING or not self._peak:
            self._peak, self._zeros = max(self._peak, rate), 0
            finding, self._finding = self._finding, None
            if finding is not None:  # It was a pause.
                finding.handled, self._told_at = True, 0
            return finding
        self._since, self._zeros = self._since if self._zeros else step, self._zeros + 1
        if self._zeros < max(FEWEST_STEPS, LEAST_SHARE * self._steps, 1.1 * self._told_at):
            return None
        self._told_at = self._zeros
        finding = self._finding = self._finding or Finding(
            kind="zero_learning_rate", step=self._since
        )
        finding.subject, finding.phase, finding.evidence = "learning_rate", "update", "observed"
        finding.message = (
            f"The learning rate fell from {self._peak:.3g} to {rate:.3g} by step {self._since}, "
            f"and has stayed there for {self._zeros:,} of the first {self._steps:,} steps."
        )
        finding.fix = (
            "Give the schedule the job's real number of updates, and step it as often as it "
            "expects: once for each update, or once for each epoch."
        )
        return finding
