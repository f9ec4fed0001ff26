"""Read TensorFlow's partition graphs, and take out what its debugger and runtime put in."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from stepgate_common.frame import Node, Output
from stepgate_server.tfdbg.events import DTYPES, IDENTITY
from stepgate_server.tfdbg.limits import MAX_OPS
from stepgate_server.tfdbg.messages import Message, ProtocolError, parse

MAX_ATTRIBUTE_TEXT = 200
_REFERENCE_DTYPE = 100  # The type of a reference is its value's plus this.
_TENSOR = re.compile(r"(.+):(\d{1,9})", re.DOTALL)
_FEED = re.compile(r"_arg_(.+)_(\d+)_\d+")
_SENDS, _RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")


class Watch(NamedTuple):
    """A tensor that the worker is able to send."""

    name: str
    """NODE:SLOT in the optimized graph, which is how events and replies name it."""
    gated: bool
    """False if it is sent in every run, asked for or not."""


@dataclass
class Partitions:
    """One run's ops, under the names that the user gave them."""

    nodes: dict[str, Node] = field(default_factory=dict)
    """Each comes after its inputs."""
    watches: dict[str, Watch] = field(default_factory=dict)
    """By the name of the tensor."""


def read_partitions(graphs: Sequence[bytes], feeds: Sequence[str]) -> Partitions | None:
    """Return None if there are more ops than the limit."""
    ops = [op for graph in graphs for op in parse("Graph", graph).ops[: 8 * MAX_OPS]]
    own = [op for op in ops if not op.name.startswith(("__dbg_", "__copy_"))]
    if len(own) > MAX_OPS:
        return None
    names = _OriginalNames(ops, feeds)
    nodes = {node.name: node for node in (_node(op, names) for op in own if op.type != "_Retval")}
    _join_devices(nodes.values())
    watches, outputs = {}, dict[str, list[Output]]()
    for op in ops:
        if op.type == IDENTITY and op.name.startswith("__dbg_"):
            attributes = _attributes(op)
            watched = attributes.get("tensor_name", "")
            if not _TENSOR.fullmatch(watched):
                raise ProtocolError("A debug op does not name the tensor that it watches.")
            tensor = names.tensor(watched)
            if op_of(tensor) in nodes and tensor not in watches:
                watches[tensor] = Watch(watched, attributes.get("gated_grpc") == "True")
                output = Output(tensor, attributes.get("T", ""), None)
                outputs.setdefault(op_of(tensor), []).append(output)
    for name, made in outputs.items():
        nodes[name].outputs = sorted(made, key=lambda output: (len(output.name), output.name))
    return Partitions(_in_order(nodes), watches)


def op_of(tensor: str) -> str:
    return tensor.rpartition(":")[0]


def tensor_of(name: str) -> str:
    """Spell out the slot of an op's first tensor."""
    return name if _TENSOR.fullmatch(name) else f"{name}:0"


class _OriginalNames:
    """Sees through the debugger's copies, and gives a fed tensor its name back."""

    def __init__(self, ops: Sequence[Message], feeds: Sequence[str]) -> None:
        self._copied = {
            f"{op.name}:0": tensor_of(op.inputs[0])
            for op in ops
            if op.name.startswith("__copy_") and op.inputs
        }
        taken, fed = {op.name for op in ops}, set(map(tensor_of, feeds))
        self._fed: dict[str, str] = {}
        for op in ops:
            parts = _FEED.fullmatch(op.name) if op.type == "_Arg" else None
            if parts and f"{parts[1]}:{parts[2]}" in fed and parts[1] not in taken:
                self._fed[f"{op.name}:0"] = f"{parts[1]}:{parts[2]}"
                taken.add(parts[1])

    def tensor(self, name: str) -> str:
        name = tensor_of(name)
        name = self._copied.get(name, name)
        return self._fed.get(name, name)

    def op(self, name: str) -> str:
        return op_of(self.tensor(f"{name}:0"))


def _node(op: Message, names: _OriginalNames) -> Node:
    name = names.op(op.name)
    controls = (each[1:] for each in op.inputs if each.startswith("^"))
    return Node(
        name,
        op.type if name == op.name else "Placeholder",
        inputs=[names.tensor(each) for each in op.inputs if not each.startswith("^")],
        control_inputs=[names.op(each) for each in controls if not each.startswith("__dbg_")],
        attributes={"device": op.device, **_attributes(op)},
    )


def _attributes(op: Message) -> dict[str, str]:
    """Return the attributes that are a single word or number."""
    found = {}
    for entry in op.attributes:
        for kind, value in entry.value.ListFields():
            if kind.name == "dtype":
                value = DTYPES.get(value % _REFERENCE_DTYPE, f"type {value}")
            elif kind.name == "text":
                cut = None if entry.key == "tensor_name" else MAX_ATTRIBUTE_TEXT
                value = value[:cut].decode(errors="replace")
            if not entry.key.startswith("_"):
                found[entry.key] = str(value)
    return found


def _join_devices(nodes: Iterable[Node]) -> None:
    """Make what one device receives an input of the op that receives it."""
    listed = list(nodes)
    sent = {n.attributes.get("tensor_name"): n.inputs for n in listed if n.type in _SENDS}
    for node in listed:
        if node.type in _RECEIVES:
            node.inputs = sent.get(node.attributes.get("tensor_name"), ())


def _in_order(nodes: dict[str, Node]) -> dict[str, Node]:
    def before(node: Node) -> list[str]:
        names = (*map(op_of, node.inputs), *node.control_inputs)
        return [n for n in names if n in nodes and not nodes[n].type.endswith("NextIteration")]

    try:
        order = TopologicalSorter({name: before(node) for name, node in nodes.items()})
        return {name: nodes[name] for name in order.static_order()}
    except CycleError:
        raise ProtocolError("The graph has a cycle that is not a loop.") from None
