"""Write down ops and values as a trace meets them, and give each the name that people type.

An op's name is its module's path, its function and its occurrence, with its phase in front unless
that is forward. So it is the same in every step, micro-batch and rank.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.graph import output_of
from stepgate.adapters.torch.capture.memory import Memory
from stepgate.adapters.torch.capture.records import Kernel, Op, Result, Value
from stepgate.adapters.torch.capture.summaries import Summary, bad_along
from stepgate.adapters.torch.capture.values import Values
from stepgate.adapters.torch.distributed.shards import Weight, shard_of
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.sites import Stack, script_names
from stepgate.adapters.torch.tensors import dtype_name, has_values, inner, storage_of, tensors_in
from stepgate.adapters.unique_names import UniqueNames
from stepgate_common.frame import Attribute, Node, Output, Role

if TYPE_CHECKING:
    from stepgate.adapters.torch.tracing.ops import OpWriter

MAX_LOCATED = 64
_UNRECORDED = "it was computed out of sight"
HANDED_ON = "it came from an earlier backward pass"
_FROM_THE_SCRIPT = "it is no input of the step, and may have changed since the step read it"
_SAVED = "it was made out of sight, and saved for the backward pass"


def dense(tensor: Tensor) -> Tensor | None:
    """Return the plain tensor that holds a tensor's elements on this rank, if it has any."""
    plain = next(iter(inner(tensor)), None)
    if plain is None or not has_values(plain) or plain.is_quantized or plain.is_mkldnn:
        return None
    if plain.layout is torch.strided and not plain.is_nested:
        return plain.detach() if plain.requires_grad else plain
    return _internals.sparse_values(plain.detach())


def variable_node(variable: Weight, names: ModelNames) -> Node:
    tensor, part = variable.tensor, variable.value()
    facts = {"requires_grad": str(tensor.requires_grad), "device": str(tensor.device)}
    shape = None if tensor.is_nested else tuple(tensor.shape)
    if part is not None and part.shard is not None:
        facts[Attribute.PLACEMENT], shape = part.shard.placement, tuple(part.shard.shape)
    if names.was_left_empty(variable):
        facts[Attribute.UNINITIALISED] = "to_empty()"
    if names.was_rewritten(variable):
        facts[Attribute.REWRITTEN] = "by the script"
    output = Output(variable.name, dtype_name((part.values if part else tensor).dtype), shape)
    kind = "Buffer" if variable.is_buffer else "Parameter"
    return Node(variable.name, kind, Role.VARIABLE, outputs=[output], attributes=facts)


class OpRecorder:
    """Its methods run where no mode can see them."""

    def __init__(self, names: ModelNames, values: Values, *, replayed: bool) -> None:
        modules = names.modules()
        self.ops: list[Op] = []
        self.variables = {each.name: each for each in names.variables(modules)}
        self.paths = {id(module): path for path, module in modules}
        self.gradients: dict[str, list[Value]] = defaultdict(list)
        """What the backward pass gave each weight on this rank, before any reduction."""
        self.untold: list[tuple[Node, Sequence[Tensor]]] = []
        self.named: dict[str, Value] = {}
        self.memory = Memory()
        self.values = values
        self.preparing = True
        self.replayed = replayed
        self.is_sharded = any(each.is_gathered for each in self.variables.values())
        self._names = names
        self._by_id = {id(each.tensor): each for each in self.variables.values()}
        self._by_owner: dict[int, list[Weight]] = defaultdict(list)
        for each in self.variables.values():
            self._by_owner[id(each.owner and each.owner())].append(each)
        self._read: dict[str, Value] = {}
        self._hooks: dict[int, tuple[Tensor, Any]] = {}
        self._node_names = UniqueNames([*self.variables, "update"])
        self._in_call = Counter[str]()
        self._feeds = self._ops_begun = 0
        self._to_locate = MAX_LOCATED
        self.on_gradient: Callable[[str, Tensor], None] = lambda name, gradient: None
        self.writer: OpWriter | None = None

    def write_to(self, writer: "OpWriter | None") -> None:
        """Under `stepgate trace`, sketches take the place of summaries."""
        self.writer, self.memory.summarises = writer, False

    def close(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()
        self.memory.clear()
        self.on_gradient = lambda name, gradient: None

    def begin(self, role: Role, arguments: Any = (), frame: Any = None) -> Op:
        self._ops_begun += 1
        return Op(self._ops_begun, role, arguments, frame)

    def model_called(self) -> None:
        self._in_call.clear()

    # Reading.

    def read_arguments(self, op: Op, module: nn.Module | None) -> None:
        """Look at what an op was given, once it is known to compute something."""
        if op.arguments:
            arguments, op.arguments = op.arguments, ()
            found = (self.argument(tensor, op, module) for tensor in tensors_in(arguments))
            op.given += [value for value in found if value is not None]

    def argument(self, tensor: Tensor, op: Op, module: nn.Module | None) -> Value | None:
        if (plain := dense(tensor)) is None:
            return None
        value, variable = self.memory.find(plain), self._by_id.get(id(tensor))
        if self.is_sharded and (value is None or value.variable is not None):
            variable = self._gathered(tensor, module, search=value is None) or variable
        if variable is not None and variable.is_gathered and value is not None:
            variable = value.variable or variable
        if variable is not None:
            self._hook(tensor, variable.name)
            return value or self._variable(variable, plain)
        if value is not None or self.is_known(plain):
            return self.read(plain, op)
        if op.role is Role.BACKWARD:
            return self._unnamed(plain, op)
        path = self.paths.get(id(module), "")
        (name,) = script_names([tensor], op.frame)
        name = f"{path}/{name or 'tensor'}" if path else name or "input"
        value = self.feed(tensor, name)
        if value is not None and self.replayed and not value.doubt:
            value.doubt = _FROM_THE_SCRIPT
        return value

    def is_known(self, plain: Tensor) -> bool:
        """Two tensors from outside may be columns of one, and neither comes from the other."""
        made = (not each.from_outside for each in self.memory.overlapping(plain))
        return self.memory.find(plain) is not None or any(made)

    def is_variable(self, tensor: Tensor) -> bool:
        return id(tensor) in self._by_id or isinstance(tensor, nn.Parameter)

    def read(self, plain: Tensor, op: Op) -> Value:
        if (value := self.memory.find(plain)) is not None and not value.is_empty:
            return value
        if not (parts := self.memory.overlapping(plain)):
            return self._unnamed(plain, op)
        value = self.memory.describe(plain, op.number)
        value.parts = [part for part in parts if not part.is_empty]
        if len(value.parts) < len(parts):  # What nothing was seen to write may be anything.
            op.kernels.append(Kernel("empty", value.parts, [value]))
        else:
            self.memory.note(plain, value)
        return value

    def _unnamed(self, plain: Tensor, op: Op) -> Value:
        value = self.memory.describe(plain, op.number)
        value.from_outside, value.doubt = True, _SAVED
        self.memory.note(plain, value, is_source=True)
        return value

    def _gathered(self, tensor: Tensor, module: nn.Module | None, search: bool) -> Weight | None:
        """Find the variable of which this is the gathered copy: most likely the module's own."""
        near = self._by_owner.get(id(module), ())
        found = next((each for each in near if each.in_use() is tensor), None)
        if found is None and search and (tensor.requires_grad or self.is_variable(tensor)):
            found = next(
                (each for each in self.variables.values() if each.in_use() is tensor), None
            )
        return found

    def _variable(self, variable: Weight, plain: Tensor) -> Value:
        if (value := self._read.get(variable.name)) is None:
            op = self.begin(Role.VARIABLE)
            value = self._read[variable.name] = self.memory.describe(plain, op.number)
            value.name, value.variable, value.from_outside = variable.name, variable, True
            op.node = variable_node(variable, self._names)
            self.ops.append(op)
            self.untold.append((op.node, ()))
            self.preparing &= variable.is_buffer
            if self.values.keeps_all:
                self.values.offer(value, plain)
        else:  # It has been gathered again, into other memory.
            value = replace(value, span=self.memory.describe(plain, 0, value.summary).span)
        self.memory.note(plain, value, is_source=True)
        return value

    def variables_read(self) -> list[Value]:
        return list(self._read.values())

    def _hook(self, tensor: Tensor, name: str) -> None:
        if tensor.requires_grad and id(tensor) not in self._hooks:
            hook = torch.utils.hooks.unserializable_hook(lambda grad: self.on_gradient(name, grad))
            hidden = _internals.hidden_from_compiler(hook)
            self._hooks[id(tensor)] = tensor, tensor.register_hook(hidden)

    def hook_variables(self, prefix: str) -> list[str]:
        """Return the variables under a path, which compiled code may read unseen."""
        found = [each for each in self.variables.values() if each.name.startswith(prefix)]
        for each in found:
            if isinstance(tensor := each.in_use(), Tensor):
                self._hook(tensor, each.name)
        self.preparing &= not found
        return [each.name for each in found]

    def replace(self, name: str, plain: Tensor) -> None:
        """Note that a console has given an op's result other values."""
        value = self.named[name]
        value.summary.parts = self.memory.describe(plain, value.op).summary.parts
        self.memory.note(plain, value)
        self.values.offer(value, plain)

    # Naming.

    def feed(self, tensor: Tensor, name: str, stack: Stack = ()) -> Value | None:
        """Add a tensor that no recorded op made."""
        if (plain := dense(tensor)) is None:
            return None
        is_gradient = storage_of(plain) in self._names.gradients
        computed = is_gradient or tensor.grad_fn is not None
        op = self.begin(Role.FORWARD if computed else Role.INPUT)
        value = self.memory.describe(plain, op.number)
        value.from_outside = True
        self.memory.note(plain, value, is_source=True)
        node = Node(name, "Unrecorded code" if computed else "Input", op.role, stack=stack)
        self.name(op, node, [(tensor, plain, value, None)])
        if computed:
            value.doubt = HANDED_ON if is_gradient else _UNRECORDED
        else:
            node.repeats = "input" + f"_{self._feeds}" * bool(self._feeds)
            self._feeds += 1
        return value

    def finish(self, op: Op, node: Node, made: Sequence[Tensor]) -> None:
        """Name an op and its results."""
        results = []
        for tensor in made:
            if (plain := dense(tensor)) is not None:
                results.append((tensor, *self._result(plain, op)))
        self.name(op, node, results)
        for _, plain, named, _ in results:
            for value in self.memory.overlapping(plain) if op.kernels else ():
                if value.op == op.number and not value.name:
                    value.shown_in = value.shown_in or named.name
            if not named.is_empty:
                self.memory.note(plain, named)
        op.frame, op.filled = None, []

    def _result(self, plain: Tensor, op: Op) -> tuple[Tensor, Value, Value | None]:
        """Return a result's elements, a value to name them by, and the value that they had."""
        source = self.memory.find(plain)
        if source is None or source.is_empty:
            parts = self.memory.overlapping(plain)
            written = [part for part in parts if not part.is_empty]
            if op.is_opaque and len(written) < len(parts):  # By a kernel that we cannot see.
                parts = []
            if not parts:
                named = self.memory.describe(plain, op.number)
                self.memory.write(plain, named)
                return plain, named, None
            if len(written) < len(parts):
                # Only what has been written is summarised: the rest may hold anything.
                source = next((part for part in reversed(written) if part.op == op.number), None)
                named = self.memory.describe(
                    plain, op.number, source.summary if source else Summary()
                )
                named.is_empty = True
                return plain, named, source
            source = self.read(plain, op)
        return plain, self.memory.describe(plain, op.number, source.summary), source

    def name(self, op: Op, node: Node, results: Sequence[Result]) -> None:
        base, again = node.name, self._in_call[node.name]
        node.name = self._node_names.unique(base)
        self._in_call[base] += 1
        if (first := base + f"_{again}" * bool(again)) != node.name:
            node.repeats = node.repeats or first
        node.outputs = []
        for place, (tensor, plain, value, source) in enumerate(results):
            value.name = node.name + f":{place}" * (len(results) > 1)
            if (shard := shard_of(tensor)) is not None:
                value.shard = shard
                node.attributes = {**node.attributes, Attribute.PLACEMENT: shard.placement}
            node.outputs.append(output_of(value.name, value))
            self.named[value.name] = value
            op.results.append((value, source))
            if value.summary.parts is not None:
                self.values.offer(value, plain)
                self._locate(value, plain)
        op.node = node
        self.ops.append(op)
        self.untold.append((node, [tensor for tensor, _, _, _ in results]))
        if self.writer is not None:
            self.writer.named(self, op, node, results)

    def _locate(self, value: Value, plain: Tensor) -> None:
        """Note which rows of the first bad results are bad."""
        if self._to_locate and (self.replayed or plain.is_cpu) and value.summary.is_bad:
            self._to_locate -= not value.summary.may_be_mask
            value.bad_along = bad_along(plain, nan=value.summary.has_nan)
