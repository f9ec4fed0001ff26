"""The callback. It sees steps by wrapping `model.train_function`, one call at a time."""

import weakref
from collections.abc import Callable
from typing import Any

import keras

from stepgate._connection import connected_agent
from stepgate.adapters.compiled.driver import run_step
from stepgate.adapters.compiled.frame import StepStage
from stepgate.adapters.drops import Drops
from stepgate.adapters.keras.backends import backend_for
from stepgate.adapters.keras.frame import Fit, KerasFrame
from stepgate.agent.agent import Agent
from stepgate.agent.interface import Sentinels
from stepgate.agent.log import warn
from stepgate.agent.registry import agent_for, parse_addresses

_FRAMEWORK = "keras"
_epochs_done: "weakref.WeakKeyDictionary[Agent, int]" = weakref.WeakKeyDictionary()


class DebugCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Debugs `model.fit` at a Stepgate server.

    `address` is `host:port`; by default it is the one from `stepgate.connect` or
    STEPGATE_ADDRESS, and with neither the callback does nothing. `copy_state` says whether to copy
    the weights and the optimizer's state before each step, so that a step that goes wrong can be
    replayed and skipped; by default they are copied if they take 64 MiB or less.
    """

    def __init__(self, address: str | None = None, *, copy_state: bool | None = None) -> None:
        super().__init__()
        if address is not None:
            parse_addresses(address)
        self._address, self._copy_state = address, copy_state
        self._training: _FitWatcher | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._training = None
        try:
            address = self._address
            agent = agent_for(address, _FRAMEWORK) if address else connected_agent(_FRAMEWORK)
            if agent is not None and agent.active:
                steps = (self.params or {}).get("steps") or 0
                fit = Fit(backend_for(self.model), self._copy_state, steps)
                self._training = _FitWatcher(agent, fit)
        except Exception as error:
            warn(f"cannot attach to this fit, so it trains undebugged: {error!r}")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._training:
            self._training.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._training:
            self._training.wrap_train_function()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._training:
            self._training.end_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        self._training = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training": None}


class _FitWatcher:
    """One `fit`. A fault in here switches the agent off."""

    def __init__(self, agent: Agent, fit: Fit) -> None:
        self._agent, self._fit, self._drops = agent, fit, Drops()
        self._epoch = self._steps_in_epoch = 0

    def begin_epoch(self, epoch: int) -> None:
        """Keras counts from 0 in every fit, and a script may call it once for each epoch."""
        self._epoch, self._steps_in_epoch = max(epoch, _epochs_done.get(self._agent, 0)), 0
        self._agent.set_epoch(self._epoch)

    def end_epoch(self) -> None:
        _epochs_done[self._agent] = self._epoch + 1
        self._agent.set_epoch(self._epoch + 1)
        self._fit.info.steps_per_epoch = self._fit.info.steps_per_epoch or self._steps_in_epoch

    def wrap_train_function(self) -> None:
        """Take the next call of the train function, so that an error leaves nothing behind."""
        # Setting an attribute of a model in the usual way tracks it, which is slow.
        attributes = vars(self._fit.backend.model)
        original = attributes.get("train_function")
        if original is None or not self._agent.active or hasattr(original, "_stepgate"):
            return

        def train_function(*arguments: Any) -> Any:
            attributes["train_function"] = original
            return self._fit.backend.train(original, arguments, self)

        train_function._stepgate = True  # type: ignore[attr-defined]
        attributes["train_function"] = train_function

    def may_group(self) -> bool:
        """A fit's first group is split, since that is where its variables are made and listed."""
        fit, size = self._fit, self._fit.backend.model.steps_per_execution
        last = 0 < fit.info.steps_per_epoch <= self._steps_in_epoch + size
        return bool(fit.steps) and not fit.dropping and self._agent.may_group(size, ends_epoch=last)

    def group(self, run: Callable[[], tuple[Any, int]]) -> Any:
        agent, fit = self._agent, self._fit
        frame = KerasFrame(fit, None)
        agent.run(frame)
        with agent.containment:
            frame.prepare(keep=agent.skips_bad_steps)
        try:
            frame.logs, count = run()
        except StopIteration:
            agent.run_undone()
            raise
        except Exception as error:
            frame.stage = StepStage.FAILED
            agent.failed(frame, error)
            raise
        frame.stage = StepStage.RAN
        with agent.containment:
            fit.steps += 1
            sentinels = frame.check()
            is_odd = sentinels.bad or (
                sentinels.known_loss is not None and agent.history.is_unusual(sentinels.loss)
            )
            if is_odd and frame.reversible:
                frame.undo()
                agent.run_undone()
                return None
            self._end_group(frame, sentinels, count)
        frame.release()
        return frame.logs

    def _end_group(self, frame: KerasFrame, sentinels: Sentinels, count: int) -> None:
        agent = self._agent
        agent.steps_grouped(count)
        if sentinels.bad:
            note = f"It came in one of the {count} steps up to this one, which ran as a group."
            sentinels = frame.explained(sentinels._replace(note=f"{sentinels.note} {note}"))
        else:
            self._drops.applied()
        frame.stage = StepStage.OVER
        agent.before_update(frame, sentinels._replace(applied=True, dropped=False))
        self._steps_in_epoch += count
        if self._steps_in_epoch == self._fit.info.steps_per_epoch:
            agent.set_epoch(self._epoch + 1)
        agent.step_done(frame)

    def step(self, batch: Any) -> Any:
        last = self._steps_in_epoch + 1 == self._fit.info.steps_per_epoch
        frame = KerasFrame(self._fit, batch)
        self._fit.steps += 1
        if self._fit.steps == 1:
            with self._agent.containment:
                frame.begin()
                self._agent.resume_from(frame.restored_steps())
        try:
            run_step(self._agent, frame, self._drops, self._epoch + 1 if last else None)
        finally:
            frame.release()
        self._steps_in_epoch += 1
        return frame.logs
