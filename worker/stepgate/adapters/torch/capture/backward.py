"""Hooks on autograd's nodes, which tell a trace where each backward op begins and ends."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import ref

from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.recorder import dense
from stepgate.adapters.torch.capture.records import INHERITED, Op
from stepgate.adapters.torch.modes import Args
from stepgate.adapters.torch.tensors import tensors_in
from stepgate_common.frame import Node, Role

if TYPE_CHECKING:
    from stepgate.adapters.torch.capture.trace import Trace

RECOMPUTED = "recomputed/"


def follow_op(trace: "Trace", node: Node, made: Sequence[Tensor], first: int) -> None:
    """Hook the autograd nodes that one op added."""
    pending, seen, weak = [tensor.grad_fn for tensor in made], set(), ref(trace)
    while pending:
        function = pending.pop()
        if function is None or hasattr(function, "variable") or function in seen:
            continue
        if _internals.sequence_number(function) >= first:
            seen.add(function)
            function.register_prehook(partial(weakly, weak, _before_backward, node))
            function.register_hook(partial(weakly, weak, _after_backward, node, function.name()))
            pending += [after for after, _ in function.next_functions]


def follow_checkpoint(trace: "Trace", result: Any) -> None:
    """Have what a reentrant checkpoint computes again keep the path that it had."""
    function = next((t.grad_fn for t in tensors_in(result) if t.grad_fn is not None), None)
    if function is not None and trace.current_module is not None:
        function.register_prehook(partial(weakly, ref(trace), _enter_module, trace.current_module))
        function.register_hook(partial(weakly, ref(trace), _leave_module))


def _enter_module(trace: "Trace", module: nn.Module, given: Args) -> None:
    trace.here.modules.append(module)


def _leave_module(trace: "Trace", made: Args, given: Args) -> None:
    del trace.here.modules[-1:]


def _before_backward(trace: "Trace", forward: Node, given: Args) -> None:
    op = trace.records.begin(Role.BACKWARD, given)
    op.forward = forward
    trace.here.open.append(op)
    trace.here.backward_stack = forward.stack
    if forward.type == "Compiled code":
        op.is_opaque, op.links = True, list(forward.inputs)
        trace.guarded(trace.read_arguments)
        trace.off()  # Autograd puts the modes back for its next node.


def _after_backward(
    trace: "Trace", forward: Node, kind: str, made: Args, given: Args
) -> Args | None:
    stack = trace.here.open
    if not stack or (op := stack.pop()) is None:
        return None
    if not (tensors := [each for each in made if each is not None]):
        return None
    trace.guarded(_end_backward, trace, op, forward, kind.rpartition("::")[2], tensors)
    before, after = trace.tell()
    replaced = {id(old): new for old, new in zip(before, after, strict=False) if old is not new}
    return tuple(replaced.get(id(each), each) for each in made) if replaced else None


def _end_backward(trace: "Trace", op: Op, forward: Node, kind: str, made: list[Tensor]) -> None:
    trace.records.read_arguments(op, None)
    node = trace.node_for(op, f"backward/{forward.name.removeprefix(RECOMPUTED)}", kind)
    node.stack, node.fills = forward.stack, False
    node.repeats = f"backward/{forward.repeats}" * bool(forward.repeats)
    own = {key: text for key, text in node.attributes.items() if key not in INHERITED}
    node.attributes = own | {k: text for k, text in forward.attributes.items() if k in INHERITED}
    trace.finish(op, node, made)


def note_gradient(trace: "Trace", name: str, gradient: Tensor | None) -> None:
    def note() -> None:
        if gradient is not None and (plain := dense(gradient)) is not None:
            op = trace.records.begin(Role.BACKWARD)
            trace.records.gradients[name].append(trace.records.read(plain, op))

    trace.guarded(note)


@_internals.hidden_from_compiler
def weakly(weak: Any, action: Callable[..., Any], *args: Any) -> Any:
    """Act on a trace from a hook, which may outlive it in a graph that the script keeps."""
    trace = weak()
    return None if trace is None or trace.closed else action(trace, *args)
