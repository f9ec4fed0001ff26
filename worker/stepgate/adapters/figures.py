"""Summarise a tensor on its own device, with no branch and so no wait for it."""

import math
from collections.abc import Sequence
from typing import Any

from stepgate_protos.v1.tensor_pb2 import TensorStats

FIGURES = 10


def figures(ops: Any, values: Any) -> list[Any]:
    """Return FIGURES scalars that describe some floats, of which there is at least one.

    `ops` is torch, jax.numpy or keras.ops. Dividing by the largest magnitude keeps sums in range.
    """
    finite = ops.isfinite(values)
    safe = ops.where(finite, values, 0.0)
    largest = ops.max(ops.abs(safe))
    scale = ops.where(largest > 0, largest, 1.0)
    unit, ones = safe / scale, ops.where(finite, ops.ones_like(values), 0.0)
    count = ops.sum(ones)
    mean = ops.sum(unit) / ops.where(count > 0, count, 1.0)
    tests = (ops.isnan(values), values == math.inf, values == -math.inf, values == 0, safe < 0)
    return [
        *(ops.sum(test) for test in tests),
        ops.min(ops.where(finite, values, math.inf)),
        ops.max(ops.where(finite, values, -math.inf)),
        scale,
        mean,
        ops.sum(ops.square((unit - mean) * ones)),
    ]


def from_figures(row: Sequence[float], count: int) -> TensorStats:
    """Return the summary of `count` elements, for `stats.join`."""
    nan, pos_inf, neg_inf, zeros, negatives = map(int, row[:5])
    stats = TensorStats(
        count=count, nan=nan, pos_inf=pos_inf, neg_inf=neg_inf, zeros=zeros, negatives=negatives
    )
    if finite := count - nan - pos_inf - neg_inf:
        stats.min, stats.max, scale, mean, squares = row[5:]
        stats.mean, stats.std = mean * scale, math.sqrt(squares / finite) * scale
        stats.norm = math.sqrt(squares + finite * mean * mean) * scale
    return stats
