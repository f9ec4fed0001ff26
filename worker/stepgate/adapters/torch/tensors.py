"""Small things done to tensors: finding them, summing them, sampling them, handing them over."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgate_protos.arrays import EXTENSION_DTYPES
from stepgate_protos.errors import UnavailableError
from stepgate_protos.frame import Array

MAX_DEPTH = 6
MAX_ITEMS = 1024
"""Tensors are not looked for deeper in containers, or in longer ones, than these."""

_PLAIN = (Tensor, torch.nn.Parameter)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TAKEN = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64)
_DOTTED_FROM = 2**15
_PRIME = 2654435761


def tensors_in(value: Any, depth: int = MAX_DEPTH) -> Iterator[Tensor]:
    """Yield the tensors in a value's lists, tuples, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield value
    elif depth:
        if isinstance(value, Mapping):
            value = list(value.values()) if len(value) <= MAX_ITEMS else ()
        elif hasattr(type(value), "__dataclass_fields__"):
            value = [getattr(value, name, None) for name in value.__dataclass_fields__]
        if isinstance(value, list | tuple) and len(value) <= MAX_ITEMS:
            for item in value:
                yield from tensors_in(item, depth - 1)


def rebuilt(value: Any, change: Callable[[Any], Any], depth: int = MAX_DEPTH) -> Any:
    """Return a copy of a value's containers, with `change` applied to all else in them."""
    kind = type(value)
    if depth and isinstance(value, list | tuple | dict) and len(value) <= MAX_ITEMS:
        if type(value) is dict:
            return {key: rebuilt(item, change, depth - 1) for key, item in value.items()}
        if kind is list or kind is tuple:
            return kind([rebuilt(item, change, depth - 1) for item in value])
        if hasattr(kind, "_fields"):
            return kind._make([rebuilt(item, change, depth - 1) for item in value])
    return change(value)


def is_whole(tensor: Tensor) -> bool:
    """Whether this rank holds all of the tensor, and not a shard."""
    sharded = hasattr(tensor, "_local_tensor") or hasattr(tensor, "_fsdp_flattened")
    return not sharded and not is_freed(tensor)


def is_freed(tensor: Tensor) -> bool:
    """FSDP frees a gathered weight's memory and keeps the tensor. Reading it is a segfault."""
    return bool(storage_of(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes())


def local(tensor: Tensor) -> Tensor:
    """Return the dense values that this rank holds, outside autograd."""
    if type(tensor) not in _PLAIN:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if is_freed(tensor):
        raise UnavailableError("its memory has been freed")
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._values()
    return tensor.values() if tensor.is_nested or tensor.layout is not torch.strided else tensor


def storage_of(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views; 0 if it has no storage of its own."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):
        return 0


def is_finite(tensor: Tensor) -> bool:
    """The exact test, which confirms what a sum suspects."""
    values = local(tensor)
    if not (values.is_floating_point() or values.is_complex()) or values.is_meta:
        return True
    return bool((values.float() if values.element_size() == 1 else values).isfinite().all())


def total(tensors: Sequence[Tensor]) -> Any:
    """Return a number that is finite only if all these are; it may overflow when they all are.

    For an accelerator it is a tensor there, so that nothing waits until `float` is called on it.
    """
    on_host, elsewhere = 0.0, []
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.requires_grad or tensor.is_sparse:
            tensor = local(tensor)
        if not tensor.is_cpu:
            elsewhere.append(tensor)
        elif tensor.numel() < _DOTTED_FROM or not _has_finite_norm(tensor):
            on_host += abs(tensor.sum().item())
    if not elsewhere:
        return on_host
    device = elsewhere[0].device
    norms = [norm.to(device, torch.float32) for norm in torch._foreach_norm(elsewhere)]
    return torch.stack(norms).sum() + on_host


def _has_finite_norm(tensor: Tensor) -> bool:
    """BLAS reads a large tensor about twice as fast as `sum` does. False proves nothing."""
    if tensor.dtype is not torch.float32 or tensor.layout is not torch.strided:
        return False
    return tensor.is_contiguous() and math.isfinite((flat := tensor.view(-1)).dot(flat).item())


def number(tensor: Tensor) -> Any:
    """Return a loss's value, which the script may later overwrite, with no wait for a device."""
    if type(tensor) is not Tensor:
        tensor = local(tensor)
    return tensor.item() if tensor.is_cpu else tensor.detach().float().reshape(()).clone()


def all_finite(totals: Iterable[Any]) -> bool:
    return all(math.isfinite(each) for each in totals)


def checksum(tensor: Tensor) -> tuple[int, int]:
    """Return two numbers that any change to a tensor is all but sure to move."""
    values = local(tensor).reshape(-1)
    bits = (torch.view_as_real(values) if values.is_complex() else values).contiguous()
    bits = bits.view(_BITS[bits.element_size()]).reshape(-1)
    return int(bits.sum(dtype=torch.int64)), int(bits[::2].sum(dtype=torch.int64))


def sample(tensor: Tensor, limit: int) -> Array:
    """Return up to `limit` elements, from places that depend on the size alone."""
    values = local(tensor)
    if values.numel() > limit:
        places = _places(values.numel(), limit, values.device)
        # `take` copies no weight that is laid out channels-last, but is not always there.
        takes = values.dtype in _TAKEN and (values.is_cpu or values.is_cuda)
        values = values.take(places) if takes else values.reshape(-1)[places]
    return to_numpy(values)


@lru_cache(maxsize=256)
def _places(size: int, limit: int, device: Any) -> Tensor:
    # An even stride could land on one column of a matrix, such as an image's blank corner.
    return torch.from_numpy(np.sort(np.arange(limit, dtype=np.int64) * _PRIME % size)).to(device)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: Tensor) -> Array:
    """Return a copy of a tensor's value. Memory that numpy has seen can never be resized again."""
    try:
        values = tensor.detach().to_dense() if tensor.is_sparse else local(tensor)
        values = values.dequantize() if values.is_quantized else values
        values = values.as_subclass(Tensor).to("cpu", copy=True).resolve_conj().resolve_neg()
        narrow = EXTENSION_DTYPES.get(dtype_name(values.dtype))
        if narrow is None:
            return np.asarray(values.numpy())
        return np.asarray(values.view(_BITS[values.element_size()]).numpy()).view(narrow)
    except (RuntimeError, NotImplementedError, TypeError, ValueError) as error:
        raise UnavailableError(f"its values cannot be read ({error!s:.100})") from None


def from_numpy(array: Array, dtype: Any) -> Tensor:
    """Return a new tensor with an array's bits, which are of `dtype`."""
    if dtype_name(dtype) in EXTENSION_DTYPES:
        array = array.view(dtype_name(_BITS[array.itemsize]))
    return torch.from_numpy(np.array(array, order="C")).view(dtype)
