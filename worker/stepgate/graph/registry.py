"""The one place where an op is declared: its kernel, its shapes, its gradient and its traits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgate.graph.dtypes import DType
from stepgate.graph.errors import OpError
from stepgate.graph.graph import graph_of
from stepgate.graph.tensor import Operation, Tensor

MAX_FOLDED_ELEMENTS = 4096

Spec = tuple[DType, Any]
Kernel = Callable[..., Any]
OP_DEFS: dict[str, OpDef] = {}


def NO_GRADIENT(op: Operation, *grads: Any) -> list[None]:
    """The gradient of an op through which nothing flows back."""
    return [None] * len(op.inputs)


def like_input(x: Tensor, *others: Tensor, **attrs: Any) -> Spec:
    """Infer one output with the type and shape of the first input."""
    return x.dtype, x.shape


@dataclass(frozen=True, eq=False)
class OpDef:
    """A kind of op. Calling it builds one. `docs/graph-engine.md` explains each field."""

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

    def __call__(self, *inputs: Any, name: str | None = None, **attrs: Any) -> Tensor:
        """Build the op and return its first output."""
        return self.op(*inputs, name=name, **attrs).outputs[0]

    def op(self, *inputs: Any, name: str | None = None, **attrs: Any) -> Operation:
        """Build the op, making constants of the inputs that are not tensors."""
        graph = graph_of(inputs)
        scope = graph.scope_for(name or self.type)
        tensors: Sequence[Tensor] = inputs
        if self.refs or not all(type(value) is Tensor for value in inputs):
            with graph.as_default(), graph.building.using(scope=scope):
                tensors = self._convert(inputs)
        alike = [tensors[index] for index in self._alike(len(tensors))]
        for tensor in alike[1:]:
            if tensor.dtype is not alike[0].dtype:
                raise TypeError(
                    f"Input '{tensor.name}' of '{self.type}' Op has type {tensor.dtype.name} that "
                    f"does not match type {alike[0].dtype.name} of '{alike[0].name}'. Use tf.cast."
                )
        return graph.add_op(self, tensors, attrs, scope[:-1])

    def _alike(self, count: int) -> Sequence[int]:
        if isinstance(self.same_dtype, bool):
            return range(count if self.same_dtype else 0)
        return self.same_dtype

    def _convert(self, inputs: Sequence[Any]) -> list[Tensor]:
        # Constants and variables are themselves ops, so their modules import this one.
        from stepgate.graph.constants import convert_alike, convert_to_tensor
        from stepgate.graph.variables import reference_to

        values = [*map(reference_to, inputs[: self.refs]), *inputs[self.refs :]]
        names = [*self.args, *[None] * len(values)]
        alike = self._alike(len(values))
        converted = convert_alike([values[i] for i in alike], [names[i] for i in alike])
        for index, tensor in zip(alike, converted, strict=True):
            values[index] = tensor
        return [convert_to_tensor(v, name=name) for v, name in zip(values, names, strict=False)]

    def infer_for(self, op: Operation) -> Any:
        """Return the types and shapes of a new op's outputs."""
        try:
            return self.infer(*op.inputs, **op.attrs)
        except ValueError as error:
            shapes = ", ".join(str(tensor.shape) for tensor in op.inputs)
            inputs = f" with input shapes: {shapes}" if shapes else ""
            reason = str(error).removesuffix(".")
            raise ValueError(f"{reason} for '{op.name}' (op: '{self.type}'){inputs}.") from None

    def kernel_for(self, op: Operation) -> Kernel:
        """Return the function from `op`'s input values to its outputs."""
        if self.bind is not None:
            return self.bind(op)
        assert self.kernel is not None
        return functools.partial(self.kernel, **op.attrs) if op.attrs else self.kernel

    def fold(self, op: Operation) -> None:
        """Work out what is already known of a new op's values, for shape inference."""
        if self.stateful or not self.foldable or not op.outputs:
            return
        if all(tensor.constant is not None for tensor in op.inputs):
            sizes = [tensor.shape.num_elements() for tensor in op.outputs]
            if not op.inputs or all(n is not None and n <= MAX_FOLDED_ELEMENTS for n in sizes):
                self._evaluate(op)
        output = op.outputs[0]
        known = self.partial(op) if self.partial and output.constant is None else None
        if known is not None:
            output.partial = list(known)
            if None not in output.partial and output.shape.rank in (0, 1):
                value = np.array(output.partial, output.dtype.np)
                output.constant = value if output.shape.rank else value.reshape(())

    def _evaluate(self, op: Operation) -> None:
        try:
            with np.errstate(all="ignore"):
                result = self.kernel_for(op)(*(tensor.constant for tensor in op.inputs))
        except (OpError, ValueError, TypeError, IndexError, ArithmeticError):
            return  # The run that needs this op will raise it, as in TensorFlow.
        for tensor, value in zip(
            op.outputs, result if op.returns_sequence else [result], strict=True
        ):
            tensor.constant = value


def defop(type: str, **fields: Any) -> OpDef:
    """Declare a kind of op; `fields` are those of `OpDef`."""
    if type in OP_DEFS:
        raise ValueError(f"The op type {type} is declared twice.")
    if ("kernel" in fields) == ("bind" in fields):
        raise ValueError(f"The op type {type} needs either `kernel` or `bind`.")
    traits = ("stateful", "random", "source", "collective", "update", "refs")
    fields["stateful"] = any(fields.get(trait) for trait in traits)
    OP_DEFS[type] = OpDef(type, **fields)
    return OP_DEFS[type]
