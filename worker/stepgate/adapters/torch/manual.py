"""Find the updates of a job that has no optimizer, and changes its weights by itself."""

from typing import Any

from torch import Tensor, nn

from stepgate.adapters.torch.capture.replay import leaves_of
from stepgate.adapters.torch.tensors import storage_of, tensors_in


class ManualUpdates:
    """The update begins with the first write to a weight after backward, and ends with the last."""

    def __init__(self) -> None:
        self.weights: list[Tensor] = []
        self.pending: set[int] = set()
        """The storages of the weights that have a gradient, and have not been written to."""
        self.dropping = False
        self._storages: set[int] = set()

    def weights_for(self, roots: list[Tensor]) -> list[Tensor]:
        leaves = leaves_of(roots)
        return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves

    def went_unseen(self, weights: list[Tensor]) -> bool:
        """Whether an update has gone by with no write, as one does that makes its weights anew."""
        return bool(self.pending) and not {*map(id, weights)} & {*map(id, self.weights)}

    def expect(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self._storages = {id(storage_of(weight)) for weight in weights}
        self.pending = set(self._storages)

    def writes_weight(self, target: Any) -> bool:
        touched = {id(storage_of(tensor)) for tensor in tensors_in(target)} & self._storages
        self.pending -= touched
        return bool(touched)
