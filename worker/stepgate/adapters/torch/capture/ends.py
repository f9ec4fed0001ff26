"""Mark the ends of a trace, which only its caller knows: inputs, what was received, and results."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from stepgate.adapters.torch.capture.call_sites import tensor_arguments
from stepgate.adapters.torch.capture.recorder import dense
from stepgate.adapters.torch.capture.records import Kernel, Value
from stepgate.adapters.torch.capture.trace import Trace
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.sites import Stack
from stepgate.adapters.torch.tensors import tensors_in
from stepgate_common.frame import Attribute, Node, Role


def name_inputs(
    trace: Trace, args: Args, kwargs: Kwargs, names: Sequence[str], model: nn.Module | None
) -> list[tuple[Value, Tensor]]:
    """Name the tensors that the script hands to a call, and return those that are new."""
    if model is not None:
        trace.count_call(model)
    found = trace.guarded(_name_inputs, trace, args, kwargs, names, model is not None) or []
    trace.tell()
    return found


def _name_inputs(
    trace: Trace, args: Args, kwargs: Kwargs, names: Sequence[str], of_model: bool
) -> Any:
    records, tensors, fed = trace.records, tensor_arguments((args, kwargs)), []
    if of_model:
        records.model_called()
    keys = {id(t): key for key, value in kwargs.items() for t in tensors_in(value) if of_model}
    named = dict(zip(map(id, tensors), names, strict=False)) | keys
    trains = of_model or any(tensor.requires_grad for tensor in tensors)
    for tensor in tensors_in((args, kwargs)):
        name = named.get(id(tensor), "")
        if records.is_variable(tensor) or (plain := dense(tensor)) is None:
            continue
        if not records.is_known(plain):
            fed.append((records.feed(tensor, name or "input"), plain))
        elif name and trains and tensor.grad_fn is None:
            value = records.memory.find(plain)
            if value is None or not (value.from_outside or value.name.startswith(name)):
                _alias(trace, tensor, name, "Name", ())
    return fed


def _alias(trace: Trace, tensor: Tensor, name: str, kind: str, stack: Stack) -> Node:
    op = trace.records.begin(Role.FORWARD, [tensor])
    trace.records.read_arguments(op, None)
    trace.finish(op, node := Node(name, kind, stack=stack), [tensor])
    return node


def add_loss(trace: Trace, root: Tensor, stack: Stack) -> None:
    """Add the tensor that a backward pass starts from."""
    if node := trace.guarded(_alias, trace, root, "loss", "Loss", stack):
        trace.losses += [output.name for output in node.outputs]
        trace.records.untold[-1] = node, ()
        trace.tell()


def note_outputs(trace: Trace, result: Any) -> None:
    def note() -> None:
        plain = (each for tensor in tensors_in(result) if (each := dense(tensor)) is not None)
        trace.outputs = [value for each in plain if (value := trace.records.memory.find(each))]

    trace.guarded(note)


def add_received(
    trace: Trace, kind: str, sender: str, share: Sequence[Tensor] | None, got: Tensor
) -> None:
    """Add a collective of which only the result is at hand. None is a share that is not."""

    def note() -> None:
        if (plain := dense(got)) is None or trace.records.memory.find(plain) is not None:
            return
        op = trace.records.begin(Role.FORWARD, share)
        trace.records.read_arguments(op, None)
        value = trace.records.memory.describe(plain, op.number)
        reads = list(op.given)
        if share is None:
            reads.append(trace.records.memory.describe(plain, -1, value.summary))
            reads[-1].doubt = "it was overwritten by the result"
        trace.records.memory.write(plain, value)
        settings = {Attribute.SENDER.value: sender} if sender else None
        op.kernels.append(Kernel(kind, reads, [value], False, settings, is_collective=True))
        node = trace.node_for(op, kind, kind)
        node.stack = trace.outer_stack
        trace.finish(op, node, [got])

    trace.guarded(note)
