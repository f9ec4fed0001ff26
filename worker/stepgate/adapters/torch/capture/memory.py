"""What was last written where. Ops are linked by storage, so views and writes in place are too."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepgate.adapters.torch.capture.records import Value
from stepgate.adapters.torch.capture.summaries import Summaries, Summary
from stepgate.adapters.torch.tensors import storage_of


@dataclass(slots=True)
class _Storage:
    writes: list[Value] = field(default_factory=list)
    views: dict[Any, Value] = field(default_factory=dict)
    """The values that are still current, by their exact layout and by their elements."""
    unfinished: list[Callable[[], object]] | None = None
    """While a collective may be filling it: what to do once it has."""


class Memory:
    """It takes plain, dense tensors, and keeps none alive unless a collective is filling it."""

    def __init__(self) -> None:
        self._storages: WeakKeyDictionary[Any, _Storage] = WeakKeyDictionary()
        self._summaries = Summaries()
        self.summarises = True

    def clear(self) -> None:
        self._storages.clear()

    def find(self, tensor: Tensor) -> Value | None:
        """Return the current value that has just these elements."""
        if (known := self._storages.get(storage_of(tensor))) is None:
            return None
        return known.views.get(_layout(tensor)) or known.views.get(_elements(tensor))

    def overlapping(self, tensor: Tensor) -> list[Value]:
        known, (start, stop) = self._storages.get(storage_of(tensor)), _span(tensor)
        return [w for w in known.writes if w.span[0] < stop and start < w.span[1]] if known else []

    def describe(self, tensor: Tensor, op: int, summary: Summary | None = None) -> Value:
        """Return a new value, summarised now if that can be done."""
        if summary is None:
            summary = Summary()
            if self.summarises:
                self.when_filled(tensor, partial(self._summaries.fill, summary, tensor))
        return Value(summary, tensor.dtype, tuple(tensor.shape), _span(tensor), op)

    def note(self, tensor: Tensor, value: Value, *, is_source: bool = False) -> None:
        """Have later reads of these elements find a value. A source also stands for its views."""
        known = self._storages.setdefault(storage_of(tensor), _Storage())
        known.views[_layout(tensor)] = known.views[_elements(tensor)] = value
        if is_source:
            known.writes.append(value)

    def write(self, tensor: Tensor, value: Value) -> None:
        known = self._storages.setdefault(storage_of(tensor), _Storage())
        (start, stop), dense = value.span, _is_dense(tensor)
        left = []
        for each in known.writes:
            if each.span[0] < stop and start < each.span[1]:
                each.overwritten = True
                same = each.span == value.span and each.shape == value.shape
                if same or (dense and start <= each.span[0] and each.span[1] <= stop):
                    continue
            left.append(each)
        known.writes = [*left, value]
        known.views = {
            k: v for k, v in known.views.items() if v.span[0] >= stop or start >= v.span[1]
        }
        self.note(tensor, value)

    def begin_filling(self, tensor: Tensor) -> None:
        known = self._storages.setdefault(storage_of(tensor), _Storage())
        known.unfinished = known.unfinished or []

    def when_filled(self, tensor: Tensor, look: Callable[[], object]) -> None:
        """Look at a tensor now, or once the collective that is filling it has."""
        known = self._storages.get(storage_of(tensor))
        if known is not None and known.unfinished is not None:
            known.unfinished.append(look)
        else:
            look()

    def filled(self, tensor: Tensor) -> None:
        """The job is about to use a tensor, so it has waited for any collective that fills it."""
        known = self._storages.get(storage_of(tensor))
        if known is not None and known.unfinished is not None:
            waiting, known.unfinished = known.unfinished, None
            for look in waiting:
                look()


def _layout(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _elements(tensor: Tensor) -> Any:
    """Equal for tensors that differ only in the order of their elements, as a transpose does."""
    if _is_dense(tensor):
        return tensor.storage_offset(), tensor.numel(), tensor.dtype
    return _layout(tensor)


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _span(tensor: Tensor) -> tuple[int, int]:
    size, start = tensor.element_size(), tensor.storage_offset()
    if tensor.is_contiguous(memory_format=torch.contiguous_format):
        return start * size, (start + math.prod(tensor.shape)) * size
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start * size, (start + last + 1) * size
