"""The job's optimizers, by their `id`, and the weights that each changes."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

from torch import Tensor, nn


def weights_of(optimizer: Any) -> list[Tensor]:
    """DeepSpeed's engine stands for its optimizer, which holds only flat partitions."""
    if isinstance(optimizer, nn.Module):
        return [weight for weight in optimizer.parameters() if weight.requires_grad]
    weights: list[Tensor] = []
    for group in optimizer.param_groups:
        weights += group["params"]
    return weights


class Optimizers:
    """It keeps none alive."""

    def __init__(self, on_gone: Callable[[int], None]) -> None:
        self.known: dict[int, ref[Any]] = {}
        self._on_gone = on_gone

    def all(self) -> list[Any]:
        return [each for weak in list(self.known.values()) if (each := weak()) is not None]

    def weights(self) -> list[Tensor]:
        return [weight for each in self.all() for weight in weights_of(each)]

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
