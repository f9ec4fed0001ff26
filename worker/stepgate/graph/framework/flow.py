"""Which branches and loops lie around an op, and what it needs to have run.

A branch's ops stay in their graph's ordinary order, and each runs only if the branch's pivot is
true. A loop's ops form a body that its `While` op runs once per turn.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from stepgate.graph.framework.graph import Branch, Flow, Operation, Tensor, WhileLoop


def loop_of(flow: Flow | None) -> WhileLoop | None:
    """Return the innermost loop at or around `flow`."""
    return None if flow is None else flow.loop


def outermost(op: Operation) -> Operation:
    """Return the top-level op that runs `op`: itself, or the While around it."""
    while (loop := loop_of(op.flow)) is not None and loop.op is not None:
        op = loop.op
    return op


def outward(flow: Flow | None) -> Iterator[Flow]:
    """Yield `flow` and each one around it."""
    while flow is not None:
        yield flow
        flow = flow.parent


def encloses(outer: Flow | None, inner: Flow | None) -> bool:
    """Tell whether `inner` is `outer` or lies within it."""
    return outer is None or outer in outward(inner)


def visible(tensor: Tensor, flow: Flow | None) -> Tensor:
    """Return what stands for `tensor` in an op that is built in `flow`."""
    home = loop_of(tensor.op.flow)
    if home is None:
        return tensor
    for around in outward(flow):
        if around is home:
            return tensor
        if isinstance(around, WhileLoop) and around.forward is home and around.recall is not None:
            return around.recall(tensor)
    raise ValueError(
        f"Cannot use '{tensor.name}' here because it is in a while loop. "
        "Return it from the loop's body as a loop variable."
    )


def dependencies(op: Operation, fed: Container[Tensor] = ()) -> list[Operation]:
    """Return the ops that must run before `op`."""
    needs = [tensor.op for tensor in op.data_inputs if tensor not in fed] + op.control_inputs
    if isinstance(op.flow, Branch):
        needs.append(op.flow.pivot.op)
    return needs


def needed_ops(
    targets: Iterable[Operation], loop: WhileLoop | None = None, fed: Container[Tensor] = ()
) -> list[Operation]:
    """Return what the targets need within `loop`, themselves included, in creation order."""
    found: set[Operation] = set()
    pending = list(targets)
    while pending:
        op = pending.pop()
        if op not in found and loop_of(op.flow) is loop:
            found.add(op)
            pending += dependencies(op, fed)
    return sorted(found, key=lambda op: op.id)
