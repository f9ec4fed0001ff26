"""Work out which updates make up one step, when a job has several optimizers."""

from typing import Any
from weakref import WeakSet

from torch import Tensor


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Updates:
    """A step ends with the last of the optimizers that took part in the step before.

    At first that is all of them. If one of those stays away, the step is ended late: by the next
    batch, or by another's second update.
    """

    def __init__(self) -> None:
        self.known: WeakSet[Any] = WeakSet()
        self._expected: WeakSet[Any] = WeakSet()
        self._done: list[Any] = []

    @property
    def begun(self) -> bool:
        return bool(self._done)

    def add(self, optimizer: Any) -> None:
        self.known.add(optimizer)
        self._expected.add(optimizer)

    def nested(self, optimizer: Any) -> None:
        """This one is stepped by another, which stands for it."""
        self._expected.discard(optimizer)

    def repeats(self, optimizer: Any) -> bool:
        return optimizer in self._done

    def belongs_to_last(self, optimizer: Any, new_batch: bool) -> bool:
        """Whether this is a rare update, such as a GAN's generator's, in a step already counted."""
        if self._done or new_batch or optimizer in self._expected or not self._expected:
            return False
        mine = {id(weight) for weight in weights_of(optimizer)}
        return not any(id(w) in mine for other in self._expected for w in weights_of(other))

    def done(self, optimizer: Any) -> bool:
        """Note an update, and return whether it ends the step."""
        if optimizer in self._expected and len(self._expected) == 1 and not self._done:
            return True
        self._done.append(optimizer)
        return all(each in self._done for each in self._expected)

    def expect(self, optimizer: Any) -> None:
        self._expected.add(optimizer)

    def step_done(self) -> None:
        if self._done:
            self._expected, self._done = WeakSet(self._done), []
