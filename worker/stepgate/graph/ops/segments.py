"""Reducing the rows of a tensor by the segment that each belongs to."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph import dtypes
from stepgate.graph.basic_ops import ones_like
from stepgate.graph.constants import convert_to_tensor
from stepgate.graph.dtypes import as_dtype
from stepgate.graph.graph import name_scope
from stepgate.graph.ops import binary, casts, creation, gathering, logic, reductions, shaping, unary
from stepgate.graph.ops.common import (
    INDICES,
    REALS,
    check_indices,
    invalid,
    known_int,
    ranked,
    require,
    show,
)
from stepgate.graph.registry import NO_GRADIENT, Spec, defop
from stepgate.graph.shapes import TensorShape
from stepgate.graph.tensor import Operation, Tensor


def _infer(data: Tensor, ids: Tensor, count: Tensor) -> Spec:
    require(data, REALS, "data")
    require(ids, INDICES, "segment_ids")
    if ids.shape.rank is None:
        return data.dtype, None
    data.shape[: ids.shape.rank].assert_is_compatible_with(ids.shape)
    return data.dtype, TensorShape([known_int(count)]) + data.shape[ids.shape.rank :]


def _by_segment(
    type: str, ufunc: np.ufunc, start: Callable[[Any], Any], grad: Any
) -> Callable[..., Tensor]:
    def kernel(data: Any, ids: Any, count: Any) -> Any:
        if data.shape[: ids.ndim] != ids.shape:
            raise invalid(
                f"data.shape = {show(data.shape)} does not start with segment_ids.shape = "
                f"{show(ids.shape)}"
            )
        result = np.full((int(count), *data.shape[ids.ndim :]), start(data.dtype), data.dtype)
        if ids.size and ids.min() < 0:  # A negative id drops its row.
            data, ids = data[ids >= 0], ids[ids >= 0]
        check_indices(ids, len(result), "segment_ids")
        ufunc.at(result, ids, data)
        return result

    args = ("data", "segment_ids", "num_segments")
    op_def = defop(type, kernel=kernel, infer=_infer, grad=grad, args=args)

    def build(data: Any, segment_ids: Any, num_segments: Any, name: str | None = None) -> Tensor:
        return op_def(data, segment_ids, num_segments, name=name)

    return build


def _pick(totals: Any, ids: Any) -> Any:
    if ids.size and ids.min() < 0:
        padded = np.concatenate([totals, np.zeros((1, *totals.shape[1:]), totals.dtype)])
        return padded[np.maximum(ids, -1)]
    return totals[ids]


# Gives each row its segment's value, and a dropped row zeros.
_PICK = defop(
    "SegmentGather",
    kernel=_pick,
    infer=lambda totals, ids: (totals.dtype, ids.shape + totals.shape[1:]),
    grad=lambda op, grad: [
        unsorted_segment_sum(grad, op.inputs[1], shaping.length(op.inputs[0], 0)),
        None,
    ],
)


def _extreme_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    data, ids, count = op.inputs
    chosen = logic.equal(data, _PICK(op.outputs[0], ids))
    ties = unsorted_segment_sum(casts.cast(chosen, grad.dtype), ids, count)
    return [logic.where_v2(chosen, _PICK(binary.div_no_nan(grad, ties), ids), 0), None, None]


unsorted_segment_sum: Callable[..., Tensor] = _by_segment(
    "UnsortedSegmentSum",
    np.add,
    lambda dtype: 0,
    lambda op, grad: [_PICK(grad, op.inputs[1]), None, None],
)
unsorted_segment_max = _by_segment(
    "UnsortedSegmentMax", np.maximum, lambda dtype: as_dtype(dtype).min, _extreme_gradient
)
unsorted_segment_min = _by_segment(
    "UnsortedSegmentMin", np.minimum, lambda dtype: as_dtype(dtype).max, _extreme_gradient
)


def _averaging(default_name: str, scale: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def average(data: Any, segment_ids: Any, num_segments: Any, name: str | None = None) -> Tensor:
        with name_scope(name, default_name, [data, segment_ids, num_segments]):
            data, ids = convert_to_tensor(data), convert_to_tensor(segment_ids)
            counts = binary.maximum(unsorted_segment_sum(ones_like(data), ids, num_segments), 1)
            total = unsorted_segment_sum(data, ids, num_segments)
            return binary.realdiv(total, scale(counts), name or "truediv")

    return average


unsorted_segment_mean = _averaging("UnsortedSegmentMean", lambda counts: counts)
unsorted_segment_sqrt_n = _averaging("UnsortedSegmentSqrtN", lambda counts: unary.sqrt(counts))


def _count_segments(ids: Any) -> Any:
    if (ids[1:] < ids[:-1]).any():
        raise invalid("segment ids are not increasing")
    if ids.size and ids[0] < 0:
        raise invalid("segment ids must be >= 0")
    return np.int64(ids[-1] + 1 if ids.size else 0)


count_segments = defop(
    "SegmentCount",
    kernel=_count_segments,
    infer=lambda ids: (dtypes.int64, ()),
    grad=NO_GRADIENT,
    foldable=False,
)


def _sorted(default_name: str, reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def build(data: Any, segment_ids: Any, name: str | None = None) -> Tensor:
        """Reduce by ids that do not decrease; an empty segment gives zeros."""
        with name_scope(name, default_name, [data, segment_ids]) as scope:
            data, ids = convert_to_tensor(data), convert_to_tensor(segment_ids)
            ranked(ids, 1)
            count = count_segments(ids)
            if reduce not in (unsorted_segment_max, unsorted_segment_min):
                return reduce(data, ids, count, scope)
            filled = unsorted_segment_max(ones_like(data), ids, count) > 0
            return logic.where_v2(filled, reduce(data, ids, count), 0, scope)

    return build


segment_sum = _sorted("SegmentSum", unsorted_segment_sum)
segment_mean = _sorted("SegmentMean", unsorted_segment_mean)
segment_max = _sorted("SegmentMax", unsorted_segment_max)
segment_min = _sorted("SegmentMin", unsorted_segment_min)


def _of_rows(default_name: str, reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def build(
        data: Any, indices: Any, segment_ids: Any, name: str | None = None, num_segments: Any = None
    ) -> Tensor:
        """Reduce only the rows of `data` that `indices` picks."""
        with name_scope(name, default_name, [data, indices, segment_ids]) as scope:
            count = count_segments(segment_ids) if num_segments is None else num_segments
            return reduce(gathering.gather(data, indices), segment_ids, count, scope)

    return build


sparse_segment_sum = _of_rows("SparseSegmentSum", unsorted_segment_sum)
sparse_segment_mean = _of_rows("SparseSegmentMean", unsorted_segment_mean)
sparse_segment_sqrt_n = _of_rows("SparseSegmentSqrtN", unsorted_segment_sqrt_n)


def bincount(
    arr: Any,
    weights: Any = None,
    minlength: Any = None,
    maxlength: Any = None,
    dtype: Any = dtypes.int32,
) -> Tensor:
    """Count how often each integer from 0 occurs, or sum its weights."""
    with name_scope("bincount", values=[arr, weights]):
        ids = casts.to_int32(arr)
        count = binary.maximum(
            reductions.reduce_max(ids) + 1, 0 if minlength is None else minlength
        )
        if maxlength is not None:
            count = binary.minimum(count, maxlength)
        weights = ones_like(ids, dtype) if weights is None else weights
        return unsorted_segment_sum(weights, logic.where_v2(ids < count, ids, -1), count)


def confusion_matrix(
    labels: Any,
    predictions: Any,
    num_classes: Any = None,
    dtype: Any = dtypes.int32,
    name: str | None = None,
    weights: Any = None,
) -> Any:
    """Count examples by label (rows) and prediction (columns)."""
    with name_scope(name, "confusion_matrix", [labels, predictions, weights]):
        sides = [shaping.reshape(casts.to_int32(side), [-1]) for side in (labels, predictions)]
        pairs = shaping.transpose(sides)
        count = reductions.reduce_max(pairs) + 1 if num_classes is None else num_classes
        rows = [shaping.length(pairs, 0)]
        weights = creation.ones([], dtype) if weights is None else casts.cast(weights, dtype)
        sizes = [casts.to_int32(count)] * 2
        return gathering.scatter_nd(pairs, shaping.broadcast_to(weights, rows), sizes)
