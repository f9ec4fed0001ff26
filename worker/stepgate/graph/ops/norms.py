"""Measuring a tensor's size, and clipping by it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stepgate.graph.base.dtypes import as_dtype
from stepgate.graph.framework.constants import (
    convert_to_tensor,
    convert_to_tensor_or_indexed_slices,
)
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import IndexedSlices, Tensor
from stepgate.graph.ops import binary, casts, joining, logic, reductions, shaping, unary
from stepgate.graph.ops.basic import identity
from stepgate.graph.ops.casts import cast
from stepgate.graph.ops.common import FLOATS, either, precisely, require
from stepgate.graph.registry import defop

_L2_LOSS = defop(
    "L2Loss",
    bind=precisely(lambda x: np.add.reduce(np.square(x), None) / 2),
    infer=lambda x: (require(x, FLOATS, "t"), ()),
    grad=lambda op, grad: [op.inputs[0] * grad],
    args=("t",),
)


def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Return half the sum of squares."""
    return _L2_LOSS(t, name=name)


def norm(
    tensor: Any,
    ord: Any = "euclidean",
    axis: Any = None,
    keepdims: bool | None = None,
    name: str | None = None,
    keep_dims: bool | None = None,
) -> Tensor:
    """Return the norm of vectors, or of matrices when `axis` is a pair."""
    keep = either("keepdims", keepdims, "keep_dims", keep_dims)
    matrix = isinstance(axis, list | tuple) and len(axis) == 2
    euclidean = ord in ("euclidean", "fro" if matrix else 2)
    if not euclidean and (ord not in (1, np.inf) if matrix else isinstance(ord, str) or ord <= 0):
        kinds = "'fro', 1 or inf for matrices" if matrix else "a positive number for vectors"
        raise ValueError(f"Stepgate's tf.norm takes as `ord` 'euclidean', or {kinds}; got {ord!r}.")
    with name_scope(name, "norm", [tensor]):
        x = convert_to_tensor(tensor)
        if euclidean:
            return unary.sqrt(reductions.reduce_sum(x * x, axis, keep))
        if matrix:
            sums = reductions.reduce_sum(abs(x), axis[0 if ord == 1 else 1], True)
            return reductions.reduce_max(sums, axis, keep)
        if ord in (1, np.inf):
            return (reductions.reduce_sum if ord == 1 else reductions.reduce_max)(
                abs(x), axis, keep
            )
        return binary.pow_(reductions.reduce_sum(abs(x) ** ord, axis, keep), 1 / ord)


def _values(t: Any) -> Tensor:
    return t.values if isinstance(t, IndexedSlices) else convert_to_tensor(t, name="t")


def _like(t: Any, values: Tensor) -> Any:
    return (
        IndexedSlices(values, t.indices, t.dense_shape) if isinstance(t, IndexedSlices) else values
    )


def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None) -> Any:
    with name_scope(name, "clip_by_value", [t, clip_value_min, clip_value_max]) as scope:
        values = _values(t)
        result = binary.maximum(binary.minimum(values, clip_value_max), clip_value_min, scope)
        result.set_shape(values.shape)
        return _like(t, result)


def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None, name: str | None = None) -> Any:
    """Scale `t` down so that its Euclidean norm along `axes` is at most `clip_norm`."""
    with name_scope(name, "clip_by_norm", [t, clip_norm]) as scope:
        values = _values(t)
        squares = reductions.reduce_sum(values * values, axes, True)
        # The root of zero has no finite gradient, so it is never taken.
        positive = squares > 0
        size = logic.where_v2(positive, unary.sqrt(logic.where_v2(positive, squares, 1)), squares)
        return _like(t, identity(values * clip_norm / binary.maximum(size, clip_norm), scope))


def clip_by_average_norm(t: Any, clip_norm: Any, name: str | None = None) -> Any:
    with name_scope(name, "clip_by_average_norm", [t, clip_norm]) as scope:
        t = convert_to_tensor(t, name="t")
        return clip_by_norm(t, casts.cast(shaping.size(t), t.dtype) * clip_norm, name=scope)


def _tensors(t_list: Iterable[Any]) -> list[Any]:
    if not isinstance(t_list, list | tuple):
        raise TypeError(
            f"`t_list` should be a sequence of tensors, but is {type(t_list).__name__}."
        )
    return [None if t is None else convert_to_tensor_or_indexed_slices(t) for t in t_list]


def global_norm(t_list: Iterable[Any], name: str | None = None) -> Tensor:
    """Return the Euclidean norm of all these tensors together, leaving out each None."""
    tensors = _tensors(t_list)
    with name_scope(name, "global_norm", tensors):
        halves = joining.stack([l2_loss(_values(t)) for t in tensors if t is not None])
        return unary.sqrt(reductions.reduce_sum(halves) * 2, "global_norm")


def clip_by_global_norm(
    t_list: Iterable[Any], clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Any], Any]:
    """Scale tensors alike to a global norm of at most `clip_norm`; return the old norm too."""
    tensors = _tensors(t_list)
    size = global_norm(tensors, name) if use_norm is None else use_norm
    with name_scope(name, "clip_by_global_norm", [*tensors, clip_norm]):
        size = convert_to_tensor(size)
        limit = convert_to_tensor(clip_norm, size.dtype)
        # Adding size - size turns everything to NaN when the norm is infinite, so that it shows.
        scale = limit * binary.minimum(1 / size, 1 / limit) + (size - size)
        clipped = [
            None if t is None else _like(t, _values(t) * casts.cast(scale, t.dtype))
            for t in tensors
        ]
        return clipped, size


def saturate_cast(value: Any, dtype: Any, name: str | None = None) -> Any:
    """Cast, holding values within the range of the new type."""
    dtype = as_dtype(dtype)
    with name_scope(name, "saturate_cast", [value]) as scope:
        value = convert_to_tensor(value, name="value")
        number = float if value.dtype.is_floating else int
        if float(value.dtype.min) < float(dtype.min):
            value = binary.maximum(value, number(dtype.min))
        if float(value.dtype.max) > float(dtype.max):
            # Rounded to a float, the largest integer can lie just out of range.
            slack = 1 - 2.0 ** (-24 if value.dtype.size < 8 else -53)
            inexact = (
                value.dtype.is_floating and dtype.is_integer and dtype.size >= value.dtype.size
            )
            value = binary.minimum(value, number(dtype.max) * (slack if inexact else 1))
        return cast(value, dtype, scope)
