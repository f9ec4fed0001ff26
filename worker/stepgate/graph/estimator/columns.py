"""Feature columns: how raw features become numbers for a linear model or a network."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.estimator import sparse_ops
from stepgate.graph.estimator.sparse_ops import Entries
from stepgate.graph.framework.default_graph import GraphKeys
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import add_n
from stepgate.graph.variables.variable_scope import get_variable, variable_scope

Features = Mapping[str, Any]
WeightMaker = Callable[..., Any]


def feature(features: Features, key: str) -> Any:
    if key not in features:
        raise ValueError(f"Feature {key!r} is not in features dictionary, which has {[*features]}.")
    return features[key]


@dataclasses.dataclass(frozen=True)
class Column:
    """A column has a dense form, a categorical form of `width` ids, or both."""

    name: str
    width: int
    dense: Callable[[Features, WeightMaker], Tensor] | None = None
    ids: Callable[[Features], Entries] | None = None
    combiner: str | None = None  # tf.contrib's columns say how a linear model combines their ids.
    kind: str = ""
    parts: tuple[Any, ...] = ()  # What a cross is made of.

    @property
    def key(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self.kind} column {self.name!r}>"


def checked_combiner(combiner: str) -> str:
    if combiner not in sparse_ops.COMBINERS:
        raise ValueError(f"combiner must be one of {sparse_ops.COMBINERS}, not {combiner!r}.")
    return combiner


def ids_of(column: Any) -> Callable[[Features], Entries]:
    if not isinstance(column, Column) or column.ids is None:
        raise ValueError(f"Expected a categorical or bucketized column, but got {column!r}.")
    return column.ids


def sorted_columns(columns: Iterable[Column] | Column | None) -> list[Column]:
    listed = [columns] if isinstance(columns, Column) else list(columns or ())
    if not listed:
        raise ValueError("feature_columns must not be empty.")
    for column in listed:
        if not isinstance(column, Column):
            raise ValueError(f"Items of feature_columns must be feature columns, not {column!r}.")
    names = [column.name for column in listed]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Duplicate feature column name found: {sorted(repeated)}.")
    return sorted(listed, key=lambda column: column.name)


def _weight_maker(collections: Iterable[str] | None, trainable: bool) -> WeightMaker:
    keys = [GraphKeys.GLOBAL_VARIABLES, GraphKeys.MODEL_VARIABLES, *(collections or ())]

    def make(name: str, shape: list[int], initializer: Any = None, trained: bool = True) -> Any:
        start = initializer or ops.zeros_initializer()
        return get_variable(name, shape, dtypes.float32, start, None, trainable and trained, keys)

    return make


def _scope(column: Column) -> Any:
    usable = "".join(c if c.isascii() and (c.isalnum() or c in "_.-") else "_" for c in column.name)
    return variable_scope(None, usable)


def _dense(column: Column, features: Features, make: WeightMaker) -> Tensor:
    if column.dense is None:
        raise ValueError(
            f"A network needs dense columns, but got {column!r}. "
            "Wrap it with embedding_column or indicator_column."
        )
    values = column.dense(features, make)
    result = ops.reshape(values, [ops.shape(values)[0], column.width])
    result.set_shape([None, column.width])
    return result


def _joined(features: Features, columns: Iterable[Column], make: WeightMaker) -> Tensor:
    parts = []
    for column in columns:
        with _scope(column):
            parts.append(_dense(column, features, make))
    return ops.concat(parts, 1)


def input_layer(
    features: Features,
    feature_columns: Iterable[Column],
    weight_collections: Iterable[str] | None = None,
    trainable: bool = True,
) -> Tensor:
    """Return the columns side by side, in the order of their names."""
    with variable_scope(None, "input_layer"):
        make = _weight_maker(weight_collections, trainable)
        return _joined(features, sorted_columns(feature_columns), make)


def input_from_feature_columns(
    columns_to_tensors: Features,
    feature_columns: Iterable[Column],
    weight_collections: Iterable[str] | None = None,
    trainable: bool = True,
    scope: Any = None,
) -> Tensor:
    """tf.contrib's form of `input_layer`, which orders the columns by kind first."""
    by_kind = sorted(sorted_columns(feature_columns), key=lambda column: column.kind)
    with variable_scope(scope, "input_from_feature_columns"):
        make = _weight_maker(weight_collections, trainable)
        return _joined(columns_to_tensors, by_kind, make)


def weighted_sum(
    features: Features,
    columns: Iterable[Column],
    units: int,
    combiner: str = "sum",
    make: WeightMaker | None = None,
    dense_name: str = "weights",
    bias_name: str = "bias_weights",
) -> Any:
    """Return a linear model's output. A categorical column's gradient is sparse."""
    make, terms = make or _weight_maker(None, True), []
    for column in sorted_columns(columns):
        with _scope(column):
            if column.ids is None:
                values = _dense(column, features, make)
                terms.append(ops.matmul(values, make(dense_name, [column.width, units])))
            else:
                rows = functools.partial(ops.gather, make("weights", [column.width, units]))
                how = checked_combiner(column.combiner or combiner)
                terms.append(sparse_ops.combine(column.ids(features), rows, how))
    return ops.nn.bias_add(add_n(terms), make(bias_name, [units]), name="weighted_sum")


def linear_model(
    features: Features,
    feature_columns: Iterable[Column],
    units: int = 1,
    sparse_combiner: str = "sum",
    weight_collections: Iterable[str] | None = None,
    trainable: bool = True,
) -> Any:
    with variable_scope(None, "linear_model"):
        make = _weight_maker(weight_collections, trainable)
        return weighted_sum(features, feature_columns, units, sparse_combiner, make)
