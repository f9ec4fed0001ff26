"""Report updates to the agent: the sentinels before each, and the gate after a step's last."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.call_sites import LEARNING_STEPS
from stepgate.adapters.torch.capture.entries import Pass
from stepgate.adapters.torch.checks.non_finite import PLAIN, RUNNING, NonFinite, Update
from stepgate.adapters.torch.checks.not_updated import IdleWeights
from stepgate.adapters.torch.checks.silent import SilentFaults
from stepgate.adapters.torch.checks.stale_gradients import StaleGradients
from stepgate.adapters.torch.checks.unused_losses import UnusedLosses
from stepgate.adapters.torch.devices import Reading, all_finite, readings, total
from stepgate.adapters.torch.distributed.replicas import Replicas
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.frame import TorchFrame
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.optimizers import Optimizers, weights_of
from stepgate.adapters.torch.sites import site_of, stack_of
from stepgate.adapters.torch.steps.loading import Loading
from stepgate.adapters.torch.steps.machine import Phase, StepMachine
from stepgate.adapters.torch.tracing.step import StepWriter
from stepgate.agent.interface import Observation, Sentinels, Verdict

if TYPE_CHECKING:  # A process that never trains does not import gRPC.
    from stepgate.agent.agent import Agent

MAX_COPIED_BYTES = 2**29
"""Before a stop at a gate, this much of the weights is copied so that a replay is exact."""
UPDATE_FRAMES, SITE_STRIDE = 32, 64
"""A trainer calls `step` far below the user's line, so that stack is noted only now and then."""
PROBED = 4
MAX_KEPT_BYTES = 2**26
"""Larger weights are not kept alive once no optimizer is left."""


class Updates:
    """One worker's updates, and the checks that go with them."""

    def __init__(self, on_no_optimizer: Callable[[], None]) -> None:
        self._on_no_optimizer = on_no_optimizer
        self.names = ModelNames()
        self.replicas = Replicas()
        self.loading = Loading()
        self.machine = StepMachine()
        self.optimizers = Optimizers(self._optimizer_gone)
        self.stale = StaleGradients()
        self.unused = UnusedLosses()
        self.frame = TorchFrame(self.names, self.optimizers, self.machine, self.replicas)
        self.silent = SilentFaults(self.frame, self.names)
        self.backwards = 0
        """How many backward passes the job has made."""
        self.weights_unknown = True
        """Whether an optimizer has been made since the trained weights were last looked for."""
        self._traced: StepWriter | None = None
        self._non_finite = NonFinite(self.frame)
        self._idle = IdleWeights(self.names)
        self._sizes: dict[int, int] = {}
        self._held: list[int] = []
        self._smallest: list[Weight] = []
        self._at_release: list[Observation] | None = None
        """What the last checks found, if they were made early so that the weights could go."""
        self._last_owner = 0
        self._since_backward: list[int] = []
        """The optimizers that have stepped since the last backward pass."""
        self._followers: dict[int, list[int]] = {}
        self._judged: dict[int, Sentinels] = {}

    def add(self, optimizer: Any) -> None:
        self.optimizers.add(optimizer)
        self.machine.expected.add(id(optimizer))
        self._sizes.clear()  # It may have an old one's id.
        self._followers.clear()
        self._last_owner = 0
        self.stale, self.weights_unknown = StaleGradients(), True
        self.names.forget_parameters()
        replaced = self._held and {id(each) for each in weights_of(optimizer)}.isdisjoint(
            self._held
        )
        if replaced or self._at_release is not None:
            self.silent.data.forget()  # The next run of a sweep may rightly repeat an order.
        self._at_release = None
        self._release_replaced_weights()

    def _optimizer_gone(self, key: int) -> None:
        self.machine.expected.discard(key)
        self.names.forget_update(key)
        if self.weights_unknown:
            self._release_replaced_weights()
        if not self.optimizers.known:
            self._on_no_optimizer()

    def _release_replaced_weights(self) -> None:
        """The last model of all is kept, to be checked at the end. An earlier one is not."""
        if self._held and set(map(id, self.optimizers.weights())).isdisjoint(self._held):
            self._release_weights()

    def release_large_model(self, agent: Agent) -> None:
        """Check it now and not at the end, since the script may need its memory for another."""
        size = sum(each.tensor.numel() * each.tensor.element_size() for each in self.frame.trained)
        if size > MAX_KEPT_BYTES and self.machine.phase is Phase.READY:
            self._at_release = self._last_checks(agent)
            self._release_weights()
            self.frame.start_step()

    def _release_weights(self) -> None:
        self._held, self._smallest, self.frame.trained, self.frame.running = [], [], [], []
        self.frame.forget_weights()
        self.replicas.train([])
        self._sizes.clear()
        self._idle = IdleWeights(self.names)

    def traced(self, agent: Agent) -> StepWriter | None:
        """Return what writes this step, if `stepgate trace` records it."""
        if agent.trace is None:
            return None
        if self._traced is None or self._traced.writer is not agent.trace:
            self._traced = StepWriter(agent.trace, self.frame, self.names, self.optimizers)
        return self._traced

    def train(self, owner: Any, weights: list[Tensor]) -> None:
        """Say which weights an optimizer, or the script's own update, changes."""
        if self._sizes.get(id(owner)) == len(weights) and self.optimizers.known:
            return
        self._sizes[id(owner)] = len(weights)
        held = self.optimizers.weights() or weights
        if (ids := [id(weight) for weight in held]) != self._held:
            self.names.forget_parameters()
            self.names.add_weights(held)
            # Ranks must agree on the order, which a set of optimizers does not give.
            wanted, self._held = set(ids), ids
            variables = self.names.variables()
            trained = [each for each in variables if id(each.tensor) in wanted]
            self.frame.running = [each for each in variables if each.attribute in RUNNING]
            self.frame.trained = trained
            self._smallest = sorted(trained, key=lambda each: each.tensor.numel())
            self.replicas.train(trained)

    def before_backward(self, agent: Agent) -> None:
        self._gradients_are_new()
        self.frame.gradients.clear()
        if self.unused.pending or self.unused.in_a_row:
            self.unused.before_backward()
        if self.stale.open:
            self.stale.before_backward()
        if not self.backwards:
            self._review(agent, 0)
        self.backwards += 1

    def after_backward(self, agent: Agent, done: Pass) -> None:
        if self.stale.open:
            self.stale.after_backward()
        if isinstance(done.loss, Reading) or not all_finite([done.loss]):
            gradients = (gradient for each in self._smallest for gradient in each.accumulated())
            done.probe = total(islice(gradients, PROBED))
        if not agent.steps_done and self.backwards > 1 and self._idle.due(self.backwards):
            self._idle.note_gradients()  # The script may never step.
            if self.backwards >= SITE_STRIDE:
                readings.poll()
            self._review(agent, 1)

    def make_room(self) -> None:
        """Before another micro-batch, let go of those known to be finite. It never waits."""
        tape = self.frame.tape
        if unknown := [each for each in tape.passes if each.entry and each.gradients is None]:
            found = total(g for each in self.frame.trained for g in each.accumulated())
            for each in unknown:
                each.gradients = found
        readings.poll()
        tape.let_go_of_finite()
        tape.prune()

    def before_clip(self, agent: Agent, how: str) -> None:
        losses = [
            each.loss for each in self.frame.tape.passes if each.accumulates and not each.discarded
        ]
        loss = sum(each for each in losses if isinstance(each, float))
        wanted = agent.may_hold_at_gate or agent.history.wants_layers(loss)
        with _internals.unobserved():
            self.frame.gradients.before_clip(self.frame.trained, how, by_weight=wanted)

    def before_update(
        self, agent: Agent, owner: Any, weights: list[Tensor], caller: FrameType, update: Update
    ) -> bool:
        """Judge the step, which may hold it. Return whether the update is to be applied."""
        frame = self.frame
        self.train(owner, weights)
        frame.weights_moved = frame.updated or update.applied
        frame.has_gradients, frame.updated, frame.updating = True, update.applied, weights
        if id(owner) != self._last_owner or not agent.step % SITE_STRIDE:
            self._last_owner, frame.update_site = id(owner), site_of(caller, UPDATE_FRAMES)
            frame.update_kind = type(owner).__name__ if self.optimizers.known else "Manual update"
        self._idle.note_gradients()
        if 0 < agent.steps_done <= LEARNING_STEPS and not update.applied:
            self.names.rewritten |= {
                id(e.tensor) for e in frame.trained if self.names.was_rewritten(e)
            }
        if frame.live is not None and agent.wants_ops:
            wanted = {id(weight) for weight in weights}
            parts = ((e.name, e.gradient()) for e in frame.trained if id(e.tensor) in wanted)
            frame.live.report_gradients([frame.gradient_node(n, part) for n, part in parts if part])
        sentinels = self._judge(agent, id(owner), weights, update)
        self._idle.collect()
        if agent.trace is not None and (traced := self.traced(agent)):
            traced.before_update(weights, dropped=bool(update.dropped) or update.applied)
        self.silent.before_update(agent, owner, weights)
        if self.stale.open and (weight := self.stale.before_update(owner)) is not None:
            agent.report(frame, self._stale(weight))
        verdict = agent.before_update(
            frame, sentinels._replace(applied=True) if update.applied else sentinels
        )
        frame.release()
        if agent.may_hold_at_gate and not update.applied:
            self._copy(weights)
        return verdict is Verdict.APPLY

    def _judge(self, agent: Agent, key: int, weights: list[Tensor], update: Update) -> Sentinels:
        """Optimizers that step one after another are judged together, before any weight changes."""
        first = not self._since_backward
        self._since_backward.append(key)
        if update is not PLAIN:
            return self._non_finite.judge(agent, weights, update)
        if key in self._judged:
            return self._judged.pop(key)
        if not (first and (followers := self._followers.get(key))):
            return self._non_finite.judge(agent, weights, update)
        others = (each for each in self.optimizers.all() if id(each) in followers)
        together = weights + [weight for each in others for weight in weights_of(each)]
        sentinels = self._non_finite.judge(agent, together, update)
        self._judged = dict.fromkeys(followers, Sentinels(sentinels.loss))
        return sentinels

    def _gradients_are_new(self) -> None:
        if self._since_backward:
            first, *rest = self._since_backward
            self._followers[first] = [key for key in rest if key != first]
            self._since_backward, self._judged = [], {}

    def after_update(self, agent: Agent, owner: Any, weights: list[Tensor]) -> None:
        self.frame.updated = True
        self.names.updated(id(owner), weights)
        self.stale.after_update(owner, weights)
        self.silent.after_update()
        if agent.wants_ops:
            self.frame.release()
            for node in self.frame.optimizer_nodes():
                agent.watch(self.frame, node)
            agent.op(self.frame, self.frame.update_node())

    def step_done(self, agent: Agent, *, late: bool) -> None:
        """Stand at the gate. A step ended `late` leaves the next one's calls on the tape."""
        frame, loading = self.frame, self.loading
        seconds = loading.step_done()
        frame.info.steps_per_epoch = loading.steps_per_epoch
        if loading.epoch is not None:
            agent.set_epoch(loading.epoch)
        self.replicas.update_done()
        if not late:
            self._gradients_are_new()
        if self._idle.due(agent.steps_done + 1):
            self._review(agent, agent.steps_done + 1)
        frame.tape.note_changed_inputs()
        self.silent.report(self.silent.graphs.step_done())
        if agent.trace is not None and (traced := self.traced(agent)):
            traced.finish()
        agent.step_done(frame, load_seconds=seconds)
        self.replicas.step_done()
        frame.step = agent.step
        if agent.skips_bad_steps and not late:
            frame.note_running_statistics()
        if late:
            frame.rows.forget_done()
            frame.release()
            frame.earlier = {}
            frame.tape.prune()
        else:
            frame.start_step()
            loading.batch = None
            loading.free()

    def finish(self, agent: Agent) -> None:
        """The job has ended well."""
        readings.fetch()
        agent.last_samples(self.frame)
        self.silent.finish(agent)
        for found in (*(self._at_release or ()), *self._last_checks(agent)):
            agent.report(self.frame, found)

    def _last_checks(self, agent: Agent) -> list[Observation]:
        unnoticed = self._non_finite.left_in_weights(agent)
        idle = self._idle.verdicts(agent.steps_done or self.backwards, final=True)
        return [*([unnoticed] if unnoticed else []), *idle]

    def _review(self, agent: Agent, step: int) -> None:
        unused = any(each.find_unused_parameters for each in self.replicas.wrappers)
        self._idle.review(step, self.optimizers.all(), unused)
        # Gradients may be accumulated over very many passes, so those are judged only at the end.
        for found in self._idle.verdicts(agent.steps_done, final=False):
            agent.report(self.frame, found)

    def _copy(self, weights: list[Tensor]) -> None:
        earlier, changing = self.frame.earlier, {id(weight) for weight in weights}
        chosen = (e for e in self.frame.trained if id(e.tensor) in changing and e not in earlier)
        wanted = {each: part.values for each in chosen if (part := each.value())}
        if sum(each.nbytes for each in (*earlier.values(), *wanted.values())) <= MAX_COPIED_BYTES:
            earlier.update((each, values.clone()) for each, values in wanted.items())

    def _stale(self, weight: Tensor) -> Observation:
        name = next((each.name for each in self.frame.trained if each.tensor is weight), "a weight")
        stack = stack_of(self.frame.update_site)
        return Observation(
            "stale_gradients",
            f"{name}.grad",
            f"The gradient of {name} was not cleared after an update, so backward() added to it, "
            "and the old gradient is being applied again.",
            "Call zero_grad() on this optimizer once after each of its steps.",
            phase="update",
            location=stack[0] if stack else None,
        )
