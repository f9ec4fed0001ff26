"""On TensorFlow, each read of the variables is one graph call, since eager ops are slow."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any

import keras
import tensorflow as tf

from stepgate.adapters.keras import _internals
from stepgate.adapters.keras.backends.base import Function, KerasBackend, StepRunner, Values

_UNREPEATABLE = re.compile(
    r"Random|Truncated|Parameterized|Multinomial|.*PyFunc|.*CandidateSampler"
)
"""Ops with state outside any variable."""


def _compiled(function: Function) -> Function:
    return tf.function(function, autograph=False).get_concrete_function()  # type: ignore[no-any-return]


class TensorFlowBackend(KerasBackend):
    _function: Function
    _copy: Function | None = None
    _sum: Function | None = None
    _loop: Any = None
    _logs: Any = None
    """Those of an earlier step, which give a group's loop their form."""
    _kept: Any = None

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

    def train(self, function: Function, arguments: Values, steps: StepRunner) -> Any:
        (iterator,) = arguments
        self._function, batches = function, self._batches(iterator)
        if self._logs is not None and steps.may_group() and (loop := self._loop_for(iterator)):
            if (logs := steps.group(partial(self._run_group, loop, iterator))) is not None:
                return logs
            batches = self._kept_batches(iterator.element_spec)
        logs = None
        for batch in batches:
            logs = self._logs = steps.step(batch)
        if logs is None:
            raise StopIteration
        return logs

    def _batches(self, iterator: Any) -> Iterator[Any]:
        for _ in range(self.model.steps_per_execution):
            if not (batch := iterator.get_next_as_optional()).has_value():
                return
            yield batch.get_value()

    def _loop_for(self, iterator: Any) -> Function | None:
        """Return None where a group gains nothing, or cannot be run by our own loop."""
        if self._loop is None:
            self._loop = False
            if self.model.steps_per_execution > 1 and not self.model.run_eagerly:
                with suppress(Exception):
                    traced = tf.function(self._group, autograph=False)
                    loop = traced.get_concrete_function(iterator, self._logs)
                    self._loop = (self.distributed or self._can_repeat(loop, iterator)) and loop
        return self._loop or None

    def _can_repeat(self, loop: Any, iterator: Any) -> bool:
        """Whether an undone group leaves no mark, and its batches can be kept for a second run."""
        specs = tf.nest.flatten(iterator.element_spec)
        dense = all(
            isinstance(each, tf.TensorSpec) or each.value_type is NoneType for each in specs
        )
        listed = {id(getattr(each.value, "handle", None)) for each in self.variables}
        functions = loop.graph.as_graph_def().library.function
        return (
            dense
            and all(id(each.handle) in listed for each in loop.graph.variables)
            and not any(_UNREPEATABLE.match(op.op) for each in functions for op in each.node_def)
        )

    def _run_group(self, loop: Function, iterator: Any) -> tuple[Any, int]:
        count, logs, arrays = loop(iterator, self._logs)
        if not (count := int(count)):
            raise StopIteration
        self._kept = count, arrays
        return logs, count

    def _group(self, iterator: Any, logs: Any) -> tuple[Any, Any, Any]:
        """Keras's own loop over a group, which also counts the batches and keeps them."""
        size = self.model.steps_per_execution

        def turn(count: Any, logs: Any, kept: Any, batch: Any) -> tuple[Any, ...]:
            value = batch.get_value()
            parts = [each for each in tf.nest.flatten(value) if each is not None and kept]
            kept = [each.write(count, part) for each, part in zip(kept, parts, strict=True)]
            logs = self._function([value])
            following = tf.cond(count + 1 < size, iterator.get_next_as_optional, lambda: batch)
            return count + 1, logs, kept, following

        specs = () if self.distributed else tf.nest.flatten(iterator.element_spec)
        dtypes = [each.dtype for each in specs if isinstance(each, tf.TensorSpec)]
        arrays = [tf.TensorArray(dtype, size, infer_shape=False) for dtype in dtypes]
        count, logs, arrays, _ = tf.while_loop(
            lambda count, logs, kept, batch: tf.logical_and(count < size, batch.has_value()),
            turn,
            (tf.constant(0), logs, arrays, iterator.get_next_as_optional()),
        )
        return count, logs, [each.flow for each in arrays]

    def _kept_batches(self, spec: Any) -> Iterator[Any]:
        def part(number: int, lists: Iterator[Any], each: Any) -> Any:
            if not isinstance(each, tf.TensorSpec):
                return None
            form = {"element_shape": -1, "element_dtype": each.dtype}
            return tf.raw_ops.TensorListGetItem(input_handle=next(lists), index=number, **form)

        count, arrays = self._kept
        for number in range(count):
            yield tf.nest.map_structure(partial(part, number, iter(arrays)), spec)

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
