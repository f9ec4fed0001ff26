"""The graph's data structure: a graph, its ops and their tensors, which refer to one another."""

from __future__ import annotations

import functools
import re
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from stepgate.graph.base.dtypes import DType
from stepgate.graph.base.promotion import keeping_types
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.defaults import DEFAULTS, pushed, session_for
from stepgate.graph.framework.opened_scopes import OpenedScopes
from stepgate.graph.framework.stacks import Site
from stepgate_common.events import GraphDef

_TOP_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\\/>-]*")
_INNER_NAME = re.compile(r"[A-Za-z0-9_.\\/>-]*")

TensorLike = Any
Kernel = Callable[..., Any]

_OPERATORS: dict[str, Callable[..., Any]] = {}


def install_operators(operators: Mapping[str, Callable[..., Any]]) -> None:
    """Say which op each Python operator builds, on tensors and variables alike."""
    _OPERATORS.update(operators)


def _operator(name: str) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Any:
        return _OPERATORS[name](*operands) if name in _OPERATORS else NotImplemented

    return method


class Operand:
    """What tensors and variables share: a name, a type, a shape and Python's operators."""

    __slots__ = ()
    # Makes `array * tensor` ask the tensor, where numpy would loop over the array.
    __array_ufunc__ = None

    name: str
    dtype: DType
    shape: TensorShape
    op: Operation

    __add__, __radd__ = _operator("__add__"), _operator("__radd__")
    __sub__, __rsub__ = _operator("__sub__"), _operator("__rsub__")
    __mul__, __rmul__ = _operator("__mul__"), _operator("__rmul__")
    __truediv__, __rtruediv__ = _operator("__truediv__"), _operator("__rtruediv__")
    __floordiv__, __rfloordiv__ = _operator("__floordiv__"), _operator("__rfloordiv__")
    __mod__, __rmod__ = _operator("__mod__"), _operator("__rmod__")
    __pow__, __rpow__ = _operator("__pow__"), _operator("__rpow__")
    __matmul__, __rmatmul__ = _operator("__matmul__"), _operator("__rmatmul__")
    __and__, __rand__ = _operator("__and__"), _operator("__rand__")
    __or__, __ror__ = _operator("__or__"), _operator("__ror__")
    __xor__, __rxor__ = _operator("__xor__"), _operator("__rxor__")
    __lt__, __le__ = _operator("__lt__"), _operator("__le__")
    __gt__, __ge__ = _operator("__gt__"), _operator("__ge__")
    __neg__, __abs__ = _operator("__neg__"), _operator("__abs__")
    __invert__ = _operator("__invert__")
    __getitem__ = _operator("__getitem__")

    @property
    def graph(self) -> Graph:
        return self.op.graph

    @property
    def device(self) -> str:
        return self.op.device

    def get_shape(self) -> TensorShape:
        return self.shape

    def __iter__(self) -> Iterator[Tensor]:
        sizes = self.shape.sizes
        if not sizes or sizes[0] is None:
            raise TypeError(f"Cannot iterate over {self.name}, whose shape is {self.shape}.")
        return (self[index] for index in range(sizes[0]))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"Cannot convert the symbolic tensor {self.name} to a numpy array; "
            "get its value with Session.run."
        )


class Tensor(Operand):
    """One output of an op. It has a value only while a session runs."""

    def __init__(self, op: Operation, index: int, dtype: DType, shape: TensorShape) -> None:
        self.op = op
        self.value_index = index
        self.name = f"{op.name}:{index}"
        self.dtype = dtype
        self.shape = shape
        self.constant: Any = None  # Its value, where building the graph settles it.
        self.partial: list[int | None] | None = None  # The known elements of a shape vector.
        self._consumers: list[Operation] = []

    def consumers(self) -> list[Operation]:
        return list(self._consumers)

    def set_shape(self, shape: Any) -> None:
        self.shape = self.shape.merge_with(shape)

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        return session_for(self, session).run(self, feed_dict)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"Using a symbolic `tf.Tensor` ({self.name}) as a Python `bool` is not allowed. "
            "Test `is not None`, or branch with tf.cond."
        )

    def __repr__(self) -> str:
        return f"<tf.Tensor '{self.name}' shape={self.shape} dtype={self.dtype.name}>"

    def __str__(self) -> str:
        shape = "" if self.shape.sizes is None else f", shape={self.shape}"
        return f'Tensor("{self.name}"{shape}, dtype={self.dtype.name})'


class BaseVariable(Operand, ABC):
    """What graphs and ops know of a variable."""

    ref: Tensor
    trainable: bool
    initializer: Operation

    @abstractmethod
    def read_value(self) -> Tensor:
        """Return the value as it is once the current control dependencies have run."""

    @abstractmethod
    def assign(self, value: Any, *, name: str | None = None) -> Any:
        """Give it a new value, and return that value."""


@dataclass(frozen=True, eq=False)
class OpKind:
    """A kind of op. `docs/graph-engine.md` explains each field."""

    type: str
    infer: Callable[..., Any]
    kernel: Kernel | None = None
    bind: Callable[[Operation], Kernel] | None = None
    grad: Callable[..., Sequence[Any]] | None = None
    partial: Callable[[Operation], Sequence[int | None] | None] | None = None
    args: Sequence[str] = ()
    same_dtype: bool | Sequence[int] = False
    sparse_grad: bool = False
    stateful: bool = False
    random: bool = False
    source: bool = False
    collective: bool = False
    update: bool = False
    refs: int = 0
    gradient_input: int | None = None
    foldable: bool = True
    merges: bool = False

    def kernel_for(self, op: Operation) -> Kernel:
        """Return the function from `op`'s input values to its outputs."""
        if self.bind is not None:
            kernel = self.bind(op)
        else:
            assert self.kernel is not None
            kernel = functools.partial(self.kernel, **op.attrs) if op.attrs else self.kernel
        return keeping_types(kernel, [tensor.dtype for tensor in op.outputs], op.returns_sequence)


class Operation:
    """One node of a graph. Every input was created before it, so ids are a valid order."""

    def __init__(
        self,
        graph: Graph,
        op_def: OpKind,
        name: str,
        inputs: tuple[Tensor, ...],
        attrs: dict[str, Any],
    ) -> None:
        self.graph = graph
        self.op_def = op_def
        self.type = op_def.type
        self.name = name
        self.inputs = inputs
        self.attrs = attrs
        self.id = -1
        self.outputs: list[Tensor] = []
        self.returns_sequence = False  # Whether its kernel returns a sequence of outputs.
        self.control_inputs: list[Operation] = []
        self.device = ""
        self.stack: tuple[Site, ...] = ()
        self.flow: Flow | None = None  # The branch or loop body that it runs in.
        self.forward: Operation | None = None  # The op whose gradient it helps to compute.
        self.from_gradient = False  # Whether a gradient feeds it.
        self.is_update = op_def.update  # Whether it applies a gradient; `skip` drops these.

    @property
    def data_inputs(self) -> tuple[Tensor, ...]:
        """The inputs whose values it needs: all but the variables that it holds by reference."""
        return self.inputs[self.op_def.refs :]

    @property
    def traceback(self) -> list[Site]:
        return list(self.stack)

    def values(self) -> tuple[Tensor, ...]:
        return tuple(self.outputs)

    def get_attr(self, name: str) -> Any:
        if name not in self.attrs:
            raise ValueError(f"Operation '{self.name}' has no attr named '{name}'.")
        return self.attrs[name]

    def run(self, feed_dict: Any = None, session: Any = None) -> None:
        session_for(self, session).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"<tf.Operation '{self.name}' type={self.type}>"


class Flow:
    """A branch or a loop body, inside `parent` (None is the top level)."""

    def __init__(self, parent: Flow | None) -> None:
        self.parent = parent
        self.loop: WhileLoop | None = None if parent is None else parent.loop


class Branch(Flow):
    """One side of a `cond`."""

    def __init__(self, parent: Flow | None, pivot: Tensor) -> None:
        super().__init__(parent)
        self.pivot = pivot
        self.other: Branch = self


class WhileLoop(Flow):
    """The condition and body of a `while_loop`, or the backward pass of one."""

    def __init__(self, parent: Flow | None) -> None:
        super().__init__(parent)
        self.loop = self
        self.ops: list[Operation] = []
        self.arguments: list[Tensor] = []  # The loop variables, as a turn starts.
        self.results: list[Tensor] = []  # The same, as it ends.
        self.condition: Tensor | None = None  # None in a backward pass.
        self.captures: list[Tensor] = []  # What it reads from outside.
        self.kept: dict[Tensor, int] = {}  # What backward passes need from each turn, numbered.
        self.op: Operation | None = None
        # A backward pass walks the turns of `forward`; `recall` fetches a value from the turn.
        self.forward: WhileLoop | None = None
        self.turn: Tensor | None = None
        self.recall: Callable[[Tensor], Tensor] | None = None


class Sparse:
    """What the sparse kinds of tensor share: the type and the place of their `values`."""

    values: Tensor

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def op(self) -> Operation:
        return self.values.op

    @property
    def graph(self) -> Graph:
        return self.values.graph


class IndexedSlices(Sparse):
    """Some rows of a larger tensor that is zero elsewhere. Repeated indices add up."""

    def __init__(self, values: Tensor, indices: Tensor, dense_shape: Tensor | None = None) -> None:
        self.values = values
        self.indices = indices
        self.dense_shape = dense_shape

    @property
    def name(self) -> str:
        return self.values.name

    def __neg__(self) -> IndexedSlices:
        return IndexedSlices(-self.values, self.indices, self.dense_shape)

    def __repr__(self) -> str:
        return f"IndexedSlices(indices={self.indices}, values={self.values})"


def is_tensor(x: Any) -> bool:
    """Tell whether `x` is symbolic: a variable, or a dense or sparse tensor."""
    return isinstance(x, Operand | Sparse)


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
        self.variables: dict[Operation, BaseVariable] = {}
        self.shared_variables: dict[str, Any] = {}  # What `get_variable` has made.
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

    def check_open(self) -> None:
        if self.finalized:
            raise RuntimeError("Graph is finalized and cannot be modified.")

    def register(self, op: Operation) -> None:
        """Give a finished op its id, and list it with its inputs and its loop."""
        with self._lock:
            if op.name in self._by_name:
                raise ValueError(f"Duplicate node name in graph: '{op.name}'")
            op.id = len(self._ops)
            self._ops.append(op)
            self._by_name[op.name] = op
        for tensor in op.inputs:
            tensor._consumers.append(op)
        if op.flow is not None and op.flow.loop is not None:
            op.flow.loop.ops.append(op)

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
        self.check_open()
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
        self.check_open()
        self._collections.pop(name, None)
