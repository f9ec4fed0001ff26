"""The session: it hears from the hooks, keeps the tape, and tells the agent of runs and steps.

The hooks call it on the training thread, with the tape's mode off.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from stepgate.adapters.torch.attachment import Attachment
from stepgate.adapters.torch.containment import contained
from stepgate.adapters.torch.exchanges import MAX_NOTED, Exchanges
from stepgate.adapters.torch.manual import ManualUpdates
from stepgate.adapters.torch.modes import Args, Kwargs, site_of
from stepgate.adapters.torch.recording import Recording
from stepgate.adapters.torch.replay import leaves_of
from stepgate.adapters.torch.tape import Entry, Kind, Tape, random_state
from stepgate.adapters.torch.tensors import number, rebuilt, tensors_in
from stepgate.adapters.torch.updates import weights_of
from stepgate_protos.frame import Node

TRIAL_CALLS = 8
"""With no optimizer in sight, this many model calls are taped in case a backward pass follows."""
LISTEN_STRIDE = 16
"""A job that calls no torch function before its model is checked for one this often."""
MAX_IDLE_CALLS = 8
"""After this many model calls that lead to no gradient, the tape lets go of their inputs."""


class Session(Attachment):
    """One process's training."""

    def __init__(self) -> None:
        super().__init__()
        self.manual = ManualUpdates(self.steps)
        self._unscaled: Any = None
        self.exchanges = Exchanges(self)
        self.in_forward = self.in_backward = self.awaits_update = False
        self._trials = 0
        self._unclaimed = False
        """Whether a run was begun by something other than a model, which may yet claim it."""
        self._open = False
        self._modular = False
        """Whether runs begin with a call of a model, and not with ops on loose weights."""
        self._prepares = True
        """Whether torch functions are called between an update and the next call of a model."""

    @contained
    def optimizer_made(self, optimizer: Any) -> None:
        self.steps.updates.add(optimizer)
        self.steps.forget_optimizers()
        self.listening = True

    # Runs.

    @contained
    def start(self) -> None:
        """Begin a run for which no model has been called."""
        if not self._open and self._connect():
            self._begin_run(training=True)
            self._unclaimed = True

    @contained
    def before_call(self, target: Any, args: Args, kwargs: Kwargs, caller: FrameType) -> Any:
        """Tape a call of a module or of a custom autograd function, and return its entry."""
        steps, frame = self.steps, self.frame
        is_module = isinstance(target, nn.Module)
        weights = steps.names.weights_of(target, steps.updates.weights) if is_module else ()
        if not weights:
            if not self.listening or frame.tape.full:
                return None
            self._record()
            kind = Kind.LAYER
        else:
            training = torch.is_grad_enabled() and (
                weights[-1].requires_grad or any(w.requires_grad for w in weights)
            )
            if not self._before_model(training):
                return None
            kind = Kind.MODEL
            frame.tape.model_calls += 1
            if training and self._has_peers and frame.batch is None:
                frame.batch = rebuilt((args, kwargs), _detached), steps.loading.batch
        entry = frame.tape.begin(kind, target, args, kwargs, site_of(caller), random_state())
        entry.training = is_module and target.training
        if frame.live is not None and kind is Kind.MODEL:
            frame.live.guarded(frame.live.name_inputs, args, kwargs)
        return entry

    def _before_model(self, training: bool) -> bool:
        frame = self.frame
        if self.agent is None and not (training and self.steps.updates.known and self._connect()):
            self._trials += training
            self.listening = bool(self.steps.updates.known) or 0 < self._trials <= TRIAL_CALLS
            if not (training and self.listening):
                frame.start_step()
            return training and self.listening
        assert self.agent is not None
        if self.manual.begun:
            self._end_step(late=False)
        tape = frame.tape
        many = tape.model_calls >= MAX_IDLE_CALLS
        if tape.full or (many and not tape.awaits_backward()):
            self._rewind()
        elif frame.live is not None and tape.model_calls and not tape.awaits_backward():
            frame.live = None
        if not tape.model_calls and self.listening:
            self._prepares = bool(tape.entries)
        self._modular |= training
        self.listening = True
        self._begin_run(training)
        return not self.ended

    @contained
    def after_call(self, entry: Entry, result: Any) -> None:
        frame = self.frame
        frame.tape.end(entry, result)
        if entry.kind is not Kind.MODEL or self.agent is None:
            return
        if (live := frame.live) is not None:
            live.model_outputs = live.names_of(list(tensors_in(result)))
        if not frame.info.training:
            frame.output, self._open = result, False
            self.agent.run_done(frame)
            frame.output = None
            frame.release()
            if not self.in_forward:
                self.steps.loading.run_discarded()

    @contained
    def after_function(
        self, func: Any, args: Args, kwargs: Kwargs, result: Any, caller: FrameType, state: Any
    ) -> None:
        """Tape a torch function that was called outside any module."""
        frame = self.frame
        if not (self.in_forward or self._modular) and getattr(result, "grad_fn", None) is not None:
            if self.agent is not None and self.manual.begun:
                self._end_step(late=True)
            if (self.agent is not None or self.steps.updates.known) and self._connect():
                self._begin_run(training=True)
                self._unclaimed = True
        if "generator" in kwargs and type(result) is Tensor and not result.requires_grad:
            frame.tape.forget(result)
        elif not frame.tape.full:
            entry = frame.tape.begin(Kind.FUNCTION, func, args, kwargs, site_of(caller), state)
            frame.tape.end(entry, result)
        if (live := self._record()) is not None:
            live.guarded(live.op, func, args, kwargs, result, caller)

    @contained
    def function_failed(self, func: Any, args: Args, kwargs: Kwargs, caller: FrameType) -> None:
        if not self.frame.tape.full:
            self.frame.tape.begin(Kind.FUNCTION, func, args, kwargs, site_of(caller))

    def _begin_run(self, training: bool) -> None:
        agent, frame = self.agent, self.frame
        assert agent is not None
        if training and not self.in_forward:
            self.steps.loading.run_began()
        if self._open and not self._unclaimed:
            agent.run_done(frame)
        frame.info.training = training
        if not self._unclaimed:
            agent.run(frame)
        frame.release()
        self._open, self._unclaimed = True, False
        self.in_forward |= training
        if frame.live is not None and frame.live.losses:
            frame.live = None
        if agent.wants_ops:
            self._record()
        self.follow()

    def _record(self) -> Recording | None:
        """Return the live recording, which begins as soon as the agent wants ops."""
        frame = self.frame
        if frame.live is None and self.agent is not None and self.agent.wants_ops:
            frame.live = Recording(self.steps.names, self._report)
            frame.live.on_fault = self.fail
            frame.live_is_whole = not (frame.tape.model_calls or frame.tape.backwards) and (
                self._modular or len(frame.tape.entries) <= 1
            )
        return frame.live

    def _report(self, node: Node) -> None:
        agent, frame = self.agent, self.frame
        if agent is not None and agent.wants_ops:
            frame.at_op = True
            try:
                agent.op(frame, node)
            finally:
                frame.at_op = False
                frame.release()

    def _rewind(self) -> None:
        """Begin a new tape. What the old one made is then kept by those who read it."""
        frame, lost = self.frame, self.frame.tape.backwards > 0
        frame.tape, frame.live = Tape(), None
        frame.tape.lost_start = lost

    # Loading.

    @contained
    def before_fetch(self) -> None:
        steps, tape = self.steps, self.frame.tape
        if self.agent is not None and (steps.updates.begun or self.manual.begun):
            self._end_step(late=False)
        elif tape.entries and not tape.awaits_backward():
            if tape.model_calls:
                steps.loading.discard()
                self.frame.batch, self.in_forward = None, False
            self._rewind()
        self.listening = self.listening or self.agent is not None

    @contained
    def after_fetch(self, iterator: Any, batch: Any, seconds: float | None) -> None:
        """`seconds` is None at the end of the data."""
        loading = self.steps.loading
        if seconds is not None:
            loading.fetched(iterator, batch, seconds)
            return
        loading.exhausted(iterator)
        if self.agent is not None and loading.epoch is not None:
            self.agent.set_epoch(loading.epoch)

    # Backward.

    @contained
    def scaling(self, loss: Any) -> None:
        """A GradScaler is about to scale a loss, which may overflow by that alone."""
        self._unscaled = number(loss) if isinstance(loss, Tensor) and loss.numel() == 1 else None

    @contained
    def before_backward(self, tensors: Any, seeds: Any, caller: FrameType) -> Any:
        steps, frame = self.steps, self.frame
        roots = [tensors] if type(tensors) is Tensor else list(tensors_in(tensors))
        if self.agent is None and not self._connect():
            return None
        agent = self.agent
        assert agent is not None
        if not steps.updates.known:
            if self.manual.before_backward(agent, roots):
                self._end_step(late=True)
        elif not steps.backwards:
            loose = [leaf for leaf in leaves_of(roots) if isinstance(leaf, nn.Parameter)]
            steps.train(self, steps.updates.weights())
            steps.names.add_weights(loose)
        if not self._open:
            self._begin_run(training=True)
        steps.before_backward(agent)
        steps.loading.trained()
        if steps.loading.epoch is not None:
            agent.set_epoch(steps.loading.epoch)
        if frame.tape.full:
            self._rewind()
        tape = frame.tape
        entry = tape.begin(Kind.BACKWARD, None, (seeds, *roots), {}, site_of(caller))
        tape.backwards += 1
        if (live := frame.live) is not None:
            for root in roots:
                live.guarded(live.loss, root, live.stack_at(caller))
        values = [number(root) for root in roots if root.numel() == 1]
        tape.roots += values
        if len(frame.losses) < MAX_NOTED:
            frame.losses += values if self._unscaled is None else [self._unscaled]
        # Calls outside the model matter from the start of a run only if it has no model.
        self._modular = bool(tape.model_calls) and not tape.gaps
        self._unscaled, self.in_forward, self.in_backward = None, False, True
        if self._has_peers and roots:
            self.exchanges.before_backward(roots[0])
        return entry

    @contained
    def after_backward(self, entry: Entry | None) -> None:
        """`entry` is None if the pass failed."""
        self.in_backward = False
        if self.agent is not None:
            self.agent.collective_done()
        if entry is not None and self.agent is not None:
            self.steps.after_backward(self.agent)
            entry.made = []
            self.frame.has_gradients = self.awaits_update = True
            self.listening = not self._modular or not self.steps.updates.known
            self.steps.loading.free()

    # Updates.

    @contained
    def before_update(self, optimizer: Any, caller: FrameType, scaled: bool) -> bool:
        """Return whether to skip the update."""
        steps = self.steps
        if id(optimizer) not in steps.updates.known:
            self.optimizer_made(optimizer)
        if not self._open:
            self.start()
        if (agent := self.agent) is None or self.ended:
            return False
        if id(optimizer) in steps.updates.begun:
            self._end_step(late=True)
        self.listening = self.awaits_update = self.in_forward = False
        return not steps.before_update(agent, optimizer, weights_of(optimizer), caller, scaled)

    @contained
    def before_closure(self, again: bool) -> None:
        if again:  # The weights have moved since the last evaluation.
            self.frame.tape, self.frame.live = Tape(), None
        self.listening = True

    @contained
    def after_update(self, optimizer: Any) -> None:
        steps, agent = self.steps, self.agent
        if agent is None:
            return
        steps.after_update(agent, optimizer, weights_of(optimizer))
        self.listening = True
        if steps.updates.joins_last_step(optimizer, steps.loading.fresh):
            self.frame.start_step()
        elif steps.updates.done(optimizer):
            self._end_step(late=False)
            if self._modular and not (self._prepares or agent.wants_ops):
                self.listening = not agent.step % LISTEN_STRIDE

    @contained
    def before_write(self, target: Any, caller: FrameType) -> bool:
        """A job with no optimizer is changing a tensor. Return whether to drop the change."""
        assert self.agent is not None
        drop = self.manual.before_write(self.agent, target, caller)
        self.awaits_update &= not self.manual.begun
        return drop

    @contained
    def after_write(self) -> None:
        if self.manual.complete:
            self._end_step(late=False)

    def _end_step(self, *, late: bool) -> None:
        agent = self.agent
        assert agent is not None
        if self.manual.begun:
            self.manual.after_update(agent)
        self.steps.step_done(agent, late=late)
        if not late:
            self._open = self._unclaimed = self.in_forward = self.awaits_update = False
        self.follow()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value
