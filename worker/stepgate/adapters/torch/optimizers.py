"""The job's optimizers, by their `id`, and the weights that each changes."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn


def weights_of(optimizer: Any) -> list[Tensor]:
    """DeepSpeed's engine stands for its optimizer, which holds only flat partitions."""
    if isinstance(optimizer, nn.Module):
        return [weight for weight in optimizer.parameters() if weight.requires_grad]
    weights: list[Tensor] = []
    for group in optimizer.param_groups:
        weights += group["params"]
    return weights


def innermost(optimizer: Any) -> Any:
    """Return what holds the state, inside DeepSpeed's engine or a ZeroRedundancyOptimizer."""
    for _ in range(3):
        fields = vars(optimizer)
        held = fields.get("optimizer") or fields.get("optim")
        if held is None or not hasattr(held, "param_groups"):
            break
        optimizer = held
    return optimizer


def _steps_of(optimizer: Any) -> int:
    if isinstance(optimizer, nn.Module):
        return int(getattr(optimizer, "global_steps", 0))
    places = (*getattr(optimizer, "state", {}).values(), *optimizer.param_groups)
    steps = [each["step"] for each in places if isinstance(each, dict) and "step" in each]
    tensors = [each for each in steps if type(each) is Tensor and each.numel() == 1]
    on_device = [each.reshape(()) for each in tensors if each.device == tensors[0].device]
    largest = [torch.stack(on_device).max().item()] if on_device else []
    return int(max([*largest, *(each for each in steps if type(each) in (int, float))], default=0))


class Optimizers:
    """It keeps none alive."""

    def __init__(self, on_gone: Callable[[int], None]) -> None:
        self.known: dict[int, ref[Any]] = {}
        self.primed: set[int] = set()
        """Those that were stepped once with no gradients, only to make their state."""
        self._on_gone = on_gone

    def all(self) -> list[Any]:
        return [each for weak in list(self.known.values()) if (each := weak()) is not None]

    def weights(self) -> list[Tensor]:
        return [weight for each in self.all() for weight in weights_of(each)]

    def restored_steps(self) -> int:
        """Return how many updates their state has had. One may step several times in a step."""
        counts = {id(each): _steps_of(each) for each in self.all()}
        return min((n for key, n in counts.items() if n > (key in self.primed)), default=0)

    def add(self, optimizer: Any) -> None:
        key = id(optimizer)
        self.known[key] = ref(optimizer, lambda _: self.remove(key))

    def remove(self, key: int) -> None:
        self.known.pop(key, None)
        self._on_gone(key)

    def are_apart(self, optimizer: Any, others: Iterable[int]) -> bool:
        """Whether an optimizer shares no weight with some others."""
        mine, keys = {id(weight) for weight in weights_of(optimizer)}, set(others)
        theirs = (weights_of(each) for each in self.all() if id(each) in keys)
        return not any(id(weight) in mine for weights in theirs for weight in weights)
