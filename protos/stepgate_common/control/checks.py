"""The health checks that `break NAME` switches on, and their thresholds."""

import math
from typing import NamedTuple

from stepgate_common.errors import ExpressionError, quoted


class Check(NamedTuple):
    default: float
    meaning: str
    """When it fires, with {} for the threshold."""
    is_share: bool = False

    def words(self, value: float) -> str:
        """Write a threshold, or a value that is compared with it."""
        return f"{100 * value:.4g}%" if self.is_share else f"{value:.4g}"

    def describe(self, threshold: float) -> str:
        return self.meaning.format(self.words(threshold))


CHECKS = {
    "vanishing_gradients": Check(1e-6, "the norm of a weight matrix's gradient is below {}"),
    "exploding_gradients": Check(1e3, "the norm of a weight's gradient is above {}"),
    "dead_activations": Check(0.9, "over {} of a ReLU's units are 0 for the whole batch", True),
    "saturated_activations": Check(
        0.9, "over {} of a sigmoid's or a tanh's values are at its limits", True
    ),
    "update_ratio": Check(0.1, "one update moves a weight matrix by over {} of its norm"),
    "loss_spike": Check(5, "the loss is over {} times its recent median"),
    "loss_not_falling": Check(200, "the smoothed loss has set no new low for {} steps"),
}


def read_threshold(name: str, text: str) -> float:
    """Read a threshold, such as 1e-4 or 80%. With no text it is the check's default."""
    check = CHECKS[name]
    if not text:
        return check.default
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 < value < (1 if check.is_share else math.inf):
        wanted = "a share between 0 and 1, such as 80%" if check.is_share else "a number above 0"
        raise ExpressionError(
            f"The threshold of {name} is {wanted}, not {quoted(text)}. "
            f"Try `break {name} {check.words(check.default)}`."
        )
    return value
