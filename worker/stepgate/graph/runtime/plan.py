"""A plan: ops in order, each bound to its kernel. Values live in a list, one slot per tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from stepgate.graph.control.control_flow import ARGUMENT, WHILE
from stepgate.graph.framework.flow import needed_ops
from stepgate.graph.framework.graph import Branch, Kernel, Operation, Tensor, WhileLoop
from stepgate.graph.framework.state import SessionState
from stepgate.graph.ops.basic import same
from stepgate.graph.runtime.schedule import Schedule
from stepgate.graph.variables import state_ops

RUN_SLOT = 0  # Holds the run, for the kernels that call back into it.
_SCRATCH_SLOT = 1


class BoundOp(NamedTuple):
    """One op, ready to run: `values[out] = kernel(*gather(values))`."""

    op: Operation
    kernel: Kernel
    gather: Callable[[list[Any]], Any]
    out: Any  # A slot, or a slice of slots.
    guard: int  # The slot of its branch's pivot; 0 outside branches.
    frees: tuple[int, ...] = ()  # The slots that nothing later reads.


class Section(NamedTuple):
    """Ops that run one after another."""

    steps: list[BoundOp]
    fast: list[BoundOp]  # Without constants and no-ops, and freeing what they have used.
    stateful: bool


def _gatherer(slots: Sequence[int]) -> Callable[[list[Any]], Any]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _counted(kernel: Kernel, count: int) -> Kernel:
    def checked(*values: Any) -> Any:
        results = kernel(*values)
        if len(results) != count:
            raise ValueError(f"Expected {count} outputs, but got {len(results)}.")
        return results

    return checked


def _ignoring_errors(kernel: Kernel, nothing: Any) -> Kernel:
    def attempt(*values: Any) -> Any:
        try:
            return kernel(*values)
        except Exception:  # The job did not ask for this op, so it must not fail the job.
            return nothing

    return attempt


class BoundOps:
    """The slots and steps of the top level, or of one loop body."""

    def __init__(
        self,
        state: SessionState,
        given: Sequence[Tensor],
        sections: Sequence[Sequence[Operation]],
        keep: Collection[Tensor],
        optional: Collection[Operation] = (),
    ) -> None:
        self._state = state
        self._given = set(given)
        self._optional = optional
        self.template: list[Any] = [None] * (_SCRATCH_SLOT + 1 + len(given))
        self.slots = {tensor: _SCRATCH_SLOT + 1 + index for index, tensor in enumerate(given)}
        self.given = slice(_SCRATCH_SLOT + 1, len(self.template))
        self.bodies: dict[Operation, LoopBody] = {}
        self._reads: dict[Operation, list[int]] = {}
        self._folded: set[Tensor] = set()
        self._used = {t for ops in sections for op in ops for t in op.inputs}.union(keep)
        steps = [[self._step(op) for op in ops if op.op_def is not ARGUMENT] for ops in sections]
        self.sections = self._finish(steps, keep)

    def _step(self, op: Operation) -> BoundOp:
        kernel, reads = self._bind(op)
        self._reads[op] = reads
        first, count = len(self.template), len(op.outputs)
        folds = self._folds(op)
        for tensor in op.outputs:
            self.slots.setdefault(tensor, len(self.template))
            self.template.append(tensor.constant if folds else None)
        if folds:
            self._folded.update(t for t in op.outputs if t not in self._given)
        out: Any = first if count else _SCRATCH_SLOT
        if count and op.returns_sequence:
            kernel, out = _counted(kernel, count), slice(first, first + count)
        if op in self._optional:
            kernel = _ignoring_errors(kernel, [None] * count if op.returns_sequence else None)
        guard = self.slots[op.flow.pivot] if isinstance(op.flow, Branch) else 0
        return BoundOp(op, kernel, _gatherer(reads), out, guard)

    def _folds(self, op: Operation) -> bool:
        """Tell whether an op's build-time value holds under this plan's feeds."""
        if not op.outputs or isinstance(op.flow, Branch) or not op.op_def.foldable:
            return False
        return all(tensor.constant is not None for tensor in op.outputs) and all(
            tensor in self._folded
            or (tensor.constant is None and not (tensor.partial and tensor in self._given))
            for tensor in op.inputs
        )

    def _bind(self, op: Operation) -> tuple[Kernel, list[int]]:
        """Return an op's kernel, and the slots of its arguments."""
        op_def, reads = op.op_def, [self.slots[tensor] for tensor in op.data_inputs]
        if op_def is WHILE:
            history = op.outputs[-1] in self._used
            body = self.bodies[op] = LoopBody(self._state, op.attrs["loop"], history)
            return lambda run, *inputs: run.loop(body, inputs), [RUN_SLOT, *reads]
        if op_def is state_ops.VARIABLE:
            return self._state.cell(op).read, reads
        if op_def is state_ops.READ and op.flow is None and op.inputs[0] in self._given:
            return same, [self.slots[op.inputs[0]]]
        kernel = op_def.kernel_for(op)
        if not op_def.stateful:
            return kernel, reads
        cells = [self._state.cell(tensor.op) for tensor in op.inputs[: op_def.refs]]
        bound = functools.partial(kernel, self._state.context(op), *cells)
        if op_def.collective:
            return lambda run, *inputs: run.collective(op, bound, inputs), [RUN_SLOT, *reads]
        if not cells:
            return bound, reads
        lock = cells[0].lock

        def locked(*inputs: Any) -> Any:
            with lock:
                return bound(*inputs)

        return locked, reads

    def _finish(self, sections: list[list[BoundOp]], keep: Collection[Tensor]) -> list[Section]:
        # What a replay starts from is never freed: the feeds and the outputs of stateful ops.
        live = {RUN_SLOT, *(self.slots[t] for t in (*keep, *self._given, *self._folded))}
        for steps in sections:
            for step in steps:
                live.add(step.guard)
                if step.op.op_def.stateful:
                    live.update(self.slots[tensor] for tensor in step.op.outputs)
        finished = []
        for steps in reversed(sections):
            fast = []
            for step in reversed(steps):
                op = step.op
                if op.type == "NoOp" or (op.outputs and self._folded.issuperset(op.outputs)):
                    live.update(self._reads[op])  # A run may turn careful halfway.
                    continue
                last_reads = {slot for slot in self._reads[op] if slot not in live}
                live |= last_reads
                fast.append(step._replace(frees=tuple(last_reads)))
            stateful = any(step.op.op_def.stateful for step in steps)
            finished.append(Section(steps, fast[::-1], stateful))
        return finished[::-1]


class LoopBody(BoundOps):
    """One turn of a loop: its condition, then its body."""

    def __init__(self, state: SessionState, loop: WhileLoop, history: bool) -> None:
        self.loop = loop
        self.history = history
        kept = list(loop.kept) if history else []
        tests = [] if loop.condition is None else [loop.condition]
        first = needed_ops((tensor.op for tensor in tests), loop)
        done = set(first)
        rest = [
            op for op in needed_ops((t.op for t in loop.results + kept), loop) if op not in done
        ]
        given = [*loop.arguments, *loop.captures, *([] if loop.turn is None else [loop.turn])]
        super().__init__(state, given, [first, rest], [*tests, *loop.results, *kept])
        self.results = _gatherer([self.slots[tensor] for tensor in loop.results])
        self.kept = _gatherer([self.slots[tensor] for tensor in kept])


class ExecutionPlan(BoundOps):
    """A schedule, bound to one session's state."""

    def __init__(self, state: SessionState, schedule: Schedule) -> None:
        self.schedule = schedule
        self.notes: Any = None  # For the observer's own use.
        self.collectives = [op for op in schedule.early if op.op_def.collective]
        keep = [fetch for fetch in schedule.fetches if isinstance(fetch, Tensor)]
        if schedule.sentinels:
            keep += [tensor for op in self.collectives for tensor in op.inputs]
        keep += [*schedule.losses, *schedule.sentinels]
        sections = [schedule.early, schedule.late]
        super().__init__(state, schedule.feeds, sections, keep, schedule.optional)
        self.steps = [step for section in self.sections for step in section.steps]
        self.position = {step.op: index for index, step in enumerate(self.steps)}
