"""Loops over the rows of tensors: `map_fn`, `scan` and `foldl`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph import nest
from stepgate.graph.constants import constant, convert_to_tensor, shape_of
from stepgate.graph.control_flow import while_loop
from stepgate.graph.graph import name_scope
from stepgate.graph.ops.shaping import reshape
from stepgate.graph.registry import defop
from stepgate.graph.shapes import TensorShape
from stepgate.graph.tensor import Tensor


def _append(rows: Any, row: Any) -> Any:
    last = np.asarray(row, rows.dtype)[np.newaxis]
    return np.concatenate([rows, last]) if len(rows) else last


_APPEND = defop(
    "AppendRow",
    kernel=_append,
    infer=lambda rows, row: (rows.dtype, None),
    grad=lambda op, grad: [reshape(grad[:-1], shape_of(op.inputs[0])), grad[-1]],
    same_dtype=True,
)


def _walk(
    step: Callable[[Any, Any], tuple[Any, Any]], elems: Any, state: Any, dtypes: Any, **options: Any
) -> tuple[Any, Any]:
    """Run `step(state, row) -> (state, output)` down the rows; return the state and the outputs."""
    first = nest.flatten(elems)[0]
    length = first.shape.with_rank_at_least(1)[:1].with_rank(1)
    count = shape_of(first)[0]
    empty = [constant([], dtype) for dtype in nest.flatten(dtypes)]
    row_shapes: list[TensorShape] = []

    def body(index: Tensor, state: Any, stacks: list[Tensor]) -> Any:
        state, output = step(state, nest.map_structure(lambda rows: rows[index], elems))
        rows = nest.flatten(output)
        if len(rows) != len(stacks):
            raise ValueError(f"`fn` returns {len(rows)} values, but `dtype` lists {len(stacks)}.")
        stacks = list(map(_APPEND, stacks, rows))
        row_shapes.extend(stack.op.inputs[1].shape for stack in stacks)
        return index + 1, state, stacks

    shapes = [TensorShape(()), *(t.shape for t in nest.flatten(state))]
    shapes += [TensorShape(None)] * len(empty)
    _, state, stacks = while_loop(
        lambda index, *_: index < count, body, (0, state, empty), shapes, **options
    )
    for stack, shape in zip(stacks, row_shapes, strict=True):
        stack.set_shape(length.concatenate(shape))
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
        return _walk(lambda _, row: ((), fn(row)), elems, (), dtypes, back_prop=back_prop)[1]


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
        return _walk(lambda s, row: (fn(s, row), ()), rows, state, (), back_prop=back_prop)[0]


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
        states = _walk(step, rows, first, _dtypes(first), back_prop=back_prop)[1]
        if initializer is None:
            pairs = zip(nest.flatten(first), nest.flatten(states), strict=True)
            states = nest.pack_as(first, [_prepend(row, rest) for row, rest in pairs])
        return ordered(states)


def _prepend(row: Tensor, rest: Tensor) -> Tensor:
    joined = _APPEND(rest[::-1], row)[::-1]
    joined.set_shape(TensorShape([rest.shape[0] + 1]).concatenate(row.shape))
    return joined
