"""Summaries of tensors, computed on their own device and left in a buffer there until asked for."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.figures import FIGURES, figures, from_figures
from stepgate.adapters.torch.tensors import blocks, dtype_name, widened
from stepgate_common.tensors.stats import join
from stepgate_protos.v1.tensor_pb2 import Shard, TensorStats

PAGE_ROWS = 1024
MAX_LOCATED = 2**16
# Between these magnitudes, a float32 block's squares neither overflow nor vanish.
_SAFE_LOW, _SAFE_HIGH = 1e-15, 1e15


class _SummaryPage:
    """Rows of figures on a device."""

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.rows = like.new_zeros((PAGE_ROWS, FIGURES))
        self.used = 0
        self._fetched: list[list[float]] = []

    def row(self, place: int) -> list[float]:
        if place >= len(self._fetched):
            self._fetched += self.rows[len(self._fetched) : self.used].tolist()
        return self._fetched[place]


class Summary:
    """The figures of one tensor's elements. It is unknown until it has been filled."""

    __slots__ = ("parts",)

    def __init__(self) -> None:
        self.parts: list[tuple[Any, int, int]] | None = None
        """For each block: its figures or their page, its row there, and its size."""

    def rows(self) -> list[tuple[Sequence[float], int]]:
        parts = self.parts or ()
        return [(at.row(row) if type(at) is _SummaryPage else at, size) for at, row, size in parts]

    @property
    def has_nan(self) -> bool:
        return any(row[0] for row, _ in self.rows())

    @property
    def is_bad(self) -> bool:
        return any(row[0] or row[1] or row[2] for row, _ in self.rows())

    @property
    def may_be_mask(self) -> bool:
        return not any(row[0] or row[1] for row, _ in self.rows())

    def stats(
        self, name: str, dtype: Any, shape: Sequence[int], shard: Shard | None
    ) -> TensorStats:
        stats = join(name, dtype_name(dtype), shape, [from_figures(*each) for each in self.rows()])
        if shard is not None:
            stats.shard.CopyFrom(shard)
        return stats


def bad_along(values: Tensor, *, nan: bool) -> list[list[int] | None]:
    """Say where along each of the first two axes there is a NaN, or else an Inf.

    It makes no copy of the tensor, and waits for the device.
    """
    found: list[list[int] | None] = []
    for axis, length in enumerate(values.shape[:2]):
        others = [each for each in range(values.dim()) if each != axis]
        if length > MAX_LOCATED or values.is_complex() or values.element_size() < 2:
            found.append(None)
            continue
        high, low = (values.amax(others), values.amin(others)) if others else (values, values)
        bad = high.isnan() if nan else high.isinf() | low.isinf()
        found.append(bad.nonzero().flatten().tolist())
    return found


class Summaries:
    """Fills summaries. It needs memory for one block, however large the tensor, and never waits."""

    def __init__(self) -> None:
        self._pages: dict[tuple[Any, Any], _SummaryPage] = {}

    def fill(self, summary: Summary, values: Tensor) -> Summary:
        """`values` is plain and dense, and no mode is looking."""
        parts: list[tuple[Any, int, int]] = []
        for block in blocks(values):
            block = widened(block)
            if block.is_cpu:
                row = _quick_figures(block) or [each.item() for each in figures(torch, block)]
                parts.append((row, 0, block.numel()))
                continue
            page = self._pages.get(key := (block.device, block.dtype))
            if page is None or page.used == PAGE_ROWS:
                page = self._pages[key] = _SummaryPage(block)
            place, page.used = page.used, page.used + 1
            torch.stack(
                [each.to(block.dtype) for each in figures(torch, block)], out=page.rows[place]
            )
            parts.append((page, place, block.numel()))
        summary.parts = parts
        return summary


def _quick_figures(block: Tensor) -> list[float] | None:
    """On the host a look at the extremes costs no wait, and spares most of the work."""
    low, high = (each.item() for each in torch.aminmax(block))
    size, largest = block.numel(), max(-low, high)
    if low == high and math.isfinite(low):
        return [0, 0, 0, size * (low == 0), size * (low < 0), low, high, low, 1.0, 0.0]
    if math.isnan(low) and block.isnan().all():  # As nearly all is, once a NaN has spread.
        return [size, 0, 0, 0, 0, 0.0, 0.0, 1.0, 0.0, 0.0]
    if not _SAFE_LOW < largest < _SAFE_HIGH:
        return None
    zeros = size - block.count_nonzero().item() if low <= 0 <= high else 0
    negatives = (block < 0).count_nonzero().item() if low < 0 else 0
    mean = block.sum().item() / size
    centred = (block - mean).reshape(-1)
    return [0, 0, 0, zeros, negatives, low, high, 1.0, mean, centred.dot(centred).item()]
