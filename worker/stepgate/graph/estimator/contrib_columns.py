"""The columns of `tf.contrib.layers`: the same kinds, with older names and defaults."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.estimator import column_kinds as kinds
from stepgate.graph.estimator.columns import Column, checked_combiner
from stepgate.graph.op_api import ops

_SPARSE_KINDS = ("hashed", "identity", "vocabulary")


def _combined(column: Column, combiner: str | None) -> Column:
    return dataclasses.replace(column, combiner=checked_combiner(combiner or "sum"))


def real_valued_column(
    column_name: str,
    dimension: int = 1,
    default_value: Any = None,
    dtype: Any = dtypes.float32,
    normalizer: Any = None,
) -> Column:
    return kinds.numeric_column(column_name, dimension, default_value, dtype, normalizer)


def sparse_column_with_hash_bucket(
    column_name: str, hash_bucket_size: int, combiner: str = "sum", dtype: Any = dtypes.string
) -> Column:
    column = kinds.categorical_column_with_hash_bucket(column_name, hash_bucket_size, dtype)
    return _combined(column, combiner)


def sparse_column_with_keys(
    column_name: str,
    keys: Iterable[Any],
    default_value: int = -1,
    combiner: str = "sum",
    dtype: Any = dtypes.string,
) -> Column:
    column = kinds.categorical_column_with_vocabulary_list(column_name, keys, dtype, default_value)
    return _combined(column, combiner)


def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: Any = dtypes.int64
) -> Column:
    """Integers as their own ids, modulo `bucket_size`."""
    size = kinds.at_least_one("bucket_size", bucket_size)
    column = kinds.categorical(
        "identity", column_name, size, dtype, lambda ids: ops.cast(ids, dtypes.int64) % size
    )
    return _combined(column, combiner)


def weighted_sparse_column(
    sparse_id_column: Column, weight_column_name: str, dtype: Any = dtypes.float32
) -> Column:
    column = kinds.weighted_categorical_column(sparse_id_column, weight_column_name, dtype)
    return _combined(column, sparse_id_column.combiner)


def crossed_column(
    columns: Iterable[Column],
    hash_bucket_size: int,
    combiner: str = "sum",
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    hash_key: int | None = None,
) -> Column:
    unsupported("crossed_column", ckpt_to_load_from=ckpt_to_load_from or tensor_name_in_ckpt)
    ordered = sorted(columns, key=lambda column: str(getattr(column, "name", column)))
    # A sparse column is crossed by its raw values, so that its own collisions do not carry over.
    keys = [c.name if getattr(c, "kind", "") in _SPARSE_KINDS else c for c in ordered]
    return _combined(kinds.crossed(keys, hash_bucket_size, hash_key), combiner)


def one_hot_column(sparse_id_column: Column) -> Column:
    column = kinds.indicator_column(sparse_id_column)
    return dataclasses.replace(column, name=f"{sparse_id_column.name}_one_hot")


def embedding_column(
    sparse_id_column: Column,
    dimension: int,
    combiner: str = "mean",
    initializer: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Column:
    spread = 1 / math.sqrt(getattr(sparse_id_column, "width", 1))
    start = initializer or ops.truncated_normal_initializer(stddev=spread)
    return kinds.embedding_column(
        sparse_id_column,
        dimension,
        combiner or "mean",
        start,
        *args,
        **kwargs,
        table_name="weights",
    )


def infer_real_valued_columns_from_input(x: Any) -> list[Column]:
    named = x if isinstance(x, Mapping) else {"": x}
    return [real_valued_column(name, math.prod(np.shape(v)[1:])) for name, v in named.items()]
