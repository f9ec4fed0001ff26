"""Find the steps of a job that has no optimizer, and changes its weights by itself."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from stepgate.adapters.torch.replay import leaves_of
from stepgate.adapters.torch.steps import Steps
from stepgate.adapters.torch.tensors import storage_of, tensors_in

if TYPE_CHECKING:  # A process that never trains does not import gRPC.
    from stepgate.agent.agent import Agent


class ManualUpdates:
    """The update begins with the first write to a weight after backward, and ends with the last."""

    def __init__(self, steps: Steps) -> None:
        self.pending: set[int] = set()
        """The storages of the weights that have a gradient, and have not been written to."""
        self.begun = False
        self._steps = steps
        self._weights: list[Tensor] = []
        self._storages: set[int] = set()
        self._dropping = False

    @property
    def complete(self) -> bool:
        return self.begun and not self.pending

    def before_backward(self, agent: Agent, roots: list[Tensor]) -> bool:
        """Return whether a step has gone by unseen, as one does that makes its weights anew."""
        leaves = leaves_of(roots)
        weights = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves
        unseen = bool(self.pending) and not {*map(id, weights)} & {*map(id, self._weights)}
        if unseen and not self.begun:
            self._steps.before_update(agent, self, self._weights, sys._getframe())
        self.begun = False
        self._weights = weights
        self._storages = {storage_of(weight) for weight in weights}
        self.pending = set(self._storages)
        self._steps.train(self, weights)
        return unseen

    def before_write(self, agent: Agent, target: Any, caller: FrameType) -> bool:
        """Return whether to drop the write, since the step is being skipped."""
        touched = {storage_of(tensor) for tensor in tensors_in(target)} & self._storages
        if not touched:
            return False
        if not self.begun:
            self.begun = True
            applies = self._steps.before_update(agent, self, self._weights, caller)
            self._dropping = not applies
        self.pending -= touched
        return self._dropping

    def after_update(self, agent: Agent) -> None:
        self.begun, self.pending = False, set()
        self._steps.after_update(agent, self, self._weights)
