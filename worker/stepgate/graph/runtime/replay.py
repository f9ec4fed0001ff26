"""Run a run again, with no side effects, from what it kept of its feeds and stateful ops."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepgate.graph.base.errors import DataLossError, OpError
from stepgate.graph.control.control_flow import WHILE
from stepgate.graph.framework.graph import Operation, Tensor, WhileLoop
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.runtime.plan import RUN_SLOT, BoundOp, LoopBody
from stepgate.graph.variables import state_ops

_READS = (state_ops.VARIABLE, state_ops.READ, state_ops.IS_INITIALIZED)


def _severity(value: Any) -> int:
    return 0 if np.isfinite(value).all() else 1 + bool(np.isnan(value).any())


class PlanReplay(PlanRun):
    """The values of `source` as far as it got, all of them kept."""

    def __init__(self, source: PlanRun, overrides: Mapping[Tensor, Any] | None = None) -> None:
        super().__init__(source.plan, source.state, source.values[source.plan.given])
        self.careful = True
        self.overrides = {**source.overrides, **(overrides or {})}
        self.seconds: dict[Operation, float] = defaultdict(float)
        self.error: OpError | None = None
        self.recorded: list[tuple[Operation, Any]] = []
        """What each stateful op gave, in order."""
        self._source = source
        self._in_loops: dict[Operation, deque[Any]] = defaultdict(deque)
        for op, result in source.loop_records or ():
            self._in_loops[op].append(result)
        self._written: set[Operation] = set()
        self._restored: dict[int, Any] = {}
        self._first_bad_turns: dict[WhileLoop, tuple[LoopBody, list[Any]]] = {}
        self._play()

    def _play(self) -> None:
        self._override(self.overrides)
        count = self._source.reached + (self._source.failed is not None)
        self.values[RUN_SLOT] = self
        try:
            with np.errstate(all="ignore"):
                self._carefully(self.plan.steps[:count], self.values, top=True)
            self.turns.update(self._first_bad_turns)
        except OpError as error:
            self.error = error
        self.values[RUN_SLOT] = None

    def _turn_done(self, body: LoopBody, values: list[Any]) -> None:
        """Remember the first turn that made a NaN or an Inf: later turns only inherit it."""
        if body.loop not in self._first_bad_turns:
            pairs = zip(body.loop.results, values[body.given], body.results(values), strict=False)
            for tensor, before, after in pairs:
                if tensor.dtype.is_floating and _severity(after) > _severity(before):
                    self._first_bad_turns[body.loop] = body, values

    def _override(self, tensors: Any) -> None:
        for tensor in tensors:
            if tensor in self.overrides:
                self.values[self.plan.slots[tensor]] = self.overrides[tensor]

    def _perform(self, step: BoundOp, values: list[Any]) -> None:
        op = step.op
        if op.op_def.stateful:
            result = self._recorded(step, values is self.values)
            self.recorded.append((op, result))
        else:
            began = time.perf_counter()
            result = step.kernel(*step.gather(values))
            if op.op_def is not WHILE:  # Its time is that of the ops inside it.
                self.seconds[op] += time.perf_counter() - began
        values[step.out] = result
        if self.overrides:
            self._override(op.outputs)

    def _recorded(self, step: BoundOp, top: bool) -> Any:
        op = step.op
        if op is self._source.failed if top else not self._in_loops[op]:
            raise DataLossError.of(f"The result of {op.name} was not recorded.")
        result = self._source.values[step.out] if top else self._in_loops[op].popleft()
        if op.op_def not in _READS:
            self._written.update(tensor.op for tensor in op.inputs[: op.op_def.refs])
        elif (op.inputs[0].op if op.inputs else op) not in self._written:
            return self._before_sparse_writes(result)
        return result if op.outputs else None

    def _before_sparse_writes(self, array: Any) -> Any:
        """Return a variable's array as it was before this run changed rows of it in place."""
        changes = [undo for undo in self._source.undo if undo.array is array]
        if changes and id(array) not in self._restored:
            restored = self._restored[id(array)] = array.copy()
            for undo in reversed(changes):
                restored[undo.indices] = undo.rows
        return self._restored.get(id(array), array)
