"""Tell a job that drops a bad update now and then from one that can no longer train."""

from stepgate.agent.interface import Sentinels

LASTING = 8
"""How many updates in a row a job must drop before that can be a fault."""
KEPT_OUT = "The job kept it from the weights."
_TO_SEE_WHERE = "If that is not meant, `run -f has_inf_or_nan` at a console names the op."


class Drops:
    """Follows the updates that a job drops by itself.

    It uses only what all ranks know alike, so that they all call it a fault in the same step.
    """

    def __init__(self) -> None:
        self.since: int | None = None
        """The first step of the present streak."""
        self._scales: dict[int, float] = {}

    def applied(self) -> None:
        if self.since is not None:
            self.since, self._scales = None, {}

    def dropped(self, step: int, scale: float) -> bool:
        """Return whether the drops have lasted, with no lower loss scale left to try."""
        self.since = step if self.since is None else self.since
        self._scales[step] = scale
        earlier = self._scales.pop(step + 1 - LASTING, None)
        return earlier is not None and (scale <= 1 or scale >= earlier)

    def judge(self, trip: Sentinels, step: int, *, hunting: bool) -> Sentinels:
        """Make a warning of a NaN that left the weights alone, unless it lasts or is hunted."""
        if self.dropped(step, 1.0):
            note = f"Every step since step {self.since} has had one, and kept it from the weights."
            return trip._replace(dropped=False, since=self.since, note=note)
        if hunting:
            return trip._replace(dropped=False, note=KEPT_OUT)
        return trip._replace(dropped=True, unexplained=True, note=KEPT_OUT, remedy=_TO_SEE_WHERE)
