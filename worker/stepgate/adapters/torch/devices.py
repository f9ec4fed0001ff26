"""Accelerators: their generators, their graph capture, and the one wait for them in each step.

Whatever the monitor wants from a device is queued as a `Reading`. All that is queued comes to the
host in one copy, just before the update.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.tensors import blocks, local, widened

MAX_QUEUED = 16_384
"""Past this many readings, they are fetched though no update has come."""
_JOINED_BELOW, _JOINED = 2**13, 64
_NORMED = (torch.float32, torch.float16, torch.bfloat16)


class Accelerator:
    """The kind of device that this build of PyTorch drives, if any. Asking never starts one."""

    def __init__(self) -> None:
        self.module: Any = None

    def find(self) -> None:
        if torch.__version__ < (2, 7):  # Its `current_accelerator` starts CUDA's driver, or raises.
            device = "cuda" if torch.backends.cuda.is_built() else None
        else:
            device = torch.accelerator.current_accelerator()
        if device is not None:
            self.module = torch.get_device_module(device)

    @property
    def in_use(self) -> bool:
        module = self.module
        return module is not None and bool(getattr(module, "is_initialized", module.is_available)())

    def is_capturing(self) -> bool:
        """While a graph is captured, a wait is an error, and any kernel of ours would join it."""
        test = getattr(self.module, "is_current_stream_capturing", None)
        return test is not None and self.in_use and bool(test())

    def memory(self) -> dict[str, float]:
        """Return what the present device's allocator has given out, and the most, in MiB."""
        stats = getattr(self.module, "memory_stats", None) if self.in_use else None
        found = stats() if stats is not None else {}
        names = {"device_memory": "current", "peak_device_memory": "peak"}
        keys = {name: f"allocated_bytes.all.{key}" for name, key in names.items()}
        return {name: found[key] / 2**20 for name, key in keys.items() if key in found}

    def synchronize(self) -> None:
        if self.in_use:
            self.module.synchronize()


accelerator = Accelerator()


def random_state() -> list[Tensor]:
    """Return the state of the CPU's generator, and then of each device's."""
    state = [torch.default_generator.get_state()]
    if accelerator.module is not None and accelerator.in_use:
        state += map(accelerator.module.get_rng_state, range(accelerator.module.device_count()))
    return state


def set_random_state(state: list[Tensor]) -> None:
    torch.default_generator.set_state(state[0])
    for device, each in enumerate(state[1:]):
        accelerator.module.set_rng_state(each, device)


class Reading:
    """A small tensor on its way to the host. Its maker must not change it afterwards."""

    __slots__ = ("_source", "arrived")

    def __init__(self, tensor: Tensor) -> None:
        self._source: Tensor | None = None if tensor.is_cpu else tensor
        self.arrived: Tensor | None = tensor if tensor.is_cpu else None
        if self.arrived is None:
            readings.add(self)

    def get(self) -> Tensor:
        """Return the value, waiting for it if the step's sync has not brought it."""
        if self.arrived is None:
            readings.fetch()
        if self.arrived is None:
            raise RuntimeError("a value was lost on its way from the device")
        return self.arrived

    def __float__(self) -> float:
        return float(self.get().sum())


Number = float | Reading


class Readings:
    """The queue of readings."""

    def __init__(self) -> None:
        self._queued: list[Reading] = []
        self._sent: tuple[list[Reading], Tensor, Any] | None = None

    def add(self, reading: Reading) -> None:
        self._queued.append(reading)
        if len(self._queued) > MAX_QUEUED:
            self.fetch()

    def fetch(self) -> None:
        """Bring all that is queued to the host. This is the sync."""
        if self._queued:
            queued, self._queued, self._sent = self._queued, [], None
            _unpack(queued, _pack(queued).cpu())

    def poll(self) -> None:
        """Take in what has come since the last poll, and send for the rest. It never waits."""
        if self._sent is not None and self._sent[2].query():
            (sent, packed, _), self._sent = self._sent, None
            _unpack(sent, packed)
            self._queued = [each for each in self._queued if each.arrived is None]
        if self._sent is None and self._queued:
            sent = self._queued[:]
            packed = _pack(sent)
            module = torch.get_device_module(packed.device)
            if packed.device.index == module.current_device():
                self._sent = sent, packed.to("cpu", non_blocking=True), module.Event()
                self._sent[2].record()


readings = Readings()


def _pack(queued: list[Reading]) -> Tensor:
    sources = [each._source for each in queued if each._source is not None]
    device = sources[0].device
    flat = (source.contiguous().view(-1).view(torch.uint8) for source in sources)
    return torch.cat([each.to(device, non_blocking=True) for each in flat])


def _unpack(queued: list[Reading], packed: Tensor) -> None:
    start = 0
    for each in queued:
        if (source := each._source) is not None:
            piece, start = packed[start : start + source.nbytes], start + source.nbytes
            each.arrived, each._source = piece.clone().view(source.dtype).view(source.shape), None


class LaterValue:
    """What `stepgate.log` or `set_rows` was given. Call it for the number, or the list."""

    def __init__(self, values: Tensor) -> None:
        self.size, self._is_number = values.numel(), values.numel() == 1
        self._reading = Reading(values.clone())

    def __call__(self) -> Any:
        with _internals.unobserved():
            values = self._reading.get()
            return values.item() if self._is_number else values.tolist()


def read_later(value: Any) -> LaterValue | None:
    """Queue a tensor of a device for the step's sync; None for anything else."""
    if not isinstance(value, Tensor) or accelerator.is_capturing():
        return None
    with _internals.unobserved():
        values = None if value.is_cpu else local(value)
        return None if values is None else LaterValue(values)


def number(tensor: Tensor) -> Number | None:
    """Return the value of one element, which the script may later overwrite."""
    if tensor.numel() != 1:
        return None
    if type(tensor) is Tensor and tensor.is_cpu and tensor.dtype is torch.float32:
        return float(tensor.item())
    if (values := local(tensor)) is None or values.numel() != 1:
        return None
    return float(widened(values)) if values.is_cpu else Reading(widened(values).clone())


def total(tensors: Iterable[Tensor]) -> Number:
    """Return a number that is finite only if all these are; it may overflow when they all are."""
    flat, others = _split(tensors)
    # BLAS reads a tensor about twice as fast as `sum` does, but the squares overflow sooner.
    squared = ((each, each.dot(each).item()) for each in flat)
    on_host = sum([0.0 if math.isfinite(n) else abs(each.sum().item()) for each, n in squared], 0.0)
    others = [each if each.dtype in _NORMED else widened(each) for each in others]
    on_host += sum([abs(each.sum().item()) for each in others if each.is_cpu])
    elsewhere = [each for each in others if not each.is_cpu]
    if not elsewhere or not math.isfinite(on_host):
        return on_host
    return Reading(norms(elsewhere).sum())


def squares(tensors: Iterable[Tensor]) -> Number:
    """Return the sum of the squares of all their elements. On a device it may overflow."""
    flat, others = _split(tensors)
    on_host = 0.0
    for each in flat:
        found = each.dot(each).item()
        on_host += _host_squares(each) if found == math.inf else found
    if not others:
        return on_host
    on_host += sum([_host_squares(each) for each in others if each.is_cpu])
    elsewhere = [each for each in others if not each.is_cpu]
    if not elsewhere or not math.isfinite(on_host):
        return on_host
    return Reading(each_norm(elsewhere).square().sum() + on_host)


def _split(tensors: Iterable[Tensor]) -> tuple[Iterator[Tensor], list[Tensor]]:
    """Return this rank's values: those in float32 on the host as vectors, and all others.

    Small ones are joined, a few at a time, since a call costs more than their arithmetic.
    """
    small, large, others = [], [], []
    for tensor in tensors:
        plain = tensor if type(tensor) is Tensor else _internals.shard_in(tensor)
        if type(plain) is Tensor and plain.is_cpu and _is_readable_float32(plain):
            if plain.numel() < _JOINED_BELOW:
                small.append(plain)
                continue
            if plain.is_contiguous():
                large.append(plain.view(-1))
                continue
        if (values := local(tensor)) is not None and values.numel():
            others.append(values)
    groups = [small[start : start + _JOINED] for start in range(0, len(small), _JOINED)]
    return chain(map(_internals.joined, groups), large), others


def _is_readable_float32(plain: Tensor) -> bool:
    if plain.dtype is not torch.float32 or plain.requires_grad or plain.is_nested:
        return False
    try:
        return bool(plain.untyped_storage().nbytes())
    except (RuntimeError, NotImplementedError):  # It is sparse, or of a transform.
        return False


def _host_squares(values: Tensor) -> float:
    if values.dtype is torch.float32 and values.is_contiguous():
        flat = values.view(-1)
        if (found := flat.dot(flat).item()) != math.inf:
            return float(found)
    wide = (widened(block).double().reshape(-1) for block in blocks(values))
    return float(sum(each.dot(each).item() for each in wide))


def each_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the norms of tensors of any kind, in one vector."""
    plain = [tensor if (each := local(tensor)) is None else each for tensor in tensors]
    if all(each.is_cpu for each in plain):
        found = [math.sqrt(_host_squares(each)) for each in plain]
        return torch.tensor(found, dtype=torch.float64, device="cpu")
    return norms([each if each.dtype in _NORMED else widened(each) for each in plain])


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return the norm of each, in one vector on the first one's device."""
    wide = any(each.dtype is torch.float64 for each in tensors)
    found = _internals.foreach_norm(tensors, 2, torch.float64 if wide else torch.float32)
    return torch.stack([norm.to(found[0].device, non_blocking=True) for norm in found])


def has_arrived(value: Number | None) -> bool:
    return not isinstance(value, Reading) or value.arrived is not None


def all_finite(values: Iterable[Number | None]) -> bool:
    for value in values:  # noqa: SIM110 (Each step calls this, and a generator is slower.)
        if value is not None and not math.isfinite(value):
            return False
    return True
