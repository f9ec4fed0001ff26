"""Evaluating while training: `train_and_evaluate`, and contrib's ValidationMonitor."""

import dataclasses
import time
from typing import Any

from stepgate.graph.app import logging
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.estimator.estimator import Estimator, Hooks
from stepgate.graph.estimator.inputs import InputFn
from stepgate.graph.train.hooks import SecondOrStepTimer, StepHook
from stepgate.graph.train.saving_hooks import CheckpointSaverListener
from stepgate.graph.train.session_run_hook import SessionRunContext, SessionRunValues


@dataclasses.dataclass(frozen=True)
class TrainSpec:
    input_fn: InputFn
    max_steps: int | None = None
    hooks: Hooks = None


@dataclasses.dataclass(frozen=True)
class EvalSpec:
    """`start_delay_secs` is for an evaluator in another process, so a local run does not wait."""

    input_fn: InputFn
    steps: int | None = 100
    name: str | None = None
    hooks: Hooks = None
    exporters: Any = None
    start_delay_secs: float = 120
    throttle_secs: float = 600

    def __post_init__(self) -> None:
        unsupported("tf.estimator.EvalSpec", exporters=self.exporters or None)


class _Evaluator(CheckpointSaverListener):
    def __init__(self, estimator: Estimator, spec: EvalSpec) -> None:
        self._estimator, self._spec = estimator, spec
        self._saves, self._due = 0, 0.0
        self.results: dict[str, Any] | None = None

    def after_save(self, session: Any, global_step_value: int) -> None:
        self._saves += 1
        # The first save comes before any training.
        if self._saves > 1 and time.monotonic() >= self._due:
            self._evaluate()

    def end(self, session: Any, global_step_value: int) -> None:
        if self.results is None or self.results["global_step"] != global_step_value:
            self._evaluate()

    def _evaluate(self) -> None:
        spec, self._due = self._spec, time.monotonic() + self._spec.throttle_secs
        self.results = self._estimator.evaluate(
            input_fn=spec.input_fn, steps=spec.steps, hooks=spec.hooks, name=spec.name
        )


def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, Any] | None, list[Any]]:
    """Train, evaluating new checkpoints and the last; return the last results and no exports."""
    evaluator = _Evaluator(estimator, eval_spec)
    estimator.train(train_spec.input_fn, train_spec.hooks, None, train_spec.max_steps, [evaluator])
    return evaluator.results, []


class ValidationMonitor(StepHook):
    """Evaluates the newest checkpoint every so many steps, and can stop training early."""

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        batch_size: int | None = None,
        eval_steps: int | None = None,
        every_n_steps: int = 100,
        metrics: Any = None,
        hooks: Hooks = None,
        early_stopping_rounds: int | None = None,
        early_stopping_metric: str = "loss",
        early_stopping_metric_minimize: bool = True,
        name: str | None = None,
    ) -> None:
        if x is None and input_fn is None:
            raise ValueError("Either x or input_fn should be provided.")
        self._arguments = {"x": x, "y": y, "input_fn": input_fn, "batch_size": batch_size}
        self._arguments |= {"steps": eval_steps, "metrics": metrics, "hooks": hooks, "name": name}
        self._timer = SecondOrStepTimer(every_steps=every_n_steps)
        self._patience, self._metric = early_stopping_rounds, early_stopping_metric
        self._sign = 1 if early_stopping_metric_minimize else -1
        self._estimator: Any = None
        self._checkpoint: str | None = None
        self.best_step: int | None = None
        self.best_value: Any = None
        self.early_stopped = False

    def set_estimator(self, estimator: Estimator) -> None:
        self._estimator = estimator

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._estimator is None:
            raise ValueError("Give a ValidationMonitor to fit(monitors=...).")
        step = self._step(run_context.session)
        if not self._timer.should_trigger_for_step(step):
            return
        self._timer.update_last_triggered_step(step)
        if (checkpoint := self._estimator.latest_checkpoint()) == self._checkpoint:
            return
        self._checkpoint = checkpoint
        given = {key: value for key, value in self._arguments.items() if value is not None}
        results = self._estimator.evaluate(**given)
        logging.info("Validation (step %d): %s", step, results)
        if self._patience is None:
            return
        if self._metric not in results:
            raise ValueError(f"Metric {self._metric} missing from outputs {sorted(results)}.")
        value = results[self._metric]
        if self.best_step is None or self._sign * value < self._sign * self.best_value:
            self.best_step, self.best_value = step, value
        if step - self.best_step >= self._patience:
            self.early_stopped = True
            run_context.request_stop()
