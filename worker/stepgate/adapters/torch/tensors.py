"""Small things done to tensors: finding them, reaching their values, handing them over."""

from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Array
from stepgate_common.tensors.arrays import EXTENSION_DTYPES, is_narrow_float

MAX_DEPTH = 6
MAX_ITEMS = 8192
"""Tensors are not looked for deeper in containers, or in longer ones, than these."""
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_PLAIN = (Tensor, torch.nn.Parameter)
_TAKEN = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64)
_PRIME = 2654435761


def tensors_in(value: Any, depth: int = MAX_DEPTH) -> Iterator[Tensor]:
    """Yield the tensors in a value's lists, tuples, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield value
    elif depth:
        if not isinstance(value, list | tuple):
            if isinstance(value, Mapping):
                value = list(value.values()) if len(value) <= MAX_ITEMS else ()
            else:
                fields = getattr(type(value), "__dataclass_fields__", ())
                value = [getattr(value, name, None) for name in fields]
        if len(value) <= MAX_ITEMS:
            for item in value:
                if isinstance(item, Tensor):
                    yield item
                elif item is not None and not isinstance(item, int | float | str):
                    yield from tensors_in(item, depth - 1)


def rebuilt(value: Any, change: Callable[[Any], Any], depth: int = MAX_DEPTH) -> Any:
    """Return a copy of a value's containers, with `change` applied to all else in them."""
    kind: Any = type(value)
    if kind is Tensor or not depth:
        return change(value)
    if isinstance(value, list | tuple | dict) and len(value) > MAX_ITEMS:
        return change(value)
    if kind is dict:
        return {key: rebuilt(item, change, depth - 1) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([rebuilt(item, change, depth - 1) for item in value])
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return kind._make([rebuilt(item, change, depth - 1) for item in value])
    return _rebuilt_record(value, change, depth) if _is_record(kind) else change(value)


@lru_cache(maxsize=1024)
def _is_record(kind: Any) -> bool:
    """Whether it is a dataclass or a mapping that can be copied with none of its own code."""
    if kind.__module__.startswith("stepgate.") or hasattr(kind, "__del__"):
        return False
    holds = issubclass(kind, UserDict) or hasattr(kind, "__dataclass_fields__")
    plain = kind.__new__ is object.__new__ and not issubclass(kind, torch.nn.Module)
    return (holds and plain) or (issubclass(kind, dict) and kind.__new__ is dict.__new__)


def _rebuilt_record(record: Any, change: Callable[[Any], Any], depth: int) -> Any:
    """One in which nothing changes, such as a configuration, stays the same object."""
    changed = False

    def noting(value: Any) -> Any:
        nonlocal changed
        changed |= (new := change(value)) is not value
        return new

    kind: Any = type(record)
    own = getattr(record, "__dict__", None)
    base: Any = next((each for each in (OrderedDict, dict) if isinstance(record, each)), None)
    fields = {} if own is None or own is record else dict(own)
    for name in (*getattr(kind, "__dataclass_fields__", ()), "default_factory"):
        if type(slot := getattr(kind, name, None)) is MemberDescriptorType:
            with suppress(AttributeError):
                fields[name] = slot.__get__(record)
    items = rebuilt(dict(base.items(record)) if base else {}, noting, depth)
    fields = rebuilt(fields, noting, depth)
    if not changed:
        return record
    copy = kind.__new__(kind)
    for key, item in items.items():
        base.__setitem__(copy, key, item)
    for name, item in ({"__dict__": copy} if own is record else fields).items():
        if own is not None and own is not record and name in own:
            vars(copy)[name] = item
        else:
            object.__setattr__(copy, name, item)
    return copy


def inner(tensor: Tensor, *, wait: bool = False) -> list[Tensor]:
    """Return the plain tensors that a wrapper holds, or else the tensor itself.

    Unless told to `wait`, a collective may still be filling them.
    """
    if type(tensor) in _PLAIN or not _internals.is_wrapper(tensor):
        return [tensor]
    if wait and hasattr(type(tensor), "trigger_wait"):
        return [tensor.trigger_wait()]
    names = tensor.__tensor_flatten__()[0] if hasattr(type(tensor), "__tensor_flatten__") else ()
    held = (getattr(tensor, name) for name in names)
    return [plain for each in held if isinstance(each, Tensor) for plain in inner(each, wait=wait)]


def has_values(plain: Tensor) -> bool:
    """False for meta, fake and functorch tensors, and for one whose memory is gone.

    FSDP frees a gathered weight's storage and keeps the tensor. Reading it is a segmentation fault.
    """
    if plain.is_meta or _internals.is_wrapper(plain) or _internals.is_transformed(plain):
        return False
    return not is_freed(plain)


def is_freed(plain: Tensor) -> bool:
    storage = storage_of(plain)
    return storage is not None and not storage.nbytes() and bool(plain.numel())


def local(tensor: Tensor) -> Tensor | None:
    """Return the dense values that this rank holds, outside autograd; None if there are none."""
    if type(tensor) not in _PLAIN:
        tensor = next(iter(inner(tensor, wait=True)), tensor)
    if not has_values(tensor):
        return None
    if type(tensor) is not Tensor or tensor.requires_grad:
        with _internals.functions_disabled():
            tensor = tensor.detach()
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.to_dense() if tensor.is_mkldnn else _internals.sparse_values(tensor)


def storage_of(tensor: Tensor) -> Any:
    """Return the object that a tensor shares with its views; None if it has no such storage."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None


def is_finite(tensor: Tensor) -> bool:
    """The exact test, which confirms what a sum suspects. It waits for the device."""
    values = local(tensor)
    if values is None or not (values.is_floating_point() or values.is_complex()):
        return True
    return all(bool(widened(block).isfinite().all()) for block in blocks(values))


def widened(block: Tensor) -> Tensor:
    """Return values as real numbers of at least 32 bits: magnitudes, if they are complex."""
    if block.is_complex():
        block = block.abs()
    exact = block.element_size() == 8 and (block.is_cpu or block.is_floating_point())
    return block.to(torch.float64 if exact else torch.float32)


def blocks(values: Tensor) -> Iterator[Tensor]:
    """Yield a tensor's elements in views of bounded size, whatever its layout."""
    limit = 2**18 if values.is_cpu else 2**22
    if (count := values.numel()) <= limit:
        if count:
            yield values
    elif values.is_contiguous():
        yield from values.view(-1).split(limit)
    elif len(values) == 1:
        yield from blocks(values[0])
    else:
        for part in values.split(max(1, limit * len(values) // count)):
            yield from blocks(part)


def sample(values: Tensor, limit: int) -> Tensor:
    """Return up to `limit` elements, from places that depend on the size alone."""
    if values.numel() <= limit:
        return values
    places = _places(values.numel(), limit, values.device)
    # `take` copies no weight that is laid out channels-last, but is not always there.
    takes = values.dtype in _TAKEN and (values.is_cpu or values.is_cuda)
    return values.take(places) if takes else values.reshape(-1).index_select(0, places)


@lru_cache(maxsize=256)
def _places(size: int, limit: int, device: Any) -> Tensor:
    # An even stride could land on one column of a matrix, such as an image's blank corner.
    with torch.inference_mode(False):
        return torch.arange(limit, device=device) * _PRIME % size


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: Tensor) -> Array:
    """Return a copy of a tensor's value. Memory that numpy has seen can never be resized again."""
    try:
        if (values := tensor.detach().to_dense() if tensor.is_sparse else local(tensor)) is None:
            raise NoValueError("it has no values here")
        values = values.to("cpu", copy=True).resolve_conj().resolve_neg()
        narrow = EXTENSION_DTYPES.get(dtype_name(values.dtype))
        if narrow is None:
            widens = is_narrow_float(dtype_name(values.dtype))
            return np.asarray((values.float() if widens else values).numpy())
        return np.asarray(values.view(BITS[values.element_size()]).numpy()).view(narrow)
    except (RuntimeError, NotImplementedError, TypeError, ValueError) as error:
        raise NoValueError(f"its values cannot be read ({error!s:.100})") from None


def from_numpy(array: Array, dtype: Any) -> Tensor:
    """Return a new tensor with an array's bits, which are of `dtype`."""
    if dtype_name(dtype) in EXTENSION_DTYPES:
        array = array.view(dtype_name(BITS[array.itemsize]))
    tensor = torch.from_numpy(np.array(array, order="C"))
    widened = is_narrow_float(dtype_name(dtype)) and array.dtype == np.float32
    return tensor.to(dtype) if widened else tensor.view(dtype)
