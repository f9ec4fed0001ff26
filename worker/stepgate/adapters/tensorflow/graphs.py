"""A step that is a `tf.function`. What is seen is the call of its traced graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from stepgate.adapters.compiled.frame import LOSS
from stepgate.adapters.tensorflow import _internals
from stepgate.adapters.tensorflow.frame import TfFrame, choose_loss
from stepgate.adapters.tensorflow.program import TfCall, TfProgram, differentiated
from stepgate.adapters.tensorflow.variables import (
    StepState,
    find_variables,
    is_inexact,
    variable_of,
)
from stepgate.adapters.unique_names import UniqueNames


class GraphPlan:
    """What is known of one traced graph, and of the variables that it is called with."""

    def __init__(self, function: Any, inputs: Sequence[Any], names: Mapping[int, str]) -> None:
        """`names` are those of the script's own tensors, by their ids."""
        graph = self.graph = function.graph
        known = find_variables(graph.variables or None)
        found = (known.get(_internals.key_of(each)) or variable_of(each) for each in inputs)
        variables = {place: each for place, each in enumerate(found) if each is not None}
        read_only = _internals.read_only_inputs(graph)
        written = [each for place, each in variables.items() if place not in read_only]
        self.state = StepState(list(variables.values()), written)
        self.handles = {place: each.handle for place, each in variables.items()}
        unique = UniqueNames([LOSS, *self.state.named])
        self.arguments = {
            unique.unique(names.get(id(inputs[place])) or each.op.name): place
            for place, each in enumerate(graph.inputs[: len(inputs) - len(graph.internal_captures)])
            if each.dtype not in (tf.resource, tf.variant)
        }
        results = [
            pair for pair in _internals.with_paths(graph.structured_outputs) if pair[1] is not None
        ]
        paths = [path for path, _ in results] if len(results) == len(graph.outputs) else ()
        named = list(zip(paths or [""] * len(graph.outputs), graph.outputs, strict=True))
        self.loss = choose_loss(named, self._is_trained)

    def serves(self, inputs: Sequence[Any]) -> bool:
        return all(inputs[place] is handle for place, handle in self.handles.items())

    def _is_trained(self, result: Any) -> bool:
        """An accuracy comes through integers, and a metric's result out of its own variables."""
        wanted, seen, pending = set(differentiated(self.graph)), set[Any](), [result.op]
        while pending:
            if (op := pending.pop()) in wanted or op.type.endswith("PartitionedCall"):
                return True
            sources = {each.op for each in op.inputs if is_inexact(each)} - seen
            seen |= sources
            pending += sources
        return not wanted


class TracedFrame(TfFrame):
    def __init__(
        self,
        plan: GraphPlan,
        call: tuple[Any, Sequence[Any]],
        copies: bool | None,
        *,
        has_peers: bool,
    ) -> None:
        super().__init__(plan.state, copies, has_peers=has_peers)
        self._plan, self._function, self._inputs = plan, call[0], list(call[1])

    @property
    def arguments(self) -> dict[str, Any]:
        places = self._plan.arguments if self._inputs else {}
        return {name: self._inputs[place] for name, place in places.items()}

    @property
    def _has_loss(self) -> bool:
        return self._plan.loss is not None

    def replace_argument(self, name: str, value: Any) -> None:
        place = self._plan.arguments[name]
        self._inputs[place] = tf.constant(value, self._inputs[place].dtype)

    def execute(self) -> None:
        self.result = _internals.call_function(self._function, *self._inputs)
        self._loss = None if self._plan.loss is None else self.result[self._plan.loss]

    def release(self) -> None:
        super().release()
        self._inputs = []

    def program(self) -> TfProgram:
        graph, loss = self._plan.graph, self._plan.loss
        inputs, outputs = (
            range(len(self._inputs)),
            [f"result {n}" for n in range(len(graph.outputs))],
        )
        call = TfCall("PartitionedCall", inputs, outputs, graphs=[graph])
        return TfProgram(
            [call], dict(enumerate(self._inputs)), [] if loss is None else [outputs[loss]]
        )
