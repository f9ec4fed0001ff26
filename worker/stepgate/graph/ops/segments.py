"""Reducing the rows of a tensor by the segment that each belongs to."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import as_dtype
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.ops import binary, casts, logic, shaping, unary
from stepgate.graph.ops.basic import ones_like
from stepgate.graph.ops.common import (
    INDICES,
    REALS,
    check_indices,
    invalid,
    known_int,
    require,
    show,
)
from stepgate.graph.registry import Spec, defop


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
