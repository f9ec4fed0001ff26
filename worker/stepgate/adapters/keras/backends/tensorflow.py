"""On TensorFlow, each read of the variables is one graph call, since eager ops are slow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, NoneType
from typing import Any

import keras
import tensorflow as tf

from stepgate.adapters.keras import _internals
from stepgate.adapters.keras.backends.base import Function, KerasBackend, StepRunner, Values
from stepgate.adapters.tensorflow_graphs import RANDOM_OPS, compiled, op_types
from stepgate_common.frame import Array


class TensorFlowBackend(KerasBackend):
    _function: Any = None
    _copy: Function | None = None
    _sum: Function | None = None
    _loop: Any = None
    _logs: Any = None
    """Those of an earlier step, which give a group's loop their form."""
    _kept: Any = None
    _failure: Exception | None = None
    _first_step: Function | None = None
    """A trace that must be what runs first, since it gives variables values from its batch."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.distributed = model.distribute_strategy.num_replicas_in_sync > 1

    def list_variables(self) -> None:
        if not (self._failure or self._first_step):  # Or those that the trace made have no values.
            super().list_variables()
        self._copy = self._sum = None

    @property
    def _is_eager(self) -> bool:
        return bool(self.model.run_eagerly or tf.config.functions_run_eagerly())

    def build(self, batch: Any) -> None:
        if self.grouped or self.distributed or self._failure or self._first_step:
            return
        if not self._is_eager:
            self._trace(batch)
        elif type(self.model).train_step is keras.Model.train_step:
            with suppress(Exception):  # The step will fail too, and say why.
                _internals.build_for(self.model, batch)

    def _trace(self, batch_or_spec: Any) -> set[str]:
        """Have Keras trace its step now, as its first call would, and return the types of its ops.

        That makes the variables. A failed trace is never made again, so its error is kept.
        """

        def step(batch: Any) -> Any:
            try:
                return self._function([batch])
            except Exception as error:
                self._failure = error
                raise

        with suppress(Exception):
            types = op_types(traced := compiled(step, batch_or_spec))
            self._first_step = traced if "VarIsInitializedOp" in types else None
            return types
        return set()

    def _take_function(self, function: Function, iterator: Any) -> None:
        """Only Keras's own takes a list of batches, and `tf.random` draws anew in each graph."""
        self._function, self._loop, self._logs = function, None, None
        home = function.__globals__.get("__name__") if isinstance(function, FunctionType) else ""
        self.grouped = self.own_function = not str(home).startswith("keras.")
        if not (self.grouped or self._is_eager) and self.model.steps_per_execution > 1:
            self.grouped = any(map(RANDOM_OPS.match, self._trace(iterator.element_spec)))
        self.end_of_input = (StopIteration, tf.errors.OutOfRangeError) if self.grouped else ()

    def train(self, function: Function, arguments: Values, steps: StepRunner) -> Any:
        (iterator,) = arguments
        if function is not self._function:  # A callback may have Keras make it again.
            self._take_function(function, iterator)
        batches = self._batches(iterator)
        if self.grouped:
            return steps.step(iterator)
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
            if self.model.steps_per_execution > 1 and not self._is_eager:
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
        return (
            dense
            and all(id(each.handle) in listed for each in loop.graph.variables)
            and not any("PyFunc" in kind for kind in op_types(loop))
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
        if self._failure is not None:
            raise self._failure
        if (first := self._first_step) is None:
            return self._function(batch if self.grouped else [batch])
        self._first_step, batches = None, self._batches(batch) if self.grouped else iter([batch])
        logs = first(next(batches))
        for each in batches:
            logs = self._function([each])
        return logs

    def copies(self) -> list[Any]:
        # A read shares the variable's buffer, which is copied only when the update writes to it.
        if self._copy is None:
            self._copy = compiled(lambda: [tf.identity(each.value) for each in self.variables])
        return list(self._copy())

    def non_finite(self, places: Sequence[int]) -> list[int]:
        if not places:
            return []
        if self._sum is None:
            values = [self.variables[place].value for place in places]
            self._sum = compiled(
                lambda: tf.stack([tf.math.is_finite(tf.reduce_sum(each)) for each in values])
            )
        return [place for place, fine in zip(places, self._sum().numpy(), strict=True) if not fine]

    def gradients(self, function: Callable[[Values], Any], values: Values) -> Values:
        with tf.GradientTape() as tape:
            tape.watch(list(values))
            loss = function(values)
        found = tape.gradient(loss, list(values))
        return [None if each is None else tf.convert_to_tensor(each) for each in found]

    def to_array(self, value: Any) -> Array:
        """Keras cannot convert a variable that is spread over replicas."""
        plain = tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value
        return super().to_array(plain)

    def is_concrete(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
