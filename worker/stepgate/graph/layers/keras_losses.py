"""`tf.keras.losses`: functions that give one loss per example, and classes that reduce them."""

from collections.abc import Callable
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import losses
from stepgate.graph.op_api import ops

EPSILON = 1e-7


def _pair(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    predictions = convert_to_tensor(y_pred)
    return ops.cast(y_true, predictions.dtype), predictions


def _averaged(formula: Callable[[Tensor, Tensor], Any]) -> Callable[..., Tensor]:
    def loss(y_true: Any, y_pred: Any) -> Tensor:
        return ops.reduce_mean(formula(*_pair(y_true, y_pred)), axis=-1)

    return loss


def _log1p(x: Tensor) -> Tensor:
    return ops.log(ops.maximum(x, EPSILON) + 1)


def _margin(labels: Tensor, predictions: Tensor) -> Tensor:
    binary = ops.reduce_all(ops.equal(labels, 0) | ops.equal(labels, 1))
    signs = labels + ops.cast(binary, labels.dtype) * (labels - 1)
    return ops.maximum(1 - signs * predictions, 0)


def _divergence(labels: Tensor, predictions: Tensor) -> Any:
    p, q = (ops.clip_by_value(x, EPSILON, 1) for x in (labels, predictions))
    return p * ops.log(p / q)


mean_squared_error = _averaged(lambda y, p: ops.squared_difference(p, y))
mean_absolute_error = _averaged(lambda y, p: ops.abs(p - y))


def kullback_leibler_divergence(y_true: Any, y_pred: Any) -> Tensor:
    return ops.reduce_sum(_divergence(*_pair(y_true, y_pred)), axis=-1)


def huber(y_true: Any, y_pred: Any, delta: float = 1.0) -> Tensor:
    return _averaged(lambda y, p: losses.huber(p - y, delta))(y_true, y_pred)


def _logits(output: Tensor, from_logits: bool, squashing_op: str) -> Tensor | None:
    """Return the logits, looking behind the op that squashed them, which is more exact."""
    if from_logits:
        return output
    return output.op.inputs[0] if output.op.type == squashing_op else None


def _clipped(probabilities: Tensor) -> Any:
    return ops.clip_by_value(probabilities, EPSILON, 1 - EPSILON)


def binary_crossentropy(
    y_true: Any, y_pred: Any, from_logits: bool = False, label_smoothing: float = 0
) -> Tensor:
    def formula(labels: Tensor, output: Tensor) -> Any:
        labels = losses.smoothed(labels, label_smoothing, 2)
        if (logits := _logits(output, from_logits, "Sigmoid")) is None:
            return -losses.log_likelihood(labels, _clipped(output), EPSILON)
        return ops.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)

    return _averaged(formula)(y_true, y_pred)


def categorical_crossentropy(
    y_true: Any, y_pred: Any, from_logits: bool = False, label_smoothing: float = 0
) -> Any:
    labels, output = _pair(y_true, y_pred)
    labels.shape.assert_is_compatible_with(output.shape)
    labels = losses.smoothed(labels, label_smoothing, ops.shape(labels)[-1])
    if (logits := _logits(output, from_logits, "Softmax")) is not None:
        return ops.nn.softmax_cross_entropy_with_logits_v2(labels=labels, logits=logits)
    shares = output / ops.reduce_sum(output, -1, keepdims=True)
    return -ops.reduce_sum(labels * ops.log(_clipped(shares)), -1)


def sparse_categorical_crossentropy(y_true: Any, y_pred: Any, from_logits: bool = False) -> Any:
    output = convert_to_tensor(y_pred)
    if (logits := _logits(output, from_logits, "Softmax")) is None:
        logits = ops.log(_clipped(output))
    labels = ops.reshape(ops.cast(y_true, dtypes.int64), ops.shape(logits)[:-1])
    return ops.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)


class KerasReduction:
    AUTO, NONE, SUM, SUM_OVER_BATCH_SIZE = "auto", "none", "sum", "sum_over_batch_size"


_REDUCTIONS = {
    KerasReduction.AUTO: losses.Reduction.SUM_OVER_BATCH_SIZE,
    KerasReduction.SUM_OVER_BATCH_SIZE: losses.Reduction.SUM_OVER_BATCH_SIZE,
    KerasReduction.SUM: losses.Reduction.SUM,
}


def _alike(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    """Drop a spare last axis of size one. As in TensorFlow, a vector broadcasts instead."""
    labels, output = convert_to_tensor(y_true), convert_to_tensor(y_pred)
    if 1 in (labels.shape.rank, output.shape.rank):
        return labels, output
    return losses.match_rank(labels, output), losses.match_rank(output, labels)


def _as_class(class_name: str, function: Callable[..., Any], *settings: str) -> type:
    """Return the class that reduces `function`, whose own arguments are `settings`."""

    class Loss:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.update(zip((*settings, "reduction", "name"), args, strict=False))
            self.reduction = kwargs.pop("reduction", KerasReduction.AUTO)
            self.name = kwargs.pop("name", None) or class_name
            unsupported(class_name, **{k: True for k in kwargs if k not in settings})
            self._settings = kwargs

        def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
            with name_scope(self.name, values=[y_pred]):
                values = function(*_alike(y_true, y_pred), **self._settings)
                weights = losses.match_rank(1.0 if sample_weight is None else sample_weight, values)
                reduction = _REDUCTIONS.get(self.reduction, self.reduction)
                return losses.compute_weighted_loss(values, weights, None, None, reduction)

    Loss.__name__ = Loss.__qualname__ = class_name
    return Loss


_SMOOTHING = ("from_logits", "label_smoothing")
_KINDS: dict[str, tuple[Any, ...]] = {
    "MeanSquaredError mean_squared_error mse MSE": (mean_squared_error,),
    "MeanAbsoluteError mean_absolute_error mae MAE": (mean_absolute_error,),
    "MeanAbsolutePercentageError mean_absolute_percentage_error mape MAPE": (
        _averaged(lambda y, p: 100 * ops.abs((y - p) / ops.maximum(ops.abs(y), EPSILON))),
    ),
    "MeanSquaredLogarithmicError mean_squared_logarithmic_error msle MSLE": (
        _averaged(lambda y, p: ops.squared_difference(_log1p(p), _log1p(y))),
    ),
    "Hinge hinge": (_averaged(_margin),),
    "SquaredHinge squared_hinge": (_averaged(lambda y, p: ops.square(_margin(y, p))),),
    "Poisson poisson": (_averaged(lambda y, p: p - y * ops.log(p + EPSILON)),),
    "KLDivergence kullback_leibler_divergence kld KLD": (kullback_leibler_divergence,),
    "Huber huber": (huber, "delta"),
    "BinaryCrossentropy binary_crossentropy": (binary_crossentropy, *_SMOOTHING),
    "CategoricalCrossentropy categorical_crossentropy": (categorical_crossentropy, *_SMOOTHING),
    "SparseCategoricalCrossentropy sparse_categorical_crossentropy": (
        sparse_categorical_crossentropy,
        "from_logits",
    ),
}
# The first name of each kind is its class, and the others are its function.
NAMES: dict[str, Any] = {"Reduction": KerasReduction} | {
    name: kind[0] if index else _as_class(name, *kind)
    for names, kind in _KINDS.items()
    for index, name in enumerate(names.split())
}
