"""`tf.losses`: weighted, reduced losses that join a collection."""

from collections.abc import Callable
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.framework.constants import constant, convert_to_tensor
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    add_to_collection,
    get_collection,
    name_scope,
)
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.ops import common
from stepgate.graph.ops.basic import add_n, identity, ones_like, stop_gradient


class Reduction:
    """How the losses of a batch become one number."""

    NONE = "none"
    SUM = "weighted_sum"
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    MEAN = "weighted_mean"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"


_DEFAULT = Reduction.SUM_BY_NONZERO_WEIGHTS
_LOSSES = GraphKeys.LOSSES
Name = str | None


def match_rank(tensor: Any, other: Tensor) -> Tensor:
    """Drop a last axis of size one that `tensor` has and `other` lacks."""
    converted = convert_to_tensor(tensor)
    sizes, rank = converted.shape.sizes, other.shape.rank
    if sizes and rank is not None and len(sizes) == rank + 1 and sizes[-1] in (1, None):
        return ops.squeeze(converted, [-1])
    return converted


def spread_weights(weights: Any, values: Tensor) -> Tensor:
    """Return one weight for each value, from a scalar or a tensor of the same rank."""
    weights = ops.cast(weights, values.dtype)
    if weights.shape.rank not in (0, None) and values.shape.rank not in (None, weights.shape.rank):
        raise ValueError(
            f"weights can not be broadcast to values. values.shape={values.shape}. "
            f"weights.shape={weights.shape}."
        )
    return ops.multiply(weights, ones_like(values))


def compute_weighted_loss(
    losses: Any,
    weights: Any = 1.0,
    scope: Name = None,
    loss_collection: Name = _LOSSES,
    reduction: str = _DEFAULT,
) -> Tensor:
    divisors: dict[str, Callable[[Tensor], Tensor]] = {
        Reduction.MEAN: identity,
        Reduction.SUM_OVER_BATCH_SIZE: ones_like,
        _DEFAULT: lambda w: ops.cast(ops.not_equal(w, 0), w.dtype),
    }
    if reduction not in (Reduction.NONE, Reduction.SUM, *divisors):
        raise ValueError(f"Invalid Reduction Key {reduction}.")
    with name_scope(scope, "weighted_loss", [losses, weights]):
        given = convert_to_tensor(losses)
        values = ops.cast(given, dtypes.float32)
        spread = spread_weights(weights, values)
        loss = ops.multiply(values, spread)
        if reduction != Reduction.NONE:
            loss = ops.reduce_sum(loss)
        if reduction in divisors:
            loss = ops.div_no_nan(loss, ops.reduce_sum(divisors[reduction](spread)), "value")
        result: Tensor = ops.cast(loss, given.dtype)
        add_loss(result, loss_collection)
        return result


def _paired(
    name: str,
    formula: Callable[[Tensor, Tensor], Any],
    labels: Any,
    predictions: Any,
    weights: Any,
    *reducing: Any,
    dtype: Any = dtypes.float32,
) -> Tensor:
    """Apply `formula` to labels and predictions of one shape, then weigh and reduce."""
    if labels is None or predictions is None:
        raise ValueError(f"The labels and predictions of {name} must not be None.")
    with name_scope(name, values=[predictions, labels]) as scope:
        predictions = convert_to_tensor(predictions)
        predictions = ops.cast(predictions, dtype or predictions.dtype)
        labels = ops.cast(labels, predictions.dtype)
        predictions.shape.assert_is_compatible_with(labels.shape)
        return compute_weighted_loss(formula(labels, predictions), weights, scope, *reducing)


def _plain_loss(name: str, formula: Callable[[Tensor, Tensor], Any]) -> Callable[..., Tensor]:
    def loss(
        labels: Any,
        predictions: Any,
        weights: Any = 1.0,
        scope: Name = None,
        loss_collection: Name = _LOSSES,
        reduction: str = _DEFAULT,
    ) -> Tensor:
        reducing = (loss_collection, reduction)
        return _paired(scope or name, formula, labels, predictions, weights, *reducing)

    return loss


absolute_difference = _plain_loss("absolute_difference", lambda y, p: ops.abs(p - y))
mean_squared_error = _plain_loss("mean_squared_error", lambda y, p: ops.squared_difference(p, y))
_hinge = _plain_loss("hinge_loss", lambda y, p: ops.nn.relu(1 - (2 * y - 1) * p))


def hinge_loss(labels: Any, logits: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _hinge(labels, logits, *args, **kwargs)


def huber(error: Tensor, delta: Any) -> Any:
    size = ops.abs(error)
    quadratic = ops.minimum(size, delta)
    return 0.5 * quadratic * quadratic + delta * (size - quadratic)


def huber_loss(
    labels: Any, predictions: Any, weights: Any = 1.0, delta: Any = 1.0, *args: Any, **kwargs: Any
) -> Tensor:
    loss = _plain_loss("huber_loss", lambda y, p: huber(p - y, delta))
    return loss(labels, predictions, weights, *args, **kwargs)


def log_likelihood(labels: Tensor, probabilities: Tensor, epsilon: float) -> Tensor:
    hit, miss = ops.log(probabilities + epsilon), ops.log(1 - probabilities + epsilon)
    return labels * hit + (1 - labels) * miss


def log_loss(
    labels: Any,
    predictions: Any,
    weights: Any = 1.0,
    epsilon: float = 1e-7,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    loss = _plain_loss("log_loss", lambda y, p: -log_likelihood(y, p, epsilon))
    return loss(labels, predictions, weights, *args, **kwargs)


def cosine_distance(
    labels: Any,
    predictions: Any,
    axis: int | None = None,
    weights: Any = 1.0,
    *args: Any,
    dim: int | None = None,
    **kwargs: Any,
) -> Tensor:
    axis = common.either("axis", axis, "dim", dim)
    common.given("tf.losses.cosine_distance", axis=axis)
    loss = _plain_loss(
        "cosine_distance_loss", lambda y, p: 1 - ops.reduce_sum(y * p, axis, keepdims=True)
    )
    return loss(labels, predictions, weights, *args, **kwargs)


def smoothed(labels: Tensor, smoothing: float, classes: Any) -> Any:
    if not smoothing:
        return labels
    return labels * (1 - smoothing) + smoothing / ops.cast(classes, labels.dtype)


def sigmoid_cross_entropy(
    multi_class_labels: Any,
    logits: Any,
    weights: Any = 1.0,
    label_smoothing: float = 0,
    scope: Name = None,
    loss_collection: Name = _LOSSES,
    reduction: str = _DEFAULT,
) -> Tensor:
    def formula(labels: Tensor, scores: Tensor) -> Any:
        labels = smoothed(labels, label_smoothing, 2)
        return ops.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=scores)

    given = (multi_class_labels, logits, weights, loss_collection, reduction)
    return _paired(scope or "sigmoid_cross_entropy_loss", formula, *given, dtype=None)


def softmax_cross_entropy(
    onehot_labels: Any,
    logits: Any,
    weights: Any = 1.0,
    label_smoothing: float = 0,
    scope: Name = None,
    loss_collection: Name = _LOSSES,
    reduction: str = _DEFAULT,
) -> Tensor:
    def formula(labels: Tensor, scores: Tensor) -> Any:
        labels = stop_gradient(smoothed(labels, label_smoothing, ops.shape(labels)[-1]))
        return ops.nn.softmax_cross_entropy_with_logits(labels=labels, logits=scores)

    given = (onehot_labels, logits, weights, loss_collection, reduction)
    return _paired(scope or "softmax_cross_entropy_loss", formula, *given, dtype=None)


def sparse_softmax_cross_entropy(
    labels: Any,
    logits: Any,
    weights: Any = 1.0,
    scope: Name = None,
    loss_collection: Name = _LOSSES,
    reduction: str = _DEFAULT,
) -> Tensor:
    with name_scope(scope, "sparse_softmax_cross_entropy_loss", [logits, labels]) as inner:
        labels, logits = convert_to_tensor(labels), convert_to_tensor(logits)
        if labels.shape.rank and labels.shape.rank == logits.shape.rank:
            labels = ops.squeeze(labels, [-1])
        losses = ops.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        weights = match_rank(weights, losses)
        return compute_weighted_loss(losses, weights, inner, loss_collection, reduction)


def add_loss(loss: Tensor, loss_collection: Name = _LOSSES) -> None:
    if loss_collection:
        add_to_collection(loss_collection, loss)


def get_losses(scope: Name = None, loss_collection: str = _LOSSES) -> list[Tensor]:
    return get_collection(loss_collection, scope)


def get_regularization_losses(scope: Name = None) -> list[Tensor]:
    return get_collection(GraphKeys.REGULARIZATION_LOSSES, scope)


def get_regularization_loss(scope: Name = None, name: str = "total_regularization_loss") -> Tensor:
    losses = get_regularization_losses(scope)
    return add_n(losses, name=name) if losses else constant(0.0)


def get_total_loss(
    add_regularization_losses: bool = True, name: str = "total_loss", scope: Name = None
) -> Tensor:
    penalties = get_regularization_losses(scope) if add_regularization_losses else []
    return add_n(get_losses(scope) + penalties, name=name)
