"""The ops behind categorical columns. A batch of lists is two vectors: rows and values."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import farmhash
import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.registry import defop

DEFAULT_HASH_KEY = 0xDECAFCAFFE
COMBINERS = ("sum", "mean", "sqrtn")
MAX_CROSSED_ENTRIES = 50_000_000
"""How many combinations one batch may have in one cross."""

_GOLDEN = np.uint64(0x9E3779B97F4A7800)
_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)


class Entries(NamedTuple):
    """Each example's values, in the order of the examples."""

    rows: Tensor
    values: Tensor
    batch_size: Tensor
    weights: Tensor | None = None


def _flatten(dense: Any, *, keep_missing: bool) -> list[Any]:
    rows = np.repeat(np.arange(len(dense), dtype=np.int64), dense[:1].size)
    values = dense.ravel()
    present = slice(None) if keep_missing else values != (b"" if dense.dtype == object else -1)
    return [rows[present], values[present]]


def _join_fingerprints(first: Any, second: Any) -> Any:
    def mix(value: Any) -> Any:
        return value ^ value >> np.uint64(47)

    joined = (first ^ _MULTIPLIER ^ mix(second * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
    return mix(mix(joined) * _MULTIPLIER)


def _join_hashes(first: Any, second: Any) -> Any:
    signed_shift = (first.view(np.int64) >> 4).view(np.uint64)
    return first ^ (second + _GOLDEN + (first << np.uint64(10)) + signed_shift)


def _cross(batch_size: Any, *parts: Any, buckets: int, key: int | None) -> list[Any]:
    join = _join_hashes if key is None else _join_fingerprints
    rows = np.arange(batch_size, dtype=np.int64)
    hashes = np.full(batch_size, key or DEFAULT_HASH_KEY, np.uint64)
    for part_rows, values in zip(parts[::2], parts[1::2], strict=True):
        if values.dtype == object:
            values = np.array([farmhash.Fingerprint64(value) for value in values], np.uint64)
        values = values.astype(np.uint64)[np.argsort(part_rows, kind="stable")]
        lengths = np.bincount(part_rows, minlength=batch_size)
        counts = lengths[rows]
        if counts.sum() > MAX_CROSSED_ENTRIES:
            raise InvalidArgumentError.of(
                f"This batch has over {MAX_CROSSED_ENTRIES} combinations; use a smaller batch."
            )
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        rows, hashes = np.repeat(rows, counts), np.repeat(hashes, counts)
        hashes = join(hashes, values[(np.cumsum(lengths) - lengths)[rows] + within])
    return [rows, (hashes % np.uint64(buckets)).astype(np.int64)]


def _check_range(ids: Any, *, buckets: int, default: int | None) -> Any:
    outside = (ids < 0) | (ids >= buckets)
    if default is None and outside.any():
        raise InvalidArgumentError.of(
            f"The id {ids[outside][0]} is not in [0, {buckets}). Raise num_buckets, or give the "
            "column a default_value."
        )
    return np.where(outside, default or 0, ids).astype(np.int64)


def _look_up(values: Any, *, table: Mapping[Any, int], default: int) -> Any:
    return np.array([table.get(value, default) for value in values.tolist()], np.int64)


def _like_ids(values: Tensor, **attrs: Any) -> Any:
    return dtypes.int64, values.shape


_untrained = functools.partial(defop, grad=NO_GRADIENT)
_VECTOR = (dtypes.int64, [None])
_FLATTEN = _untrained(
    "DenseToEntries", kernel=_flatten, infer=lambda x, **attrs: [_VECTOR, (x.dtype, [None])]
)
_CROSS = _untrained("CrossEntries", kernel=_cross, infer=lambda *a, **k: [_VECTOR, _VECTOR])
IN_RANGE = _untrained("IdsInRange", kernel=_check_range, infer=_like_ids)
LOOK_UP = _untrained("VocabularyLookup", kernel=_look_up, infer=_like_ids)
BUCKETIZE = _untrained(
    "BucketIds",
    kernel=lambda x, *, boundaries: np.searchsorted(boundaries, x, "right").astype(np.int64),
    infer=_like_ids,
)


def entries(feature: Any, keep_missing: bool = False) -> Entries:
    """Return a feature's values. In a dense one, "" and -1 stand for no value."""
    if isinstance(feature, ops.SparseTensor):
        size = ops.cast(feature.dense_shape[0], dtypes.int32)
        return Entries(feature.indices[:, 0], feature.values, size)
    dense = convert_to_tensor(feature)
    rows, values = _FLATTEN.op(dense, keep_missing=keep_missing).outputs
    return Entries(rows, values, ops.shape(dense)[0])


def cross(parts: list[Entries], buckets: int, key: int | None) -> Entries:
    """Hash each combination of an example's values. No key means contrib's older hash."""
    inputs = [tensor for part in parts for tensor in (part.rows, part.values)]
    op = _CROSS.op(parts[0].batch_size, *inputs, buckets=buckets, key=key)
    return Entries(op.outputs[0], op.outputs[1], parts[0].batch_size)


def combine(ids: Entries, vectors_for: Any, combiner: str) -> Tensor:
    """Combine each example's vectors. A negative id is no value, and no values give zeros."""
    present = ids.values >= 0
    if ids.weights is not None and combiner != "sum":
        present &= ids.weights > 0
    rows, values = ops.boolean_mask(ids.rows, present), ops.boolean_mask(ids.values, present)
    # One gradient row for each distinct id, so that clipping by norm sees the true norm.
    distinct, places = ops.unique(values)
    vectors = ops.gather(vectors_for(distinct), places)
    weights = ops.ones(ops.shape(values))[:, None]
    if ids.weights is not None:
        weights = ops.boolean_mask(ids.weights, present)[:, None]
        vectors *= weights
    total = ops.unsorted_segment_sum(vectors, rows, ids.batch_size)
    if combiner == "sum":
        return total
    if combiner == "mean":
        scale = ops.unsorted_segment_sum(weights, rows, ids.batch_size)
    else:
        scale = ops.sqrt(ops.unsorted_segment_sum(weights * weights, rows, ids.batch_size))
    return ops.div_no_nan(total, scale)
