"""On TensorFlow, each look at the variables is one graph call, since eager ops are slow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

from stepgate.adapters.keras import _internals
from stepgate.adapters.keras.backends.base import Function, KerasBackend, Values


def _compiled(function: Function) -> Function:
    return tf.function(function, autograph=False).get_concrete_function()  # type: ignore[no-any-return]


class TensorFlowBackend(KerasBackend):
    _function: Function
    _copy: Function | None = None
    _sum: Function | None = None

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.distributed = model.distribute_strategy.num_replicas_in_sync > 1

    def list_variables(self) -> None:
        super().list_variables()
        self._copy = self._sum = None

    def build(self, batch: Any) -> None:
        # Keras does this itself on the other backends. A step of the script's may build otherwise.
        if type(self.model).train_step is keras.Model.train_step and not self.distributed:
            with suppress(Exception):  # The step will fail too, and say why.
                _internals.build_for(self.model, batch)

    def train(self, function: Function, arguments: Values, step: Function) -> Any:
        (iterator,) = arguments
        self._function, logs = function, None
        for _ in range(self.model.steps_per_execution):
            batch = iterator.get_next_as_optional()
            if not batch.has_value():
                break
            logs = step(batch.get_value())
        if logs is None:
            raise StopIteration
        return logs

    def run(self, batch: Any) -> Any:
        return self._function([batch])

    def copies(self) -> list[Any]:
        # A read shares the variable's buffer, which is copied only when the update writes to it.
        if self._copy is None:
            self._copy = _compiled(lambda: [tf.identity(each.value) for each in self.variables])
        return list(self._copy())

    def non_finite(self, places: Sequence[int]) -> list[int]:
        if not places:
            return []
        if self._sum is None:
            values = [self.variables[place].value for place in places]
            self._sum = _compiled(
                lambda: tf.stack([tf.math.is_finite(tf.reduce_sum(each)) for each in values])
            )
        return [place for place, fine in zip(places, self._sum().numpy(), strict=True) if not fine]

    def gradients(self, function: Callable[[Values], Any], values: Values) -> Values:
        with tf.GradientTape() as tape:
            tape.watch(list(values))
            loss = function(values)
        found = tape.gradient(loss, list(values))
        return [None if each is None else tf.convert_to_tensor(each) for each in found]

    def is_concrete(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
