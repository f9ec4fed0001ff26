"""The kinds of column in `tf.feature_column`."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.estimator import sparse_ops
from stepgate.graph.estimator.columns import (
    Column,
    Features,
    WeightMaker,
    checked_combiner,
    feature,
    ids_of,
)
from stepgate.graph.estimator.sparse_ops import Entries
from stepgate.graph.framework.constants import convert_to_tensor, to_array
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops


def at_least_one(name: str, value: int | None) -> int:
    if value is None or value < 1:
        raise ValueError(f"{name} must be at least 1, but is {value}.")
    return int(value)


def numeric_column(
    key: str,
    shape: Any = (1,),
    default_value: Any = None,
    dtype: Any = dtypes.float32,
    normalizer_fn: Callable[[Tensor], Any] | None = None,
) -> Column:
    """Real numbers. `default_value` and `dtype` describe stored records, as in TensorFlow."""
    width = math.prod(at_least_one("shape", size) for size in np.ravel(shape).tolist())

    def dense(features: Features, make: WeightMaker | None) -> Any:
        if isinstance(raw := feature(features, key), ops.SparseTensor):
            raise ValueError(f"The numeric column {key} must be a dense tensor, not a sparse one.")
        values = convert_to_tensor(raw)
        values = ops.expand_dims(values, -1) if values.shape.rank == 1 else values
        if values.shape[1:].num_elements() not in (None, width):
            raise ValueError(
                f"The feature {key!r} has shape {values.shape}, but its column takes {width} "
                "per example. Give the column the feature's shape or dimension."
            )
        return ops.cast(normalizer_fn(values) if normalizer_fn else values, dtypes.float32)

    return Column(key, width, dense, kind="numeric")


def _multi_hot(ids: Callable[[Features], Entries], width: int) -> Callable[..., Tensor]:
    return lambda features, make: sparse_ops.combine(
        ids(features), lambda values: ops.one_hot(values, width), "sum"
    )


def bucketized_column(source_column: Column, boundaries: Sequence[float]) -> Column:
    """Which range each number falls in; a boundary belongs to the range above it."""
    if getattr(source_column, "kind", None) != "numeric" or source_column.dense is None:
        raise ValueError(f"source_column must be a numeric column, but is {source_column!r}.")
    if not len(boundaries) or any(a >= b for a, b in itertools.pairwise(boundaries)):
        raise ValueError("boundaries must be a sorted list.")
    numbers: Any = source_column.dense
    edges, count = np.array(boundaries, np.float32), len(boundaries) + 1
    offsets = count * np.arange(source_column.width, dtype=np.int64)

    def ids(features: Features) -> Entries:
        values = ops.reshape(numbers(features, None), [-1, len(offsets)])
        return sparse_ops.entries(sparse_ops.BUCKETIZE(values, boundaries=edges) + offsets)

    width = count * len(offsets)
    name = f"{source_column.name}_bucketized"
    return Column(name, width, _multi_hot(ids, width), ids, kind="bucketized")


def categorical(
    kind: str, key: str, width: int, dtype: Any, to_ids: Callable[[Tensor], Tensor]
) -> Column:
    wanted = dtypes.as_dtype(dtype)
    if wanted is not dtypes.string and not wanted.is_integer:
        raise ValueError(f"The dtype of the column {key} must be string or integer: {wanted!r}")

    def ids(features: Features) -> Entries:
        found = sparse_ops.entries(feature(features, key))
        given = found.values.dtype
        if not (given is wanted or (given.is_integer and wanted.is_integer)):
            raise ValueError(
                f"Column dtype and feature dtype must be compatible. key: {key}, "
                f"column dtype: {wanted.name}, tensor dtype: {given.name}"
            )
        return found._replace(values=to_ids(found.values))

    return Column(key, width, ids=ids, kind=kind)


def _hashed(values: Tensor, buckets: int) -> Tensor:
    text = values if values.dtype is dtypes.string else ops.as_string(values)
    return ops.string_to_hash_bucket_fast(text, buckets)


def categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = dtypes.string
) -> Column:
    size = at_least_one("hash_bucket_size", hash_bucket_size)
    return categorical("hashed", key, size, dtype, lambda values: _hashed(values, size))


def categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> Column:
    size = at_least_one("num_buckets", num_buckets)
    if default_value is not None and not 0 <= default_value < size:
        raise ValueError(f"default_value {default_value} not in range [0, {size}).")

    def checked(ids: Tensor) -> Tensor:
        return sparse_ops.IN_RANGE(ids, buckets=size, default=default_value)

    return categorical("identity", key, size, dtypes.int64, checked)


def categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Iterable[Any],
    dtype: Any = None,
    default_value: int = -1,
    num_oov_buckets: int = 0,
) -> Column:
    words = to_array(list(vocabulary_list))
    table = {word: index for index, word in enumerate(words.tolist())}
    if not table or len(table) != len(words):
        raise ValueError(f"The vocabulary_list of {key} must be non-empty, with no duplicates.")
    if num_oov_buckets and default_value != -1:
        raise ValueError(f"Can't specify both num_oov_buckets and default_value in {key}.")

    def looked_up(values: Tensor) -> Tensor:
        ids = sparse_ops.LOOK_UP(values, table=table, default=default_value)
        if not num_oov_buckets:
            return ids
        return ops.where(ids < 0, len(table) + _hashed(values, num_oov_buckets), ids)

    width = len(table) + num_oov_buckets
    return categorical("vocabulary", key, width, dtype or words.dtype, looked_up)


def weighted_categorical_column(
    categorical_column: Column, weight_feature_key: str, dtype: Any = dtypes.float32
) -> Column:
    unweighted = ids_of(categorical_column)

    def ids(features: Features) -> Entries:
        raw = feature(features, weight_feature_key)
        weights = sparse_ops.entries(raw, keep_missing=True).values
        if not isinstance(raw, ops.SparseTensor):
            weights = ops.boolean_mask(weights, ops.not_equal(weights, 0))
        return unweighted(features)._replace(weights=ops.cast(weights, dtypes.float32))

    name = f"{categorical_column.name}_weighted_by_{weight_feature_key}"
    return Column(name, categorical_column.width, ids=ids, kind="weighted")


def crossed_column(
    keys: Iterable[str | Column], hash_bucket_size: int, hash_key: int | None = None
) -> Column:
    """Every combination of some features (by name) or categorical columns, hashed."""
    return crossed(keys, hash_bucket_size, hash_key or sparse_ops.DEFAULT_HASH_KEY)


def crossed(keys: Iterable[str | Column], hash_bucket_size: int, hash_key: int | None) -> Column:
    size, given = at_least_one("hash_bucket_size", hash_bucket_size), list(keys)
    if len(given) < 2:
        raise ValueError(f"keys must be a list with length > 1. Given: {given}")
    parts = tuple(part for key in given for part in getattr(key, "parts", ()) or [key])
    for part in parts:
        if not isinstance(part, str) and (
            not getattr(part, "ids", None) or part.kind == "weighted"
        ):
            raise ValueError(f"Only names and unweighted categorical columns cross, not {part!r}.")

    def ids(features: Features) -> Entries:
        sparse, dense = [], []
        for part in parts:
            if isinstance(part, Column):
                sparse.append(ids_of(part)(features))
            elif isinstance(raw := feature(features, part), ops.SparseTensor):
                sparse.append(sparse_ops.entries(raw))
            else:
                dense.append(sparse_ops.entries(raw, keep_missing=True))
        for found in sparse + dense:
            if found.values.dtype.is_floating:
                raise ValueError(f"Only strings and integers can be crossed, in {name}.")
        # The hash depends on the order, and TensorFlow's takes the sparse features first.
        return sparse_ops.cross(sparse + dense, size, hash_key)

    name = "_X_".join(sorted(part if isinstance(part, str) else part.name for part in parts))
    return Column(name, size, ids=ids, kind="crossed", parts=parts)


def indicator_column(categorical_column: Column) -> Column:
    width = getattr(categorical_column, "width", 0)
    dense = _multi_hot(ids_of(categorical_column), width)
    return Column(f"{categorical_column.name}_indicator", width, dense, kind="indicator")


def embedding_column(
    categorical_column: Column,
    dimension: int,
    combiner: str = "mean",
    initializer: Any = None,
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
    *,
    table_name: str = "embedding_weights",
) -> Column:
    """A learned vector for each id."""
    unsupported(
        "embedding_column",
        ckpt_to_load_from=ckpt_to_load_from,
        tensor_name_in_ckpt=tensor_name_in_ckpt,
    )
    ids, width = ids_of(categorical_column), at_least_one("dimension", dimension)
    checked_combiner(combiner)
    start = initializer or ops.truncated_normal_initializer(stddev=1 / math.sqrt(width))

    def dense(features: Features, make: WeightMaker) -> Tensor:
        table = make(table_name, [categorical_column.width, width], start, trainable)
        return sparse_ops.combine(
            ids(features), lambda i: ops.nn.embedding_lookup(table, i, max_norm=max_norm), combiner
        )

    return Column(f"{categorical_column.name}_embedding", width, dense, kind="embedding")
