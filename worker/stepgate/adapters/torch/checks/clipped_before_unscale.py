"""Gradients that are clipped while a GradScaler still has them scaled."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.optimizers import weights_of
from stepgate.agent.interface import Observation
from stepgate_common.frame import Location

MAX_SHARE_OF_SCALE = 0.05
"""A limit above this share of the scale was multiplied by it on purpose."""
LEAST_SHRINKING = 2


class _Clip(NamedTuple):
    by: str
    limit: float
    at: Location | None


class ClipOrder:
    """A clip is only suspected. The update that follows shows the scale, and the norm."""

    def __init__(self) -> None:
        self.suspect: _Clip | None = None
        self.reported = False

    def is_early(self, scalers: Iterable[Any], optimizers: Collection[Any], clipped: Any) -> bool:
        """`clipped` is the list of weights, if the clip was given one."""
        stages = {
            key: stage for each in scalers for key, stage in _internals.scaler_stages(each).items()
        }
        unscaled = {key for key, stage in stages.items() if stage != "READY"}
        if not unscaled:
            return True
        if not isinstance(clipped, list) or not clipped or unscaled - set(map(id, optimizers)):
            return False
        owners = [each for each in optimizers if any(w is clipped[0] for w in weights_of(each))]
        return bool(owners) and unscaled.isdisjoint(map(id, owners))

    def clipped(self, by: str, limit: float, at: Location | None) -> None:
        self.suspect = _Clip(by, limit, at)

    def judge(
        self, scale: float, norm: float | None, weights: Iterable[Tensor]
    ) -> Observation | None:
        """`norm` is that of the scaled gradients, from before the clip."""
        clip, self.suspect = self.suspect, None
        if clip is None or norm is None or not math.isfinite(norm) or scale <= 1:
            return None
        size = norm if clip.by == "norm" else norm / math.sqrt(sum(w.numel() for w in weights) or 1)
        if not 0 < clip.limit < min(size / LEAST_SHRINKING, scale * MAX_SHARE_OF_SCALE):
            return None
        self.reported = True
        message = (
            f"Gradients were clipped to {clip.by} {clip.limit:g} while they were still scaled by "
            f"{scale:g}, with a norm of {norm:.4g}. After unscaling, the limit is in effect "
            f"{clip.limit / scale:.3g}, where their true norm was {norm / scale:.3g}."
        )
        fix = "Call scaler.unscale_(optimizer) before the clip."
        return Observation(
            "clipped_before_unscale", "gradients", message, fix, "update", location=clip.at
        )
