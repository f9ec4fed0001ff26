"""A NaN in what a model returns with no gradients, which no sentinel sees."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.devices import Reading
from stepgate.adapters.torch.rows.fetched import BatchRows
from stepgate.adapters.torch.sites import Site, stack_of
from stepgate.adapters.torch.tensors import local, tensors_in
from stepgate.agent.interface import MicroBatch

if TYPE_CHECKING:
    from stepgate.agent.agent import Agent

MAX_WAITING = 1024
"""How many evaluations on a device may wait for the next update's sync. Later ones are unseen."""


class EvaluationOutputs:
    """Looks at the first floating-point output, until one has a NaN. An Inf may be a mask."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Reading, int, BatchRows | None, Site]] = deque()
        self._found = False

    def returned(self, agent: Agent, result: Any, batch: BatchRows | None, site: Site) -> None:
        if self._found or agent.has_met_nan or len(self.waiting) >= MAX_WAITING:
            return
        output = next((each for each in tensors_in(result) if each.is_floating_point()), None)
        with _internals.unobserved():
            if output is None or (values := local(output)) is None or not values.numel():
                return
            if values.element_size() == 1:  # Floats of 8 bits have no reductions.
                return
            by_row = values.dim() and batch and batch.in_order and len(batch.rows) == len(values)
            axes = tuple(range(1 if by_row else 0, values.dim()))
            largest = values.amax(axes) if axes else values  # A NaN wins, and nothing is copied.
            self.waiting.append((Reading(largest.isnan()), agent.step, batch, site))
        self.collect(agent)

    def collect(self, agent: Agent) -> None:
        while self.waiting and (is_nan := self.waiting[0][0].arrived) is not None:
            _, step, batch, site = self.waiting.popleft()
            with _internals.unobserved():
                places = [place for place, bad in enumerate(is_nan.view(-1).tolist()) if bad]
            if places:
                self._found = True
                self.waiting.clear()
                rows = _rows_at(batch, places, exact=bool(is_nan.dim()))
                agent.evaluated_nan(step, rows, stack_of(site))


def _rows_at(batch: BatchRows | None, places: list[int], *, exact: bool) -> list[MicroBatch]:
    if batch is None:
        return []
    if not exact or len(places) == len(batch.rows):
        return [MicroBatch(batch.rows)]
    rows: Any = [batch.rows[place] for place in places]
    return [MicroBatch(rows, at_fault=True)]
