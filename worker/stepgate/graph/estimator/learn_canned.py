"""The ready-made estimators of `tf.contrib.learn`. Their loss is the mean over a batch."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from stepgate.graph.base.namespace import unsupported
from stepgate.graph.estimator.estimator import Hooks
from stepgate.graph.estimator.heads import ClassHead, Head
from stepgate.graph.estimator.inputs import InputFn
from stepgate.graph.estimator.learn import LearnEstimator
from stepgate.graph.estimator.models import ModelPart, linear_part, model_fn_for, network_part
from stepgate.graph.estimator.spec import RunConfig
from stepgate.graph.layers.losses import Reduction
from stepgate.graph.train.checkpoint_state import StrPath

_linear = functools.partial(linear_part, old_names=True)
_network = functools.partial(network_part, old_names=True)


class _Canned(LearnEstimator):
    """What the ready-made estimators share: their last arguments, and one main prediction."""

    _MAIN: ClassVar[str]

    def __init__(
        self,
        head: Head,
        parts: Sequence[ModelPart],
        model_dir: StrPath | None,
        *,
        gradient_clip_norm: float | None = None,
        enable_centered_bias: bool = False,
        embedding_lr_multipliers: Any = None,
        config: RunConfig | None = None,
        feature_engineering_fn: Any = None,
    ) -> None:
        unsupported(
            f"tf.contrib.learn.{type(self).__name__.removeprefix('Learn')}",
            enable_centered_bias=enable_centered_bias or None,
            embedding_lr_multipliers=embedding_lr_multipliers,
        )
        model_fn = model_fn_for(head, parts, gradient_clip_norm)
        super().__init__(model_fn, model_dir, config, None, feature_engineering_fn)

    def _predict_one(
        self,
        key: str,
        x: Any = None,
        input_fn: InputFn | None = None,
        batch_size: int | None = None,
        as_iterable: bool = True,
        hooks: Hooks = None,
    ) -> Any:
        results = super().predict(x, input_fn, batch_size, [key], as_iterable, hooks)
        return (example[key] for example in results) if as_iterable else results[key]

    def predict(  # type: ignore[override]
        self,
        x: Any = None,
        input_fn: InputFn | None = None,
        batch_size: int | None = None,
        outputs: Iterable[str] | None = None,
        as_iterable: bool = True,
        hooks: Hooks = None,
    ) -> Any:
        """Return the classes or the scores, unless `outputs` asks for others."""
        if outputs:
            return super().predict(x, input_fn, batch_size, outputs, as_iterable, hooks)
        return self._predict_one(self._MAIN, x, input_fn, batch_size, as_iterable, hooks)


class _Classifier(_Canned):
    _MAIN = "classes"
    predict_classes = functools.partialmethod(_Canned._predict_one, "classes")
    predict_proba = functools.partialmethod(_Canned._predict_one, "probabilities")


class _Regressor(_Canned):
    _MAIN = "scores"
    predict_scores = functools.partialmethod(_Canned._predict_one, "scores")


def _classes(count: int, keys: Sequence[Any] | None, weights: str | None) -> Head:
    return ClassHead(count, keys, weights, Reduction.SUM_OVER_BATCH_SIZE, True)


def _scores(width: int, weights: str | None) -> Head:
    return Head(width, weights, Reduction.SUM_OVER_BATCH_SIZE, True)


class LearnLinearClassifier(_Classifier):
    def __init__(
        self,
        feature_columns: Any,
        model_dir: StrPath | None = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        *,
        label_keys: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        head = _classes(n_classes, label_keys, weight_column_name)
        super().__init__(head, [_linear(feature_columns, optimizer)], model_dir, **kwargs)


class LearnLinearRegressor(_Regressor):
    def __init__(
        self,
        feature_columns: Any,
        model_dir: StrPath | None = None,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        *,
        label_dimension: int = 1,
        **kwargs: Any,
    ) -> None:
        head = _scores(label_dimension, weight_column_name)
        super().__init__(head, [_linear(feature_columns, optimizer)], model_dir, **kwargs)


class LearnDNNClassifier(_Classifier):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Any,
        model_dir: StrPath | None = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        activation_fn: Any = "relu",
        dropout: float | None = None,
        *,
        label_keys: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        part = _network(feature_columns, optimizer, hidden_units, activation_fn, dropout)
        head = _classes(n_classes, label_keys, weight_column_name)
        super().__init__(head, [part], model_dir, **kwargs)


class LearnDNNRegressor(_Regressor):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Any,
        model_dir: StrPath | None = None,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        activation_fn: Any = "relu",
        dropout: float | None = None,
        *,
        label_dimension: int = 1,
        **kwargs: Any,
    ) -> None:
        part = _network(feature_columns, optimizer, hidden_units, activation_fn, dropout)
        super().__init__(_scores(label_dimension, weight_column_name), [part], model_dir, **kwargs)


class LearnDNNLinearCombinedClassifier(_Classifier):
    def __init__(
        self,
        model_dir: StrPath | None = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = None,
        *,
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = "relu",
        dnn_dropout: float | None = None,
        label_keys: Sequence[Any] | None = None,
        fix_global_step_increment_bug: bool = True,
        **kwargs: Any,
    ) -> None:
        if not fix_global_step_increment_bug:
            unsupported("DNNLinearCombinedClassifier", fix_global_step_increment_bug=False)
        parts = (
            [_linear(linear_feature_columns, linear_optimizer)] if linear_feature_columns else []
        )
        if dnn_feature_columns:
            layers = (dnn_hidden_units, dnn_activation_fn, dnn_dropout)
            parts.append(_network(dnn_feature_columns, dnn_optimizer, *layers))
        head = _classes(n_classes, label_keys, weight_column_name)
        super().__init__(head, parts, model_dir, **kwargs)
