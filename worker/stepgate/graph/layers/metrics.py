"""`tf.metrics`: each returns (value, update op), and keeps its totals in local variables."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import constant, convert_to_tensor
from stepgate.graph.framework.default_graph import GraphKeys, add_to_collections
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers.losses import match_rank, spread_weights
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import identity, ones_like
from stepgate.graph.registry import defop
from stepgate.graph.variables.state_ops import assign_add
from stepgate.graph.variables.variable_scope import variable_scope
from stepgate.graph.variables.variables import Variable

Metric = tuple[Tensor, Tensor]
Keys = Iterable[str] | None
_OUTCOMES = ("true_positives", "false_negatives", "true_negatives", "false_positives")
_KEYS = [GraphKeys.LOCAL_VARIABLES, GraphKeys.METRIC_VARIABLES]


def _streaming(
    amounts: dict[str, Tensor], formula: Callable[..., Any], values_in: Keys, updates_in: Keys
) -> Metric:
    """Keep a named total of each amount, and give `formula` of the totals."""
    totals = [
        Variable(constant(0, dtypes.float32, amount.shape), False, _KEYS, name=name)
        for name, amount in amounts.items()
    ]
    value = identity(formula(*totals), "value")
    update = identity(formula(*map(assign_add, totals, amounts.values())), "update_op")
    add_to_collections(values_in or [], value)
    add_to_collections(updates_in or [], update)
    return value, update


def _weights(weights: Any, values: Tensor) -> Tensor:
    if weights is None:
        return ones_like(values)
    weights = match_rank(weights, values)
    if weights.shape.rank and weights.shape.rank + 1 == values.shape.rank:
        weights = ops.expand_dims(weights, -1)
    return spread_weights(weights, values)


def _aligned(labels: Any, predictions: Any) -> tuple[Tensor, Tensor]:
    labels = match_rank(labels, convert_to_tensor(predictions))
    predictions = match_rank(predictions, labels)
    predictions.shape.assert_is_compatible_with(labels.shape)
    return labels, predictions


def _mean(values: Any, weights: Any, *keys: Keys, then: Callable[..., Any] = identity) -> Metric:
    values = ops.cast(values, dtypes.float32)
    spread = _weights(weights, values)
    amounts = {"total": ops.reduce_sum(values * spread), "count": ops.reduce_sum(spread)}
    return _streaming(amounts, lambda total, count: then(ops.div_no_nan(total, count)), *keys)


def mean(
    values: Any,
    weights: Any = None,
    metrics_collections: Keys = None,
    updates_collections: Keys = None,
    name: str | None = None,
) -> Metric:
    with variable_scope(name, "mean"):
        return _mean(values, weights, metrics_collections, updates_collections)


def _metric(default_name: str, build: Callable[..., Metric]) -> Callable[..., Metric]:
    def metric(
        labels: Any,
        predictions: Any,
        weights: Any = None,
        metrics_collections: Keys = None,
        updates_collections: Keys = None,
        name: str | None = None,
    ) -> Metric:
        with variable_scope(name, default_name):
            pair = _aligned(labels, predictions)
            return build(*pair, weights, metrics_collections, updates_collections)

    return metric


def _mean_of(
    name: str, compare: Callable[[Tensor, Tensor], Any], then: Callable[..., Any] = identity
) -> Callable[..., Metric]:
    return _metric(name, lambda y, p, *rest: _mean(compare(y, p), *rest, then=then))


def _error(labels: Tensor, predictions: Tensor) -> Any:
    return predictions - ops.cast(labels, predictions.dtype)


accuracy = _mean_of("accuracy", lambda y, p: ops.equal(ops.cast(p, y.dtype), y))
mean_absolute_error = _mean_of("mean_absolute_error", lambda y, p: ops.abs(_error(y, p)))
mean_squared_error = _mean_of("mean_squared_error", lambda y, p: ops.square(_error(y, p)))
root_mean_squared_error = _mean_of(
    "root_mean_squared_error", lambda y, p: ops.square(_error(y, p)), ops.sqrt
)


def _count_outcomes(labels: Any, scores: Any, weights: Any, *, thresholds: Any) -> list[Any]:
    """Return the weight of each of the four outcomes, at each rising threshold."""
    if not np.all((scores >= 0) & (scores <= 1)):
        raise InvalidArgumentError.of("predictions must be in [0, 1]")
    passed = np.searchsorted(np.ravel(thresholds), np.ravel(scores), "left")
    below = [
        np.cumsum(np.bincount(passed, np.ravel(weights * side), np.size(thresholds) + 1))
        for side in (labels, ~labels)
    ]
    counts = (below[0][-1] - below[0], below[0], below[1], below[1][-1] - below[1])
    return [count[:-1].astype(np.float32).reshape(np.shape(thresholds)) for count in counts]


_CONFUSION = defop(
    "ConfusionCounts",
    kernel=_count_outcomes,
    infer=lambda *inputs, thresholds: [(dtypes.float32, np.shape(thresholds))] * 4,
    grad=NO_GRADIENT,
)


def _outcomes(labels: Tensor, scores: Tensor, weights: Any, thresholds: Any) -> dict[str, Tensor]:
    scores = ops.cast(scores, dtypes.float32)
    inputs = (ops.cast(labels, dtypes.bool_), scores, _weights(weights, scores))
    op = _CONFUSION.op(*inputs, thresholds=np.asarray(thresholds, np.float32))
    return dict(zip(_OUTCOMES, op.outputs, strict=True))


def _from_counts(name: str, formula: Callable[..., Any], *used: str) -> Callable[..., Metric]:
    def build(labels: Tensor, predictions: Tensor, weights: Any, *keys: Keys) -> Metric:
        counts = _outcomes(labels, ops.cast(predictions, dtypes.bool_), weights, 0.5)
        names = [f"{key}/count" for key in used] if len(used) > 1 else ["count"]
        return _streaming(
            dict(zip(names, map(counts.__getitem__, used), strict=True)), formula, *keys
        )

    return _metric(name, build)


def _share(part: Any, rest: Any) -> Tensor:
    return ops.div_no_nan(part, part + rest)


true_positives, false_negatives, true_negatives, false_positives = (
    _from_counts(name, identity, name) for name in _OUTCOMES
)
precision = _from_counts("precision", _share, "true_positives", "false_positives")
recall = _from_counts("recall", _share, "true_positives", "false_negatives")


def auc(
    labels: Any,
    predictions: Any,
    weights: Any = None,
    num_thresholds: int = 200,
    metrics_collections: Keys = None,
    updates_collections: Keys = None,
    curve: str = "ROC",
    name: str | None = None,
    summation_method: str = "trapezoidal",
    thresholds: Sequence[float] | None = None,
) -> Metric:
    """The area under the ROC or the precision-recall curve."""
    if curve not in ("ROC", "PR"):
        raise ValueError(f"Curve must be either ROC or PR. Curve {curve} is unknown.")
    if summation_method != "trapezoidal":
        unsupported("tf.metrics.auc", summation_method=summation_method)
    inner = np.linspace(0, 1, num_thresholds)[1:-1] if thresholds is None else sorted(thresholds)
    # The outer thresholds lie just outside [0, 1], and the rates are kept from dividing by zero.
    edges, tiny = [-1e-7, *inner, 1 + 1e-7], 1e-6

    def area(tp: Any, fn: Any, tn: Any, fp: Any) -> Tensor:
        found = (tp + tiny) / (tp + fn + tiny)
        if curve == "ROC":
            x, y = fp / (fp + tn + tiny), found
        else:
            x, y = found, (tp + tiny) / (tp + fp + tiny)
        return ops.reduce_sum((x[:-1] - x[1:]) * (y[:-1] + y[1:]) / 2)

    with variable_scope(name, "auc"):
        counts = _outcomes(*_aligned(labels, predictions), weights, edges)
        return _streaming(counts, area, metrics_collections, updates_collections)
