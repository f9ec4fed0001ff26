"""Save a step as the kernels that it ran and the tensors that they began from, and run it again.

So a saved step needs neither the script nor pickle. Random draws are saved as they came out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.bundle import Bundle, write_bundle
from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.kernels import schema_of, tensors_at
from stepgate.adapters.torch.capture.records import Value
from stepgate.adapters.torch.capture.sandbox import Sandbox
from stepgate.adapters.torch.capture.shown import Shown
from stepgate.adapters.torch.capture.values import Values
from stepgate.adapters.torch.distributed.peers import Peers, ReplayStopped
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.tensors import from_numpy, storage_of, tensors_in, to_numpy
from stepgate.agent.usercode import raise_stack
from stepgate_common.errors import NoValueError, StepgateError, UnsupportedError
from stepgate_common.frame import Array, Frame, Location, Node, Output, Role, RunInfo

MAX_SAVED_BYTES = 2**31
MAX_TENSOR_BYTES = 2**35
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_REFUSED = frozenset({"from_file", "save", "_print"})


class _KernelSaver(Sandbox):
    """Writes down each kernel. A tensor is a place in a buffer, so views need no kernel."""

    def __init__(self) -> None:
        super().__init__(Peers(lambda: None))
        self.calls: list[dict[str, Any]] = []
        self.arrays: list[Array] = []
        self.refusal = ""
        self._buffers: dict[int, int] = {}
        self._given: dict[Any, int] = {}
        self._alive: list[Tensor] = []  # Or an address could come to mean another tensor.
        self._bytes = 0

    def run_collective(self, *call: Any) -> Any:
        raise ReplayStopped("it needs other ranks")

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if (schema := schema_of(func)) is None:
            raise ReplayStopped(f"it uses {func.__name__}")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = self.encode(args), {key: self.encode(value) for key, value in kwargs.items()}
        inputs = list(tensors_in((args, kwargs)))
        before = torch.get_rng_state()
        result = func(*args, **kwargs)
        made, changed = list(tensors_in(result)), tensors_at(schema.writes, args, kwargs)
        known = {_memory_of(tensor) for tensor in inputs}
        for tensor in made:
            if _memory_of(tensor) not in known:
                self._buffers.setdefault(_memory_of(tensor), len(self._buffers))
        drew = torch.Tag.nondeterministic_seeded in func.tags and (
            kwargs.get("generator") is not None
            or not all(tensor.is_cpu for tensor in made)
            or not torch.equal(before, torch.get_rng_state())
        )
        if drew or func.namespace != "aten":
            for tensor in {id(each): each for each in (*made, *changed)}.values():
                self._call("copy_.default", [self.encode(tensor), {"array": self._store(tensor)}])
        elif made or changed:
            fresh = [None if _memory_of(each) in known else self.encode(each) for each in made]
            self._call(func.__name__, *given, fresh)
        return result

    def _call(self, op: str, args: Any, kwargs: Any = None, made: Any = ()) -> None:
        self.calls.append({"op": op, "args": args, "kwargs": kwargs or {}, "made": made})

    def encode(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, _CONSTANTS):
            return {"constant": str(value).removeprefix("torch.")}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, torch.device):
            return "cpu"
        return value if isinstance(value, int | float | str) else None

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_conj():
            self.refusal = "it uses sparse, nested or conjugated tensors"
            return None
        self._alive.append(tensor)
        place = [list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]
        if (buffer := self._buffers.get(_memory_of(tensor))) is not None:
            return {"buffer": buffer, "dtype": self.encode(tensor.dtype), "place": place}
        key = _memory_of(tensor), tensor.dtype, str(place)
        if key not in self._given:
            self._given[key] = self._store(tensor)
        return {"array": self._given[key], "stride": place[1], "dtype": self.encode(tensor.dtype)}

    def _store(self, tensor: Tensor) -> int:
        self._bytes += tensor.numel() * tensor.element_size()
        if self._bytes > MAX_SAVED_BYTES:
            self.refusal = f"its inputs and weights take over {MAX_SAVED_BYTES >> 30} GiB"
            raise UnsupportedError(self.refusal)
        self.arrays.append(to_numpy(tensor).copy())
        return len(self.arrays) - 1


class _Copies(Values):
    """Has the file copy each value as it is made, since a later kernel may overwrite it."""

    keeps_all = True

    def __init__(self, kernels: _KernelSaver) -> None:
        super().__init__()
        self.places: dict[Value, Any] = {}
        self._kernels = kernels

    def offer(self, value: Value, tensor: Tensor) -> None:
        if not value.from_outside:
            tensor = self._kernels.run(torch.ops.aten.clone.default, (tensor,), {})
        self.places[value] = self._kernels.encode(tensor)


def save(replay: Callable[[Sandbox, Values], Shown], step: int) -> bytes:
    """Return the file for the micro-batch that `replay` runs."""
    kernels = _KernelSaver()
    copies = _Copies(kernels)
    shown = replay(kernels, copies)
    graph = shown.graph()
    if problem := (kernels.refusal or shown.obstacle or " ".join(shown.trace.notes)):
        raise UnsupportedError(f"This step cannot be saved: {problem}. Use `pt NAME -w FILE`.")
    if not (nodes := graph.nodes) and shown.error is None:
        raise UnsupportedError("Nothing has run yet. Save at a later stop, as after `step`.")
    named = {value.name: value for value in shown.trace.records.variables_read()} | graph.values
    error = None
    lines = [at for node in nodes for at in node.stack]
    if shown.error is not None:
        stack = raise_stack(shown.error) + shown.trace.outer_stack
        error = {"text": f"{shown.error!r:.1000}", "stack": stack}
        lines += stack
    content = {
        "calls": kernels.calls,
        "nodes": [[n.name, n.type, n.role, n.inputs, n.outputs, n.stack, n.fills] for n in nodes],
        "attributes": {node.name: node.attributes for node in nodes if node.attributes},
        "values": {name: copies.places[v] for name, v in named.items() if v in copies.places},
        "losses": shown.trace.losses,
        "error": error,
    }
    return write_bundle("torch", step, content, kernels.arrays, lines)


class SavedFrame(Frame):
    """A saved step, computed again on the CPU."""

    replayed = True

    def __init__(self, bundle: Bundle) -> None:
        content = self._content = bundle.content
        self.info = RunInfo(content["losses"], training=True, loss="".join(content["losses"][-1:]))
        self.error: Exception | None = None
        self.failed_node: Node | None = None
        if saved := content["error"]:
            self.error = RuntimeError(f"(as saved) {saved['text']}")
            self.failed_node = Node("call", "call", stack=_stack(saved["stack"]))
        self._arrays = bundle.arrays
        self._given: dict[int, Tensor] = {}
        self._buffers: dict[int, Any] = {}
        for call in content["calls"]:
            try:
                self._run(call)
            except RuntimeError as error:
                reason = f"{error!s:.200}".partition("\n")[0]
                raise StepgateError(f"The saved op {call['op']} failed here: {reason}") from None

    def nodes(self) -> Sequence[Node]:
        return [
            Node(
                name,
                kind,
                Role(role),
                inputs,
                [Output(n, dtype, shape and tuple(shape)) for n, dtype, shape in outputs],
                stack=_stack(stack),
                attributes=dict(self._content.get("attributes", {}).get(name, {})),
                fills=fills,
            )
            for name, kind, role, inputs, outputs, stack, fills in self._content["nodes"]
        ]

    def read(self, tensor: str) -> Array:
        if tensor not in self._content["values"]:
            raise NoValueError("not saved")
        try:
            return to_numpy(self._decode(self._content["values"][tensor]))
        except RuntimeError as error:
            raise ValueError(error) from None

    def _run(self, call: dict[str, Any]) -> None:
        name, overload = call["op"].split(".")
        if name in _REFUSED:
            raise ValueError(f"it asks for {name}, which no step needs")
        kernel = getattr(getattr(torch.ops.aten, name), overload)
        if not isinstance(kernel, _internals.Kernel):
            raise ValueError(f"{call['op']} is not a kernel")
        kwargs = {key: self._decode(value) for key, value in call["kwargs"].items()}
        result = kernel(*self._decode(call["args"]), **kwargs)
        for saved, tensor in zip(call["made"], tensors_in(result), strict=False):
            if saved is not None:
                self._decode(saved).copy_(tensor)

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "complex" in value:
            return complex(*value["complex"])
        if "constant" in value:
            if not isinstance(constant := vars(torch)[value["constant"]], _CONSTANTS):
                raise ValueError(f"{value['constant']} is not a type")
            return constant
        if "array" in value:
            if value["array"] not in self._given:
                self._given[value["array"]] = self._load(value)
            return self._given[value["array"]]
        shape, stride, offset = value["place"]
        _check_size(shape, stride, offset)
        buffer = self._buffers.setdefault(value["buffer"], torch.UntypedStorage())
        return torch.empty(0, dtype=self._decode(value["dtype"])).set_(
            buffer, offset, shape, stride
        )

    def _load(self, value: dict[str, Any]) -> Tensor:
        """Kernels round differently for different layouts, so a tensor gets its own back."""
        array, stride = self._arrays[value["array"]], value.get("stride")
        tensor = from_numpy(array, self._decode(value.get("dtype", {"constant": array.dtype.name})))
        if stride is None or 0 in stride:
            return tensor
        _check_size(array.shape, stride, 0)
        return torch.empty_strided(array.shape, stride, dtype=tensor.dtype).copy_(tensor)


def _memory_of(tensor: Tensor) -> int:
    return id(storage_of(tensor))


def _check_size(shape: Sequence[int], stride: Sequence[int], offset: int) -> None:
    span = offset + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
    if span * 4 > MAX_TENSOR_BYTES:
        raise ValueError(f"a tensor takes over {MAX_TENSOR_BYTES >> 30} GiB")


def _stack(saved: Any) -> tuple[Location, ...]:
    return tuple(Location(str(file), int(line), str(function)) for file, line, function in saved)


def load(bundle: Bundle) -> SavedFrame:
    """Return a frame that has computed the saved step again."""
    return SavedFrame(bundle)
