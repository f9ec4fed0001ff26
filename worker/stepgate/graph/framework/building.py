"""Adding an op to a graph: its name, its place, its outputs and what is known of their values."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from stepgate.graph.base.errors import OpError
from stepgate.graph.base.shapes import as_shape
from stepgate.graph.framework import stacks
from stepgate.graph.framework.default_graph import graph_of
from stepgate.graph.framework.flow import encloses, visible
from stepgate.graph.framework.graph import Graph, Operation, OpKind, Tensor

MAX_FOLDED_ELEMENTS = 4096

OP_DEFS: dict[str, OpKind] = {}
_Kind = TypeVar("_Kind", bound=OpKind)


def NO_GRADIENT(op: Operation, *grads: Any) -> list[None]:
    """The gradient of an op through which nothing flows back."""
    return [None] * len(op.inputs)


def declare(kind: _Kind) -> _Kind:
    """List a kind of op under its type, by which a saved step finds it."""
    if kind.type in OP_DEFS:
        raise ValueError(f"The op type {kind.type} is declared twice.")
    OP_DEFS[kind.type] = kind
    return kind


def build(kind: OpKind, *inputs: Tensor, name: str | None = None, **attrs: Any) -> Tensor:
    """Add an op on tensors under an unused name, and return its first output."""
    graph = graph_of(inputs)
    return add_op(graph, kind, inputs, attrs, graph.scope_for(name or kind.type)[:-1]).outputs[0]


def add_op(
    graph: Graph, kind: OpKind, inputs: Sequence[Tensor], attrs: dict[str, Any], name: str
) -> Operation:
    """Add an op under exactly this name, within the current scopes."""
    graph.check_open()
    building = graph.building
    flow = building.flow
    for tensor in inputs:
        if tensor.op.graph is not graph:
            raise ValueError(f"{tensor} must be from the same graph as the op {name}.")
    inputs = tuple(visible(tensor, flow) for tensor in inputs)
    if not kind.merges:
        # What reads a branch's tensor can run only when that branch does.
        for tensor in inputs:
            if tensor.op.flow is not None and encloses(flow, tensor.op.flow):
                flow = tensor.op.flow
    op = Operation(graph, kind, name, inputs, attrs)
    specs = _infer(op)
    op.returns_sequence = isinstance(specs, list)
    op.outputs = [
        Tensor(op, index, dtype, as_shape(shape))
        for index, (dtype, shape) in enumerate(specs if isinstance(specs, list) else [specs])
    ]
    op.control_inputs = list(building.controls)
    op.device, op.flow, op.forward = building.device, flow, building.forward
    op.from_gradient = op.forward is not None or any(t.op.from_gradient for t in inputs)
    op.stack = stacks.capture()
    fold(op)
    graph.register(op)
    return op


def _infer(op: Operation) -> Any:
    """Return the types and shapes of a new op's outputs."""
    try:
        return op.op_def.infer(*op.inputs, **op.attrs)
    except ValueError as error:
        shapes = ", ".join(str(tensor.shape) for tensor in op.inputs)
        inputs = f" with input shapes: {shapes}" if shapes else ""
        reason = str(error).removesuffix(".")
        raise ValueError(f"{reason} for '{op.name}' (op: '{op.type}'){inputs}.") from None


def fold(op: Operation) -> None:
    """Work out what is already known of a new op's values, for shape inference."""
    if op.op_def.stateful or not op.op_def.foldable or not op.outputs:
        return
    if all(tensor.constant is not None for tensor in op.inputs):
        sizes = [tensor.shape.num_elements() for tensor in op.outputs]
        if not op.inputs or all(n is not None and n <= MAX_FOLDED_ELEMENTS for n in sizes):
            _evaluate(op)
    output = op.outputs[0]
    known = op.op_def.partial(op) if op.op_def.partial and output.constant is None else None
    if known is not None:
        output.partial = list(known)
        if None not in output.partial and output.shape.rank in (0, 1):
            value = np.array(output.partial, output.dtype.np)
            output.constant = value if output.shape.rank else value.reshape(())


def _evaluate(op: Operation) -> None:
    try:
        with np.errstate(all="ignore"):
            result = op.op_def.kernel_for(op)(*(tensor.constant for tensor in op.inputs))
    except (OpError, ValueError, TypeError, IndexError, ArithmeticError):
        return  # The run that needs this op will raise it, as in TensorFlow.
    for tensor, value in zip(op.outputs, result if op.returns_sequence else [result], strict=True):
        tensor.constant = value
