"""The gradients' norms as they were before any clipping."""

import math
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.devices import Number, Reading, each_norm, has_arrived, squares
from stepgate.adapters.torch.distributed.shards import Weight


class GradientNorms:
    """They are measured as the first clip begins, or else by the sentinels."""

    def __init__(self) -> None:
        self.clipping = ""
        """How the job last clipped, in words."""
        self.clear()

    def clear(self) -> None:
        """A backward pass is making new gradients."""
        self.clipped = False
        self.by_weight: tuple[list[str], Reading] | None = None
        self.scale = 1.0
        """What they must be divided by, where the optimizer is left to unscale them."""
        self._squares: Number | None = None
        self._taken: tuple[list[Tensor], list[Any], float] | None = None

    def norm_taken(self, trained: Sequence[Weight], tensors: list[Tensor], norm: Tensor) -> None:
        """If the script has the norm of just these gradients, a second pass can be spared."""
        plain = type(norm) is Tensor and norm.is_cpu and norm.dtype is torch.float32
        if plain and not self.clipped and len(tensors) == len(trained):
            weights = [each.tensor for each in trained]
            if all(map(is_, tensors, [weight.grad for weight in weights])):
                self._taken = weights, _marks(tensors), norm.item()

    def before_clip(self, trained: Sequence[Weight], how: str, *, by_weight: bool) -> None:
        """On a device each weight's norm comes with the total. On the host it costs more."""
        self.clipping = how
        if self.clipped:
            return
        taken, self._taken = self._taken, None
        if taken is not None and not by_weight:
            weights, marks, norm = taken
            if math.isfinite(norm) and _marks([weight.grad for weight in weights]) == marks:
                self.clipped, self._squares = True, norm**2
                return
        parts = {each.name: part.values for each in trained if (part := each.gradient())}
        self.clipped = bool(parts)
        if parts and (by_weight or not next(iter(parts.values())).is_cpu):
            self.by_weight = list(parts), Reading(each_norm(list(parts.values())))
        elif parts:
            self._squares = squares(parts.values())

    def judged(self, summed: Number | None, scale: float) -> None:
        """Take the sentinels' sum of squares; None for an update that a scaler has dropped."""
        self.scale = scale
        if summed is None:
            self._squares = self.by_weight = None
        elif not self.clipped:
            self._squares = summed

    def total(self) -> float | None:
        if self.by_weight is not None and (norms := self.by_weight[1].arrived) is not None:
            values = norms.tolist()
            return math.nan if math.isnan(sum(values)) else math.hypot(*values) / self.scale
        if self._squares is None or not has_arrived(self._squares):
            return None
        return math.sqrt(float(self._squares)) / self.scale


def _marks(gradients: Sequence[Tensor | None]) -> list[tuple[int, int] | None]:
    """Return what changes if a gradient is replaced or written to."""
    return [None if each is None else (id(each), _internals.version_of(each)) for each in gradients]
