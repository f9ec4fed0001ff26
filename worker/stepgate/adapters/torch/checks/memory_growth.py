"""The graphs of past steps stay alive, since a tensor that was not detached is kept."""

import gc
from typing import Any
from weakref import WeakSet

from torch import Tensor

from stepgate.adapters.torch.sites import Site, stack_of
from stepgate.agent.interface import Observation

SUSPECTED_STEPS, KEPT_STEPS = 16, 32
"""With this many steps' graphs alive, lines are looked for; with that many, it is reported."""
TAGGED_STEPS = 2
_KEY = "stepgate.kept"


class _GraphTag:
    """Lives in an autograd node, and so goes when that does."""

    __slots__ = ("__weakref__", "order", "site")

    def __init__(self, site: Site, order: int) -> None:
        self.site, self.order = site, order


class KeptGraphs:
    """Each step's graph gets a tag. Once many are alive, so do the ops of a few steps."""

    def __init__(self) -> None:
        self.tagging = 0
        """For how many more steps each top-level op is tagged."""
        self.wants_graph = True
        self._graphs: WeakSet[_GraphTag] = WeakSet()
        self._ops: WeakSet[_GraphTag] = WeakSet()
        self._count = self._latest_pass = 0
        self._limit: float = KEPT_STEPS
        self._armed = True

    def graph_made(self, result: Tensor, site: Site, step: int) -> None:
        if (node := result.grad_fn) is not None:
            self.wants_graph = False
            if self.tagging:
                self._latest_pass = self._count
            self._graphs.add(tag := _GraphTag(site, step))
            node.metadata[_KEY] = tag

    def op_made(self, result: Any, site: Site) -> None:
        if (node := getattr(result, "grad_fn", None)) is not None:
            self._count += 1
            self._ops.add(tag := _GraphTag(site, self._count))
            node.metadata[f"{_KEY}.op"] = tag

    def step_done(self) -> Observation | None:
        self.wants_graph, alive = self._limit < float("inf"), len(self._graphs)
        self.tagging = max(0, self.tagging - 1)
        if alive < SUSPECTED_STEPS:
            self._armed = True
        elif self._armed:
            self._armed, self.tagging, self._ops = False, TAGGED_STEPS, WeakSet()
        if alive < self._limit:
            return None
        gc.collect()  # Graphs in garbage are no fault.
        if len(self._graphs) < KEPT_STEPS:
            self._limit *= 2
            return None
        self._limit, first = float("inf"), min(self._graphs, key=lambda tag: tag.order)
        # The latest pass is left out: what follows its update was not tagged.
        whole = (tag for tag in self._ops if tag.order < self._latest_pass)
        last = max(whole, key=lambda tag: tag.order, default=first)
        message = (
            f"The autograd graphs of {len(self._graphs)} past steps are still alive, the oldest "
            f"from step {first.order}. A tensor made on this line is kept with its history."
        )
        fix = "Keep only its value: .item() for a number, or .detach() for a tensor."
        at = next(iter(stack_of(last.site) or stack_of(first.site)), None)
        return Observation("memory_growth", "graphs", message, fix, step=first.order, location=at)
