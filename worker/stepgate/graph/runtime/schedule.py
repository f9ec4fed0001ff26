"""Which ops a set of fetches and feeds needs, and in what order.

Updates, and all that depends on them, come last. The rest keeps creation order, so collectives
come in one order on every rank, whatever each rank fetches.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from stepgate.graph.control.control_flow import WHILE
from stepgate.graph.framework.flow import dependencies, loop_of, needed_ops
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.variables.state_ops import VARIABLE


@dataclass
class Schedule:
    """The top-level ops of one kind of run."""

    fetches: Sequence[Tensor | Operation]
    feeds: Sequence[Tensor]
    early: Sequence[Operation]
    late: Sequence[Operation] = ()
    training: Sequence[Operation] = ()
    """The updates that make the run a step."""
    optional: Collection[Operation] = ()
    """Ops that only an observer wants. Their failure is not the run's."""
    losses: Sequence[Tensor] = ()
    sentinels: Sequence[Tensor] = field(default_factory=list)
    """The gradients that are ready before the first update."""


def _trains(op: Operation) -> bool:
    if not op.is_update:
        return False
    if op.op_def is WHILE:
        return any(map(_trains, op.attrs["loop"].ops))
    return op.op_def.update or op.graph.variables[op.inputs[0].op].trainable


def _gradient_of(update: Operation) -> Tensor | None:
    """Return the gradient that an update applies; for a hand-written one, what it writes."""
    if update.op_def.update or update.op_def is WHILE:
        index = update.op_def.gradient_input
        return None if index is None else update.inputs[index]
    return update.inputs[-1]


def _in_order(ops: Collection[Operation]) -> list[Operation]:
    """Sort by creation, but read a variable after its initializer: others may start from it."""

    def rank(op: Operation) -> float:
        variable = op.graph.variables.get(op)
        if variable is not None and variable.initializer in ops:
            return variable.initializer.id + 0.5
        return op.id

    return sorted(ops, key=rank)


def _loss_ops(loss: Tensor, present: set[Operation], fed: Collection[Tensor]) -> list[Operation]:
    """Return the ops that would add the loss to a run, if that can have no other effect."""
    if loss in fed or loss.op in present or loss.op.flow is not None:
        return []
    extra = [op for op in needed_ops([loss.op], fed=fed) if op not in present]
    harmless = all(
        op.op_def is VARIABLE or (op.op_def.foldable and not op.op_def.stateful) for op in extra
    )
    return extra if harmless else []


def schedule(
    fetches: Sequence[Tensor | Operation], feeds: Sequence[Tensor], watched: bool
) -> Schedule:
    """Order the ops of a run. If `watched`, a step also computes its loss, fetched or not."""
    fed = set(feeds)
    targets = [f.op if isinstance(f, Tensor) else f for f in fetches if f not in fed]
    for op in targets:
        if loop_of(op.flow) is not None:
            raise ValueError(
                f"Operation '{op.name}' is inside a while loop, so it is not fetchable. "
                "Return it from the loop's body as a loop variable."
            )
    for tensor in feeds:
        if tensor.op.flow is not None:
            raise ValueError(f"Tensor {tensor.name} may not be fed: it is inside a branch or loop.")
    # A placeholder that is fed has nothing left to do, even as a control input.
    ops = [
        op
        for op in needed_ops(targets, fed=fed)
        if op.type != "Placeholder" or op.outputs[0] not in fed
    ]
    updates = [op for op in ops if op.is_update]
    training = [op for op in updates if _trains(op)]
    losses = dict.fromkeys(op.graph.objectives[op] for op in ops if op in op.graph.objectives)
    present, optional = set(ops), set()
    for loss in losses if watched and training else ():
        optional.update(_loss_ops(loss, present, fed))
        present |= optional
    early: list[Operation] = []
    late: dict[Operation, None] = {}
    for op in _in_order(present):
        if op.is_update or (late and any(need in late for need in dependencies(op, fed))):
            late[op] = None
        else:
            early.append(op)
    result = Schedule(fetches, feeds, early, list(late), training, optional)
    if watched:
        ready = fed.union(tensor for op in early for tensor in op.outputs)
        # A later objective is built on the earlier ones, as a loss is on a gradient penalty.
        result.losses = [loss for loss in reversed(losses) if loss in ready]
        gradients = dict.fromkeys(map(_gradient_of, updates))
        result.sentinels = [g for g in gradients if g is not None and g in ready]
    return result
