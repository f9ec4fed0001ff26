"""A graph: its ops, their names, its collections, and the scopes in which ops are built."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from stepgate.graph import stacks
from stepgate.graph.defaults import DEFAULTS, pushed
from stepgate.graph.event_protos import GraphDef
from stepgate.graph.flow import Flow, encloses, loop_of, visible
from stepgate.graph.opened_scopes import OpenedScopes
from stepgate.graph.shapes import as_shape
from stepgate.graph.tensor import IndexedSlices, Operand, Operation, Tensor

if TYPE_CHECKING:
    from stepgate.graph.registry import OpDef
    from stepgate.graph.variables import Variable

_TOP_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\\/>-]*")
_INNER_NAME = re.compile(r"[A-Za-z0-9_.\\/>-]*")
_DEFAULT_GRAPH_SEED = 87654321
_SEED_RANGE = 2**31 - 1


class GraphKeys:
    """The names of the standard collections."""

    GLOBAL_VARIABLES = VARIABLES = "variables"
    LOCAL_VARIABLES = "local_variables"
    METRIC_VARIABLES = "metric_variables"
    MODEL_VARIABLES = "model_variables"
    TRAINABLE_VARIABLES = "trainable_variables"
    MOVING_AVERAGE_VARIABLES = "moving_average_variables"
    SUMMARIES = "summaries"
    QUEUE_RUNNERS = "queue_runners"
    TABLE_INITIALIZERS = "table_initializer"
    REGULARIZATION_LOSSES = "regularization_losses"
    WEIGHTS = "weights"
    BIASES = "biases"
    ACTIVATIONS = "activations"
    UPDATE_OPS = "update_ops"
    LOSSES = "losses"
    SAVERS = "savers"
    INIT_OP = "init_op"
    LOCAL_INIT_OP = "local_init_op"
    READY_OP = "ready_op"
    SUMMARY_OP = "summary_op"
    GLOBAL_STEP = "global_step"
    EVAL_STEP = "eval_step"
    TRAIN_OP = "train_op"


class Building(threading.local):
    """What the scopes that this thread has entered give to each new op."""

    def __init__(self) -> None:
        self.scope = ""
        self.controls: tuple[Operation, ...] = ()
        self.device = ""
        self.flow: Flow | None = None
        self.forward: Operation | None = None
        self.variable_scope: Any = None
        self.opened_scopes = OpenedScopes()

    @contextmanager
    def using(self, **settings: Any) -> Iterator[None]:
        """Change some of these for a block."""
        before = {name: getattr(self, name) for name in settings}
        self.__dict__.update(settings)
        try:
            yield
        finally:
            self.__dict__.update(before)


class Graph:
    """Ops and the tensors between them."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self.finalized = False
        self.building = Building()
        self.variables: dict[Operation, Variable] = {}
        self.shared_variables: dict[str, Variable] = {}  # What `get_variable` has made.
        self.objectives: dict[Operation, Tensor] = {}  # Each loss, by the op that seeds it.
        self.layer_counts: Counter[str] = Counter()  # For the default names of layers.
        self._ops: list[Operation] = []
        self._by_name: dict[str, Operation] = {}
        self._name_counts: dict[str, int] = {}
        self._collections: dict[Any, list[Any]] = {}
        self._lock = threading.RLock()

    @property
    def version(self) -> int:
        """How many ops it has."""
        return len(self._ops)

    def as_default(self) -> AbstractContextManager[Graph]:
        return pushed(DEFAULTS.graphs, self)

    def finalize(self) -> None:
        self.finalized = True

    def _check_open(self) -> None:
        if self.finalized:
            raise RuntimeError("Graph is finalized and cannot be modified.")

    def add_op(
        self, op_def: OpDef, inputs: Sequence[Tensor], attrs: dict[str, Any], name: str
    ) -> Operation:
        """Add an op under exactly this name, within the current scopes."""
        self._check_open()
        building = self.building
        flow = building.flow
        for tensor in inputs:
            if tensor.op.graph is not self:
                raise ValueError(f"{tensor} must be from the same graph as the op {name}.")
        inputs = tuple(visible(tensor, flow) for tensor in inputs)
        if not op_def.merges:
            # What reads a branch's tensor can run only when that branch does.
            for tensor in inputs:
                if tensor.op.flow is not None and encloses(flow, tensor.op.flow):
                    flow = tensor.op.flow
        op = Operation(self, op_def, name, inputs, attrs)
        specs = op_def.infer_for(op)
        op.returns_sequence = isinstance(specs, list)
        op.outputs = [
            Tensor(op, index, dtype, as_shape(shape))
            for index, (dtype, shape) in enumerate(specs if isinstance(specs, list) else [specs])
        ]
        op.control_inputs = list(building.controls)
        op.device, op.flow, op.forward = building.device, flow, building.forward
        op.from_gradient = op.forward is not None or any(t.op.from_gradient for t in inputs)
        op.stack = stacks.capture()
        return self.adopt(op)

    def adopt(self, op: Operation) -> Operation:
        """Take in an op that is complete but for its id."""
        op.op_def.fold(op)
        with self._lock:
            if op.name in self._by_name:
                raise ValueError(f"Duplicate node name in graph: '{op.name}'")
            op.id = len(self._ops)
            self._ops.append(op)
            self._by_name[op.name] = op
        for tensor in op.inputs:
            tensor._consumers.append(op)
        if (loop := loop_of(op.flow)) is not None:
            loop.ops.append(op)
        return op

    def unique_name(self, name: str, mark_as_used: bool = True) -> str:
        """Return `name` in the current scope, with a number after it if it is taken."""
        name = self.building.scope + name
        with self._lock:
            key = name.lower()
            count = number = self._name_counts.get(key, 0)
            while number and f"{key}_{number}" in self._name_counts:
                number += 1
            if mark_as_used:
                self._name_counts[key] = number + 1
                if count:
                    self._name_counts[f"{key}_{number}"] = 1
        return f"{name}_{number}" if count else name

    def scope_for(self, name: str | None) -> str:
        """Claim the name scope that `name` asks for."""
        if not name:
            return ""
        if not (_INNER_NAME if self.building.scope else _TOP_NAME).fullmatch(name):
            raise ValueError(f"'{name}' is not a valid scope name")
        return name if name.endswith("/") else self.unique_name(name) + "/"

    @contextmanager
    def name_scope(self, name: str | None) -> Iterator[str]:
        scope = self.scope_for(name)
        with self.building.using(scope=scope):
            yield scope

    def get_name_scope(self) -> str:
        return self.building.scope.removesuffix("/")

    def control_dependencies(
        self, control_inputs: Iterable[Any] | None
    ) -> AbstractContextManager[None]:
        if control_inputs is None:
            return self.building.using(controls=())
        ops = dict.fromkeys(self.building.controls)
        for item in control_inputs:
            element = self.as_graph_element(item.op if isinstance(item, IndexedSlices) else item)
            ops[element.op if isinstance(element, Tensor) else element] = None
        return self.building.using(controls=tuple(ops))

    def device(self, device_name_or_function: Any) -> AbstractContextManager[None]:
        """Accept a placement hint. Every op runs on the CPU."""
        hint = device_name_or_function
        return self.building.using(device=hint if isinstance(hint, str) else "")

    def get_operations(self) -> list[Operation]:
        return list(self._ops)

    def as_graph_def(self) -> Any:
        """Return its outline: the ops' names, types and edges, from which nothing can be run."""
        outline = GraphDef()
        for op in self._ops:
            inputs = [tensor.name.removesuffix(":0") for tensor in op.inputs]
            inputs += [f"^{control.name}" for control in op.control_inputs]
            outline.node.add(name=op.name, op=op.type, input=inputs)
        return outline

    def get_operation_by_name(self, name: str) -> Operation:
        if ":" in name:
            raise ValueError(f"Name '{name}' appears to refer to a Tensor, not an Operation.")
        if name not in self._by_name:
            raise KeyError(f"The name '{name}' refers to an Operation not in the graph.")
        return self._by_name[name]

    def get_tensor_by_name(self, name: str) -> Tensor:
        op_name, _, index = name.partition(":")
        if not index.isdecimal():
            raise ValueError(
                f"The name '{name}' does not name a Tensor. "
                'Tensor names must be of the form "<op_name>:<output_index>".'
            )
        op = self._by_name.get(op_name)
        if op is None or int(index) >= len(op.outputs):
            raise KeyError(f"The name '{name}' refers to a Tensor which does not exist.")
        return op.outputs[int(index)]

    def as_graph_element(self, obj: Any) -> Tensor | Operation:
        """Return the tensor or op that a tensor, variable, op or name stands for."""
        if isinstance(obj, bytes):
            obj = obj.decode()
        if isinstance(obj, str):
            return self.get_tensor_by_name(obj) if ":" in obj else self.get_operation_by_name(obj)
        if not isinstance(obj, Operand | Operation):
            raise TypeError(f"Can not convert a {type(obj).__name__} into a Tensor or Operation.")
        if obj.graph is not self:
            raise ValueError(f"{obj!r} is not an element of this graph.")
        return obj if isinstance(obj, Tensor | Operation) else obj.op.outputs[0]

    @property
    def collections(self) -> list[Any]:
        return list(self._collections)

    def get_all_collection_keys(self) -> list[str]:
        return [key for key in self._collections if isinstance(key, str)]

    def add_to_collection(self, name: Any, value: Any) -> None:
        self._check_open()
        self.get_collection_ref(name).append(value)

    def add_to_collections(self, names: Any, value: Any) -> None:
        for name in [names] if isinstance(names, str) else dict.fromkeys(names):
            self.add_to_collection(name, value)

    def get_collection_ref(self, name: Any) -> list[Any]:
        return self._collections.setdefault(name, [])

    def get_collection(self, name: Any, scope: str | None = None) -> list[Any]:
        items = self._collections.get(name, [])
        if scope is None:
            return list(items)
        return [item for item in items if hasattr(item, "name") and re.match(scope, item.name)]

    def clear_collection(self, name: Any) -> None:
        self._check_open()
        self._collections.pop(name, None)


_global_graph = Graph()


def get_default_graph() -> Graph:
    graphs: list[Graph] = DEFAULTS.graphs
    return graphs[-1] if graphs else _global_graph


def reset_default_graph() -> None:
    global _global_graph
    if DEFAULTS.graphs:
        raise AssertionError(
            "Do not use tf.reset_default_graph() inside `with graph.as_default()` or an open "
            "session's block. Leave the block, or create a new tf.Graph."
        )
    _global_graph = Graph()


def get_default_session() -> Any:
    return DEFAULTS.sessions[-1] if DEFAULTS.sessions else None


def default_session(session: Any) -> AbstractContextManager[Any]:
    return pushed(DEFAULTS.sessions, session)


def graph_of(values: Iterable[Any] | None) -> Graph:
    """Return the graph that holds these values, or else the default graph."""
    for value in values if values is not None else ():
        if isinstance(value, Operand | Operation | IndexedSlices):
            return value.graph
    return get_default_graph()


@contextmanager
def name_scope(
    name: str | None, default_name: str | None = None, values: Iterable[Any] | None = None
) -> Iterator[str]:
    """Prefix the names of new ops, in the graph of `values`."""
    graph = graph_of(values)
    with graph.as_default(), graph.name_scope(default_name if name is None else name) as scope:
        yield scope


def control_dependencies(control_inputs: Iterable[Any] | None) -> AbstractContextManager[None]:
    """Make new ops wait for these; None clears what outer blocks asked for."""
    return get_default_graph().control_dependencies(control_inputs)


def init_scope() -> AbstractContextManager[None]:
    """Build outside every branch, loop and control dependency."""
    return get_default_graph().building.using(controls=(), flow=None, forward=None)


def device(device_name_or_function: Any) -> AbstractContextManager[None]:
    return get_default_graph().device(device_name_or_function)


def colocate_with(op: Any, ignore_existing: bool = False) -> AbstractContextManager[None]:
    """Accept a placement hint."""
    return nullcontext()


def add_to_collection(name: Any, value: Any) -> None:
    get_default_graph().add_to_collection(name, value)


def add_to_collections(names: Any, value: Any) -> None:
    get_default_graph().add_to_collections(names, value)


def get_collection(key: Any, scope: str | None = None) -> list[Any]:
    return get_default_graph().get_collection(key, scope)


def get_collection_ref(key: Any) -> list[Any]:
    return get_default_graph().get_collection_ref(key)


def set_random_seed(seed: int | None) -> None:
    """Make the default graph's random ops repeat from session to session."""
    get_default_graph().seed = seed


def get_seed(op_seed: int | None) -> tuple[int, int] | tuple[None, None]:
    """Return the two seeds of the random op that is about to be built."""
    graph = get_default_graph()
    if graph.seed is None and op_seed is None:
        return None, None
    first = _DEFAULT_GRAPH_SEED if graph.seed is None else graph.seed
    second = graph.version if op_seed is None else op_seed
    seeds = int(first) % _SEED_RANGE, int(second) % _SEED_RANGE
    return (0, _SEED_RANGE) if seeds == (0, 0) else seeds
