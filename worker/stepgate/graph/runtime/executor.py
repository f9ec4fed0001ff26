"""One run of a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stepgate.graph.base.errors import OpError, as_op_error
from stepgate.graph.control.control_flow import WHILE
from stepgate.graph.framework.flow import loop_of
from stepgate.graph.framework.graph import Kernel, Operation, Tensor, WhileLoop
from stepgate.graph.framework.state import THIS_RUN, SessionState, Undo
from stepgate.graph.runtime.plan import (
    RUN_SLOT,
    BoundOp,
    BoundOps,
    ExecutionPlan,
    LoopBody,
    Section,
)
from stepgate.graph.variables.state_ops import VARIABLE

MAX_LOOP_RECORDS = 100_000
"""How many results of stateful ops inside loops a run keeps for a replay."""


class PlanRun:
    """The values of one run, which goes in two parts: `compute`, then `update`.

    The caller turns numpy's warnings off around both.
    """

    def __init__(self, plan: ExecutionPlan, state: SessionState, feeds: Sequence[Any]) -> None:
        self.plan = plan
        self.state = state
        self.values = plan.template.copy()
        self.values[plan.given] = feeds
        self.reached = 0  # How many of the plan's steps are behind it.
        self.finished = False
        self.last_op: Operation | None = None  # The last that `on_op` was told of.
        self.failed: Operation | None = None
        self.on_op: Callable[[Operation], None] | None = None
        self.on_collective: Callable[[Operation, Sequence[Any] | None], None] | None = None
        self.turns: dict[WhileLoop, tuple[LoopBody, list[Any]]] = {}
        self.loop_records: list[tuple[Operation, Any]] | None = None
        self.undo: list[Undo] = []
        self.overrides: dict[Tensor, Any] = {}  # What a debugger has put in place of a value.
        self.skipping = False
        self.careful = False  # Whether to run every step and keep every value, watched or not.

    def record(self) -> None:
        """Keep, from here on, what a replay needs beyond the top level's own slots."""
        self.loop_records = []
        THIS_RUN.undo = self.undo

    def compute(self) -> None:
        """Run every op that depends on no update."""
        self._top_level(self.plan.sections[0])

    def update(self, skip: bool = False) -> None:
        """Run the updates, unless told to skip them, and then whatever waits for them."""
        self.skipping = skip
        self._top_level(self.plan.sections[1])
        self.finished = True

    def will_step(self) -> bool:
        """Tell, after `compute`, whether an update of the weights lies on a branch that runs."""
        plan = self.plan
        for op in plan.schedule.training:
            guard = plan.steps[plan.position[op]].guard
            if not guard or self.values[guard]:
                return True
            if plan.position[op.flow.pivot.op] >= self.reached:  # type: ignore[union-attr]
                return True
        return False

    def locate(self, tensor: Tensor) -> tuple[list[Any], int] | None:
        """Return the list and the slot that hold a tensor; in a loop, those of the last turn."""
        loop = loop_of(tensor.op.flow)
        program: BoundOps = self.plan
        values = self.values
        if loop is not None:
            if loop not in self.turns:
                return None
            program, values = self.turns[loop]
        slot = program.slots.get(tensor)
        return None if slot is None else (values, slot)

    def value(self, tensor: Tensor) -> Any:
        """Return a tensor's value, or None if this run does not hold one."""
        place = self.locate(tensor)
        return None if place is None else place[0][place[1]]

    def _top_level(self, section: Section) -> None:
        end = self.reached + len(section.steps)
        self.values[RUN_SLOT] = self
        try:
            if self.careful or self.skipping or self.on_op is not None:
                self._carefully(section.steps, self.values, top=True)
            elif section.fast:
                self._quickly(section.fast, self.values)
        finally:
            # A cycle would keep the run's arrays alive until the next garbage collection.
            self.values[RUN_SLOT] = None
        self.reached = end

    def _quickly(self, steps: list[BoundOp], values: list[Any]) -> None:
        try:
            for op, kernel, gather, out, guard, frees in steps:  # noqa: B007
                if guard and not values[guard]:
                    continue
                values[out] = kernel(*gather(values))
                for slot in frees:
                    values[slot] = None
        except Exception as error:
            raise self._failure(op, error) from error.__cause__

    def _carefully(self, steps: list[BoundOp], values: list[Any], top: bool = False) -> None:
        for step in steps:
            runs = not step.guard or values[step.guard]
            if runs:
                try:
                    self._perform(step, values)
                except Exception as error:
                    raise self._failure(step.op, error) from error.__cause__
            self.reached += top
            if runs and self.on_op is not None:
                self.last_op = step.op
                self.on_op(step.op)

    def _perform(self, step: BoundOp, values: list[Any]) -> None:
        op = step.op
        if self.skipping and op.is_update and op.op_def is not WHILE:
            result = self.state.cell(op.inputs[0].op).read() if op.outputs else None
        else:
            result = step.kernel(*step.gather(values))
        values[step.out] = result
        records = None if values is self.values else self.loop_records
        if op.op_def.stateful and records is not None and len(records) < MAX_LOOP_RECORDS:
            records.append((op, result))

    def _failure(self, op: Operation, error: Exception) -> OpError:
        if self.failed is None:
            self.failed = op
        self.reached = self.plan.position.get(op, self.reached)
        if op.op_def is VARIABLE:  # TensorFlow blames whatever reads a variable that is not set.
            op = next(
                (user for user in op.outputs[0].consumers() if user in self.plan.position), op
            )
        return as_op_error(error, op)

    def collective(self, op: Operation, kernel: Kernel, inputs: Sequence[Any]) -> Any:
        """Run a collective, telling the observer of its inputs before, and None after."""
        if self.on_collective is None:
            return kernel(*inputs)
        self.on_collective(op, inputs)
        try:
            return kernel(*inputs)
        finally:
            self.on_collective(op, None)

    def loop(self, body: LoopBody, inputs: Sequence[Any]) -> list[Any]:
        """Run a While op."""
        loop, (test, turn) = body.loop, body.sections
        carried, fixed = inputs[: len(loop.arguments)], list(inputs[len(loop.arguments) :])
        backward = None if loop.forward is None else list(fixed.pop())
        history, last_turn = [], None
        while backward is None or backward:
            values = body.template.copy()
            values[RUN_SLOT] = self
            values[body.given] = [*carried, *fixed, *([backward.pop()] if backward else [])]
            if loop.condition is not None:
                self._in_loop(body, test, values)
                if not values[body.slots[loop.condition]]:
                    break
            self._in_loop(body, turn, values)
            carried = body.results(values)
            if body.history:
                history.append(body.kept(values))
            last_turn = self.turns.get(loop)
            if self.careful:
                self._turn_done(body, values)
        if last_turn is not None:
            # The turn that only tested the condition would hide the body's values.
            self.turns[loop] = last_turn
        return [*carried, history]

    def _turn_done(self, body: LoopBody, values: list[Any]) -> None:
        """Called after each turn of a careful run."""

    def _in_loop(self, body: LoopBody, section: Section, values: list[Any]) -> None:
        watching = self.careful or self.on_op is not None
        if watching:
            self.turns[body.loop] = body, values
        if watching or self.skipping or (section.stateful and self.loop_records is not None):
            self._carefully(section.steps, values)
        else:
            self._quickly(section.fast, values)
