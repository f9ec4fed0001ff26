"""From logits to predictions, a loss and metrics, for regression and classification."""

from collections.abc import Callable, Sequence
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.estimator import sparse_ops
from stepgate.graph.estimator.columns import Column, Features, feature
from stepgate.graph.estimator.spec import EstimatorSpec, ModeKeys
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import constant, convert_to_tensor, to_array
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import losses, metrics
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import identity, zeros_like
from stepgate.graph.registry import defop, like_input


def _check_labels(labels: Any, *, classes: int) -> Any:
    outside = labels[(labels < 0) | (labels > classes - 1)]
    if outside.size:
        raise InvalidArgumentError.of(
            f"Labels must be from 0 to n_classes - 1 = {classes - 1}, or in the label vocabulary, "
            f"but one is {outside[0]}."
        )
    return labels


_CHECK_LABELS = defop("CheckLabels", kernel=_check_labels, infer=like_input, grad=NO_GRADIENT)


class Head:
    """A regression on `width` numbers. `contrib` picks tf.contrib.learn's names for the results."""

    def __init__(
        self, width: int, weight_column: str | Column | None, reduction: str, contrib: bool
    ) -> None:
        self.width, self._weight_column = width, weight_column
        self._reduction, self._contrib = reduction, contrib

    def _predictions(self, logits: Tensor) -> dict[str, Tensor]:
        if not self._contrib:
            return {"predictions": logits}
        return {"scores": ops.squeeze(logits, [1]) if self.width == 1 else logits}

    def _labels(self, labels: Tensor) -> Any:
        return ops.cast(_as_rows(labels, self.width), dtypes.float32)

    def _losses(self, labels: Tensor, logits: Tensor) -> Any:
        return ops.squared_difference(logits, labels)

    def _metrics(self, labels: Tensor, predicted: Any, weights: Any) -> dict[str, Any]:
        if self._contrib:
            return {}
        return {
            "label/mean": metrics.mean(labels, weights),
            "prediction/mean": metrics.mean(predicted["predictions"], weights),
        }

    def _weights(self, features: Features) -> Any:
        column: Any = self._weight_column
        if column is None:
            return 1.0
        raw = feature(features, column) if isinstance(column, str) else column.dense(features, None)
        return ops.reshape(ops.cast(raw, dtypes.float32), [-1, 1])

    def spec(
        self,
        features: Features,
        labels: Any,
        mode: str,
        logits: Tensor,
        train: Callable[[Tensor], Any],
    ) -> EstimatorSpec:
        with name_scope("head"):
            with name_scope("predictions"):
                predicted = self._predictions(logits)
            if mode == ModeKeys.PREDICT:
                return EstimatorSpec(mode, predicted)
            if labels is None:
                raise ValueError("Training and evaluation need labels, but the input has none.")
            labels, weights = self._labels(convert_to_tensor(labels)), self._weights(features)
            each = self._losses(labels, logits)
            total = losses.compute_weighted_loss(each, weights, reduction=self._reduction)
            with name_scope(None):
                loss = identity(total, "loss")
            if mode == ModeKeys.EVAL:
                measured = self._metrics(labels, predicted, weights)
                average = "loss" if self._contrib else "average_loss"
                measured[average] = metrics.mean(each, weights)
                return EstimatorSpec(mode, predicted, loss, eval_metric_ops=measured)
        return EstimatorSpec(mode, predicted, loss, train(loss))


def _as_rows(labels: Tensor, width: int) -> Tensor:
    if labels.shape[1:].num_elements() not in (None, width):
        raise ValueError(
            f"Mismatched label shape. Expected {width} per example, got {labels.shape}"
        )
    return ops.reshape(labels, [-1, width])


_CONTRIB_BINARY_NAMES = {
    "label/mean": "labels/actual_label_mean",
    "prediction/mean": "labels/prediction_mean",
    "precision": "precision/positive_threshold_0.500000_mean",
    "recall": "recall/positive_threshold_0.500000_mean",
    "accuracy_baseline": "accuracy/baseline_label_mean",
}


class ClassHead(Head):
    """A choice among classes. Two classes share one logit."""

    def __init__(self, classes: int, vocabulary: Sequence[Any] | None, *args: Any) -> None:
        if classes < 2:
            raise ValueError(f"n_classes must be at least 2, but is {classes}.")
        if vocabulary is not None and len(vocabulary) != classes:
            raise ValueError(f"The label vocabulary must have n_classes = {classes} entries.")
        super().__init__(1 if classes == 2 else classes, *args)
        self._classes = classes
        self._vocabulary = None if vocabulary is None else to_array(list(vocabulary))

    def _predictions(self, logits: Tensor) -> dict[str, Tensor]:
        predicted, scores = {"logits": logits}, logits
        if self.width == 1:
            predicted["logistic"] = ops.sigmoid(logits, name="logistic")
            scores = ops.concat([zeros_like(logits), logits], 1)
        predicted["probabilities"] = ops.nn.softmax(scores, name="probabilities")
        ids = ops.argmax(scores, 1, name="class_ids")
        self._ids = ops.expand_dims(ids, 1)
        if self._contrib:
            named = self._vocabulary is not None
            return {**predicted, "classes": ops.gather(self._vocabulary, ids) if named else ids}
        numbers = list(range(self._classes))
        names = constant([*map(str, numbers)] if self._vocabulary is None else self._vocabulary)
        each_row = [ops.shape(logits)[0], 1]
        return predicted | {
            "class_ids": self._ids,
            "classes": ops.gather(names, self._ids),
            "all_class_ids": ops.tile([numbers], each_row),
            "all_classes": ops.tile(ops.expand_dims(names, 0), each_row),
        }

    def _labels(self, labels: Tensor) -> Tensor:
        labels = _as_rows(labels, 1)
        if self._vocabulary is not None:
            table = {word: index for index, word in enumerate(self._vocabulary.tolist())}
            labels = sparse_ops.LOOK_UP(labels[:, 0], table=table, default=-1)[:, None]
        elif labels.dtype is dtypes.string or (self.width > 1 and labels.dtype.is_floating):
            raise ValueError(
                f"Labels dtype should be integer. Instead got {labels.dtype.name}. "
                "Cast them, or give the classifier a label vocabulary."
            )
        wanted = dtypes.float32 if self.width == 1 else dtypes.int64
        return _CHECK_LABELS(ops.cast(labels, wanted), classes=self._classes)

    def _losses(self, labels: Tensor, logits: Tensor) -> Any:
        if self.width == 1:
            return ops.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)
        each = ops.nn.sparse_softmax_cross_entropy_with_logits(labels=labels[:, 0], logits=logits)
        return ops.expand_dims(each, 1)

    def _metrics(self, labels: Tensor, predicted: Any, weights: Any) -> dict[str, Any]:
        measured = {"accuracy": metrics.accuracy(labels, self._ids, weights)}
        if self.width > 1:
            return measured
        chance, share = predicted["logistic"], metrics.mean(labels, weights)
        larger_share = (ops.maximum(share[0], 1 - share[0]), share[1])
        measured |= {
            "accuracy_baseline": share if self._contrib else larger_share,
            "auc": metrics.auc(labels, chance, weights),
            "auc_precision_recall": metrics.auc(labels, chance, weights, curve="PR"),
            "label/mean": share,
            "prediction/mean": metrics.mean(chance, weights),
            "precision": metrics.precision(labels, self._ids, weights),
            "recall": metrics.recall(labels, self._ids, weights),
        }
        if not self._contrib:
            return measured
        measured["accuracy/threshold_0.500000_mean"] = measured["accuracy"]
        return {_CONTRIB_BINARY_NAMES.get(key, key): value for key, value in measured.items()}
