"""Weights of 16 bits whose updates mostly round away."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch.devices import Reading
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.tensors import dtype_name, sample
from stepgate.agent.interface import Observation
from stepgate_common.frame import Location

MAX_WEIGHTS, ELEMENTS = 16, 1024
LOST_SHARE, FEWEST_ELEMENTS = 0.75, 32
REPEATS = 3
_NARROW = (torch.bfloat16, torch.float16)
_ROUNDING_TO_NEAREST = ("torch.optim.", "transformers.")
"""Others' optimizers may keep a remainder, or round at random, and so lose nothing."""


class LostUpdates:
    """Compares some elements before and after an update, in a few steps of each doubling.

    A rate that is warming up, or has decayed to under half its peak, is meant to be small.
    """

    def __init__(self) -> None:
        self.due = 2
        """The next count of steps at which to look."""
        self._before: list[tuple[Weight, Tensor, Tensor]] = []
        self._awaited: tuple[Reading, float, Any] | None = None
        self._rate = self._peak = 0.0
        self._times = 0

    def before_update(
        self, optimizer: Any, weights: Sequence[Weight], rate: float, steps: int
    ) -> None:
        """`rate` is the highest of the optimizer's."""
        self.due = steps + max(2, steps // 4)
        self._peak, self._rate, settled = max(self._peak, rate), rate, rate <= self._rate
        plain = type(optimizer).__module__.startswith(_ROUNDING_TO_NEAREST)
        if not (plain and settled and 0 < self._peak <= 2 * rate):
            return
        narrow = [
            each for each in weights if each.tensor.dtype in _NARROW and each.tensor.dim() > 1
        ]
        for each in narrow[:: -(-len(narrow) // MAX_WEIGHTS) or 1]:
            part, gradient = each.value(), each.gradient()
            if part and gradient and not gradient.values.is_sparse and part.values.dtype in _NARROW:
                pushed = sample(gradient.values, ELEMENTS).flatten() != 0
                self._before.append((each, sample(part.values, ELEMENTS).flatten().clone(), pushed))

    @property
    def is_open(self) -> bool:
        return bool(self._before)

    def after_update(self) -> None:
        before, self._before, counts = self._before, [], []
        for each, old, pushed in before:
            if part := each.value():
                same = sample(part.values, ELEMENTS).flatten() == old
                counts.append(
                    torch.stack([pushed.sum(), (same & pushed).sum()]).to(before[0][1].device)
                )
        if counts:
            self._awaited = Reading(torch.stack(counts).sum(0)), self._rate, before[0][1].dtype

    def verdict(self, at: Location | None) -> Observation | None:
        """Call it after a step's sync."""
        if self._awaited is None or self._awaited[0].arrived is None:
            return None
        (reading, rate, dtype), self._awaited = self._awaited, None
        pushed, lost = reading.get().tolist()
        self._times = (
            self._times + 1 if pushed >= FEWEST_ELEMENTS and lost >= LOST_SHARE * pushed else 0
        )
        if self._times < REPEATS:
            return None
        self.due = 2**62
        message = (
            f"{lost / pushed:.0%} of {pushed:,} sampled {dtype_name(dtype)} weights had a gradient "
            f"and did not change. At a learning rate of {rate:g}, their updates are below half the "
            "gap to the next number, and round away."
        )
        fix = (
            "Keep the weights in float32 and compute under torch.autocast, or use an optimizer "
            "that keeps a float32 copy."
        )
        return Observation("lost_updates", dtype_name(dtype), message, fix, "update", location=at)

    @property
    def is_awaited(self) -> bool:
        return self._awaited is not None
