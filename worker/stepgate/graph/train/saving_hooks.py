"""The standard hooks that write checkpoints and summaries."""

import os
from collections.abc import Iterable
from typing import Any

from stepgate.graph.app import logging
from stepgate.graph.base import nest
from stepgate.graph.train.checkpoint_state import StrPath, get_checkpoint_state
from stepgate.graph.train.event_file import FileWriter, FileWriterCache
from stepgate.graph.train.hooks import SecondOrStepTimer, StepHook
from stepgate.graph.train.saver import Saver, default_saver
from stepgate.graph.train.scaffold import Scaffold
from stepgate.graph.train.session_run_hook import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunValues,
)
from stepgate.graph.train.summary_ops import scalars


class CheckpointSaverListener:
    """Told of each save that a CheckpointSaverHook makes."""

    def begin(self) -> None:
        """Called before the session exists."""

    def before_save(self, session: Any, global_step_value: int) -> None:
        """Called before each save."""

    def after_save(self, session: Any, global_step_value: int) -> bool | None:
        """Called after each save; return True to stop training."""
        return None

    def end(self, session: Any, global_step_value: int) -> None:
        """Called as the session ends."""


class CheckpointSaverHook(StepHook):
    """Saves at the start, every so many steps or seconds, and at the end."""

    def __init__(
        self,
        checkpoint_dir: StrPath,
        save_secs: float | None = None,
        save_steps: int | None = None,
        saver: Saver | None = None,
        checkpoint_basename: str = "model.ckpt",
        scaffold: Scaffold | None = None,
        listeners: Iterable[CheckpointSaverListener] | None = None,
        save_graph_def: bool = True,
    ) -> None:
        if saver is not None and scaffold is not None:
            raise ValueError("You cannot provide both saver and scaffold.")
        self._folder, self._saver, self._scaffold = checkpoint_dir, saver, scaffold
        self._path = os.path.join(checkpoint_dir, checkpoint_basename)
        self._timer = SecondOrStepTimer(save_secs, save_steps)
        self._save_graph = save_graph_def
        self.listeners = list(listeners or ())

    def begin(self) -> None:
        super().begin()
        for listener in self.listeners:
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        os.makedirs(self._folder, exist_ok=True)
        given = self._scaffold.saver if self._scaffold else self._saver
        self._active = given or default_saver(session.graph)
        if not self._active.last_checkpoints and (state := get_checkpoint_state(self._folder)):
            # Only this hook's own series is taken over, and so ever deleted.
            own = [p for p in state.all_model_checkpoint_paths if p.startswith(self._path + "-")]
            self._active.recover_last_checkpoints(own)
        if self._save_graph:
            FileWriterCache.get(self._folder).add_graph(session.graph)
        self._save(session)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        due = self._timer.should_trigger_for_step(self._step(run_context.session))
        if due and self._save(run_context.session):
            run_context.request_stop()

    def end(self, session: Any) -> None:
        step = self._step(session)
        if step != self._timer.last_triggered_step():
            self._save(session)
        for listener in self.listeners:
            listener.end(session, step)

    def _save(self, session: Any) -> bool:
        """Save, and return whether a listener asks to stop."""
        step = self._step(session)
        self._timer.update_last_triggered_step(step)
        for listener in self.listeners:
            listener.before_save(session, step)
        logging.info("Saving checkpoints for %d into %s.", step, self._path)
        self._active.save(session, self._path, global_step=step)
        answers = [listener.after_save(session, step) for listener in self.listeners]
        return any(answers)


class _WritingHook(StepHook):
    def __init__(
        self, timer: SecondOrStepTimer, output_dir: StrPath | None, writer: FileWriter | None
    ) -> None:
        self._timer, self._output_dir, self._writer = timer, output_dir, writer

    def begin(self) -> None:
        super().begin()
        self._timer.reset()
        if self._writer is None and self._output_dir:
            self._writer = FileWriterCache.get(self._output_dir)


class StepCounterHook(_WritingHook):
    """Logs and records steps per second."""

    def __init__(
        self,
        every_n_steps: int | None = 100,
        every_n_secs: float | None = None,
        output_dir: StrPath | None = None,
        summary_writer: FileWriter | None = None,
    ) -> None:
        super().__init__(SecondOrStepTimer(every_n_secs, every_n_steps), output_dir, summary_writer)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        step = self._step(run_context.session)
        if self._timer.should_trigger_for_step(step):
            seconds, steps = self._timer.update_last_triggered_step(step)
            if seconds and steps:
                tag = f"{self._global_step.op.name}/sec"
                logging.info("%s: %g", tag, steps / seconds)
                if self._writer:
                    self._writer.add_summary(scalars({tag: steps / seconds}), step)


class SummarySaverHook(_WritingHook):
    """Fetches and records summaries every so many steps or seconds."""

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: StrPath | None = None,
        summary_writer: FileWriter | None = None,
        scaffold: Scaffold | None = None,
        summary_op: Any = None,
    ) -> None:
        if (scaffold is None) == (summary_op is None):
            raise ValueError("Exactly one of scaffold or summary_op must be provided.")
        super().__init__(SecondOrStepTimer(save_secs, save_steps), output_dir, summary_writer)
        self._scaffold, self._summary_op = scaffold, summary_op

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        summaries = self._scaffold.summary_op if self._scaffold else self._summary_op
        self._step_before = self._step(run_context.session)
        due = summaries is not None and self._timer.should_trigger_for_step(self._step_before)
        return SessionRunArgs(nest.flatten(summaries)) if due else None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if run_values.results and self._writer:
            self._timer.update_last_triggered_step(self._step_before)
            for summary in run_values.results:
                self._writer.add_summary(summary, self._step(run_context.session))
