"""A recording: each op of a run with its values, made as the run happens or as it is replayed."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from stepgate.adapters.torch.focus import focus
from stepgate.adapters.torch.modes import (
    Args,
    Kwargs,
    Mode,
    caller,
    hide_frames,
    name_of,
    relay,
    site_of,
    stack_of,
    written,
)
from stepgate.adapters.torch.names import Names
from stepgate.adapters.torch.tensors import dtype_name, is_finite, storage_of, tensors_in
from stepgate_protos.frame import Location, Node, Output, Role

MAX_OPS = 200_000
MAX_KEPT_BYTES = 2**30
"""Past this, only values with a NaN or an Inf are kept, up to as much again."""

_STACK_FRAMES = 200
_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_NOT_OPS = frozenset({"grad", "_grad", "_base", "requires_grad", "requires_grad_", "deepcopy"})
_MASK_MAKERS = frozenset({"tensor", "as_tensor", "new_tensor"})
Stack = tuple[Location, ...]


def is_opaque(module: nn.Module) -> bool:
    """Whether looking inside a module is impossible, or would change what it computes."""
    if isinstance(module, _FAST_PATHS):
        return not module.training
    compiled = module._compiled_call_impl is not None or "_orig_mod" in module._modules
    return compiled or is_sharded(module) or isinstance(module, torch.jit.ScriptModule)


def is_sharded(module: nn.Module) -> bool:
    kinds = (kind.__name__ for kind in type(module).__mro__)
    return any(name in ("FSDPModule", "FullyShardedDataParallel") for name in kinds)


def output_of(name: str, tensor: Tensor) -> Output:
    shape = None if tensor.is_nested else tuple(int(length) for length in tensor.shape)
    return Output(name, dtype_name(tensor.dtype), shape)


def variable_node(name: str, tensor: Tensor) -> Node:
    kind = "Parameter" if isinstance(tensor, nn.Parameter) or tensor.requires_grad else "Buffer"
    facts = {"requires_grad": str(tensor.requires_grad), "device": str(tensor.device)}
    return Node(name, kind, Role.VARIABLE, outputs=[output_of(name, tensor)], attributes=facts)


class Recording(Mode):
    """While it is on, every torch function becomes a node, and so does its backward op."""

    def __init__(self, names: Names, report: Callable[[Node], None] | None = None) -> None:
        """`report` hears of each op as it runs. With it, a fault of ours goes to `on_fault`."""
        super().__init__()
        self.nodes: list[Node] = []
        self.values: dict[str, Tensor] = {}
        self.current: dict[str, Tensor] = {}
        """The running job's own tensors from the op being reported, which may be replaced."""
        self.variables = names.weights(buffers=True)
        self.losses: list[str] = []
        self.model_outputs: list[str] = []
        self.notes: list[str] = []
        self.lap: Callable[[str | None], None] | None = None
        """Hears each op's name as it ends, and None when its values have been copied."""
        self.scope: list[str] = []
        self.outer_stack: Stack = ()
        """In a replay, the lines that made the taped call."""
        self.stack_limit: FrameType | None = None
        """In a replay, the frame above which the real stack means nothing."""
        self.on_fault: Callable[[Exception], None] | None = None
        self.closed = False
        self.gradient_parts: dict[int, list[str]] = defaultdict(list)
        self._report = report
        self._paths = {id(module): path for path, module in names.modules()}
        self._variable_names = {id(tensor): name for name, tensor in self.variables.items()}
        self._tensors: dict[int, tuple[Callable[[], Any], str]] = {}
        self._place: dict[str, int] = {}
        self._writes: dict[int, list[str]] = defaultdict(list)
        self._counts = Counter(self.variables.keys())
        self._incoming: dict[Any, list[str]] = defaultdict(list)
        self._bytes = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, frame = kwargs or {}, caller()
        try:
            result = relay(frame)(func, args, kwargs)
        except BaseException as error:
            hide_frames(error, 2)
            raise
        self.guarded(self.op, func, args, kwargs, result, frame)
        return result

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some of our own work, unseen by any mode. In a live run it must not raise."""
        if self.closed:
            return None
        try:
            with torch._C.DisableTorchFunction():
                return action(*args)
        except Exception as error:
            if self.on_fault is None:
                raise
            self.closed = True
            self.on_fault(error)
            return None

    def path_of(self, module: nn.Module) -> str:
        """Return the scope for a module's ops. One outside the model takes its caller's."""
        return self._paths.get(id(module), self.scope[-1] if self.scope else "")

    def op(self, func: Any, args: Args, kwargs: Kwargs, result: Any, frame: Any) -> None:
        """Add a call that has returned: a function, or a module that is not looked into."""
        target, kind = written(func, args, kwargs), name_of(func)
        made = list(tensors_in(result if result is not None else target))
        if not made or (kind in _NOT_OPS and func is not torch.autograd.grad):
            return
        read = list(tensors_in((args, kwargs)))
        if target is None and all(any(each is other for other in read) for each in made):
            return  # Such as dropout in evaluation, or a cast to the same type.
        if len(self.nodes) >= MAX_OPS:
            self.closed = True
            self.notes.append(f"Only the first {MAX_OPS:,} ops are shown.")
            return
        if isinstance(func, nn.Module):
            read += func.parameters()
        stack = self.stack_at(frame)
        inputs = [name for tensor in read for name in self._read(tensor, stack)]
        if kind in ("rdiv", "rtruediv"):
            inputs.reverse()
        scope = self.scope[-1] if self.scope else ""
        node = Node(f"{scope}/{kind}" if scope else kind, kind, inputs=inputs, stack=stack)
        node.fills = _spells_infinity((*args, *kwargs.values()), kind in _MASK_MAKERS)
        if not inputs and node.fills:
            node.role = Role.CONSTANT
        self.add(node, made)
        for tensor, output in zip(made, node.outputs, strict=True):
            self._name(tensor, output.name)
            if target is not None:
                self._writes[storage_of(tensor)].append(output.name)
        self._follow_backward(node, made, read)
        self.tell(node, made)

    def source(
        self, tensor: Tensor, name: str, kind: str, role: Role, stack: Stack, inputs: Sequence[str]
    ) -> str:
        """Add a tensor that no recorded op made."""
        node = Node(name, kind, role, inputs, stack=stack)
        self.add(node, [tensor], copy=self._report is not None and tensor.numel() < 2**22)
        self._name(tensor, node.name)
        self.tell(node, [tensor])
        return node.name

    def knows(self, tensor: Tensor) -> bool:
        known = self._tensors.get(id(tensor))
        return (known is not None and known[0]() is tensor) or id(tensor) in self._variable_names

    def names_of(self, tensors: Sequence[Tensor]) -> list[str]:
        return [self._read(tensor, ())[0] for tensor in tensors if self.knows(tensor)]

    def name_inputs(self, args: Args, kwargs: Kwargs) -> None:
        """Name a model's arguments before its ops read them."""
        for name, value in [*(("input", arg) for arg in args), *kwargs.items()]:
            for tensor in tensors_in(value):
                if not self.knows(tensor):
                    self._outsider(tensor, name, self.outer_stack)

    def loss(self, tensor: Tensor, stack: Stack) -> None:
        """Add the tensor that a backward pass starts from."""
        node = Node("loss", "Loss", inputs=self._read(tensor, stack), stack=stack)
        self.add(node, [tensor])
        self.losses.append(node.name)
        self.tell(node, [])

    def gradient(self, name: str, weight: Tensor, value: Tensor) -> Node:
        """Add a weight's whole gradient."""
        node = Node(f"{name}.grad", "Gradient", Role.BACKWARD, self.gradient_parts[id(weight)])
        self.add(node, [value])
        return node

    def gradients(self, weights: Sequence[Tensor]) -> None:
        """Report the gradients that an update is about to apply."""
        for weight in weights:
            if weight.grad is not None and (name := self._variable_names.get(id(weight))):
                node = Node(f"{name}.grad", "Gradient", Role.BACKWARD)
                node.outputs = [output_of(node.name, weight.grad)]
                self.tell(node, [weight.grad])

    def add(self, node: Node, made: Sequence[Tensor], copy: bool = True) -> None:
        """Give a node a name of its own, and keep its values."""
        base = node.name
        while self._counts[node.name]:
            node.name = f"{base}_{self._counts[base]}"
            self._counts[base] += 1
        self._counts[node.name] += 1
        names = [f"{node.name}:{n}" if len(made) > 1 else node.name for n in range(len(made))]
        node.outputs = [output_of(name, tensor) for name, tensor in zip(names, made, strict=True)]
        self.nodes.append(node)
        timed = self.lap if copy else None
        if timed:
            timed(node.name)
        for name, tensor in zip(names, made, strict=True):
            self._place[name] = len(self.nodes)
            size = tensor.numel() * tensor.element_size() if copy else 0
            room = MAX_KEPT_BYTES - self._bytes - size
            if not copy or room >= 0 or (room >= -MAX_KEPT_BYTES and not is_finite(tensor)):
                self._bytes += size
                self.values[name] = tensor.detach().clone() if copy else tensor.detach()
        if timed:
            timed(None)

    def tell(self, node: Node, made: Sequence[Tensor]) -> list[Tensor]:
        """Report an op, and return its tensors, which a console may have replaced."""
        if self._report is None:
            return list(made)
        self.current = {output.name: t for output, t in zip(node.outputs, made, strict=False)}
        try:
            self._report(node)
            return list(self.current.values())
        finally:
            self.current = {}

    def stack_at(self, frame: FrameType | None) -> Stack:
        depth, above = 0, frame
        while above is not None and above is not self.stack_limit and depth < _STACK_FRAMES:
            depth, above = depth + 1, above.f_back
        return stack_of(site_of(frame, depth)) + self.outer_stack

    def _name(self, tensor: Tensor, name: str) -> None:
        if id(tensor) not in self._variable_names:
            self._tensors[id(tensor)] = ref(tensor), name

    def _read(self, tensor: Tensor, stack: Stack) -> list[str]:
        """Return a tensor's name, and those of later writes to it through another view."""
        if (name := self._variable_names.get(id(tensor))) is not None:
            if name not in self._place:
                self.nodes.append(node := variable_node(name, tensor))
                self._place[name] = len(self.nodes)
                self.tell(node, [])
            return [name]
        if not self.knows(tensor):
            return [self._outsider(tensor, "" if self.scope else "input", stack)]
        name = self._tensors[id(tensor)][1]
        writes = self._writes.get(storage_of(tensor) or -1, ())
        return [name, *(each for each in writes if self._place[each] > self._place[name])]

    def _outsider(self, tensor: Tensor, name: str, stack: Stack) -> str:
        scope = f"{self.scope[-1]}/" if self.scope and self.scope[-1] else ""
        if tensor.grad_fn is not None:
            earlier = [output.name for node in self.nodes[-1:] for output in node.outputs]
            return self.unrecorded(tensor, stack, earlier)
        return self.source(tensor, name or f"{scope}tensor", "Input", Role.INPUT, (), ())

    def unrecorded(self, tensor: Tensor, stack: Stack, inputs: Sequence[str]) -> str:
        """Add a tensor that was computed out of sight, presumably from `inputs`."""
        kind = "Unrecorded code"
        return self.source(tensor, "unrecorded", kind, Role.FORWARD, stack, inputs)

    def _follow_backward(self, node: Node, made: list[Tensor], read: list[Tensor]) -> None:
        """Hook the autograd nodes that one op added. Those of earlier ops are already marked."""
        pending = [tensor.grad_fn for tensor in made]
        known = [*node.inputs, *(output.name for output in node.outputs)]
        mark = self._place
        while pending:
            function = pending.pop()
            if function is None or hasattr(function, "variable"):
                continue
            if function.metadata.get("stepgate") is mark:
                continue
            function.metadata["stepgate"] = mark
            saved = self._saved(function, [*read, *made], known)
            edges = [_edge(after) for after, _ in function.next_functions]
            hook = partial(_after_backward, ref(self), node, function.name(), saved, edges)
            function.register_hook(partial(hook, _edge(function)))
            pending += [after for after, _ in function.next_functions]

    def _saved(self, function: Any, seen: list[Tensor], known: list[str]) -> list[str]:
        """Return the names of the forward tensors that a backward op will read."""
        names: list[str] = []
        for attribute in _saved_attributes(function):
            held = getattr(function, attribute)
            for saved in held if isinstance(held, tuple) else (held,):
                # `data` unpacks nothing, so activation checkpoints are not made to recompute.
                value = saved.data if saved is not None else None
                if value is None or (isinstance(value, Tensor) and not value.is_floating_point()):
                    continue
                storage = storage_of(value) if isinstance(value, Tensor) else -1
                same = [t for t in seen if storage_of(t) == storage and self.knows(t)]
                if not same and isinstance(value, Tensor) and not value.dim():
                    continue  # A Python number, wrapped.
                names += self._read(same[-1], ())[:1] if same else known
        return list(dict.fromkeys(names))

    def backward_op(
        self, forward: Node, kind: str, saved: list[str], edges: list[Any], key: Any, made: Args
    ) -> Args | None:
        places = [n for n, value in enumerate(made) if value is not None and edges[n] is not None]
        if not places or len(self.nodes) >= MAX_OPS:
            return None
        inputs = [*self._incoming.pop(key, ()), *saved]
        kind = kind.rpartition("::")[2]
        node = Node(f"backward/{forward.name}", kind, Role.BACKWARD, inputs, stack=forward.stack)
        self.add(node, [made[n] for n in places])
        for n, output in zip(places, node.outputs, strict=True):
            to = self.gradient_parts if isinstance(edges[n], int) else self._incoming
            to[edges[n]].append(output.name)
        told = dict(zip(places, self.tell(node, [made[n] for n in places]), strict=True))
        if all(told[n] is made[n] for n in places):
            return None
        return tuple(told.get(n, value) for n, value in enumerate(made))


def _edge(function: Any) -> Any:
    """Identify where a gradient goes, without keeping a graph alive: a weight's id, or a key."""
    if function is None:
        return None
    if hasattr(function, "variable"):
        return id(function.variable)
    return function.name(), function._sequence_nr()


def _after_backward(
    weak: Any, node: Node, kind: str, saved: Any, edges: Any, key: Any, made: Args, given: Args
) -> Any:
    recording = weak()
    if recording is None:
        return None
    return recording.guarded(recording.backward_op, node, kind, saved, edges, key, made)


_attributes: dict[type, list[str]] = {}


def _saved_attributes(function: Any) -> list[str]:
    kind = type(function)
    if kind not in _attributes:
        _attributes[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    return _attributes[kind]


def _spells_infinity(values: Sequence[Any], look_inside: bool) -> bool:
    return any(
        (isinstance(value, float) and math.isinf(value))
        or (look_inside and isinstance(value, list | tuple) and _spells_infinity(value, True))
        for value in values
    )


def call_module(
    recording: Recording, call: Any, module: nn.Module, args: Args, kwargs: Kwargs
) -> Any:
    """Call a module inside a recorded call: under its own scope, or as one op."""
    recording.scope.append(recording.path_of(module))
    try:
        if is_opaque(module):
            return call_function(recording, call, module, args, kwargs)
        return call(module, *args, **kwargs)
    finally:
        recording.scope.pop()


def call_function(recording: Recording, call: Any, target: Any, args: Args, kwargs: Kwargs) -> Any:
    """Apply a custom autograd function, or call a module that is not looked into, as one op."""
    if recording.on_fault is None and name_of(target) == "CheckpointFunction":
        return args[0](*args[2:])  # Its backward pass would add to the real gradients.
    was_on, focus.recording = recording.off(), None
    try:
        result = call(target, *args, **kwargs)
        recording.guarded(recording.op, target, args, kwargs, result, sys._getframe(1))
        return result
    finally:
        focus.recording = recording
        if was_on:
            recording.on()
