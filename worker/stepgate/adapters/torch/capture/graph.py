"""Turn a trace's records into the nodes that people read.

An op's kernels stay hidden in it, unless a NaN or an Inf was born among them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from stepgate.adapters.torch.capture.records import INHERITED, Kernel, Op, Value
from stepgate.adapters.torch.tensors import dtype_name
from stepgate.adapters.unique_names import UniqueNames
from stepgate_common.frame import Attribute, Node, Output, Role

_REWRITTEN = "the step has written to it since"


def output_of(name: str, value: Value) -> Output:
    shape = value.shape if value.shard is None else tuple(value.shard.shape)
    return Output(name, dtype_name(value.dtype), shape)


class OpGraph:
    """The nodes of a trace so far. Making it reads the summaries, and so waits for the device."""

    def __init__(
        self, ops: Sequence[Op], is_bad_now: Callable[[str], bool], replayed: bool
    ) -> None:
        self.nodes: list[Node] = []
        self.values: dict[str, Value] = {}
        self.unseen: dict[str, str] = {}
        """Tensors that stand for what the trace did not see, each with the reason."""
        self._is_bad_now = is_bad_now
        self._replayed = replayed
        self._names: dict[Value, str] = {}
        self._inputs: dict[int, Sequence[str]] = {}
        self._op = -1
        self._suspect = False
        for op in ops:
            self._add(op)
        self._op, self._suspect = -1, False

    def names_of(self, values: Iterable[Value]) -> list[str]:
        """Return the tensors through which these came."""
        return list(dict.fromkeys(name for value in values for name in self._link(value)))

    def is_bad(self, name: str) -> bool:
        return name in self.values and self.values[name].summary.is_bad

    def _add(self, op: Op) -> None:
        assert op.node is not None
        node, results = replace(op.node), [named for named, _ in op.results]
        made = [*results, *(value for kernel in op.kernels for value in kernel.made)]
        self._op, self._suspect = op.number, any(value.summary.is_bad for value in made)
        sources = [source for _, source in op.results if source is not None]
        reads = [*(value for kernel in op.kernels for value in kernel.reads), *sources]
        inputs = self.names_of([*reads, *op.given * op.is_opaque] if op.kernels else op.given)
        if op.kernels:
            order = {value.name: place for place, value in enumerate(op.given)}
            if len(op.kernels) > 1:
                inputs.sort(key=lambda name: order.get(name, len(order)))
        node.inputs = self._inputs[op.number] = [*inputs, *op.links]
        handed = any(self.is_bad(name) or name in self.unseen for name in inputs)
        spoils = self._suspect and not node.fills and not handed
        if op.prepares and spoils and node.role is Role.FORWARD and self._shows_bad(results):
            node.role = Role.INPUT
        elif self._suspect and self._is_born_inside(op):
            self._add_kernels(op, node)
            node.inputs = self.names_of(sources) or node.inputs
        self.nodes.append(node)
        self.values.update((value.name, value) for value in results)

    def _shows_bad(self, values: list[Value]) -> bool:
        return any(value.summary.is_bad for value in values)

    def _is_born_inside(self, op: Op) -> bool:
        origins = [kernel for kernel in op.kernels if _is_origin(kernel)]
        if op.role is Role.BACKWARD:  # People know a backward op only as a whole.
            origins = [k for k in origins if k.is_collective or k.kind == "empty"]
        if len(op.kernels) > 1:
            return bool(origins)
        return any(v.summary.is_bad and not v.shown_in for kernel in origins for v in kernel.made)

    def _add_kernels(self, op: Op, whole: Node) -> None:
        names = UniqueNames()
        for kernel in op.kernels:
            node = Node(f"{whole.name}/{names.unique(kernel.kind)}", kernel.kind, op.role)
            node.inputs, node.fills = self.names_of(kernel.reads), kernel.fills
            node.stack = whole.stack if op.role is Role.BACKWARD else kernel.stack or whole.stack
            shared = {key: text for key, text in whole.attributes.items() if key in INHERITED}
            node.attributes = {**(kernel.settings or {}), **shared, Attribute.PART_OF: whole.name}
            if kernel.is_collective:
                phase = "backward" if op.role is Role.BACKWARD else "forward"
                node.role, node.attributes = (
                    Role.COLLECTIVE,
                    {**node.attributes, Attribute.PHASE: phase},
                )
            node.outputs = []
            for place, value in enumerate(kernel.made):
                name = self._names[value] = node.name + f":{place}" * (len(kernel.made) > 1)
                self.values[name] = value
                node.outputs.append(output_of(name, value))
            self.nodes.append(node)

    def _link(self, value: Value) -> list[str]:
        if value in self._names:
            return [self._names[value]]
        if value.doubt and value.summary.is_bad and not value.summary.may_be_mask:
            return self._unseen(value, value.doubt)
        if value.variable is not None:
            return self._variable(value)
        if value.name:
            return [value.name]
        if value.parts is not None:
            names = self.names_of(value.parts)
        elif value.op == self._op:
            return []
        elif value.shown_in:
            names = [value.shown_in]
        else:  # It was made inside an op, and saved for the backward pass.
            names = [name for name in self._inputs.get(value.op, ()) if self.is_bad(name)]
        known_clean = value.summary.parts is not None and not value.summary.is_bad
        return [name for name in names if not (known_clean and self.is_bad(name))]

    def _variable(self, value: Value) -> list[str]:
        """A variable's node shows it as it is now, which may not be as the op read it."""
        assert value.variable is not None
        name = value.name
        if not value.summary.is_bad:
            return [] if self._suspect and self._is_bad_now(name) else [name]
        if value.variable.is_gathered:
            node = Node(f"{name}/gathered", "all_gather", Role.COLLECTIVE, [name])
            node.attributes = {Attribute.PHASE: "forward"}
        elif value.overwritten and self._replayed and not value.summary.may_be_mask:
            return self._unseen(value, _REWRITTEN)
        elif self._is_bad_now(name):
            return [name]
        else:
            node = Node(f"{name}/as_read", "Buffer", Role.INPUT)
        self.values[node.name] = value
        return self._stand_in(node, value)

    def _unseen(self, value: Value, reason: str) -> list[str]:
        name = f"{value.name}/before" if value.name else f"unseen_{len(self.unseen)}"
        self.unseen[name] = reason
        return self._stand_in(Node(name, "Unseen"), value)

    def _stand_in(self, node: Node, value: Value) -> list[str]:
        node.outputs = [output_of(node.name, value)]
        self.nodes.append(node)
        self._names[value] = node.name
        return [node.name]


def _is_origin(kernel: Kernel) -> bool:
    made, reads = [v.summary for v in kernel.made], [v.summary for v in kernel.reads]
    if any(each.has_nan for each in made):
        return not any(each.has_nan for each in reads)
    bad = any(each.is_bad for each in made) and not any(each.is_bad for each in reads)
    return bad and not kernel.fills
