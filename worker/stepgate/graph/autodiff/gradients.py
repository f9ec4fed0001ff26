"""Reverse-mode differentiation: builds the ops that compute gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.control.control_flow import (
    ARGUMENT,
    MERGE,
    PIVOT,
    RECALL,
    WHILE,
    branches,
    close_loop,
)
from stepgate.graph.framework.constants import convert_to_tensor, shape_of
from stepgate.graph.framework.default_graph import graph_of, name_scope
from stepgate.graph.framework.flow import encloses, loop_of, visible
from stepgate.graph.framework.graph import (
    Branch,
    Flow,
    Graph,
    IndexedSlices,
    Operation,
    Tensor,
    WhileLoop,
)
from stepgate.graph.ops.basic import add_n, identity, ones_like, zeros_like
from stepgate.graph.registry import defop
from stepgate.graph.variables.variables import Variable

Gradient = Tensor | IndexedSlices


def _split_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    ends = [shape_of(part) for part in op.inputs]
    return [_ROWS_OF_PART(grad, *ends[: index + 1]) for index in range(len(ends))]


def _rows_of_part(joined: Any, *shapes: Any) -> Any:
    start = sum(shape[0] for shape in shapes[:-1])
    return joined[start : start + shapes[-1][0]]


def _infer_rows(first: Tensor, *others: Tensor) -> Any:
    return first.dtype, None if first.shape.sizes is None else (None, *first.shape.sizes[1:])


_JOIN_ROWS = defop(
    "JoinSlices",
    kernel=lambda *parts: np.concatenate(parts).astype(parts[0].dtype, copy=False),
    infer=_infer_rows,
    grad=_split_gradient,
)
_ROWS_OF_PART = defop("SplitSlices", kernel=_rows_of_part, infer=_infer_rows)


def _differentiable(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex


def _total(parts: Sequence[Gradient]) -> Gradient:
    """Add up the gradients of one tensor. Sparse ones stay sparse."""
    if len(parts) == 1:
        return parts[0]
    sparse = [part for part in parts if isinstance(part, IndexedSlices)]
    if len(sparse) < len(parts):
        return add_n([convert_to_tensor(part) for part in parts])
    values = _JOIN_ROWS(*(part.values for part in sparse))
    indices = _JOIN_ROWS(*(part.indices for part in sparse))
    return IndexedSlices(values, indices, sparse[0].dense_shape)


class _Backprop:
    """One backward walk, over the top level or over one loop's body."""

    def __init__(self, graph: Graph, body: WhileLoop | None = None, stops: Sequence[Tensor] = ()):
        self._graph = graph
        self._body = body
        self._stops = set(stops)
        self._base = graph.building.flow
        self._mirrors: dict[Flow, Branch] = {}
        self._parts: dict[Tensor, list[Gradient]] = {}
        self._wanted: set[Tensor] = set()

    def run(
        self, ys: Sequence[Tensor], seeds: Sequence[Gradient], xs: Sequence[Tensor]
    ) -> list[Gradient | None]:
        ops = self._between(ys, xs)
        for y, seed in zip(ys, seeds, strict=True):
            self._parts.setdefault(y, []).append(seed)
        for op in reversed(ops):
            if any(output in self._parts for output in op.outputs):
                self._differentiate(op)
        return [self._gradient(x) for x in xs]

    def _between(self, ys: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Operation]:
        """Return the ops on a differentiable path from an x to a y, in creation order."""
        self._wanted = {x for x in xs if _differentiable(x)}
        oldest = min((x.op.id for x in xs), default=0)
        seen: set[Operation] = set()
        pending = list(ys)
        while pending:
            tensor = pending.pop()
            op = tensor.op
            if op not in seen and op.id > oldest and tensor not in self._stops and self._walks(op):
                seen.add(op)
                pending += op.inputs
        between = []
        for op in sorted(seen, key=lambda op: op.id):
            if not self._wanted.isdisjoint(op.inputs):
                between.append(op)
                self._wanted.update(
                    t for t in op.outputs if _differentiable(t) or t.dtype is dtypes.variant
                )
        return between

    def _walks(self, op: Operation) -> bool:
        return self._body is None or loop_of(op.flow) is self._body

    def _place(self, flow: Flow | None) -> Flow | None:
        """Return where the gradients of the ops in `flow` are built."""
        outside = self._body is not None and loop_of(flow) is not self._body
        if outside or not isinstance(flow, Branch) or encloses(flow, self._base):
            return self._base
        parent = self._place(flow.parent)
        if parent is flow.parent:
            return flow
        if flow not in self._mirrors:
            with self._graph.building.using(flow=parent):
                pivots = [PIVOT(side.pivot, when=True) for side in (flow, flow.other)]
            self._mirrors[flow], self._mirrors[flow.other] = branches(parent, *pivots)
        return self._mirrors[flow]

    def _gradient(self, tensor: Tensor) -> Gradient | None:
        if tensor not in self._parts or tensor not in self._wanted:
            return None
        with self._graph.building.using(flow=self._place(tensor.op.flow), forward=tensor.op):
            self._parts[tensor] = [_total(self._parts[tensor])]
        return self._parts[tensor][0]

    def _differentiate(self, op: Operation) -> None:
        grads = [self._gradient(output) for output in op.outputs]
        if all(grad is None for grad in grads):
            return
        if op.op_def.grad is None and op.op_def is not WHILE:
            raise LookupError(f"No gradient defined for operation '{op.name}' (op type: {op.type})")
        flow = self._place(op.flow)
        with name_scope(op.name + "_grad"), self._graph.building.using(flow=flow, forward=op):
            for index, (grad, output) in enumerate(zip(grads, op.outputs, strict=True)):
                if grad is None and _differentiable(output):
                    grads[index] = zeros_like(output)
                elif isinstance(grad, IndexedSlices) and not op.op_def.sparse_grad:
                    grads[index] = convert_to_tensor(grad)
            results = (op.op_def.grad or self._through_loop)(op, *grads)
            if len(results) != len(op.inputs):
                raise ValueError(
                    f"The gradient of {op.type} gave {len(results)} values "
                    f"for {len(op.inputs)} inputs."
                )
            for tensor, result in zip(op.inputs, results, strict=True):
                if result is not None and tensor in self._wanted:
                    if isinstance(result, Tensor) and result.op.forward is op:
                        result.set_shape(tensor.shape)
                    self._parts.setdefault(tensor, []).append(self._lift(result, flow, tensor))

    def _lift(self, grad: Gradient, flow: Flow | None, tensor: Tensor) -> Gradient:
        """Carry a gradient out of its branches; where a branch did not run, it is zero."""
        target, using = self._place(tensor.op.flow), self._graph.building.using
        while isinstance(flow, Branch) and flow is not target and encloses(target, flow):
            with using(flow=flow):
                taken = identity(grad)
            with using(flow=flow.other):
                untaken = zeros_like(tensor)
            flow = flow.parent
            with using(flow=flow):
                grad = MERGE(taken, untaken)
        return grad

    def _through_loop(self, op: Operation, *grads: Any) -> list[Tensor | None]:
        """Build a loop that walks the turns of `op` backwards."""
        loop: WhileLoop = op.attrs["loop"]
        if loop.forward is not None:
            raise LookupError("Second-order gradients of a while_loop are not supported.")
        carried = [i for i, argument in enumerate(loop.arguments) if _differentiable(argument)]
        captured = [t for t in loop.captures if t in self._wanted and _differentiable(t)]
        xs = [loop.arguments[i] for i in carried] + captured
        initial = [grads[i] for i in carried] + [zeros_like(tensor) for tensor in captured]
        back = _backward_loop(self._graph, loop)
        with self._graph.building.using(flow=back):
            back.arguments = [ARGUMENT(dtype=x.dtype, shape=x.shape) for x in xs]
            ys = [loop.results[i] for i in carried]
            found = _Backprop(self._graph, loop).run(ys, back.arguments[: len(ys)], xs)
            for index, (x, grad) in enumerate(zip(xs, found, strict=True)):
                parts = [] if grad is None else [convert_to_tensor(grad)]
                if index >= len(carried):
                    parts.append(back.arguments[index])
                back.results.append(identity(add_n(parts) if parts else zeros_like(x)))
        outputs = close_loop(back, initial, history=op.outputs[-1]).outputs
        positions = carried + [len(loop.arguments) + loop.captures.index(t) for t in captured]
        by_position = dict(zip(positions, outputs, strict=False))
        return [by_position.get(position) for position in range(len(op.inputs))]


def _backward_loop(graph: Graph, loop: WhileLoop) -> WhileLoop:
    """Start a loop in which the tensors of `loop` stand for their values in the current turn."""
    back = WhileLoop(graph.building.flow)
    back.forward = loop
    with graph.building.using(flow=back):
        back.turn = ARGUMENT(name="turn", dtype=dtypes.variant, shape=())
    recalled: dict[Tensor, Tensor] = {}

    def recall(tensor: Tensor) -> Tensor:
        if tensor not in recalled:
            index = loop.kept.setdefault(tensor, len(loop.kept))
            with graph.building.using(flow=back):
                value = RECALL(back.turn, index=index, dtype=tensor.dtype, shape=tensor.shape)
            value.constant, value.partial = tensor.constant, tensor.partial
            recalled[tensor] = value
        return recalled[tensor]

    back.recall = recall
    return back


def _tensors(values: Any) -> list[Tensor]:
    items = values if isinstance(values, list | tuple) else [values]
    return [item.ref if isinstance(item, Variable) else convert_to_tensor(item) for item in items]


def _seed(y: Tensor, given: Any) -> Tensor:
    graph = y.graph
    with graph.building.using(forward=y.op):
        if given is None:
            seed = ones_like(y, name="grad_ys")
        else:
            seed = identity(convert_to_tensor(given, y.dtype), "grad_ys")
    graph.objectives[seed.op] = y
    return seed


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    colocate_gradients_with_ops: bool = False,
    gate_gradients: Any = False,
    aggregation_method: Any = None,
    stop_gradients: Any = None,
    unconnected_gradients: str = "none",
) -> list[Any]:
    """Return the gradient of the sum of `ys` for each of `xs`, or None where there is no path."""
    if unconnected_gradients not in ("none", "zero"):
        raise ValueError(
            f"unconnected_gradients is 'none' or 'zero', not {unconnected_gradients!r}."
        )
    ys, xs = _tensors(ys), _tensors(xs)
    given = grad_ys if isinstance(grad_ys, list | tuple) else [grad_ys]
    if grad_ys is None:
        given = [None] * len(ys)
    if len(given) != len(ys):
        raise ValueError(f"Passed {len(given)} grad_ys for {len(ys)} ys.")
    graph = graph_of(ys)
    for tensor in ys + xs:
        visible(tensor, graph.building.flow)
    with name_scope(name, "gradients", ys):
        seeds = [_seed(y, grad) for y, grad in zip(ys, given, strict=True)]
        stops = [] if stop_gradients is None else _tensors(stop_gradients)
        found = _Backprop(graph, stops=stops).run(ys, seeds, xs)
        if unconnected_gradients == "zero":
            return [zeros_like(x) if g is None else g for x, g in zip(xs, found, strict=True)]
        return found
