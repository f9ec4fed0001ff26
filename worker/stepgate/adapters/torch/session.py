"""The session: it hears from the patches, keeps the tape, and does what the step machine says.

The patches call it on the training thread, with the tape's mode off.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.attachment import Attachment
from stepgate.adapters.torch.capture import ends
from stepgate.adapters.torch.capture.call_sites import tensor_arguments
from stepgate.adapters.torch.capture.entries import Entry, EntryKind, Pass
from stepgate.adapters.torch.capture.replay import leaves_of
from stepgate.adapters.torch.capture.tape import BUDGET_BYTES
from stepgate.adapters.torch.capture.trace import Trace
from stepgate.adapters.torch.capture.values import Values
from stepgate.adapters.torch.checks.non_finite import (
    Update,
    in_running_statistics,
    weights_with_nan,
)
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.devices import Number, accelerator, number, total
from stepgate.adapters.torch.distributed.exchanges import Exchanges
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.manual import ManualUpdates
from stepgate.adapters.torch.modes import Args, Kwargs, name_of, without_modes
from stepgate.adapters.torch.names import modules_in
from stepgate.adapters.torch.optimizers import weights_of
from stepgate.adapters.torch.sites import FAR_FRAMES, site_of, stack_at
from stepgate.adapters.torch.steps.machine import Action, Event, Phase, Run
from stepgate.adapters.torch.tensors import inner, local, rebuilt, storage_of, tensors_in
from stepgate.agent.containment import contained
from stepgate.agent.script_values import told
from stepgate_common.frame import Node

TRIAL_CALLS = 8
"""With no optimizer in sight, this many model calls are taped in case a backward pass follows."""
LISTEN_STRIDE = 16
"""A job that calls no torch function before its model is checked for one this often."""


class TorchSession(Attachment):
    """One process's training."""

    def __init__(self) -> None:
        super().__init__()
        self.machine = self.updates.machine
        self.manual = ManualUpdates()
        self.exchanges = Exchanges(self)
        self._unscaled: Number | None = None
        self.worker_index: Any = None
        """The index at which a loader's worker failed, while its error is being raised here."""
        self._trials = 0
        self._modular = False
        """Whether runs begin with a call of a model, and not with ops on loose weights."""
        self._prepares = True
        """Whether torch functions are called between an update and the next call of a model."""

    def _on(self, event: Event, optimizer: int = 0, *, apart: bool = False) -> None:
        agent, frame, updates = self.agent, self.frame, self.updates
        assert agent is not None
        for action in self.machine.on(event, optimizer, apart=apart):
            if action is Action.BEGIN_RUN:
                frame.info.training = event is not Event.EVALUATION
                agent.run(frame)
                frame.step = agent.step
                if agent.trace is not None and (traced := updates.traced(agent)):
                    traced.run_began(training=frame.info.training)
            elif action is Action.END_STEP or action is Action.END_STEP_LATE:
                updates.step_done(agent, late=action is Action.END_STEP_LATE)
            elif action is Action.END_RUN:
                agent.run_done(frame)
            elif action is Action.FINISH_WRITES:
                self.manual.pending = set()
                updates.after_update(agent, self.manual, self.manual.weights)
            elif action is Action.JUDGE_UNSEEN:
                weights = updates.optimizers.weights() or self.manual.weights
                updates.before_update(agent, self, weights, sys._getframe(), Update(applied=True))
            else:
                frame.start_step()
            frame.release()
            if not agent.active:
                self.end()

    @contained
    def optimizer_made(self, optimizer: Any, replaces: Any = ()) -> None:
        accelerator.find()
        for each in replaces:
            self.updates.optimizers.remove(id(each))
        self.updates.add(optimizer)
        self.listening = True

    @contained
    def before_save(self, *, writes: bool) -> None:
        """Where a NaN ends the job, no weight that it has ruined is to be written first."""
        if (agent := self.agent) is None:
            return
        if writes:
            agent.saving()
        if agent.ends_at_nan and (agent.aborted or (agent.steps_done and not agent.has_met_nan)):
            with without_modes():
                if ruined := weights_with_nan(self.frame):
                    agent.weights_are_bad(self.frame, ruined, in_running_statistics(ruined[0]))

    @contained
    def left_empty(self, model: nn.Module, *, recurse: bool) -> None:
        for module in modules_in(model) if recurse else [model]:
            self.updates.names.left_empty(module)

    @contained
    def block(self, event: Event) -> None:
        """Begin a run for which no model has been called, or begin or end `stepgate.step()`."""
        if self._connect():
            self._on(event)
            self.listening = self.active

    # Calls.

    @contained
    def before_call(self, target: Any, args: Args, kwargs: Kwargs, caller: FrameType) -> Any:
        """Tape a call of a module, a custom autograd function or a compiled one."""
        updates, frame = self.updates, self.frame
        is_module = isinstance(target, nn.Module)
        weights = updates.names.weights_of(target, updates.optimizers.weights) if is_module else ()
        if weights:
            training = torch.is_grad_enabled() and (
                weights[-1].requires_grad or any(w.requires_grad for w in weights)
            )
            if not self._before_model(training):
                return None
            frame.rows.model_called((args, kwargs), training=training)
            self._check_call(target, (args, kwargs), caller, training=training)
            if training and self.has_peers and frame.batch is None:
                frame.batch = rebuilt((args, kwargs), _detached), updates.loading.batch
        elif is_module or isinstance(target, type):
            if self.checks.modes.evaluation is not None:
                self.checks.modes.after_function(
                    type(target).__name__.lower(), (args, kwargs), None
                )
            if not self.listening:
                return None
        elif not updates.optimizers.known:
            return None
        trace = self.trace_for(target if weights else None, (args, kwargs))
        kind, state = (
            EntryKind.MODEL if weights else EntryKind.LAYER,
            frame.call_sites.random_state(),
        )
        entry = frame.tape.begin(kind, target, args, kwargs, caller, state)
        entry.training = is_module and target.training
        if trace is not None:
            self._show_received(trace, (args, kwargs))
            ends.name_inputs(trace, args, kwargs, entry.names, target if weights else None)
        return entry

    def _check_call(
        self, model: nn.Module, arguments: Any, caller: FrameType, *, training: bool
    ) -> None:
        checks, step = self.checks, self.frame.step
        if not training:
            checks.modes.evaluation_call(model, arguments, step, caller)
            return
        if (
            checks.modes.training_call(model, step, caller)
            and self.agent
            and self.agent.finds_faults
        ):
            checks.early.look_again()
        if checks.modes.evaluation is not None:
            checks.modes.training_reads(arguments)
        if checks.early.wanted and self.agent is not None:
            checks.early.begin()
        if checks.early.scan is not None:
            checks.early.scan.tell("model_called", *arguments)

    def _before_model(self, training: bool) -> bool:
        frame, updates = self.frame, self.updates
        if self.agent is None and not (training and updates.optimizers.known and self._connect()):
            self._trials += training
            self.listening = bool(updates.optimizers.known) or 0 < self._trials <= TRIAL_CALLS
            if not (training and self.listening):
                frame.start_step()
            return training and self.listening
        if frame.tape.last_model is None and self.listening:
            self._prepares = bool(frame.tape.entries)
        if training:
            self._modular = True
            self._forward_begins()
        self._on(Event.MODEL if training else Event.EVALUATION)
        frame.info.training, self.listening = training, self.active
        if frame.tape.is_heavy:
            frame.tape.prune()
        return self.active

    def _forward_begins(self) -> None:
        tape = self.frame.tape
        if self.frame.unsettled is not None:
            self.frame.unsettled.restore_schedule()
            self.frame.unsettled = None
        if self.updates.unused.pending and self.agent is not None:
            self.updates.unused.judge(self.agent, self.frame)
        if self.machine.phase is not Phase.FORWARD:
            self.updates.loading.run_began()
        if tape.passes and (tape.bytes > BUDGET_BYTES or tape.is_heavy or self.frame.live):
            self.updates.make_room()

    @contained
    def after_call(self, entry: Entry, result: Any) -> None:
        frame = self.frame
        frame.tape.end(entry, result)
        frame.call_sites.call_done(entry.random_state)
        if self.checks.graphs.tagging:
            self.checks.graphs.op_made(result, entry.site)
        if entry.kind is not EntryKind.MODEL:
            if not self._modular and any(slot.has_history for slot in entry.made or ()):
                self._loose_ops()
            self.listening = self.active
            return
        if frame.live is not None:
            ends.note_outputs(frame.live, result)
        checks = self.checks
        if self.machine.run is not Run.EVALUATING:
            if checks.early.scan is not None:
                checks.early.scan.tell("model_returned", result)
            if checks.graphs.wants_graph and entry.graph is not None:
                made = next(each for each in tensors_in(result) if each.grad_fn is not None)
                checks.graphs.graph_made(made, entry.site, frame.step)
        else:
            if checks.modes.evaluation is not None:
                other = frame.rows.evaluates_other_loader
                checks.modes.evaluated(entry.target, result, of_other_loader=other)
            self.listening |= checks.wants_functions
            if self.agent is not None and self.agent.finds_faults:
                checks.outputs.returned(self.agent, result, frame.rows.evaluated, entry.site)
            frame.output = result
            self._on(Event.EVALUATED)
            frame.output = None
            if self.machine.phase is not Phase.FORWARD:
                self.updates.loading.run_discarded()

    @contained
    def before_function(self, args: Args, kwargs: Kwargs, caller: FrameType) -> Trace | None:
        """Return the live trace to call a torch function under, outside any module."""
        if (trace := self.trace_for(None, (args, kwargs))) is not None:
            self._show_received(trace, (args, kwargs))
            tensors = tensor_arguments((args, kwargs))
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                site = caller.f_code, caller.f_lasti
                names = self.frame.call_sites.names(site, tensors, len(tensors), caller)
                ends.name_inputs(trace, args, kwargs, names, None)
        return trace

    @contained
    def after_function(
        self, func: Any, call: tuple[Args, Kwargs], result: Any, caller: FrameType, notes: Any
    ) -> None:
        """Tape a torch function. `notes` has the random state before it, and what it wrote to."""
        (args, kwargs), (state, target) = call, notes
        if getattr(result, "grad_fn", None) is not None:
            if not self._modular:
                self._loose_ops()
        elif type(result) is Tensor and args and type(args[0]) is Tensor:
            self.frame.rows.fetched.derived(args[0], result, name_of(func))
        if self.checks.graphs.tagging:
            self.checks.graphs.op_made(result, site_of(caller, FAR_FRAMES))
        if self.checks.modes.evaluation is not None:
            self.checks.modes.after_function(name_of(func), call, result)
        if type(target) is Tensor and target.grad_fn is None:
            self.frame.rows.fetched.written(target, args, name_of(func))
        tape = self.frame.tape
        if target is None:
            if "generator" not in kwargs or getattr(result, "requires_grad", True):
                tape.end(tape.begin(EntryKind.FUNCTION, func, args, kwargs, caller, state), result)
        # A tensor from outside keeps a change, so later entries need only the tensor.
        elif slots := [slot for tensor in tensors_in(target) if (slot := tape.made(tensor))]:
            entry = tape.begin(EntryKind.FUNCTION, func, args, kwargs, caller, state, wrote=True)
            tape.wrote(entry, slots)
            tape.end(entry, target)
            if "generator" in kwargs:
                tape.forget(target)
        if tape.is_heavy:
            tape.prune()

    @contained
    def after_export(self, tensor: Tensor) -> None:
        self.frame.rows.fetched.exported(tensor)

    @contained
    def after_test(self, tensor: Any, result: Any) -> None:
        """The script has read a tensor, or asked whether it is finite."""
        if self.machine.phase is Phase.FORWARD and getattr(tensor, "grad_fn", None) is not None:
            self.updates.unused.tested(
                result if type(result) is float else number(tensor), self.frame
            )

    def _loose_ops(self) -> None:
        may_train = self.agent is not None or self.updates.optimizers.known
        if self.machine.phase is not Phase.FORWARD and may_train and self._connect():
            self._forward_begins()
            self._on(Event.OPS)
            if self.checks.early.wanted:
                self.checks.early.begin()

    @contained
    def function_failed(self, func: Any, args: Args, kwargs: Kwargs, caller: FrameType) -> None:
        self.frame.tape.begin(EntryKind.FUNCTION, func, args, kwargs, caller)

    # The live trace.

    def trace_for(self, model: nn.Module | None, arguments: Any) -> Trace | None:
        """Return the live trace. While ops are wanted, each micro-batch begins one."""
        agent, frame = self.agent, self.frame
        live = frame.live
        if agent is None or context.compiled or not (live or agent.wants_ops or agent.every_op):
            return None
        if live is not None and (live.losses or (model is not None and live.has_called(model))):
            computes = model is not None or self.machine.phase is not Phase.GRADIENTS
            computes |= torch.is_grad_enabled() and any(
                t.requires_grad or frame.tape.receipt(t) for t in tensors_in(arguments)
            )
            retained = bool(live.losses) and live.is_retained and model is None
            if computes and not retained and not frame.tape.in_flight():
                frame.end_trace()
        if (
            frame.live is None
            and (agent.wants_ops or agent.every_op)
            and _internals.has(Feature.OPS)
        ):
            values = Values() if agent.wants_ops else Values(room=0)
            frame.live = Trace(self.updates.names, values, report=self._report, on_fault=self.fail)
            frame.live.is_whole = not frame.tape.in_flight() and (
                self._modular or self.machine.phase is not Phase.FORWARD
            )
            frame.every_op = agent.every_op
            if (traced := self.updates.traced(agent)) is not None:
                traced.follow(frame.live)
        return frame.live

    def _show_received(self, trace: Trace, arguments: Any) -> None:
        """What came from another rank while the trace was not looking is no input of this one."""
        for tensor in tensors_in(arguments) if self.has_peers else ():
            if (entry := self.frame.tape.receipt(tensor)) is not None:
                kind, sender, _ = entry.target
                ends.add_received(trace, kind, sender, () if sender else None, tensor)

    def _report(self, node: Node) -> None:
        agent, frame = self.agent, self.frame
        if agent is not None and agent.wants_ops:
            frame.at_op = True
            try:
                agent.op(frame, node)
            finally:
                frame.at_op = False
                frame.release()

    # Loading.

    @contained
    def before_fetch(self) -> None:
        if self.agent is not None:
            self._on(Event.BATCH)
        elif self.updates.optimizers.known:
            self.join()
        frame, told.rows = self.frame, None
        if frame.tape.entries and not frame.tape.passes and not frame.tape.in_flight():
            if frame.tape.last_model is not None:
                self.updates.loading.discard()
                self.checks.early.drop()
                if self.agent is not None:
                    self._on(Event.GRAPH_DROPPED)
            frame.start_step()
        self.listening = (self.listening or self.agent is not None) and self.active

    @contained
    def after_fetch(self, iterator: Any, batch: Any, seconds: float | None) -> None:
        """`seconds` is None at the end of the data."""
        loading = self.updates.loading
        if seconds is not None:
            loading.fetched(iterator, batch, seconds, first=_internals.batches_given(iterator) == 1)
            return
        loading.exhausted(iterator)
        if self.agent is not None and loading.epoch is not None:
            self.agent.set_epoch(loading.epoch)

    @contained
    def rows_drawn(self, iterator: Any, indices: Any) -> None:
        self.frame.rows.fetched.drawn(iterator, indices)

    @contained
    def rows_fetched(self, iterator: Any, batch: Any, caller: FrameType) -> None:
        rows = self.frame.rows.fetched.fetched(iterator, batch)
        self.checks.data.fetched(iterator, batch, rows, caller)

    @contained
    def mode_set(self, module: nn.Module, training: bool, caller: FrameType) -> None:
        self.checks.modes.mode_set(module, training, caller)

    @contained
    def fetch_failed(self, iterator: Any, error: BaseException, index: Any) -> None:
        self.frame.rows.fetched.fetch_failed(iterator, error, index)

    # Backward.

    @contained
    def scaling(self, loss: Any) -> None:
        """A loss is about to be scaled, and may overflow by that alone."""
        self._unscaled = number(loss) if isinstance(loss, Tensor) else None

    @contained
    def before_backward(
        self, roots: Any, seeds: Any, caller: FrameType, accumulates: bool, within: Entry | None
    ) -> Pass | None:
        """`within` is the call inside which the script made the pass, if any."""
        if any(map(_is_unreal, roots)):
            return None
        if not (self._connect() if accumulates else self.agent is not None):
            return None
        assert self.agent is not None
        updates, frame = self.updates, self.frame
        if accumulates:
            self._find_weights(list(roots))
            self._on(Event.BACKWARD)
            updates.before_backward(self.agent)
        updates.loading.trained()
        if updates.loading.epoch is not None:
            self.agent.set_epoch(updates.loading.epoch)
        tape = frame.tape
        if given := tuple([seed for seed in seeds if seed is not None and seed.numel() > 1]):
            self.handed_on([seed for seed in given if not tape.receipt(seed)])
        entry = tape.begin(EntryKind.BACKWARD, None, () if within else (roots, seeds), {}, caller)
        values = [number(root) for root in roots]
        loss = self._unscaled or next((each for each in values if each is not None), None)
        if self._unscaled is None and len(values) > 1 and all(type(v) is float for v in values):
            loss = sum(map(float, values))  # type: ignore[arg-type]
        tape.add_pass(found := Pass(entry, accumulates, values, loss, within))
        self._unscaled = None
        if accumulates:
            root = roots[0] if len(roots) == 1 and not given else None
            stopping = self.agent.may_hold_at_gate
            frame.rows.before_backward(found, root, self.agent.history, stopping=stopping)
            self._check_backward(roots, entry)
        if (live := frame.live) is not None and not context.compiled:
            found.trace, stack = live, stack_at(caller)
            self._show_received(live, given)
            ends.name_inputs(live, given, {}, ("gradient",) * len(given), None)
            for root in roots:
                ends.add_loss(live, root, stack)
        # Calls outside the model matter from the start of a run only if it has no model.
        self._modular = tape.last_model is not None and not tape.gaps
        if self.has_peers and accumulates and roots:
            self.exchanges.before_backward(roots[0])
        return found

    def _check_backward(self, roots: Any, entry: Entry) -> None:
        checks = self.checks
        if checks.early.scan is not None:
            checks.early.finish(roots, self.frame.rows.size)
        if checks.data.latest is not None:
            checks.data.latest.trained = True
        if checks.graphs.wants_graph and roots and self.frame.tape.last_model is None:
            checks.graphs.graph_made(roots[0], entry.site, self.frame.step)

    @contained
    def handed_on(self, gradients: Any) -> None:
        """The script holds these gradients. A NaN in one is no fault of its data."""
        storages = (storage_of(plain) for each in tensors_in(gradients) for plain in inner(each))
        self.updates.names.gradients.update(each for each in storages if each is not None)

    def _find_weights(self, roots: list[Tensor]) -> None:
        assert self.agent is not None
        updates, manual = self.updates, self.manual
        if not updates.optimizers.known:
            weights = manual.weights_for(roots)
            if self.machine.phase is not Phase.WRITING and manual.went_unseen(weights):
                self._begin_writes(sys._getframe())
            if self.machine.phase is Phase.WRITING:
                self._on(Event.OPS)
            manual.expect(weights)
            updates.train(manual, weights)
            updates.replicas.in_graph = {id(weight) for weight in weights}
        elif updates.weights_unknown:
            updates.weights_unknown = False
            leaves = leaves_of(roots)
            updates.train(self, updates.optimizers.weights())
            updates.replicas.in_graph = {id(leaf) for leaf in leaves}
            if not self.frame.is_spread:  # FSDP's leaves are gathered copies.
                updates.names.add_weights([w for w in leaves if isinstance(w, nn.Parameter)])

    @contained
    def after_backward(self, found: Pass, *, failed: bool, retained: bool) -> None:
        agent = self.agent
        assert agent is not None
        agent.collective_done()
        self.frame.rows.after_backward()
        if found.accumulates:
            self._on(Event.BACKWARD_DONE)
        if failed or found.entry is None:
            return
        found.entry.made = []
        if found.trace is not None:
            found.trace.is_retained = retained
        if found.accumulates:
            self.updates.after_backward(agent, found)
            self.frame.has_gradients = True
            self.listening = retained or not self._modular or not self.updates.optimizers.known
            self.listening |= self.frame.rows.fetched.is_ahead or self.checks.wants_functions
            self.updates.loading.free()
        if found.applied:
            self._on(Event.UPDATED_IN_BACKWARD)

    @contained
    def update_in_backward(self, optimizer: Any) -> None:
        """A hook steps it, perhaps on a device's thread. The step is judged after the pass."""
        for found in self.frame.tape.passes[-1:]:
            with _internals.unobserved():
                found.applied.append(
                    total(w.grad for w in weights_of(optimizer) if w.grad is not None)
                )

    @contained
    def gradients_cleared(self, owner: Any) -> None:
        """Where one optimizer has all the weights, this ends any hope of using earlier passes."""
        tape, known = self.frame.tape, self.updates.optimizers.known
        if tape.passes and not tape.passes[-1].judged and len(known) == 1:
            trained = self.frame.trained
            if id(owner) in known or (trained and trained[0].tensor.grad is None):
                tape.discard()
                self.frame.rows.forget_done()

    # Updates.

    @contained
    def norm_taken(self, tensors: list[Tensor], norm: Tensor) -> None:
        self.frame.gradients.norm_taken(self.frame.trained, tensors, norm)

    @contained
    def before_clip(self, by: str, limit: Any, weights: Any, caller: FrameType) -> None:
        """`by` is "norm" or "value". `weights` may be an iterator, which must not be read."""
        if self.agent is None or self.machine.phase not in (Phase.GRADIENTS, Phase.READY):
            return
        plain, clip = isinstance(limit, int | float), self.checks.clip
        self.updates.before_clip(self.agent, f"{by} {limit:g}" if plain else by)
        scalers = self.frame.scalers if plain and not clip.reported else ()
        if scalers and clip.is_early(scalers, self.updates.optimizers.all(), weights):
            clip.clipped(by, limit, next(iter(stack_at(caller)), None))

    @contained
    def before_update(self, optimizer: Any, caller: FrameType, update: Update) -> bool:
        """Return whether to skip the update."""
        if id(optimizer) not in self.updates.optimizers.known:
            self.updates.add(optimizer)
        if not self._connect():
            return False
        assert self.agent is not None
        self._on(Event.UPDATE, id(optimizer))
        self.listening = False
        weights = weights_of(optimizer)
        return not self.updates.before_update(self.agent, optimizer, weights, caller, update)

    @contained
    def before_closure(self, again: bool) -> None:
        if again:  # The weights have moved since the last evaluation.
            self.frame.start_step()
        self.listening = True

    @contained
    def after_update(self, optimizer: Any) -> None:
        agent, machine, key = self.agent, self.machine, id(optimizer)
        if agent is None:
            return
        self.updates.after_update(agent, optimizer, weights_of(optimizer))
        rare = key not in machine.expected
        apart = rare and self.updates.optimizers.are_apart(optimizer, machine.expected)
        self._on(Event.UPDATE_DONE, key, apart=apart)
        quiet = machine.run is Run.NONE and self._modular and not self._prepares
        quiet &= not (self.frame.rows.fetched.is_ahead or self.checks.wants_functions)
        tracing = agent.wants_ops or agent.every_op
        self.listening = self.active and (not quiet or tracing or not agent.step % LISTEN_STRIDE)

    @contained
    def before_write(self, target: Any, caller: FrameType) -> bool | None:
        """A job with no optimizer is changing a tensor. For a weight, say whether to drop that."""
        if not self.manual.writes_weight(target):
            return None
        if self.machine.phase is not Phase.WRITING:
            self._begin_writes(caller)
        return self.manual.dropping

    def _begin_writes(self, caller: FrameType) -> None:
        assert self.agent is not None
        self._on(Event.WRITE)
        manual = self.manual
        applies = self.updates.before_update(self.agent, manual, manual.weights, caller, Update())
        manual.dropping = not applies

    @contained
    def after_write(self) -> None:
        if not self.manual.pending:
            self._on(Event.WRITES_DONE)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _is_unreal(root: Any) -> bool:
    """Whether a backward pass only works out shapes, as one on the meta device does."""
    if type(root) is Tensor:
        return bool(root.is_meta)
    return not isinstance(root, Tensor) or local(next(iter(inner(root)), root)) is None
