"""`tf.estimator.Estimator`: trains, evaluates and predicts with a model that a function builds."""

import contextlib
import copy
import inspect
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from typing_extensions import Self

from stepgate.graph.app import logging
from stepgate.graph.base import nest
from stepgate.graph.base.errors import OutOfRangeError
from stepgate.graph.base.namespace import missing_name, unsupported
from stepgate.graph.data.dataset import Dataset
from stepgate.graph.data.lineage import ancestors
from stepgate.graph.estimator.inputs import InputFn, arrays_input_fn
from stepgate.graph.estimator.spec import EstimatorSpec, ModeKeys, RunConfig
from stepgate.graph.framework.default_graph import GraphKeys, get_collection, set_random_seed
from stepgate.graph.framework.graph import Graph, Operand
from stepgate.graph.layers import metrics
from stepgate.graph.runtime.observer import unobserved
from stepgate.graph.train import checkpoint_state, summary_ops
from stepgate.graph.train.checkpoint_state import StrPath
from stepgate.graph.train.event_file import FileWriterCache
from stepgate.graph.train.global_step import create_global_step, get_global_step
from stepgate.graph.train.hooks import LoggingTensorHook, NanTensorHook, StopAtStepHook
from stepgate.graph.train.monitored_session import (
    MonitoredTrainingSession,
    SingularMonitoredSession,
    checked_hooks,
)
from stepgate.graph.train.saver import Saver
from stepgate.graph.train.saving_hooks import CheckpointSaverHook
from stepgate.graph.train.session_run_hook import SessionRunHook

Hooks = Iterable[Any] | None
_MODEL_FN_ARGUMENTS = ("features", "labels", "mode", "params", "config")
_VARYING = ("Placeholder", "PyFunc", "CountUpTo")


def call_with(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """Call `function` with those of the offered arguments that it names."""
    wanted = list(inspect.signature(function).parameters)[len(args) :]
    return function(*args, **{name: value for name, value in offered.items() if name in wanted})


def check_takes_params(model_fn: Callable[..., Any], params: Any) -> None:
    if params is not None and "params" not in inspect.signature(model_fn).parameters:
        raise ValueError(f"model_fn ({model_fn}) has no params argument, but params are given.")


class _StartInput(SessionRunHook):
    def __init__(self, initializer: Any) -> None:
        self._initializer = initializer

    def after_create_session(self, session: Any, coord: Any) -> None:
        with unobserved():
            session.run(self._initializer)


class Estimator:
    """Each call builds a new graph, and restores it from the newest checkpoint in `model_dir`."""

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: StrPath | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: Any = None,
    ) -> None:
        unsupported("an Estimator", warm_start_from=warm_start_from)
        if not isinstance(config, RunConfig | None):
            raise ValueError(f"config must be an instance of `RunConfig`, but provided {config}.")
        config = config or RunConfig()
        given = {os.fspath(folder) for folder in (model_dir, config.model_dir) if folder}
        if len(given) > 1:
            raise ValueError(f"model_dir differs between the constructor and RunConfig: {given}")
        self._check_model_fn(model_fn, params)
        self.model_fn = model_fn
        self.params: Any = copy.copy({} if params is None else params)
        self.model_dir: str = next(iter(given), None) or tempfile.mkdtemp()
        if not given:
            logging.warning("Using temporary folder as model directory: %s", self.model_dir)
        self.config = config.replace(model_dir=self.model_dir)

    def __getattr__(self, name: str) -> Any:
        raise missing_name(type(self).__name__, name, dir(type(self)))

    def _check_model_fn(self, model_fn: Callable[..., Any], params: Any) -> None:
        parameters = inspect.signature(model_fn).parameters
        if "features" not in parameters:
            raise ValueError(f"model_fn ({model_fn}) must include features argument.")
        check_takes_params(model_fn, params)
        required = [name for name, p in parameters.items() if p.default is p.empty]
        named = [n for n in required if parameters[n].kind is not inspect.Parameter.VAR_KEYWORD]
        if extra := [name for name in named if name not in _MODEL_FN_ARGUMENTS]:
            raise ValueError(f"model_fn ({model_fn}) has following not expected args: {extra}")

    def _call_model_fn(self, features: Any, labels: Any, mode: str) -> EstimatorSpec:
        if labels is not None and "labels" not in inspect.signature(self.model_fn).parameters:
            raise ValueError("model_fn does not take labels, but input_fn returns labels.")
        given = (features, labels, mode, self.params, self.config)
        spec = call_with(self.model_fn, **dict(zip(_MODEL_FN_ARGUMENTS, given, strict=True)))
        if not isinstance(spec, EstimatorSpec):
            raise ValueError("model_fn should return an EstimatorSpec.")
        return spec

    @contextlib.contextmanager
    def _model(self, input_fn: InputFn, mode: str) -> Iterator[tuple[EstimatorSpec, list[Any]]]:
        """Build the model in a new default graph; yield it with the hooks that its input needs."""
        if not callable(input_fn):
            raise TypeError(f"input_fn must be a function that builds the input, not {input_fn!r}.")
        with Graph().as_default():
            set_random_seed(self.config.tf_random_seed)
            create_global_step()
            batch = call_with(input_fn, mode=mode, params=self.params, config=self.config)
            hooks = []
            if isinstance(batch, Dataset):
                iterator = batch.make_initializable_iterator()
                batch, hooks = iterator.get_next(), [_StartInput(iterator.initializer)]
            if not isinstance(batch, tuple | list):
                batch = (batch, None)
            if len(batch) != 2:
                raise ValueError("input_fn should return (features, labels) as a len 2 tuple.")
            labels = None if mode == ModeKeys.PREDICT else batch[1]
            yield self._call_model_fn(batch[0], labels, mode), hooks

    def latest_checkpoint(self) -> str | None:
        return checkpoint_state.latest_checkpoint(self.model_dir)

    def eval_dir(self, name: str | None = None) -> str:
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def get_variable_names(self) -> list[str]:
        return [name for name, _ in checkpoint_state.list_variables(self.model_dir)]

    def get_variable_value(self, name: str) -> Any:
        return checkpoint_state.load_variable(self.model_dir, name)

    def _trained_steps(self) -> int:
        trained = self.latest_checkpoint()
        return int(checkpoint_state.load_variable(trained, GraphKeys.GLOBAL_STEP)) if trained else 0

    def train(
        self,
        input_fn: InputFn,
        hooks: Hooks = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[Any] | None = None,
    ) -> Self:
        """Train `steps` more steps, or up to `max_steps` in all, or until the input ends."""
        if steps is not None and max_steps is not None:
            raise ValueError("Can not provide both steps and max_steps.")
        for name, value in (("steps", steps), ("max_steps", max_steps)):
            if value is not None and value <= 0:
                raise ValueError(f"Must specify {name} > 0, given: {value}")
        given = checked_hooks(hooks)
        if max_steps is not None and self._trained_steps() >= max_steps:
            logging.info("Skipping training since max_steps has already saved.")
            return self
        with self._model(input_fn, ModeKeys.TRAIN) as (spec, input_hooks):
            given += input_hooks + spec.training_hooks + spec.training_chief_hooks
            if steps or max_steps:
                given.append(StopAtStepHook(steps, max_steps))
                _check_counts_steps(spec)
            session = MonitoredTrainingSession(
                checkpoint_dir=self.model_dir,
                scaffold=spec.scaffold,
                hooks=self._training_hooks(spec, given, list(saving_listeners or ())),
                save_checkpoint_secs=None,
                save_summaries_steps=self.config.save_summary_steps,
                config=self.config.session_config,
                log_step_count_steps=self.config.log_step_count_steps,
            )
            loss = None
            with session:
                while not session.should_stop():
                    _, loss = session.run([spec.train_op, spec.loss])
        logging.info("Loss for final step: %s.", loss)
        return self

    def _training_hooks(
        self, spec: EstimatorSpec, given: list[Any], listeners: list[Any]
    ) -> list[Any]:
        config = self.config
        summary_ops.ensure_scalar("loss", spec.loss)
        if spec.scaffold.saver is None and not get_collection(GraphKeys.SAVERS):
            spec.scaffold.saver = Saver(
                max_to_keep=config.keep_checkpoint_max,
                keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
                defer_build=True,
            )
        hooks: list[Any] = [NanTensorHook(spec.loss)]
        if config.log_step_count_steps:
            shown = {"loss": spec.loss, "step": get_global_step()}
            hooks.append(LoggingTensorHook(shown, config.log_step_count_steps))
        savers = [hook for hook in given if isinstance(hook, CheckpointSaverHook)]
        seconds = config.save_checkpoints_secs or None
        steps: Any = config.save_checkpoints_steps or None
        if not savers and (seconds or steps):
            savers = [CheckpointSaverHook(self.model_dir, seconds, steps, scaffold=spec.scaffold)]
            hooks += savers
        if listeners and not savers:
            raise ValueError("saving_listeners need checkpoints, which the RunConfig turns off.")
        if listeners:
            savers[0].listeners += listeners
        return hooks + given

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        monitors: Hooks = None,
        max_steps: int | None = None,
    ) -> Self:
        """As `train`, from an input function or from arrays, which are shuffled and repeated."""
        input_fn = choose_input(x, y, input_fn, batch_size, training=True)
        hooks = checked_hooks(monitors)
        for hook in hooks:
            if hasattr(type(hook), "set_estimator"):
                hook.set_estimator(self)
        return self.train(input_fn, hooks, steps, max_steps)

    def _checkpoint_to_use(self, checkpoint_path: StrPath | None) -> str | None:
        path = os.fspath(checkpoint_path) if checkpoint_path else self.latest_checkpoint()
        if path is None:
            logging.warning("No trained model in %s: using initial values.", self.model_dir)
        return path

    def _restored(self, spec: EstimatorSpec, hooks: list[Any], checkpoint: str | None) -> Any:
        return SingularMonitoredSession(
            hooks,
            spec.scaffold,
            config=self.config.session_config,
            checkpoint_filename_with_path=checkpoint,
        )

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Hooks = None,
        checkpoint_path: StrPath | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Return the metrics, the mean loss and the global step, over `steps` batches or all."""
        if steps is not None and steps <= 0:
            raise ValueError(f"Must specify steps > 0, given: {steps}")
        given, checkpoint = checked_hooks(hooks), self._checkpoint_to_use(checkpoint_path)
        with self._model(input_fn, ModeKeys.EVAL) as (spec, input_hooks):
            measured = {"loss": metrics.mean(spec.loss), **spec.eval_metric_ops}
            values = {key: value for key, (value, _) in measured.items()}
            values[GraphKeys.GLOBAL_STEP] = get_global_step()
            updates = [update for _, update in measured.values()]
            with self._restored(spec, given + input_hooks + spec.evaluation_hooks, checkpoint) as s:
                for _ in _runs(s, updates, steps):
                    pass
                with unobserved():
                    results: dict[str, Any] = s.raw_session().run(values)
        step = results[GraphKeys.GLOBAL_STEP]
        logging.info("Saving dict for global step %d: %s", step, results)
        numbers = {k: v for k, v in results.items() if isinstance(v, np.number) and v is not step}
        FileWriterCache.get(self.eval_dir(name)).add_summary(summary_ops.scalars(numbers), step)
        return results

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Iterable[str] | None = None,
        hooks: Hooks = None,
        checkpoint_path: StrPath | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Yield the prediction for each example, or for each batch."""
        given, checkpoint = checked_hooks(hooks), self._checkpoint_to_use(checkpoint_path)
        with self._model(input_fn, ModeKeys.PREDICT) as (spec, input_hooks):
            wanted = _chosen(spec.predictions, predict_keys)
            session = self._restored(spec, given + input_hooks + spec.prediction_hooks, checkpoint)
        # The graph must not stay the default while the caller holds this generator.
        with session:
            for batch in _runs(session, wanted, None):
                yield from _examples(batch) if yield_single_examples else [batch]


def _check_counts_steps(spec: EstimatorSpec) -> None:
    step = get_global_step().op
    writers = (op for op in ancestors([spec.train_op]) if op.op_def.refs)
    if not any(op.inputs[0].op is step and op.type.startswith("Assign") for op in writers):
        logging.warning(
            "train_op does not increase the global step, so training will not stop at `steps`. "
            "Pass global_step=tf.train.get_global_step() to minimize."
        )


def _runs(session: Any, fetches: Any, limit: int | None) -> Iterator[Any]:
    """Run until the limit or the end of the input. A constant input is one batch."""
    needed = ancestors(nest.flatten(fetches))
    varies = any(op.op_def.source or op.type in _VARYING for op in needed)
    with contextlib.suppress(OutOfRangeError):
        for _ in itertools.islice(itertools.count(), limit or (None if varies else 1)):
            if session.should_stop():
                return
            yield session.run(fetches)


def _chosen(predictions: Any, keys: Iterable[str] | None) -> Any:
    if not keys:
        return predictions
    if not isinstance(predictions, Mapping):
        raise ValueError("predict_keys argument is not valid in case of non-dict predictions.")
    wanted = {keys} if isinstance(keys, str) else set(keys)
    if not (chosen := {key: value for key, value in predictions.items() if key in wanted}):
        raise ValueError(f"Expected at least one of the outputs {[*predictions]}, got {keys}.")
    return chosen


def _examples(batch: Any) -> Iterator[Any]:
    columns = nest.flatten(batch)
    if len({np.shape(column)[:1] for column in columns}) != 1 or not np.ndim(columns[0]):
        raise ValueError(
            "Batch length of predictions should be same. Pass yield_single_examples=False."
        )
    return (nest.pack_as(batch, row) for row in zip(*columns, strict=True))


def choose_input(
    x: Any, y: Any, input_fn: InputFn | None, batch_size: int | None, training: bool
) -> InputFn:
    """Return the input function that was given, or one over the arrays that were."""
    if input_fn is not None:
        if x is not None or y is not None:
            raise ValueError("Can not provide both input_fn and x or y.")
        if batch_size is not None:
            raise ValueError("Can not provide both input_fn and batch_size.")
        return input_fn
    if x is None:
        raise ValueError("Either x or input_fn must be provided.")
    if callable(x) or isinstance(x, Operand) or isinstance(y, Operand):
        raise ValueError("x and y must be arrays. Pass a function or its tensors as input_fn=.")
    x, y = (list(part) if isinstance(part, Iterator | tuple) else part for part in (x, y))
    return arrays_input_fn(x, y, batch_size, None if training else 1, shuffle=training)
