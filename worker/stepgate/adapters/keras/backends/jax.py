"""On JAX the variables are empty during an epoch: their values go from one step to the next."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import jax

from stepgate.adapters.jax import arrays
from stepgate.adapters.keras import _internals
from stepgate.adapters.keras.backends.base import Function, KerasBackend, StepRunner, Values
from stepgate_common.frame import Array
from stepgate_protos.v1.tensor_pb2 import TensorStats


class JaxBackend(KerasBackend):
    _function: Function

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.distributed = jax.process_count() > 1
        stacked = _internals.STACKS_BATCHES and model.steps_per_execution > 1
        self.grouped = stacked and not _internals.HAS_UNSTACKED_GROUP
        self._unstacked = _internals.unstacked_group() if stacked and not self.grouped else None
        self._values: list[Any] = []
        self._sizes: list[int] = []
        self._in_place: bool | None = None

    def optimizers(self) -> list[Any]:
        """Only the compiled one's state passes through the train function."""
        return [each for each in super().optimizers() if each is self.model.optimizer]

    def train(self, function: Function, arguments: Values, steps: StepRunner) -> Any:
        state, iterator = arguments
        size, feeds = self.model.steps_per_execution, [next(iterator)]
        if self._unstacked is None and not self.grouped:
            feeds += islice(iterator, size - 1)
        stacked = self._unstacked is not None and not isinstance(feeds[0], self._unstacked)
        batches = feeds if self._unstacked is None else feeds[0]
        count = jax.tree.leaves(batches)[0].shape[0] if stacked else len(batches)
        self._function, self.edited = function, False
        self._take(state)

        def run_group() -> tuple[Any, int]:
            logs, state = function(self._state(), iter(feeds))
            self._take(state)
            return logs, count

        if count > 1 and steps.may_group() and (logs := steps.group(run_group)) is not None:
            return logs, self._state()
        if stacked:
            batches = [jax.tree.map(lambda x, n=n: x[n], batches) for n in range(count)]
        whole, state = stacked and count == size, self._state()
        # Keras compiles a whole group as one scan, which rounds differently from single steps. So
        # those run on a copy, and count only if a console changed something in them.
        if whole:
            self._values = self.copies()
        logs = None
        for batch in batches:
            logs = steps.step(batch)
        if whole and not self.edited:
            logs, state = function(state, iter(feeds))
            self._take(state)
        return logs, self._state()

    def _take(self, state: Any) -> None:
        self._values = [value for group in state for value in group]
        self._sizes = [len(group) for group in state]

    def _state(self) -> tuple[list[Any], ...]:
        values = iter(self._values)
        return tuple(list(islice(values, size)) for size in self._sizes)

    def run(self, batch: Any) -> Any:
        feed = batch if self._unstacked is None else self._unstacked([batch])
        logs, state = self._function(self._state(), iter([feed]))
        self._take(state)
        return logs

    def copies(self) -> list[Any]:
        return arrays.copies(self._values)

    def non_finite(self, places: Sequence[int]) -> list[int]:
        values = [self._values[place] for place in places]
        if self._in_place is None:
            self._in_place = arrays.readable_in_place(values)
        return [places[n] for n in arrays.non_finite(values, self._in_place)]

    def gradients(self, function: Callable[[Values], Any], values: Values) -> Values:
        return jax.grad(function)(list(values))  # type: ignore[no-any-return]

    def value(self, place: int) -> Any:
        return self._values[place]

    def assign(self, place: int, value: Any) -> None:
        self._values[place] = arrays.like(self._values[place], value)

    def is_concrete(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)

    def sample(self, value: Any, limit: int) -> Array:
        return arrays.sample(value, limit)

    def summary(self, name: str, value: Any) -> TensorStats:
        return arrays.summary(name, value)

    def to_array(self, value: Any) -> Array:
        return arrays.to_array(value)
