"""Write a session's training run to a trace, op by op."""

from contextlib import suppress

import numpy as np

from stepgate.adapters.graph.frame import GraphFrame
from stepgate.adapters.graph.history import RunKind
from stepgate.agent.trace_writer import TraceWriter
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Role
from stepgate_common.traces.sketch import sketch_array
from stepgate_protos.v1 import trace_pb2 as pb


class RunWriter:
    """A name scope stands for a module, and a constant number for a setting of the op it feeds."""

    def __init__(self, writer: TraceWriter, frame: GraphFrame, kind: RunKind) -> None:
        self._writer, self._frame, self._kind = writer, frame, kind
        self._numbers: dict[str, int] = {}
        self._updates: dict[str, tuple[Operation, int | None, dict[str, str]]] = {}
        weights = set(frame.weight_names())
        forward = (op for op in kind.ops if frame.node(op).role is Role.FORWARD)
        read = {tensor.name for op in forward if not op.op_def.refs for tensor in op.inputs}
        for name in frame.state_names():
            role = pb.TENSOR_ROLE_BUFFER if name in read else pb.TENSOR_ROLE_STATE
            role = pb.TENSOR_ROLE_WEIGHT if name in weights else role
            self._numbers[name] = writer.add(role, name, self._sketch(name))

    def _sketch(self, name: str) -> pb.Sketch | None:
        with suppress(NoValueError):
            return sketch_array(self._frame.read(name))
        return None

    def op(self, op: Operation) -> None:
        node, writer = self._frame.node(op), self._writer
        if node.role is Role.VARIABLE or _is_number(op) or writer.is_full:
            return
        if node.role is Role.UPDATE:
            return self._update(op)
        roles = {Role.INPUT: pb.TENSOR_ROLE_INPUT, Role.BACKWARD: pb.TENSOR_ROLE_BACKWARD}
        inputs = [self._numbers.get(tensor.name) for tensor in op.inputs]
        origin = op.forward.outputs[:1] if op.forward is not None else ()
        numbers = (t.op for t in op.inputs if _is_number(t.op))
        settings = {f"input {n}": str(each.attrs["value"]) for n, each in enumerate(numbers)}
        for place, tensor in enumerate(op.outputs):
            sketch = self._sketch(tensor.name)
            self._numbers[tensor.name] = writer.add(
                roles.get(node.role, pb.TENSOR_ROLE_FORWARD),
                tensor.name,
                sketch,
                inputs=inputs,
                stack=node.stack,
                settings=settings,
                module=(op.forward or op).name.rpartition("/")[0],
                op=op.type,
                output=place,
                forward=next((self._numbers.get(each.name) for each in origin), None),
                random=op.type.startswith(("Random", "TruncatedNormal", "Multinomial")),
            )
            if tensor.name == self._kind.info.loss and sketch is not None and not sketch.shape:
                made = [self._numbers[tensor.name]]
                writer.add(
                    pb.TENSOR_ROLE_LOSS, "loss", sketch, inputs=made, stack=node.stack, op="Loss"
                )

    def _update(self, op: Operation) -> None:
        if not op.inputs or (gradient := self._kind.gradients.get(op.inputs[0].name)) is None:
            return
        name, stack = op.inputs[0].name, self._frame.node(op).stack
        dense = not op.type.startswith("Sparse")
        number = self._writer.add(
            pb.TENSOR_ROLE_GRADIENT,
            name,
            self._sketch(gradient.name) if dense else None,
            inputs=[self._numbers.get(gradient.name)],
            stack=stack,
            op="gradients",
        )
        rest = [t for t in op.inputs[op.op_def.refs :] if t is not gradient]
        values = ((_short_name(t), self._frame.run.value(t)) for t in rest)
        settings = {key: str(value) for key, value in values if _is_float_scalar(value)}
        self._updates[name] = op, number, {"optimizer": op.type, **settings}

    def finish(self) -> None:
        """The update has been made."""
        for name, (op, gradient, settings) in self._updates.items():
            self._writer.add(
                pb.TENSOR_ROLE_UPDATED,
                name,
                self._sketch(name),
                inputs=[gradient],
                stack=self._frame.node(op).stack,
                settings=settings,
                op=op.type,
            )


def _is_float_scalar(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.ndim and value.dtype.kind == "f"


def _is_number(op: Operation) -> bool:
    return op.type == "Const" and _is_float_scalar(op.attrs.get("value"))


def _short_name(tensor: Tensor) -> str:
    return tensor.op.name.rpartition("/")[2]
