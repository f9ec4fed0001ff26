"""Loops over the rows of tensors: `map_fn`, `scan` and the folds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph.base import nest
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.control.control_flow import while_loop
from stepgate.graph.framework.constants import constant, convert_to_tensor, shape_of
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.ops.basic import pass_gradient
from stepgate.graph.ops.shaping import reshape
from stepgate.graph.registry import defop


def _append(rows: Any, row: Any) -> Any:
    """Each stack is appended to only once, so it can grow into the spare room behind it."""
    count, row, room = len(rows), np.asarray(row, rows.dtype), rows.base
    if count and row.shape != rows.shape[1:]:
        raise ValueError(f"Every row must have one shape, but got {rows.shape[1:]} and {row.shape}")
    if not count or room is None or len(room) <= count or not rows.flags.c_contiguous:
        room = np.empty((2 * count + 1, *row.shape), rows.dtype)
        if count:
            room[:count] = rows
    room[count, ...] = row
    return room[: count + 1]


_APPEND = defop(
    "AppendRow",
    kernel=_append,
    infer=lambda rows, row: (rows.dtype, None),
    grad=lambda op, grad: [reshape(grad[:-1], shape_of(op.inputs[0])), grad[-1]],
    same_dtype=True,
)


def _any_length(rows: Tensor) -> TensorShape:
    return TensorShape([None]).concatenate(rows.shape[1:])


_POP = defop(
    "PopRow",
    kernel=lambda rows: (rows[:-1], rows[-1, ...]),
    infer=lambda rows: [(rows.dtype, _any_length(rows)), (rows.dtype, rows.shape[1:])],
    grad=lambda op, of_rest, of_row: [_APPEND(of_rest, of_row)],
)


def _with_rows(rows: Any, *, shape: TensorShape) -> Any:
    """A stack that never got a row takes as much of a row's shape as the graph knows."""
    return rows if len(rows) else rows.reshape([0, *(n or 0 for n in shape[1:].sizes or ())])


_WITH_ROWS = defop(
    "StackedRows",
    kernel=_with_rows,
    infer=lambda rows, *, shape: (rows.dtype, shape),
    grad=pass_gradient,
)


def walk(
    step: Callable[[Any, Any], tuple[Any, Any]], elems: Any, state: Any, dtypes: Any, **options: Any
) -> tuple[Any, Any]:
    """Run `step(state, row) -> (state, output)` down the rows; return the state and the outputs."""
    # Rows are popped off a stack: the gradient of an index would cost the whole tensor each turn.
    waiting = [tensor[::-1] for tensor in nest.flatten(elems)]
    length = waiting[0].shape.with_rank_at_least(1)[:1].with_rank(1)
    empty = [constant([], dtype) for dtype in nest.flatten(dtypes)]
    row_shapes: list[TensorShape] = []

    def body(waiting: list[Tensor], state: Any, stacks: list[Tensor]) -> Any:
        rest, row = zip(*(_POP.op(rows).outputs for rows in waiting), strict=True)
        state, output = step(state, nest.pack_as(elems, row))
        rows = nest.flatten(output)
        if len(rows) != len(stacks):
            raise ValueError(f"`fn` returns {len(rows)} values, but `dtype` lists {len(stacks)}.")
        stacks = list(map(_APPEND, stacks, rows))
        row_shapes.extend(stack.op.inputs[1].shape for stack in stacks)
        return rest, state, stacks

    shapes = [*map(_any_length, waiting), *(t.shape for t in nest.flatten(state))]
    shapes += [TensorShape(None)] * len(empty)
    _, state, stacks = while_loop(
        lambda left, *_: shape_of(left[0])[0] > 0, body, (waiting, state, empty), shapes, **options
    )
    stacks = [_WITH_ROWS(s, shape=length + row) for s, row in zip(stacks, row_shapes, strict=True)]
    return state, nest.pack_as(dtypes, stacks)


def _tensors(structure: Any) -> Any:
    """Convert a structure of tensors. A plain list of numbers is one tensor, not a structure."""
    if all(isinstance(leaf, int | float | str | bytes) for leaf in nest.flatten(structure)):
        return convert_to_tensor(structure)
    return nest.map_structure(convert_to_tensor, structure)


def _dtypes(structure: Any) -> Any:
    return nest.map_structure(lambda tensor: tensor.dtype, structure)


def _start(elems: Any, initializer: Any) -> tuple[Any, Any]:
    """Return the first state and the rows still to come."""
    if initializer is not None:
        return nest.map_structure(convert_to_tensor, initializer), elems
    return nest.map_structure(lambda t: t[0], elems), nest.map_structure(lambda t: t[1:], elems)


def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
) -> Any:
    """Return `fn` of each row, stacked. Give `dtype` if the results' types are not the rows'."""
    with name_scope(name, "map", nest.flatten(elems)):
        elems = _tensors(elems)
        dtypes = _dtypes(elems) if dtype is None else dtype
        return walk(lambda _, row: ((), fn(row)), elems, (), dtypes, back_prop=back_prop)[1]


def foldl(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """Return the state after `state = fn(state, row)` for each row in turn."""
    with name_scope(name, "foldl", nest.flatten(elems)):
        state, rows = _start(_tensors(elems), initializer)
        return walk(lambda s, row: (fn(s, row), ()), rows, state, (), back_prop=back_prop)[0]


def foldr(fn: Callable[[Any, Any], Any], elems: Any, *args: Any, **kwargs: Any) -> Any:
    """As `foldl`, from the last row to the first."""
    return foldl(fn, nest.map_structure(lambda t: t[::-1], _tensors(elems)), *args, **kwargs)


def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """As `foldl`, but return every state, stacked."""

    def ordered(structure: Any) -> Any:
        return nest.map_structure(lambda t: t[::-1], structure) if reverse else structure

    def step(state: Any, row: Any) -> tuple[Any, Any]:
        state = fn(state, row)
        return state, state

    with name_scope(name, "scan", nest.flatten(elems)):
        first, rows = _start(ordered(_tensors(elems)), initializer)
        states = walk(step, rows, first, _dtypes(first), back_prop=back_prop)[1]
        if initializer is None:
            pairs = zip(nest.flatten(first), nest.flatten(states), strict=True)
            states = nest.pack_as(first, [_prepend(row, rest) for row, rest in pairs])
        return ordered(states)


def _prepend(row: Tensor, rest: Tensor) -> Tensor:
    joined = _APPEND(rest[::-1], row)[::-1]
    joined.set_shape(TensorShape([rest.shape[0] + 1]).concatenate(row.shape))
    return joined
