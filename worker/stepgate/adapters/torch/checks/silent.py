"""The checks for faults that raise no error, and what each is told of."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.checks.clipped_before_unscale import ClipOrder
from stepgate.adapters.torch.checks.early_passes import EarlyPasses
from stepgate.adapters.torch.checks.evaluation import EvaluationOutputs
from stepgate.adapters.torch.checks.lost_updates import LostUpdates
from stepgate.adapters.torch.checks.memory_growth import KeptGraphs
from stepgate.adapters.torch.checks.repeated_data import RepeatedData
from stepgate.adapters.torch.checks.wrong_mode import WrongMode
from stepgate.adapters.torch.frame import TorchFrame
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.sites import stack_of
from stepgate.agent.interface import Observation

if TYPE_CHECKING:
    from stepgate.agent.agent import Agent


class SilentFaults:
    def __init__(self, frame: TorchFrame, names: ModelNames) -> None:
        self.agent: Agent | None = None
        self.modes = WrongMode(self.report)
        self.early = EarlyPasses(self.report, self.modes.saw_dropout)
        self.data = RepeatedData(self.report)
        self.clip = ClipOrder()
        self.graphs = KeptGraphs()
        self.outputs = EvaluationOutputs()
        self._lost = LostUpdates()
        self._frame, self._names = frame, names
        self._told: set[tuple[str, str]] = set()

    @property
    def wants_functions(self) -> bool:
        """Whether torch functions outside the model must be heard even between runs."""
        return bool(self.graphs.tagging) or self.modes.evaluation is not None

    def report(self, found: Observation | None) -> None:
        """Each kind is told once for each subject."""
        if (
            found is not None
            and self.agent is not None
            and (key := (found.kind, found.subject)) not in self._told
        ):
            self._told.add(key)
            self.agent.report(self._frame, found)

    def before_update(self, agent: Agent, optimizer: Any, weights: list[Tensor]) -> None:
        """It follows the step's sync."""
        frame = self._frame

        def is_updated(model: nn.Module) -> bool:
            mine = {id(weight) for weight in weights}
            held = self._names.weights_of(model, lambda: weights)
            return any(id(each) in mine and each.grad is not None for each in held)

        self.modes.before_update(agent.step, is_updated)
        if self.early.awaited:
            self.early.collect()
        if self.outputs.waiting:
            self.outputs.collect(agent)
        if self.clip.suspect is not None:
            scale, norm = float(frame.numbers.get("loss_scale", 1.0)), frame.gradients.total()
            scaled = None if norm is None else norm * frame.gradients.scale
            self.report(self.clip.judge(scale, scaled, weights))
        if self._lost.is_awaited:
            self.report(self._lost.verdict(next(iter(stack_of(frame.update_site)), None)))
        if agent.steps_done >= self._lost.due and frame.gradients.total() and not agent.skipping:
            wanted = {id(weight) for weight in weights}
            own = [each for each in frame.trained if id(each.tensor) in wanted]
            rates = [
                float(v) for name, v in frame.numbers.items() if name.startswith("learning_rate")
            ]
            with _internals.unobserved():
                self._lost.before_update(optimizer, own, max(rates, default=0.0), agent.steps_done)

    def after_update(self) -> None:
        if self._lost.is_open:
            with _internals.unobserved():
                self._lost.after_update()

    def finish(self, agent: Agent) -> None:
        """The job has ended, perhaps with an evaluation."""
        self.early.collect()
        self.outputs.collect(agent)
        self.modes.judge_evaluation()
