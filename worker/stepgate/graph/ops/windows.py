"""The geometry of a window that slides over channels-last images, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Padding = str | tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    """How a window moves along each spatial axis; `padding` is SAME, VALID or explicit pairs."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    def _span(self, axis: int, size: int) -> int:
        return (size - 1) * self.dilations[axis] + 1

    def _pad(self, axis: int, length: int, size: int) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return self.padding[axis]
        if self.padding == "VALID":
            return (0, 0)
        stride = self.strides[axis]
        total = max((-(-length // stride) - 1) * stride + self._span(axis, size) - length, 0)
        return (total // 2, total - total // 2)

    def positions(
        self, shape: Sequence[int | None], sizes: Sequence[int | None]
    ) -> list[int | None]:
        """Count the window's positions along each spatial axis; None where that is unknown."""
        return [self._stops(axis, shape[axis + 1], size) for axis, size in enumerate(sizes)]

    def _stops(self, axis: int, length: int | None, size: int | None) -> int | None:
        stride = self.strides[axis]
        if length is not None and self.padding == "SAME":
            return -(-length // stride)
        if length is None or size is None:
            return None
        padded, span = length + sum(self._pad(axis, length, size)), self._span(axis, size)
        if padded < span - stride:
            raise ValueError(f"Negative dimension size caused by subtracting {span} from {padded}")
        return (padded - span) // stride + 1

    def _pads(self, shape: Sequence[int], sizes: Sequence[int]) -> list[tuple[int, int]]:
        return [self._pad(axis, shape[axis + 1], size) for axis, size in enumerate(sizes)]

    def canvas(
        self, shape: Sequence[int], sizes: Sequence[int], dtype: np.dtype[Any], fill: Any = 0
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return a filled array the size of the padded images, and a view of its unpadded part."""
        pads = list(zip(shape[1:-1], self._pads(shape, sizes), strict=True))
        whole = np.full([shape[0], *(n + sum(pad) for n, pad in pads), shape[-1]], fill, dtype)
        return whole, whole[(slice(None), *(slice(pad[0], pad[0] + n) for n, pad in pads))]

    def padded(self, images: NDArray[Any], sizes: Sequence[int], fill: Any = 0) -> NDArray[Any]:
        """Return `images` with their padding."""
        if not any(map(sum, self._pads(images.shape, sizes))):
            return images
        whole, inner = self.canvas(images.shape, sizes, images.dtype, fill)
        inner[...] = images
        return whole

    def patches(self, images: NDArray[Any], sizes: Sequence[int]) -> NDArray[Any]:
        """View zero-padded `images` as [batch, *positions, *window, channels]."""
        rank = len(sizes)
        spans = [self._span(axis, size) for axis, size in enumerate(sizes)]
        view = sliding_window_view(self.padded(images, sizes), spans, tuple(range(1, rank + 1)))
        steps = (1, *self.strides, 1, *self.dilations)
        return np.moveaxis(view[tuple(slice(None, None, step) for step in steps)], rank + 1, -1)

    def taps(
        self, shape: Sequence[int], sizes: Sequence[int]
    ) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Yield each offset in the window, with the slice of the padded images that it visits."""
        counts = [count or 0 for count in self.positions(shape, sizes)]
        for offset in np.ndindex(*sizes):
            moves = zip(offset, self.dilations, self.strides, counts, strict=True)
            visited = (slice(at * gap, at * gap + n * step, step) for at, gap, step, n in moves)
            yield offset, (slice(None), *visited)
