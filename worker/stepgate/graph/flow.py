"""The places where an op can live besides the top level: a branch or a loop body.

A branch's ops stay in their graph's ordinary order, and each runs only if the branch's pivot is
true. A loop's ops form a body that its `While` op runs once per turn.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepgate.graph.tensor import Operation, Tensor


class Flow:
    """A branch or a loop body, inside `parent` (None is the top level)."""

    def __init__(self, parent: Flow | None) -> None:
        self.parent = parent
        self.loop: Loop | None = loop_of(parent)


class Branch(Flow):
    """One side of a `cond`."""

    def __init__(self, parent: Flow | None, pivot: Tensor) -> None:
        super().__init__(parent)
        self.pivot = pivot
        self.other: Branch = self


class Loop(Flow):
    """The condition and body of a `while_loop`, or the backward pass of one."""

    def __init__(self, parent: Flow | None) -> None:
        super().__init__(parent)
        self.loop = self
        self.ops: list[Operation] = []
        self.arguments: list[Tensor] = []  # The loop variables, as a turn starts.
        self.results: list[Tensor] = []  # The same, as it ends.
        self.condition: Tensor | None = None  # None in a backward pass.
        self.captures: list[Tensor] = []  # What it reads from outside.
        self.kept: dict[Tensor, int] = {}  # What backward passes need from each turn, numbered.
        self.op: Operation | None = None
        # A backward pass walks the turns of `forward`; `recall` fetches a value from the turn.
        self.forward: Loop | None = None
        self.turn: Tensor | None = None
        self.recall: Callable[[Tensor], Tensor] | None = None


def loop_of(flow: Flow | None) -> Loop | None:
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
        if isinstance(around, Loop) and around.forward is home and around.recall is not None:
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
    targets: Iterable[Operation], loop: Loop | None = None, fed: Container[Tensor] = ()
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
