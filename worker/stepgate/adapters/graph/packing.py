"""A run's ops and values as JSON and arrays, and back."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.building import OP_DEFS, fold
from stepgate.graph.framework.flow import outward
from stepgate.graph.framework.graph import Branch, Flow, Graph, Operation, Tensor, WhileLoop
from stepgate.graph.framework.stacks import Site
from stepgate.graph.ops.basic import same
from stepgate.graph.ops.windows import Window
from stepgate_common.errors import UnsupportedError
from stepgate_common.frame import Array

_LOOP_FIELDS = ("arguments", "results", "condition", "captures", "kept", "op", "forward", "turn")


def _closure(roots: Iterable[Operation]) -> list[Operation]:
    """Return the ops and all that they refer to, in creation order."""
    found: set[Operation] = set()
    pending = list(roots)
    while pending:
        op = pending.pop()
        if op in found:
            continue
        found.add(op)
        tensors = list(op.inputs)
        pending += [*op.control_inputs, *filter(None, [op.forward])]
        if isinstance(op.flow, Branch):
            tensors.append(op.flow.pivot)
        elif isinstance(op.flow, WhileLoop) and op.flow.op is not None:
            pending.append(op.flow.op)
        if isinstance(loop := op.attrs.get("loop"), WhileLoop):
            pending += loop.ops
        pending += [tensor.op for tensor in tensors]
    return sorted(found, key=lambda op: op.id)


class Packer:
    """Turns values into JSON, setting arrays aside."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._array_ids: dict[int, int] = {}
        self._flows: dict[Flow, int] = {}

    def value(self, value: Any) -> Any:
        match value:
            case np.ndarray():
                if self._array_ids.setdefault(id(value), len(self.arrays)) == len(self.arrays):
                    self.arrays.append(value)
                return {"array": self._array_ids[id(value)]}
            case np.generic():
                return {"scalar": self.value(np.asarray(value))}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.value(item) for item in value]
            case tuple():
                return {"tuple": self.value(list(value))}
            case dict():
                return {"dict": self.value([list(item) for item in value.items()])}
            case bytes():
                return {"bytes": value.hex()}
            case slice():
                return {"slice": self.value([value.start, value.stop, value.step])}
            case DType():
                return {"dtype": value.name}
            case TensorShape():
                return {"shape": value.sizes}
            case Window():
                return {"window": self.value(vars(value))}
            case Tensor():
                return {"tensor": value.name}
            case Operation():
                return {"op": value.name}
            case Flow():
                return {"flow": self._flows[value]}
        if value is Ellipsis:
            return {"ellipsis": None}
        raise UnsupportedError(f"This run cannot be saved: it holds a {type(value).__name__}.")

    def graph(self, roots: Iterable[Operation]) -> dict[str, Any]:
        ops = _closure(roots)
        for op in ops:
            for flow in reversed(list(outward(op.flow))):
                self._flows.setdefault(flow, len(self._flows))
        stacks: dict[tuple[Site, ...], int] = {}
        packed = [self._op(op, stacks.setdefault(op.stack, len(stacks))) for op in ops]
        return {"ops": packed, "flows": list(map(self._flow, self._flows)), "stacks": list(stacks)}

    def _op(self, op: Operation, stack: int) -> dict[str, Any]:
        return {
            "name": op.name,
            "type": op.type,
            "inputs": [tensor.name for tensor in op.inputs],
            "controls": [other.name for other in op.control_inputs],
            "outputs": [[tensor.dtype.name, tensor.shape.sizes] for tensor in op.outputs],
            "sequence": op.returns_sequence,
            # A stateful op is never run again, and its attributes may be live objects.
            "attrs": self.value({} if op.op_def.stateful else op.attrs),
            "flow": self.value(op.flow),
            "forward": self.value(op.forward),
            "update": op.is_update,
            "stack": stack,
        }

    def _flow(self, flow: Flow) -> dict[str, Any]:
        names = ("pivot",) if isinstance(flow, Branch) else _LOOP_FIELDS
        fields = {name: self.value(getattr(flow, name)) for name in names}
        return {"parent": self.value(flow.parent), **fields}


class Unpacker:
    """Rebuilds what a Packer packed, in a graph of its own."""

    def __init__(self, packed: dict[str, Any], arrays: Sequence[Array]) -> None:
        self.graph = Graph()
        self._arrays = arrays
        self._flows: list[Any] = []
        for fields in packed["flows"]:
            parent: Any = self.value(fields["parent"])
            self._flows.append(Branch(parent, parent) if "pivot" in fields else WhileLoop(parent))
        stacks = [tuple(Site(*site) for site in stack) for stack in packed["stacks"]]
        for fields in packed["ops"]:
            self._op(fields, stacks[fields["stack"]])
        for flow, fields in zip(self._flows, packed["flows"], strict=True):
            for name in ("pivot",) if isinstance(flow, Branch) else _LOOP_FIELDS:
                setattr(flow, name, self.value(fields[name]))

    def value(self, packed: Any) -> Any:
        if isinstance(packed, list):
            return [self.value(item) for item in packed]
        if not isinstance(packed, dict):
            return packed
        ((kind, body),) = packed.items()
        readers: dict[str, Any] = {
            "array": self._arrays.__getitem__,
            "scalar": lambda body: self.value(body)[()],
            "tuple": lambda body: tuple(self.value(body)),
            "dict": lambda body: dict(self.value(body)),
            "bytes": bytes.fromhex,
            "slice": lambda body: slice(*self.value(body)),
            "dtype": as_dtype,
            "shape": TensorShape,
            "window": lambda body: Window(**self.value(body)),
            "tensor": self.graph.get_tensor_by_name,
            "op": self.graph.get_operation_by_name,
            "flow": self._flows.__getitem__,
            "ellipsis": lambda body: Ellipsis,
        }
        return readers[kind](body)

    def _op(self, fields: dict[str, Any], stack: tuple[Site, ...]) -> None:
        if fields["type"] not in OP_DEFS:
            raise UnsupportedError(
                f"The step uses the op type {fields['type']!r}, which this Stepgate lacks. "
                "Replay it with the version that saved it."
            )
        op_def = OP_DEFS[fields["type"]]
        if op_def.stateful and op_def.bind is not None:
            op_def = replace(op_def, bind=None, kernel=same)
        inputs = tuple(map(self.graph.get_tensor_by_name, fields["inputs"]))
        op = Operation(self.graph, op_def, fields["name"], inputs, self.value(fields["attrs"]))
        op.outputs = [
            Tensor(op, index, as_dtype(dtype), TensorShape(sizes))
            for index, (dtype, sizes) in enumerate(fields["outputs"])
        ]
        op.control_inputs = list(map(self.graph.get_operation_by_name, fields["controls"]))
        op.flow, op.forward = self.value(fields["flow"]), self.value(fields["forward"])
        op.returns_sequence, op.is_update, op.stack = fields["sequence"], fields["update"], stack
        fold(op)
        self.graph.register(op)
