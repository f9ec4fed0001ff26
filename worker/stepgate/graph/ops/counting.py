"""Counting how often values occur."""

from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.ops import (
    binary,
    casts,
    creation,
    gathering,
    logic,
    reductions,
    shaping,
    transposition,
)
from stepgate.graph.ops.basic import ones_like
from stepgate.graph.ops.segments import unsorted_segment_sum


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
        pairs = transposition.transpose(sides)
        count = reductions.reduce_max(pairs) + 1 if num_classes is None else num_classes
        rows = [shaping.length(pairs, 0)]
        weights = creation.ones([], dtype) if weights is None else casts.cast(weights, dtype)
        sizes = [casts.to_int32(count)] * 2
        return gathering.scatter_nd(pairs, shaping.broadcast_to(weights, rows), sizes)
