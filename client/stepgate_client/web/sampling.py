"""A tensor of any size as a small grid. The worker slices it, so only the grid travels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
    if bad and (down, across) != (1, 1):
        faulty = f"~isfinite({matrix})"
        places = read(f"argwhere({faulty})[:{MAX_PLACED}]").astype(np.int64)
        found = _real(read(f"({matrix})[{faulty}][:{MAX_PLACED}]"))
        values[places[:, 0] // down, places[:, 1] // across] = found
    return Sample(values, (down, across))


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
