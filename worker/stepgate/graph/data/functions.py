"""Running a dataset's own tensors and functions, in the session that reads from it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import nest
from stepgate.graph.data.elements import components_of, to_tensors
from stepgate.graph.framework.default_graph import get_default_graph, init_scope, name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.framework.state import SessionState, generator_for
from stepgate.graph.ops.basic import placeholder
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.runtime.plan import ExecutionPlan
from stepgate.graph.runtime.schedule import schedule

Call = Callable[[Sequence[Any]], list[Any]]


class Pipeline:
    """One started iterator: the values of the tensors that its dataset was built from."""

    def __init__(self, state: SessionState, values: Mapping[Tensor, Any]) -> None:
        self.state = state
        self._values = dict(values)
        self.caches: dict[Hashable, list[Any]] = {}
        self._generators: dict[Hashable, np.random.Generator] = {}

    def __getitem__(self, tensor: Tensor) -> Any:
        if tensor not in self._values:
            known = tensor.constant is not None
            self._values[tensor] = tensor.constant if known else self.compile([tensor], [])([])[0]
        return self._values[tensor]

    def compile(self, fetches: Sequence[Tensor], feeds: Sequence[Tensor]) -> Call:
        """Return the function from feeds to fetches. To a debugger it is part of the reading op."""
        plan = ExecutionPlan(self.state, schedule(fetches, feeds, watched=False))

        def call(values: Sequence[Any]) -> list[Any]:
            run = PlanRun(plan, self.state, values)
            run.compute()
            run.update()
            return [run.value(tensor) for tensor in fetches]

        return call

    def given(self, values: Mapping[Tensor, Any]) -> "Pipeline":
        """Return this pipeline with more values, for a dataset made from an element."""
        inner = Pipeline(self.state, {**self._values, **values})
        inner._generators = self._generators
        return inner

    def rng(self, key: Hashable, seeds: Sequence[int | None]) -> np.random.Generator:
        """Return a random stream that goes on from pass to pass."""
        if key not in self._generators:
            self._generators[key] = generator_for(seeds)
        return self._generators[key]


class Function:
    """A user's function of one element, traced once into the graph."""

    def __init__(self, function: Callable[..., Any], structure: Any, name: str) -> None:
        graph = get_default_graph()
        first = graph.version
        with init_scope(), name_scope(name):
            element = nest.map_structure(lambda c: placeholder(c.dtype, c.shape, "arg"), structure)
            result = function(*element) if type(element) is tuple else function(element)
            if result is None:
                raise ValueError(f"The function given to {name} must return a value.")
            if hasattr(result, "stream"):
                self.dataset, self.outputs = result, list(result.inputs)
            else:
                tensors = to_tensors(tuple(result) if isinstance(result, list) else result)
                self.structure, self.outputs = components_of(tensors), nest.flatten(tensors)
        self.arguments: list[Tensor] = nest.flatten(element)
        used = [t for op in graph.get_operations()[first:] for t in op.data_inputs] + self.outputs
        self.captured = list(dict.fromkeys(t for t in used if t.op.id < first))

    def bind(self, pipeline: Pipeline) -> Call:
        captured = [pipeline[tensor] for tensor in self.captured]
        call = pipeline.compile(self.outputs, self.arguments + self.captured)
        return lambda values: call([*values, *captured])
