"""Tell a loss scale that is finding its level from a fault that no scale will cure."""

LASTING = 8
"""How many updates in a row a job must drop before that can be a fault."""


class Drops:
    """Follows the updates that a job drops by itself.

    It uses only what all ranks know alike, so that they all call it a fault in the same step.
    """

    def __init__(self) -> None:
        self.since: int | None = None
        """The first step of the present streak."""
        self._scales: dict[int, float] = {}

    def applied(self) -> None:
        self.since, self._scales = None, {}

    def dropped(self, step: int, scale: float) -> bool:
        """Return whether the drops have lasted, with no lower loss scale left to try."""
        self.since = step if self.since is None else self.since
        self._scales[step] = scale
        earlier = self._scales.pop(step + 1 - LASTING, None)
        return earlier is not None and (scale <= 1 or scale >= earlier)
