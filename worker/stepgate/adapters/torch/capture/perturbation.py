"""Follow a small change of one input through a live forward pass, to see what depends on it.

Each torch function that reads a changed tensor is called twice more, on copies and outside
autograd: once as it was, and once with the change. No module runs again, so no hook does.
Only the span of a tensor's memory that differs is kept.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import psutil
import torch
from torch import Tensor, nn

from stepgate.adapters.torch.capture.call_sites import draws_numbers
from stepgate.adapters.torch.capture.scan import ScannedCall, ScanWatcher
from stepgate.adapters.torch.devices import accelerator
from stepgate.adapters.torch.modes import Args, Kwargs, relay, written
from stepgate.adapters.torch.tensors import has_values, rebuilt, storage_of, tensors_in
from stepgate_common.frame import Location

MAX_SECONDS = 30.0
LEAST_TENSOR_BYTES, MEMORY_SHARE = 2**24, 1 / 64
"""It gives up at a tensor larger than that share of the memory in use, and than 16 MiB."""
_KEPT_TENSORS = 2
"""How many such tensors all the differences together may weigh."""
_COPIED_BYTES = 2**16
"""A smaller argument is always copied, in case it is a statistic that the function writes to."""
_PURE_MODULES = (None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional")
_RUNS_CODE = ("apply_", "map_", "map2_", "backward", "register_hook")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_DROPOUT_PLACES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


class Spread(NamedTuple):
    """The op at which the change last went where it does not belong."""

    name: str
    module: nn.Module | None
    location: Location | None
    shapes: list[tuple[int, ...]]
    """Of its changed arguments, and then of its result."""
    has_gradient: bool


class _Difference(NamedTuple):
    start: int
    values: Tensor
    spread: Spread | None


class _GiveUp(Exception):
    """The change can be followed no further."""


class Perturbation(ScanWatcher):
    """With `belongs`, which tests a tensor's changed places, it also finds where they spread."""

    def __init__(self, belongs: Callable[[Tensor], bool] | None) -> None:
        self.followed = True
        self._belongs = belongs
        self._differences: WeakKeyDictionary[Any, _Difference] = WeakKeyDictionary()
        self._views: dict[tuple[Any, ...], Spread | None] = {}
        self._unusable: WeakSet[Any] = WeakSet()
        """Indices that the change would have changed. An op could fail on those."""
        self._overwritten: dict[int, Tensor] = {}
        self._deadline = time.monotonic() + MAX_SECONDS
        in_use = (
            accelerator.memory().get("device_memory", 0) * 2**20
            or psutil.Process().memory_info().rss
        )
        self._max_bytes = max(LEAST_TENSOR_BYTES, int(in_use * MEMORY_SHARE))

    def change(self, tensor: Tensor, axis: int, index: int, by: Tensor) -> None:
        """Begin, with a change to one slice of a tensor."""
        if _is_plain(tensor) and self._fits(tensor) and 0 not in tensor.stride():
            difference = torch.zeros_like(tensor)
            difference.select(axis, index).copy_(by)
            self._write(tensor, difference, None)

    def changed_places(self, tensor: Tensor) -> Tensor | None:
        """Return where a tensor differs by more than rounding; None if nowhere, or unknown."""
        difference = self._read(tensor) if self.followed and self._fits(tensor) else None
        if difference is None:
            return None
        size, precision = difference.abs_(), torch.finfo(tensor.dtype).eps
        scale = tensor.detach().abs().nan_to_num_(0.0, 0.0, 0.0).max()
        places = size > torch.maximum(size.max() * max(1e-4, 4 * precision), 4 * precision * scale)
        return places if places.any() else None

    def spread_of(self, tensor: Tensor) -> Spread | None:
        found = self._differences.get(storage := storage_of(tensor))
        return self._views.get(_layout(storage, tensor), found.spread) if found else None

    def before(self, call: ScannedCall) -> None:
        self._overwritten = {}
        target = _target(call) if self._differences else None
        if target is not None and any(map(self._touches, tensors_in((call.args, call.kwargs)))):
            small = (each for each in tensors_in(target) if _is_plain(each) and self._fits(each))
            self._overwritten = {id(each): each.detach().clone() for each in small}

    def after(self, call: ScannedCall, result: Any) -> None:
        try:
            if self._differences:
                self._follow(call, result)
        except (_GiveUp, RuntimeError, TypeError, ValueError, IndexError):  # Or out of memory.
            self.followed = False
            self._differences.clear()
        finally:
            self._overwritten = {}

    def _follow(self, call: ScannedCall, result: Any) -> None:
        given = list(tensors_in((call.args, call.kwargs)))
        target = _target(call)
        made = list(tensors_in(result if target is None else target))
        if not made or call.name.endswith("_like") or call.name.startswith("new_"):
            return
        if any(storage_of(each) in self._unusable for each in given if _is_plain(each)):
            raise _GiveUp
        if not (changed := [each for each in given if self._touches(each)]):
            return
        sources = {id(storage_of(each)) for each in given}
        if target is None and all(id(storage_of(each)) in sources for each in made):
            for each in made if self._belongs else ():
                self._views[_layout(storage_of(each), each)] = self._spread(
                    call, changed, each, None
                )
            return
        if not all(map(_is_plain, given + made)) or not all(map(self._fits, changed + made)):
            raise _GiveUp
        for tensor, difference in zip(made, self._differences_of(call, made, changed), strict=True):
            if tensor.is_floating_point():
                self._write(tensor, difference, self._spread(call, changed, tensor, difference))
            elif tensor.dtype is not torch.bool and difference.any():
                self._unusable.add(storage_of(tensor))
        kept = sum(each.values.nbytes for each in self._differences.values())
        if time.monotonic() > self._deadline or kept > _KEPT_TENSORS * self._max_bytes:
            raise _GiveUp

    def _differences_of(
        self, call: ScannedCall, made: list[Tensor], changed: list[Tensor]
    ) -> list[Tensor]:
        """Dropout and batch normalisation pass a change on as it is: neither is a way to mix."""
        name = call.name
        if "dropout" in name or name in ("batch_norm", "instance_norm"):
            if len(made) > 1 or (difference := self._read(changed[0])) is None:
                raise _GiveUp
            return [difference.to(made[0].dtype)]
        random = draws_numbers(call.func) and name not in _DROPOUT_PLACES
        module = getattr(call.func, "__module__", None)
        pure = module in _PURE_MODULES or str(module).startswith("torch._C.")
        if random or not pure or name in _RUNS_CODE or "fractional" in name or "batch_norm" in name:
            raise _GiveUp
        # No call may draw: to put a generator back would undo another thread's draws as well.
        pairs = zip(self._call(call, change=False), self._call(call, change=True), strict=True)
        return [
            (b - a).nan_to_num_(0.0, 0.0, 0.0) if a.is_floating_point() else a != b
            for a, b in pairs
        ]

    def _call(self, call: ScannedCall, *, change: bool) -> list[Tensor]:
        def copy(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            old = self._overwritten.get(id(value))
            if (difference := self._read(value)) is not None:
                plain = value.detach() if old is None else old
                return plain + (difference if change else difference.zero_())
            if old is not None:
                return old.clone()
            small = value.nbytes <= _COPIED_BYTES and not isinstance(value, nn.Parameter)
            return value.detach().clone() if small and call.name not in _RECURRENT else value

        if any(id(each) not in self._overwritten for each in tensors_in(_target(call))):
            raise _GiveUp
        args, kwargs = _without_dropout(call.name, *rebuilt((call.args, call.kwargs), copy))
        result = relay(call.frame)(call.func, args, kwargs)
        return list(
            tensors_in(result if (target := written(call.func, args, kwargs)) is None else target)
        )

    def _spread(
        self, call: ScannedCall, changed: list[Tensor], made: Tensor, difference: Tensor | None
    ) -> Spread | None:
        if self._belongs is None or not self._fits(made):
            return None
        difference = self._read(made) if difference is None else difference
        if difference is None:
            return None
        size = difference.abs()
        if not (places := size > size.max() * 1e-4).any() or self._belongs(places):
            return None
        earlier = next(filter(None, map(self.spread_of, changed)), None)
        shapes = [tuple(each.shape) for each in (*changed, made)]
        return earlier or Spread(
            call.name, call.module, call.location(), shapes, made.requires_grad
        )

    def _fits(self, tensor: Tensor) -> bool:
        return bool(max(_span(tensor) * tensor.element_size(), tensor.nbytes) <= self._max_bytes)

    def _touches(self, tensor: Tensor) -> bool:
        if not _is_plain(tensor) or (found := self._differences.get(storage_of(tensor))) is None:
            return False
        start = tensor.storage_offset()
        overlaps = start < found.start + len(found.values) and found.start < start + _span(tensor)
        return bool(overlaps and tensor.dtype is found.values.dtype)

    def _read(self, tensor: Tensor) -> Tensor | None:
        """Return a new tensor of its shape."""
        if not self._touches(tensor):
            return None
        found, start = self._differences[storage_of(tensor)], tensor.storage_offset()
        flat = found.values.new_zeros(_span(tensor))
        first, last = (
            max(start, found.start),
            min(start + len(flat), found.start + len(found.values)),
        )
        flat[first - start : last - start] = found.values[first - found.start : last - found.start]
        difference = flat.as_strided(tensor.shape, tensor.stride())
        return difference.clone() if 0 in tensor.stride() else difference

    def _write(self, tensor: Tensor, difference: Tensor, spread: Spread | None) -> None:
        storage, start = storage_of(tensor), tensor.storage_offset()
        first, last = start, start + _span(tensor)
        if (old := self._differences.pop(storage, None)) is not None:
            first, last = min(first, old.start), max(last, old.start + len(old.values))
        flat = tensor.new_zeros(last - first)
        if old is not None and old.values.dtype is flat.dtype:
            flat[old.start - first :][: len(old.values)] = old.values
        flat.as_strided(tensor.shape, tensor.stride(), start - first).copy_(difference)
        differs = (flat != 0).to(torch.uint8)
        if last > first and differs.any():
            lead, tail = int(differs.argmax()), int(differs.flip(0).argmax())
            self._differences[storage] = _Difference(
                first + lead, flat[lead : len(flat) - tail].clone(), spread
            )
            self._views = {key: each for key, each in self._views.items() if key[0] != id(storage)}


def _target(call: ScannedCall) -> Any:
    target = written(call.func, call.args, call.kwargs)
    return None if call.name in ("requires_grad_", "detach_", "unsqueeze_", "squeeze_") else target


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (
        dense
        and not (tensor.is_nested or tensor.is_complex() or tensor.is_quantized)
        and has_values(tensor)
    )


def _span(tensor: Tensor) -> int:
    """Return how many elements of its storage lie from its first to its last."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return int(1 + sum((size - 1) * stride for size, stride in pairs)) if tensor.numel() else 0


def _layout(storage: Any, tensor: Tensor) -> tuple[Any, ...]:
    return id(storage), tensor.storage_offset(), tensor.shape, tensor.stride()


def _without_dropout(name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if name in _RECURRENT:
        return tuple(0.0 if type(each) is float else each for each in args), kwargs
    if (place := _DROPOUT_PLACES.get(name)) is None:
        return args, kwargs
    if place < len(args):
        return (*args[:place], 0.0, *args[place + 1 :]), kwargs
    return args, {**kwargs, "dropout_p": 0.0}
