"""Report updates to the agent: the sentinels before each, and the gate after a step's last."""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepgate.adapters.torch.frame import TorchFrame
from stepgate.adapters.torch.idle import IdleWeights
from stepgate.adapters.torch.loading import Loading
from stepgate.adapters.torch.modes import site_of, stack_of
from stepgate.adapters.torch.names import Names
from stepgate.adapters.torch.replicas import Replicas
from stepgate.adapters.torch.sentinels import judge
from stepgate.adapters.torch.stale import StaleGradients
from stepgate.adapters.torch.tensors import is_whole
from stepgate.adapters.torch.updates import Updates
from stepgate.agent.seam import Observation, Verdict

if TYPE_CHECKING:  # A process that never trains does not import gRPC.
    from stepgate.agent.agent import Agent

MAX_COPIED_BYTES = 2**29
"""Before a stop at a gate, this much of the weights is copied so that a replay is exact."""
FAR_FRAMES, SITE_STRIDE = 32, 64
"""A trainer calls `step` far below the user's line, so that stack is noted only now and then."""
MAX_SCALER_SKIPS = 64
"""After this many skips in a row, the scale is not what is wrong."""


class Steps:
    """One worker's updates, and the checks that go with them."""

    def __init__(self) -> None:
        self.names = Names()
        self.replicas = Replicas()
        self.loading = Loading()
        self.updates = Updates()
        self.stale = StaleGradients()
        self.frame = TorchFrame(self.names, self.replicas)
        self.scaler_skips = 0
        self.backwards = 0
        """How many backward passes the job has made."""
        self._idle = IdleWeights(self.names)
        self._sizes: dict[int, int] = {}
        self._last_owner = 0

    def train(self, owner: Any, weights: list[Tensor]) -> None:
        """Say which weights an optimizer, or the script's own update, changes."""
        if self._sizes.get(id(owner)) == len(weights) and self.frame.trained and self.updates.known:
            return
        self._sizes[id(owner)] = len(weights)
        held = self.updates.weights() or weights
        if [id(weight) for weight in held] != [id(weight) for weight in self.frame.trained]:
            self.names.add_weights(held)
            # Ranks must agree on the order, which a set of optimizers does not give.
            wanted = {id(weight) for weight in held}
            self.frame.trained = [w for w in self.names.weights().values() if id(w) in wanted]
            self.replicas.train(self.frame.trained)

    def forget_optimizers(self) -> None:
        """A new optimizer may have an old one's id."""
        self._sizes.clear()
        self._last_owner = 0
        self.stale = StaleGradients()

    def before_backward(self, agent: Agent) -> None:
        if self.stale.open:
            self.stale.before_backward()
        if not self.backwards:
            self._review(agent, 0)
        self.backwards += 1

    def after_backward(self, agent: Agent) -> None:
        if not agent.step and self.backwards > 1 and self._idle.due(self.backwards):
            self._idle.note_gradients()  # The script may never step.
            self._review(agent, 1)

    def before_update(
        self,
        agent: Agent,
        owner: Any,
        weights: list[Tensor],
        caller: FrameType,
        scaled: bool = False,
    ) -> bool:
        """Judge the step, which may hold it. Return whether the update is to be applied."""
        frame, step = self.frame, agent.step
        self.train(owner, weights)
        frame.has_gradients, frame.updated = True, False
        if id(owner) != self._last_owner or not step % SITE_STRIDE:
            self._last_owner, frame.update_site = id(owner), site_of(caller, FAR_FRAMES)
            frame.update_kind = type(owner).__name__ if self.updates.known else "Manual update"
        self._idle.note_gradients()
        if self.stale.open and (weight := self.stale.before_update(owner)) is not None:
            agent.report(frame, self._stale(weight))
        if frame.live is not None and agent.wants_ops:
            frame.live.guarded(frame.live.gradients, weights)
        judged = () if scaled and self.scaler_skips < MAX_SCALER_SKIPS else weights
        sentinels = judge(frame, judged, agent)
        verdict = agent.before_update(frame, sentinels)
        frame.release()
        frame.losses = []
        if agent.may_hold_at_gate:
            self._copy(weights)
        return verdict is Verdict.APPLY

    def after_update(self, agent: Agent, owner: Any, weights: list[Tensor]) -> None:
        self.frame.updated = True
        self.stale.after_update(owner, weights)
        if agent.wants_ops:
            agent.op(self.frame, self.frame.update_node())

    def step_done(self, agent: Agent, *, late: bool = False) -> None:
        """Stand at the gate. A step ended `late` leaves the next one's calls on the tape."""
        frame, loading = self.frame, self.loading
        seconds = loading.step_done()
        frame.info.steps_per_epoch = loading.steps_per_epoch
        if loading.epoch is not None:
            agent.set_epoch(loading.epoch)
        self.updates.step_done()
        self.replicas.update_done()
        if self._idle.due(agent.step + 1):
            self._review(agent, agent.step + 1)
        agent.step_done(frame, load_seconds=seconds)
        self.replicas.step_done()
        frame.step = agent.step
        if late:
            frame.release()
            frame.earlier = {}
        else:
            frame.start_step()
            loading.batch = None
            loading.free()

    def finish(self, agent: Agent) -> None:
        """The job has ended well."""
        for found in self._idle.verdicts(agent.step or self.backwards, final=True):
            agent.report(self.frame, found)

    def _review(self, agent: Agent, step: int) -> None:
        unused = any(each.find_unused_parameters for each in self.replicas.wrappers)
        self._idle.review(step, self.updates.optimizers(), unused)
        # Gradients may be accumulated over very many passes, so those are judged only at the end.
        for found in self._idle.verdicts(agent.step, final=False):
            agent.report(self.frame, found)

    def _copy(self, weights: list[Tensor]) -> None:
        earlier = self.frame.earlier
        wanted = [w for w in weights if w.grad is not None and w not in earlier and is_whole(w)]
        if sum(weight.nbytes for weight in (*earlier, *wanted)) <= MAX_COPIED_BYTES:
            earlier.update((weight, weight.detach().clone()) for weight in wanted)

    def _stale(self, weight: Tensor) -> Observation:
        name = next((n for n, each in self.names.weights().items() if each is weight), "a weight")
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
