"""`set`: change a value in a held run, and compute again what has already used it."""

from collections.abc import Iterable, Iterator
from typing import Any

from stepgate.graph.framework.flow import loop_of
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.runtime.plan import RUN_SLOT
from stepgate.graph.runtime.replay import PlanReplay
from stepgate.graph.variables import state_ops
from stepgate_common.errors import StepgateError


def _is_over(run: PlanRun) -> bool:
    return run.finished or run.failed is not None


def set_variable(run: PlanRun, variable: Tensor, value: Any, dry_run: bool) -> None:
    """Give a variable a new value. A run that has yet to update goes on as if it had read that."""
    if not _is_over(run) and run.reached <= len(run.plan.schedule.early):
        reads = [
            op.outputs[0]
            for op in run.plan.schedule.early[: run.reached]
            if op is variable.op or (op.op_def is state_ops.READ and op.inputs[0] is variable)
        ]
        if reads:
            _recompute(run, dict.fromkeys(reads, value), dry_run)
    if not dry_run:
        run.state.cell(variable.op).write(value)


def set_tensor(run: PlanRun, tensor: Tensor, value: Any, dry_run: bool) -> None:
    """Put `value` in place of a tensor for the rest of this run."""
    if _is_over(run):
        raise StepgateError(
            f"The run that made {tensor.name} is over, so a change could have no effect. "
            f"Stop inside a run first: `until {tensor.op.name}`."
        )
    if loop_of(tensor.op.flow) is None:
        _check_not_shared(run, tensor)
        _recompute(run, {tensor: value}, dry_run)
        return
    place = run.locate(tensor)
    if place is None or tensor.op is not run.last_op:
        raise StepgateError(
            f"{tensor.name} is inside a loop, where only the op that has just run can be "
            f"changed. Stop at it first: `until {tensor.op.name}`."
        )
    if not dry_run:
        place[0][place[1]] = value


def _dependents(run: PlanRun, tensors: Iterable[Tensor], count: int) -> Iterator[Operation]:
    """Yield those of the run's first `count` ops that would compute something else."""
    affected = set(tensors)
    for step in run.plan.steps[:count]:
        if not affected.isdisjoint(step.op.data_inputs):
            yield step.op
            if not step.op.op_def.stateful:
                affected.update(step.op.outputs)


def _check_not_shared(run: PlanRun, tensor: Tensor) -> None:
    for op in _dependents(run, [tensor], run.reached):
        if op.op_def.collective or op.is_update:
            raise StepgateError(
                f"{tensor.name} has already gone into {op.name}, which cannot run again. "
                f"Stop earlier (`until {tensor.op.name}`), or `skip` this step."
            )


def _check_not_in_running_loop(run: PlanRun, tensors: Iterable[Tensor]) -> None:
    """A loop has taken its inputs, so only its gradient would see their new values."""
    if run.last_op is None or loop_of(run.last_op.flow) is None:
        return
    loop = run.plan.steps[run.reached].op
    if loop in _dependents(run, tensors, run.reached + 1):
        raise StepgateError(
            "That value has gone into the loop that is running, which cannot begin again. "
            f"Go on to its end (`until {loop.name}`), and set it there."
        )


def _recompute(run: PlanRun, overrides: dict[Tensor, Any], dry_run: bool) -> None:
    _check_not_in_running_loop(run, overrides)
    replay = PlanReplay(run, overrides)
    if replay.error is not None:
        raise StepgateError(
            f"With that value {replay.error.op.name} fails: {replay.error.message} "
            "Nothing was changed."
        )
    if not dry_run:
        run.values[RUN_SLOT + 1 :] = replay.values[RUN_SLOT + 1 :]
        run.overrides = replay.overrides
        run.turns.update(replay.turns)
        run.careful = True  # What the plan has folded into constants may rest on the old value.
