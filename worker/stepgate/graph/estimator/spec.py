"""What an estimator is told: how to run, and what its model is in each mode."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

from typing_extensions import Self

from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import get_default_graph
from stepgate.graph.framework.graph import Operand, Operation
from stepgate.graph.op_api import ops
from stepgate.graph.train.checkpoint_state import StrPath
from stepgate.graph.train.monitored_session import DEFAULT_CHECKPOINT_SECONDS, checked_hooks
from stepgate.graph.train.scaffold import Scaffold

_DEFAULT: Any = object()


class ModeKeys:
    TRAIN = "train"
    EVAL = "eval"
    PREDICT = INFER = "infer"


class EstimatorSpec:
    """What a `model_fn` returns. Each mode needs its own parts, which are checked here."""

    def __init__(
        self,
        mode: str,
        predictions: Any = None,
        loss: Any = None,
        train_op: Any = None,
        eval_metric_ops: Mapping[str, Any] | None = None,
        export_outputs: Any = None,
        training_chief_hooks: Iterable[Any] | None = None,
        training_hooks: Iterable[Any] | None = None,
        scaffold: Scaffold | None = None,
        evaluation_hooks: Iterable[Any] | None = None,
        prediction_hooks: Iterable[Any] | None = None,
    ) -> None:
        unsupported("tf.estimator.EstimatorSpec", export_outputs=export_outputs)
        if train_op is None and mode == ModeKeys.TRAIN:
            raise ValueError("Missing train_op.")
        if loss is None and mode in (ModeKeys.TRAIN, ModeKeys.EVAL):
            raise ValueError("Missing loss.")
        if predictions is None and mode == ModeKeys.PREDICT:
            raise ValueError("Missing predictions.")
        for name, value in (("train_op", train_op), ("loss", loss)):
            if value is not None and not isinstance(value, Operand | Operation):
                raise TypeError(f"{name} must be Operation or Tensor, given: {value!r}")
            if value is not None and value.graph is not get_default_graph():
                raise ValueError(f"{name} must be built inside model_fn, in its default graph.")
        if loss is not None:
            loss = convert_to_tensor(loss)
            if loss.shape.num_elements() not in (None, 1):
                raise ValueError(f"Loss must be scalar, given: {loss}")
            loss = loss if loss.shape.rank == 0 else ops.reshape(loss, [])
        for name, metric in (eval_metric_ops or {}).items():
            if not isinstance(metric, tuple) or len(metric) != 2:
                raise TypeError(
                    "Values of eval_metric_ops must be (metric_value, update_op) tuples, "
                    f"given: {metric!r} for key: {name}"
                )
        self.mode, self.predictions, self.loss, self.train_op = mode, predictions, loss, train_op
        self.eval_metric_ops = dict(eval_metric_ops or {})
        self.scaffold = scaffold or Scaffold()
        self.training_chief_hooks = checked_hooks(training_chief_hooks)
        self.training_hooks = checked_hooks(training_hooks)
        self.evaluation_hooks = checked_hooks(evaluation_hooks)
        self.prediction_hooks = checked_hooks(prediction_hooks)

    def _replace(self, **parts: Any) -> "EstimatorSpec":
        return EstimatorSpec(**{**vars(self), **parts})


class RunConfig:
    """Where an estimator keeps its model, and how often it saves, records and logs."""

    def __init__(
        self,
        model_dir: StrPath | None = None,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_steps: int | None = _DEFAULT,
        save_checkpoints_secs: float | None = _DEFAULT,
        session_config: Any = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int | None = 100,
        train_distribute: Any = None,
        device_fn: Any = None,
        eval_distribute: Any = None,
        num_cores: int = 0,
        gpu_memory_fraction: float = 1.0,
        log_device_placement: bool = False,
    ) -> None:
        unsupported("RunConfig", train_distribute=train_distribute, eval_distribute=eval_distribute)
        self.model_dir = None if model_dir is None else os.fspath(model_dir)
        self.tf_random_seed, self.session_config = tf_random_seed, session_config
        self.save_summary_steps = save_summary_steps
        self.log_step_count_steps = log_step_count_steps
        self.keep_checkpoint_max = keep_checkpoint_max
        self.keep_checkpoint_every_n_hours = keep_checkpoint_every_n_hours
        if save_checkpoints_steps is _DEFAULT and save_checkpoints_secs is _DEFAULT:
            save_checkpoints_secs = DEFAULT_CHECKPOINT_SECONDS
        self.save_checkpoints_steps, self.save_checkpoints_secs = (
            None if value is _DEFAULT else value
            for value in (save_checkpoints_steps, save_checkpoints_secs)
        )
        if self.save_checkpoints_steps and self.save_checkpoints_secs:
            raise ValueError("Set only one of save_checkpoints_steps and save_checkpoints_secs.")

    def replace(self, **settings: Any) -> Self:
        """Return a copy with some settings changed."""
        if unknown := sorted(settings.keys() - vars(self).keys()):
            raise ValueError(f"Replacing {unknown} is not supported. Choose from {[*vars(self)]}.")
        changed = copy.copy(self)
        if settings.get("save_checkpoints_steps") or settings.get("save_checkpoints_secs"):
            changed.save_checkpoints_steps = changed.save_checkpoints_secs = None
        vars(changed).update(settings)
        return changed
