"""Making new tensors: filled ones, one-hot rows and masks."""

from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import as_dtype
from stepgate.graph.framework.building import MAX_FOLDED_ELEMENTS, NO_GRADIENT
from stepgate.graph.framework.constants import constant, convert_to_tensor, ranked, to_array
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Operand, Tensor
from stepgate.graph.ops import binary, casts, reductions, shaping
from stepgate.graph.ops.common import INDICES, INTEGERS, blank, inserted, ints, known_int, require
from stepgate.graph.ops.ranges import range_
from stepgate.graph.registry import Spec, defop


def _infer_fill(dims: Tensor, value: Tensor) -> Spec:
    ranked(value, 0)
    return value.dtype, shaping.described_by(dims)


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
