"""`tf.contrib.learn.Estimator`: the older interface, which also takes arrays."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from typing_extensions import Self

from stepgate.graph.base import nest
from stepgate.graph.data.elements import components_of, to_tensors
from stepgate.graph.estimator import estimator
from stepgate.graph.estimator.estimator import Hooks, call_with, choose_input
from stepgate.graph.estimator.inputs import InputFn
from stepgate.graph.estimator.spec import EstimatorSpec, ModeKeys, RunConfig
from stepgate.graph.ops.basic import placeholder
from stepgate.graph.train.checkpoint_state import StrPath
from stepgate.graph.train.hooks import FeedFnHook
from stepgate.graph.train.monitored_session import checked_hooks


class NotFittedError(ValueError, AttributeError):
    """An estimator was used before it was trained."""


@dataclasses.dataclass(frozen=True)
class MetricSpec:
    """A metric function, and which prediction, label and weights it measures."""

    metric_fn: Callable[..., Any]
    prediction_key: str | None = None
    label_key: str | None = None
    weight_key: str | None = None

    def create_metric_ops(self, inputs: Any, labels: Any, predictions: Any) -> Any:
        weights = {"weights": inputs[self.weight_key]} if self.weight_key else {}
        return self.metric_fn(
            labels=_pick(labels, self.label_key),
            predictions=_pick(predictions, self.prediction_key),
            **weights,
        )


def _pick(values: Any, key: str | None) -> Any:
    if not isinstance(values, Mapping):
        return values
    if key is None and len(values) == 1:
        return next(iter(values.values()))
    if key not in values:
        raise ValueError(f"A MetricSpec's key must be one of {[*values]}, but is {key!r}.")
    return values[key]


class LearnEstimator(estimator.Estimator):
    """Its `model_fn` takes features and labels first, and returns ModelFnOps or a tuple."""

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: StrPath | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        feature_engineering_fn: Callable[[Any, Any], tuple[Any, Any]] | None = None,
    ) -> None:
        super().__init__(model_fn, model_dir, config, params)
        self._engineer = feature_engineering_fn
        self._label_types: list[Any] = []
        self._extra_metrics: Mapping[str, Any] = {}

    def _check_model_fn(self, model_fn: Callable[..., Any], params: Any) -> None:
        estimator.check_takes_params(model_fn, params)

    def _call_model_fn(self, features: Any, labels: Any, mode: str) -> EstimatorSpec:
        if labels is not None:
            self._label_types[:] = [components_of(to_tensors(labels))]
        elif mode == ModeKeys.PREDICT and self._label_types:
            # Old model functions build their loss in every mode, so they need stand-in labels.
            labels = nest.map_structure(
                lambda part: placeholder(part.dtype, part.shape, "labels"), self._label_types[0]
            )
        if self._engineer is not None:
            features, labels = self._engineer(features, labels)
        offered = {"params": self.params, "config": self.config, "model_dir": self.model_dir}
        spec = call_with(self.model_fn, features, labels, mode=mode, **offered)
        if isinstance(spec, tuple | list) and len(spec) == 3:
            spec = EstimatorSpec(mode, *spec)
        if not isinstance(spec, EstimatorSpec):
            raise ValueError("model_fn must return ModelFnOps, or (predictions, loss, train_op).")
        for name, metric in self._extra_metrics.items() if mode == ModeKeys.EVAL else ():
            metric = metric if isinstance(metric, MetricSpec) else MetricSpec(metric)
            spec.eval_metric_ops[name] = metric.create_metric_ops(
                features, labels, spec.predictions
            )
        return spec

    def _checkpoint_to_use(self, checkpoint_path: StrPath | None) -> str | None:
        if not checkpoint_path and self.latest_checkpoint() is None:
            raise NotFittedError(
                f"Couldn't find trained model at {self.model_dir}. Call fit first."
            )
        return super()._checkpoint_to_use(checkpoint_path)

    def train(
        self,
        input_fn: InputFn,
        hooks: Hooks = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[Any] | None = None,
    ) -> Self:
        """A limit of 0 acts as 1: tf.contrib looks at its limit only after a step."""
        steps, max_steps = (1 if limit == 0 else limit for limit in (steps, max_steps))
        return super().train(input_fn, hooks, steps, max_steps, saving_listeners)

    def partial_fit(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        steps: int = 1,
        batch_size: int | None = None,
        monitors: Hooks = None,
    ) -> Self:
        return self.fit(x, y, input_fn, steps, batch_size, monitors)

    def evaluate(  # type: ignore[override]
        self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        feed_fn: Callable[[], Any] | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        name: str | None = None,
        checkpoint_path: StrPath | None = None,
        hooks: Hooks = None,
    ) -> dict[str, Any]:
        measuring = copy.copy(self)
        measuring._extra_metrics = metrics or {}
        listed = checked_hooks(hooks) + ([FeedFnHook(feed_fn)] if feed_fn else [])
        source = choose_input(x, y, input_fn, batch_size, training=False)
        return estimator.Estimator.evaluate(measuring, source, steps, listed, checkpoint_path, name)

    def predict(  # type: ignore[override]
        self,
        x: Any = None,
        input_fn: InputFn | None = None,
        batch_size: int | None = None,
        outputs: Iterable[str] | None = None,
        as_iterable: bool = True,
        hooks: Hooks = None,
    ) -> Any:
        """Return an iterator over the examples' predictions, or else all of them in arrays."""
        source = choose_input(x, None, input_fn, batch_size, training=False)
        results = super().predict(
            source, outputs, hooks, self._checkpoint_to_use(None), as_iterable
        )
        if as_iterable:
            return results
        batches = list(results)
        if len(batches) <= 1:
            return batches[0] if batches else np.empty(0)
        columns = zip(*map(nest.flatten, batches), strict=True)
        return nest.pack_as(batches[0], map(np.concatenate, columns))


class SKCompat:
    """An estimator with scikit-learn's `fit`, `score` and `predict`."""

    def __init__(self, estimator: LearnEstimator) -> None:
        self._estimator = estimator

    def fit(
        self,
        x: Any,
        y: Any,
        batch_size: int = 128,
        steps: int | None = None,
        max_steps: int | None = None,
        monitors: Hooks = None,
    ) -> Self:
        self._estimator.fit(x, y, None, steps, batch_size, monitors, max_steps)
        return self

    def score(self, x: Any, y: Any, batch_size: int = 128, **kwargs: Any) -> dict[str, Any]:
        return self._estimator.evaluate(x, y, batch_size=batch_size, **kwargs)

    def predict(self, x: Any, batch_size: int = 128, outputs: Iterable[str] | None = None) -> Any:
        return LearnEstimator.predict(
            self._estimator, x, None, batch_size, outputs, as_iterable=False
        )
