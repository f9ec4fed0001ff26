"""A loss that the script finds to be NaN, and leaves with no backward pass."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stepgate.adapters.drops import LASTING
from stepgate.adapters.torch.devices import Number, all_finite, has_arrived, readings
from stepgate.adapters.torch.frame import TorchFrame
from stepgate.agent.interface import MicroBatch, Observation, Sentinels

if TYPE_CHECKING:
    from stepgate.agent.agent import Agent

MAX_WAITING = 64
_TO_SEE_WHERE = "`break if nan or inf` at a console stops at the op that makes it."
_LEFT = Sentinels(
    bad=["loss"],
    dropped=True,
    unexplained=True,
    note="The script left that batch with no backward pass.",
    remedy=f"If that is not meant, {_TO_SEE_WHERE}",
)
_ALWAYS = (
    f"loss held a NaN or an Inf in {LASTING} batches in a row, and the script left each with no "
    "backward pass."
)


class UnusedLosses:
    """No sentinel sees such a loss, so this follows the script's own test of it."""

    def __init__(self) -> None:
        self.pending = False
        self._tested: deque[Number] = deque(maxlen=MAX_WAITING)
        self._batches: Sequence[MicroBatch] = ()
        self._left: deque[tuple[list[Number], Sequence[MicroBatch]]] = deque(maxlen=MAX_WAITING)
        self.in_a_row = 0

    def tested(self, value: Number | None, frame: TorchFrame) -> None:
        if value is not None:
            if not self._tested:
                self._batches = frame.rows.in_progress()
            self._tested.append(value)
            self.pending = True

    def before_backward(self) -> None:
        self._tested.clear()
        self.in_a_row = 0

    def judge(self, agent: Agent, frame: TorchFrame) -> None:
        """Another forward pass begins. It never waits for a device."""
        if self._tested:
            self._left.append((list(self._tested), self._batches))
            self._tested.clear()
            readings.poll()
        while self._left and all(map(has_arrived, self._left[0][0])):
            values, batches = self._left.popleft()
            if not all_finite(values):
                self.in_a_row += 1
                agent.dropped(frame, _LEFT._replace(batches=batches))
                if self.in_a_row == LASTING:
                    agent.report(frame, Observation("non_finite", "loss", _ALWAYS, _TO_SEE_WHERE))
        self.pending = bool(self._left)
