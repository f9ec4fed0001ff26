"""A tensor of any size as a small grid. The worker slices it, so only the grid travels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_ROWS, MAX_COLUMNS = 48, 96
MAX_PLACED = 20_000
"""How many NaNs and Infs are looked up, so that they show even between the sampled elements."""
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Sample:
    """Each cell stands for `strides` rows and columns, and holds one of their elements."""

    values: Values
    strides: tuple[int, int]
    offsets: NDArray[np.int64]
    """For each cell, which element it holds, counted through all that was sampled."""


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The first axis runs down, and all the others across. A vector is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def sample(
    read: Callable[[str], NDArray[np.generic]], expression: str, shape: Sequence[int], bad: bool
) -> Sample:
    """`read` computes an expression at the worker; `bad` says that it holds a NaN or an Inf."""
    rows, columns = as_matrix(shape)
    matrix = expression if len(shape) == 2 else f"reshape({expression}, [{rows}, {columns}])"
    down, across = -(-rows // MAX_ROWS), -(-columns // MAX_COLUMNS)
    values = _real(read(f"({matrix})[::{down}, ::{across}]"))
    offsets = np.add.outer(np.arange(0, rows, down) * columns, np.arange(0, columns, across))
    if bad and (down, across) != (1, 1):
        faulty = f"~isfinite({matrix})"
        places = read(f"argwhere({faulty})[:{MAX_PLACED}]").astype(np.int64)
        found = _real(read(f"({matrix})[{faulty}][:{MAX_PLACED}]"))
        cells = places[:, 0] // down, places[:, 1] // across
        values[cells], offsets[cells] = found, places[:, 0] * columns + places[:, 1]
    return Sample(values, (down, across), offsets)


@dataclass(frozen=True)
class SliceAxes:
    """Where the elements of a slice are in its tensor."""

    axes: Sequence[int | range]
    """For each of the tensor's axes, the one index that is taken, or those that are."""

    @classmethod
    def of(cls, shape: Sequence[int], keys: Sequence[Any] = ()) -> SliceAxes | None:
        """None unless the keys are whole numbers and slices: a mask keeps no order of axes."""
        keys = [key for key in keys if key is not None]
        gap = next((place for place, key in enumerate(keys) if key is ...), len(keys))
        given = [*keys[:gap], *keys[gap + 1 :]]
        given[gap:gap] = [slice(None)] * (len(shape) - len(given))
        plain = all(isinstance(key, slice) or _is_whole(key) for key in given)
        if not plain or len(given) != len(shape):
            return None
        return cls([range(size)[key] for size, key in zip(shape, given, strict=True)])

    def index(self, offset: int) -> list[int]:
        """The tensor's index of the element that the slice has at this offset."""
        index = []
        for axis in reversed(self.axes):
            if isinstance(axis, range):
                offset, place = divmod(offset, len(axis))
                index.append(axis[place])
            else:
                index.append(axis)
        return index[::-1]


def _is_whole(key: Any) -> bool:
    return np.ndim(key) == 0 and np.asarray(key).dtype.kind in "iu"


def _real(array: NDArray[np.generic]) -> Values:
    return np.array(np.abs(array) if array.dtype.kind == "c" else array, np.float64)


def count_bins(values: Values, bins: int) -> tuple[list[float], list[int]]:
    """The edges and the counts of a histogram of the finite values; empty if there are none."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return [], []
    # Bins are found from shares of the range, which neither overflow nor collapse.
    low, high = finite.min() / 2, finite.max() / 2
    counts, shares = np.histogram((finite / 2 - low) / ((high - low) or 1), bins, (0, 1))
    return (2 * (low + shares * (high - low))).tolist(), counts.tolist()
