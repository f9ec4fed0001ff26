"""Work out which updates make up one step, when a job has several optimizers."""

from typing import Any
from weakref import ref

from torch import Tensor


def weights_of(optimizer: Any) -> list[Tensor]:
    weights: list[Tensor] = []
    for group in optimizer.param_groups:
        weights += group["params"]
    return weights


class Updates:
    """A step ends with the last of the optimizers that took part in the step before.

    At first that is all of them. If one of those stays away, the step is ended late: by the next
    batch, or by another's second update. Optimizers go by their `id`, which is quick to look up.
    """

    def __init__(self) -> None:
        self.known: dict[int, ref[Any]] = {}
        self.begun: set[int] = set()
        """Those that have stepped in a step that is not over."""
        self._expected: set[int] = set()

    def optimizers(self) -> list[Any]:
        return [each for weak in list(self.known.values()) if (each := weak()) is not None]

    def weights(self) -> list[Tensor]:
        return [weight for each in self.optimizers() for weight in weights_of(each)]

    def add(self, optimizer: Any) -> None:
        key = id(optimizer)
        self.known[key] = ref(optimizer, lambda _: self._drop(key))
        self._expected.add(key)

    def nested(self, optimizer: Any) -> None:
        """This one is stepped by another, which stands for it."""
        self._expected.discard(id(optimizer))

    def joins_last_step(self, optimizer: Any, new_batch: bool) -> bool:
        """Whether this is a rare update, such as a GAN's generator's, in a step already counted."""
        if id(optimizer) in self._expected or self.begun or new_batch or not self._expected:
            return False
        mine = {id(weight) for weight in weights_of(optimizer)}
        others = [each for each in self.optimizers() if id(each) in self._expected]
        if any(id(weight) in mine for other in others for weight in weights_of(other)):
            return False
        self._expected.add(id(optimizer))
        return True

    def done(self, optimizer: Any) -> bool:
        """Note an update, and return whether it ends the step."""
        self.begun.add(id(optimizer))
        return self._expected <= self.begun

    def step_done(self) -> None:
        if self.begun:
            self._expected, self.begun = self.begun, set()

    def _drop(self, key: int) -> None:
        self.known.pop(key, None)
        self._expected.discard(key)
