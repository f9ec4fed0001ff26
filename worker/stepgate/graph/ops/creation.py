"""Making new tensors: filled ones, sequences, one-hot rows and masks."""

import math
from typing import Any

import numpy as np

from stepgate.graph import dtypes
from stepgate.graph.constants import constant, constant_value, convert_to_tensor, to_array
from stepgate.graph.dtypes import as_dtype
from stepgate.graph.graph import name_scope
from stepgate.graph.ops import binary, casts, joining, logic, reductions, shaping
from stepgate.graph.ops.common import (
    FLOATS,
    INDICES,
    INTEGERS,
    blank,
    inserted,
    ints,
    known_int,
    ranked,
    require,
)
from stepgate.graph.registry import MAX_FOLDED_ELEMENTS, NO_GRADIENT, Spec, defop
from stepgate.graph.tensor import Operand, Tensor


def _infer_fill(dims: Tensor, value: Tensor) -> Spec:
    ranked(value, 0)
    return value.dtype, shaping.described_by(dims)


def _range_length(start: Any, limit: Any, delta: Any) -> int:
    if delta == 0:
        raise ValueError(f"Requires delta != 0: {delta}")
    if (start > limit) if delta > 0 else (start < limit):
        order = "<= limit when delta > 0" if delta > 0 else ">= limit when delta < 0"
        raise ValueError(f"Requires start {order}: {start}/{limit}")
    if start.dtype.kind == "i":
        return -((int(start) - int(limit)) // int(delta))
    return math.ceil(float((limit - start) / delta))


def _range(start: Any, limit: Any, delta: Any) -> Any:
    return start + np.arange(_range_length(start, limit, delta)).astype(start.dtype) * delta


def _infer_range(*bounds: Tensor) -> Spec:
    for bound in bounds:
        ranked(bound, 0)
    known = [constant_value(bound) for bound in bounds]
    count = None if any(value is None for value in known) else _range_length(*known)
    return require(bounds[0], (*FLOATS, *INDICES), "start"), [count]


def _one_hot(indices: Any, depth: Any, on: Any, off: Any, *, axis: int) -> Any:
    if depth < 0:
        raise ValueError(f"depth must be non-negative, got: {depth}")
    rows = np.where(np.equal.outer(indices, np.arange(depth)), on, off)
    return rows if axis == -1 else np.moveaxis(rows, -1, axis)


def _infer_one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int) -> Spec:
    require(indices, INTEGERS, "indices")
    require(depth, INDICES, "depth")
    return on.dtype, inserted(indices.shape.sizes, axis, known_int(depth))


_FILL = defop(
    "Fill",
    kernel=lambda dims, value: np.full(dims.tolist(), value, value.dtype),
    infer=_infer_fill,
    grad=lambda op, grad: [None, reductions.reduce_sum(grad)],
    args=("dims", "value"),
)
_RANGE = defop("Range", kernel=_range, infer=_infer_range, grad=NO_GRADIENT, same_dtype=True)
_ONE_HOT = defop(
    "OneHot",
    kernel=_one_hot,
    infer=_infer_one_hot,
    grad=NO_GRADIENT,
    args=("indices", "depth", "on_value", "off_value"),
    same_dtype=(2, 3),
)


def fill(dims: Any, value: Any, name: str | None = None) -> Tensor:
    return _FILL(ints(dims), value, name=name)


def _filled(shape: Any, value: Any, name: str) -> Tensor:
    with name_scope(name, values=[shape]) as scope:
        dims = convert_to_tensor(ints(shape), name="shape_as_tensor")
        known = shaping.described_by(dims)
        count = known.num_elements()
        if count is not None and count <= MAX_FOLDED_ELEMENTS:
            return constant(np.full(known.as_list(), value, value.dtype), name=scope)
        return fill(dims, constant(value), scope)


def zeros(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    return _filled(shape, blank((), as_dtype(dtype).np), name or "zeros")


def ones(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    return _filled(shape, np.ones((), as_dtype(dtype).np), name or "ones")


def range_(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Count from `start` up to `limit`, in the widest type among the three unless told."""
    if limit is None:
        start, limit = 0, start
    with name_scope(name, "range", [start, limit, delta]) as scope:
        named = {"start": start, "limit": limit, "delta": delta}
        bounds = [convert_to_tensor(v, name=n, preferred_dtype=dtype) for n, v in named.items()]
        if dtype is None:
            dtype = max((b.dtype for b in bounds), key=lambda t: (t.is_floating, t.size))
        return _RANGE(*(casts.cast(bound, dtype) for bound in bounds), name=scope)


def linspace(start: Any, stop: Any, num: Any, name: str | None = None, axis: int = 0) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`, along a new axis."""
    with name_scope(name, "linspace", [start, stop, num]):
        start = convert_to_tensor(start, name="start")
        stop = convert_to_tensor(stop, start.dtype, "stop")
        if start.dtype.is_integer:
            start, stop = casts.to_double(start), casts.to_double(stop)
        count = casts.to_int32(num)
        share = casts.cast(range_(count), start.dtype)
        share /= casts.cast(binary.maximum(count - 1, 1), start.dtype)
        rank = max(start.shape.rank or 0, stop.shape.rank or 0)
        if rank:
            share = shaping.reshape(share, inserted((1,) * rank, axis, -1))
            span = shaping.shape(stop - start)
            start, stop = (
                shaping.expand_dims(shaping.broadcast_to(end, span), axis) for end in (start, stop)
            )
        return logic.where_v2(logic.equal(share, 1), stop, start + (stop - start) * share)


def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: int | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """Return rows that are `on_value` at each index; an index out of range marks nothing."""
    for value in (on_value, off_value):
        if dtype is None and value is not None:
            dtype = value.dtype if isinstance(value, Operand) else to_array(value).dtype
    dtype = as_dtype(dtypes.float32 if dtype is None else dtype)
    if dtype is dtypes.string and (on_value is None or off_value is None):
        raise TypeError("tf.one_hot needs both on_value and off_value for strings.")
    with name_scope(name, "one_hot", [indices, depth, on_value, off_value]) as scope:
        on = convert_to_tensor(np.ones(()) if on_value is None else on_value, dtype, "on_value")
        off = convert_to_tensor(
            np.zeros(()) if off_value is None else off_value, dtype, "off_value"
        )
        return _ONE_HOT(indices, depth, on, off, name=scope, axis=-1 if axis is None else axis)


def eye(
    num_rows: Any,
    num_columns: Any = None,
    batch_shape: Any = None,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    with name_scope(name, "eye", [num_rows, num_columns, batch_shape]):
        columns = num_rows if num_columns is None else num_columns
        matrix = one_hot(range_(num_rows), columns, dtype=dtype)
        if batch_shape is None:
            return matrix
        sizes = joining.concat([ints(batch_shape), shaping.shape(matrix)], 0)
        return shaping.broadcast_to(matrix, sizes)


def sequence_mask(
    lengths: Any, maxlen: Any = None, dtype: Any = dtypes.bool_, name: str | None = None
) -> Any:
    """Return a mask whose rows are true in their first `lengths` places."""
    with name_scope(name, "SequenceMask", [lengths, maxlen]):
        lengths = convert_to_tensor(lengths)
        if maxlen is None:
            maxlen = binary.maximum(reductions.reduce_max(lengths), 0)
        places = range_(maxlen)
        limits = casts.cast(shaping.expand_dims(lengths, -1), places.dtype)
        return casts.cast(places < limits, dtype)


def meshgrid(*args: Any, indexing: str = "xy", name: str | None = None) -> list[Tensor]:
    """Return one grid of coordinates for each vector."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"`indexing` must be 'xy' or 'ij', but is {indexing!r}.")
    with name_scope(name, "meshgrid", args):
        axes = list(range(len(args)))
        if indexing == "xy":
            axes[:2] = axes[:2][::-1]
        sizes = [shaping.size(args[axis]) for axis in axes]
        lines = [[-1 if other == axis else 1 for other in range(len(args))] for axis in axes]
        return [
            shaping.broadcast_to(shaping.reshape(vector, line), sizes)
            for vector, line in zip(args, lines, strict=True)
        ]
