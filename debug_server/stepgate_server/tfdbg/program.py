"""A program: the graph that TensorFlow runs for one set of feeds and fetches, and what it means."""

import re
from collections.abc import Sequence

from stepgate_common.frame import Node, Output, Role, RunInfo
from stepgate_server.tfdbg.code import Code
from stepgate_server.tfdbg.events import Request
from stepgate_server.tfdbg.partitions import Partitions, op_of, tensor_of

_GRADIENT = re.compile(r"(?:^|/)(?:gradients(?:_\d+)?|gradient_tape)/")
_GRADIENT_OF = re.compile(r"(?:^|/)gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")
_OPTIMIZER = re.compile(r"(Resource)?(Sparse)?Apply")
_ASSIGNMENT = re.compile(r"Assign|(Resource)?Scatter(Nd)?(Add|Sub|Update)$")
_NAMED_LOSS = re.compile(r"loss|cost|entropy|xent", re.IGNORECASE)
_UNBOUNDED_TEXT = re.compile(r"Summary|^Encode|^ReadFile$|^Serialize")
_ROLES = {
    **dict.fromkeys(("Placeholder", "_Arg", "IteratorGetNext", "IteratorGetNextSync"), Role.INPUT),
    **dict.fromkeys(("QueueDequeueV2", "QueueDequeueManyV2", "QueueDequeueUpToV2"), Role.INPUT),
    **dict.fromkeys(("VariableV2", "Variable"), Role.VARIABLE),
    **dict.fromkeys(("CollectiveReduce", "CollectiveReduceV2"), Role.COLLECTIVE),
    **dict.fromkeys(("HorovodAllreduce", "NcclAllReduce"), Role.COLLECTIVE),
    # A handle has no value to show. It counts as a variable once the run is seen to read it.
    **dict.fromkeys(("Const", "VarHandleOp"), Role.CONSTANT),
}
_BYTES_PER_OP = 2048


def is_float(output: Output) -> bool:
    return "float" in output.dtype or "complex" in output.dtype


def forward_op(name: str) -> str:
    """Return the op whose gradient this op helps to compute, or "" if none."""
    found = _GRADIENT_OF.search(name)
    return found[1] if found else ""


class StockProgram:
    """With no partitions, a run whose graph is unknown."""

    def __init__(self, request: Request, partitions: Partitions, code: Code) -> None:
        self.nodes = partitions.nodes
        self.watches = partitions.watches
        self.tensor_of = {watch.name: tensor for tensor, watch in self.watches.items()}
        self.size = _BYTES_PER_OP * len(self.nodes)
        self.run_count = 0
        self.fetched = frozenset(map(tensor_of, request.fetches))
        self.read_of: dict[str, Node] = {}
        """The variable behind each tensor that is a plain read of one."""
        self.gradients: set[str] = set()
        """The tensors from which the updates are made."""
        self._assign_roles()
        for node in self.nodes.values():
            node.stack = code.stacks.get(forward_op(node.name)) or code.stacks.get(node.name, ())
        self.outputs = {out.name: out for node in self.nodes.values() for out in node.outputs}
        self.carried = {name for node in self.nodes.values() for name in self.carriers(node)}
        """The tensors that are worth receiving: not handles, which are opaque."""
        training = any(node.role is Role.UPDATE for node in self.nodes.values())
        self.info = RunInfo(
            fetches=[*request.fetches, *request.targets],
            feeds=request.feeds,
            training=training,
            loss=self._guess_loss(code) if training else "",
            partial=not code.stacks,
        )
        watched = (*self.gradients, *self.fetched)
        self.sentinels = {t for t in watched if t in self.carried and is_float(self.outputs[t])}
        """The tensors in which a NaN or an Inf counts as a fault."""

    def carriers(self, node: Node) -> Sequence[str]:
        """Return the tensors to ask for, to learn an op's values."""
        if node.type == "VarHandleOp":
            return self._reads.get(node.name, ())
        return [out.name for out in node.outputs if out.dtype not in ("resource", "variant")]

    def is_safe(self, tensor: str) -> bool:
        """Whether to ask for a tensor that the user did not name.

        TensorFlow fails the run if it is asked for a string too long for one chunk.
        """
        if self.outputs[tensor].dtype != "bytes":
            return True
        return tensor in self.fetched and not _UNBOUNDED_TEXT.search(self.nodes[op_of(tensor)].type)

    def _assign_roles(self) -> None:
        from_gradient: set[str] = set()
        self._reads: dict[str, list[str]] = {}
        for node in self.nodes.values():
            gradients = [name for name in node.inputs if op_of(name) in from_gradient]
            if _OPTIMIZER.match(node.type) or (gradients and _ASSIGNMENT.match(node.type)):
                node.role = Role.UPDATE
                self.gradients.update(gradients)
            elif node.type in _ROLES:
                node.role = _ROLES[node.type]
            elif gradients or _GRADIENT.search(node.name):
                node.role = Role.BACKWARD
            if node.role in (Role.BACKWARD, Role.COLLECTIVE):
                from_gradient.add(node.name)
            if node.type == "ReadVariableOp" and node.inputs and node.outputs:
                self._note_read(node.outputs[0], self.nodes.get(op_of(node.inputs[0])))

    def _note_read(self, read: Output, variable: Node | None) -> None:
        if variable is not None and variable.type == "VarHandleOp":
            variable.role = Role.VARIABLE
            variable.outputs = [Output(f"{variable.name}:0", read.dtype, None)]
            self.read_of[read.name] = variable
            self._reads.setdefault(variable.name, []).append(read.name)

    def _guess_loss(self, code: Code) -> str:
        """The protocol does not name the loss: take the last fetch that looks like one."""
        differentiated = set(map(forward_op, (*self.nodes, *code.stacks)))
        smooth: set[str] = set()  # An accuracy is not: it passes through integers.
        ranks: dict[str, tuple[bool, bool, int]] = {}
        for node in self.nodes.values():
            floats = [output.name for output in node.outputs if is_float(output)]
            if node.name in differentiated or not smooth.isdisjoint(node.inputs):
                smooth.update(floats)
            for name in self.fetched.intersection(floats) if node.role is Role.FORWARD else ():
                named = bool(_NAMED_LOSS.search(name))
                if named or name in smooth:
                    ranks[name] = node.name in differentiated, named, len(ranks)
        return max(ranks, key=ranks.__getitem__, default="")
