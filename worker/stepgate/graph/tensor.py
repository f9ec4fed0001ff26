"""The nodes and edges of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from stepgate.graph.defaults import session_for
from stepgate.graph.dtypes import DType
from stepgate.graph.shapes import TensorShape
from stepgate.graph.stacks import Site

if TYPE_CHECKING:
    from stepgate.graph.flow import Flow
    from stepgate.graph.graph import Graph
    from stepgate.graph.registry import OpDef

TensorLike = Any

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


class Operation:
    """One node of a graph. Every input was created before it, so ids are a valid order."""

    def __init__(
        self,
        graph: Graph,
        op_def: OpDef,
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
