"""On PyTorch, whose own adapter is suspended while Keras's reports the step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from stepgate.adapters.keras.backends.base import Function, KerasBackend, StepRunner, Values
from stepgate.adapters.torch import suspended


class TorchBackend(KerasBackend):
    _function: Function

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        distributed = torch.distributed
        joined = distributed.is_available() and distributed.is_initialized()
        self.distributed = joined and distributed.get_world_size() > 1

    def train(self, function: Function, arguments: Values, steps: StepRunner) -> Any:
        self._function, logs = function, {}
        with suspended():
            for batch in arguments[0]:
                logs = steps.step(batch)
        return logs

    def run(self, batch: Any) -> Any:
        return self._function([batch])

    def copies(self) -> list[Any]:
        return [variable.value.detach().clone() for variable in self.variables]

    def non_finite(self, places: Sequence[int]) -> list[int]:
        sums = [self.variables[place].value.detach().sum().double() for place in places]
        if not sums:
            return []
        totals = torch.stack([each.to(sums[0].device) for each in sums]).tolist()
        return [p for p, total in zip(places, totals, strict=True) if not math.isfinite(total)]

    def gradients(self, function: Callable[[Values], Any], values: Values) -> Values:
        leaves = [value.detach().requires_grad_() for value in values]
        with torch.enable_grad():
            found: Values = torch.autograd.grad(function(leaves), leaves, allow_unused=True)
        return found

    @contextmanager
    def isolated(self) -> Iterator[None]:
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices), torch.no_grad():
            yield
