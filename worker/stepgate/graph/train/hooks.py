"""The standard hooks that stop, check, feed and log a training loop."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stepgate.graph.app import logging
from stepgate.graph.base.errors import OutOfRangeError
from stepgate.graph.framework.default_graph import get_default_graph
from stepgate.graph.train.global_step import get_global_step, global_step
from stepgate.graph.train.session_run_hook import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)


class SecondOrStepTimer:
    """Triggers at most once in so many seconds, or so many steps."""

    def __init__(self, every_secs: float | None = None, every_steps: int | None = None) -> None:
        if (every_secs is None) == (every_steps is None):
            raise ValueError("Give exactly one of the interval in seconds and that in steps.")
        self._every_secs, self._every_steps = every_secs, every_steps
        self.reset()

    def reset(self) -> None:
        self._step: int | None = None
        self._time = 0.0

    def should_trigger_for_step(self, step: int) -> bool:
        if self._step is None or self._step == step:
            return self._step is None
        if self._every_steps is not None:
            return step >= self._step + self._every_steps
        return time.monotonic() >= self._time + (self._every_secs or 0)

    def update_last_triggered_step(self, step: int) -> tuple[float, int] | tuple[None, None]:
        """Return the seconds and steps since the last trigger."""
        before, then = self._step, self._time
        self._step, self._time = step, time.monotonic()
        return (None, None) if before is None else (self._time - then, step - before)

    def last_triggered_step(self) -> int | None:
        return self._step


class StepHook(SessionRunHook):
    """A hook that follows the global step, which it reads with no run of its own."""

    def begin(self) -> None:
        self._global_step = get_global_step()
        if self._global_step is None:
            raise RuntimeError(f"Global step should be created to use {type(self).__name__}.")

    def _step(self, session: Any) -> int:
        return global_step(session, self._global_step)


class StopAtStepHook(StepHook):
    """Stops after `num_steps` more steps, or once the global step reaches `last_step`."""

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        if num_steps is None and last_step is None:
            raise ValueError("One of num_steps or last_step must be specified.")
        if num_steps is not None and last_step is not None:
            raise ValueError("Only one of num_steps or last_step can be specified.")
        self._num_steps, self._last_step = num_steps or 0, last_step

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._last_step is None:
            self._last_step = self._step(session) + self._num_steps

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._last_step is not None and self._step(run_context.session) >= self._last_step:
            run_context.request_stop()


class NanLossDuringTrainingError(RuntimeError):
    def __str__(self) -> str:
        return "NaN loss during training."


class NanTensorHook(SessionRunHook):
    """Raises, or just stops, when the loss is NaN."""

    def __init__(self, loss_tensor: Any, fail_on_nan_loss: bool = True) -> None:
        self._loss, self._fail = loss_tensor, fail_on_nan_loss

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(self._loss)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if np.isnan(run_values.results).any():
            logging.error("Model diverged with loss = NaN.")
            if self._fail:
                raise NanLossDuringTrainingError
            run_context.request_stop()


class LoggingTensorHook(SessionRunHook):
    """Logs tensors at the INFO level, every so many runs or seconds, or at the end."""

    def __init__(
        self,
        tensors: Mapping[str, Any] | Iterable[Any],
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[Any, Any]], str] | None = None,
    ) -> None:
        if every_n_iter is not None and every_n_iter <= 0:
            raise ValueError(f"invalid every_n_iter={every_n_iter}.")
        only_at_end = at_end and every_n_iter is None and every_n_secs is None
        self._timer = None if only_at_end else SecondOrStepTimer(every_n_secs, every_n_iter)
        if isinstance(tensors, Mapping):
            self._tensors = dict(sorted(tensors.items()))
        else:
            self._tensors = {getattr(item, "name", item): item for item in tensors}
        self._at_end, self._formatter = at_end, formatter

    def begin(self) -> None:
        self._runs = 0
        if self._timer:
            self._timer.reset()
        self._fetches = {tag: _tensor(item) for tag, item in self._tensors.items()}

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        due = self._timer and self._timer.should_trigger_for_step(self._runs)
        return SessionRunArgs(self._fetches) if due else None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._timer and run_values.results is not None:
            self._log(run_values.results, self._timer.update_last_triggered_step(self._runs)[0])
        self._runs += 1

    def end(self, session: Any) -> None:
        if self._at_end:
            self._log(session.run(self._fetches), None)

    def _log(self, values: dict[Any, Any], seconds: float | None) -> None:
        if self._formatter:
            logging.info(self._formatter(values))
            return
        text = ", ".join(f"{tag} = {value!s}" for tag, value in values.items())
        logging.info(text if seconds is None else f"{text} ({seconds:.3f} sec)")


def _tensor(item: Any) -> Any:
    """Return the tensor for a tensor, its name, or its op's name."""
    named_op = isinstance(item, str) and ":" not in item
    return get_default_graph().as_graph_element(f"{item}:0" if named_op else item)


class FeedFnHook(SessionRunHook):
    """Feeds each run with what `feed_fn` returns."""

    def __init__(self, feed_fn: Callable[[], Any]) -> None:
        self.feed_fn = feed_fn

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(None, self.feed_fn())


class FinalOpsHook(SessionRunHook):
    """Runs `final_ops` as the session ends, and keeps their values."""

    def __init__(self, final_ops: Any, final_ops_feed_dict: Any = None) -> None:
        self._final_ops, self._feed_dict = final_ops, final_ops_feed_dict
        self.final_ops_values: Any = None

    def end(self, session: Any) -> None:
        if self._final_ops is None:
            return
        try:
            self.final_ops_values = session.run(self._final_ops, self._feed_dict)
        except OutOfRangeError:
            logging.warning("The final ops read from an input that has run out.")
            raise
