"""What can be said of a tensor without sending it."""

import hashlib
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepgate_common.errors import CodecError
from stepgate_common.tensors.arrays import (
    BLOCK_ELEMENTS,
    Array,
    blocks,
    dtype_name,
    is_numeric,
    plain_dtype,
    widened,
)
from stepgate_common.tensors.codec import element_bytes
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_BINS = 1024
COUNTS = ("count", "nan", "pos_inf", "neg_inf", "zeros", "negatives")

_LARGEST = sys.float_info.max
# Between these magnitudes, a block's squares neither overflow nor vanish.
_SAFE_LOW, _SAFE_HIGH = 1e-120, 1e120
# numpy has no fast isfinite for 16-bit floats. A non-finite one has every exponent bit set.
_EXPONENT_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


class _Moments(NamedTuple):
    size: int
    low: float
    high: float
    mean: float
    std: float
    norm: float


def has_non_finite(array: Array) -> bool:
    """Whether any element is NaN or infinite. Never true of ints, bools or strings."""
    array = np.asarray(array)
    if array.dtype.char in "fdFD" and array.size <= BLOCK_ELEMENTS:
        return int(np.count_nonzero(np.isfinite(array))) < array.size
    if plain_dtype(array.dtype).kind not in "fc":
        return False
    array = _in_memory_order(array)
    if array.dtype.isnative and (bits := _EXPONENT_BITS.get(dtype_name(array))):
        return any((block.view(np.uint16) & bits).max() == bits for block in blocks(array))
    return not all(np.isfinite(widened(block)).all() for block in blocks(array))


def summarise(
    name: str,
    array: Array,
    *,
    bins: int = 0,
    span: Sequence[float] = (),
    fingerprint: bool = False,
) -> TensorStats:
    """Summarise an array a block at a time, with at most MAX_BINS bins over `span`, or its range.

    Bools count as 0 and 1. A figure too large for float64 is given as the largest float64.
    """
    array = np.asarray(array)
    stats = TensorStats(name=name, dtype=dtype_name(array), shape=array.shape, count=array.size)
    if fingerprint:
        stats.fingerprint = fingerprint_of(array)
    if not is_numeric(array):
        return stats
    with np.errstate(all="ignore"):
        _fill(stats, [part for block in blocks(array) if (part := _tally(block, stats))])
        if bins > 0 and stats.HasField("min"):
            low, high = span if len(span) == 2 else (stats.min, stats.max)
            stats.histogram.extend(_histogram(array, low, high, min(bins, MAX_BINS)))
    return stats


def join(name: str, dtype: str, shape: Sequence[int], parts: Sequence[TensorStats]) -> TensorStats:
    """Summarise a tensor from the summaries of parts of it that do not overlap."""
    whole = TensorStats(name=name, dtype=dtype, shape=shape)
    for count in COUNTS:
        setattr(whole, count, sum(getattr(part, count) for part in parts))
    moments = [
        _Moments(p.count - p.nan - p.pos_inf - p.neg_inf, p.min, p.max, p.mean, p.std, p.norm)
        for p in parts
        if p.HasField("min")
    ]
    _fill(whole, moments)
    histograms = (part.histogram for part in parts if part.histogram)
    whole.histogram.extend(map(sum, zip(*histograms, strict=False)))
    return whole


def _fill(stats: TensorStats, parts: list[_Moments]) -> None:
    if parts:
        whole = parts[0] if len(parts) == 1 else _merged(parts)
        stats.min, stats.max = whole.low, whole.high
        stats.mean = min(max(whole.mean, whole.low), whole.high)
        stats.std = min(whole.std, _LARGEST) if whole.low < whole.high else 0.0
        stats.norm = min(whole.norm, _LARGEST)


def reals(block: Array) -> Array:
    """Return a numeric block as float64: magnitudes if it is complex, and finite if it was.

    Call it with numpy's floating-point warnings off.
    """
    block = widened(block)
    if block.dtype.kind != "c" and block.itemsize <= 8:
        return block.astype(np.float64, copy=False)
    wide = np.abs(block.astype(np.complex128)) if block.dtype.kind == "c" else block
    values = wide.astype(np.float64)
    np.clip(values, -_LARGEST, _LARGEST, out=values, where=np.isfinite(block))
    values[np.isnan(block)] = np.nan
    return values


def _in_memory_order(array: Array) -> Array:
    return array.T if array.flags.f_contiguous else array


def _tally(block: Array, stats: TensorStats) -> _Moments | None:
    """Add a block to the counts, and return the moments of its finite elements."""
    values = reals(block)
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        stats.nan += int(np.count_nonzero(np.isnan(values)))
        stats.pos_inf += int(np.count_nonzero(values == np.inf))
        stats.neg_inf += int(np.count_nonzero(values == -np.inf))
        values = values[np.isfinite(values)]
        if not values.size:
            return None
        low, high = float(values.min()), float(values.max())
    if low <= 0 <= high:
        stats.zeros += int(np.count_nonzero(values == 0))
    if low < 0:
        stats.negatives += int(np.count_nonzero(values < 0))
    scale = max(-low, high)
    if scale == 0 or _SAFE_LOW < scale < _SAFE_HIGH:
        scale = 1.0
    else:
        values = values / scale
    mean = float(values.sum()) / values.size
    centred = values - mean
    std = math.sqrt(_sum_of_squares(centred) / values.size)
    norm = math.sqrt(_sum_of_squares(values))
    return _Moments(values.size, low, high, mean * scale, std * scale, norm * scale)


def _sum_of_squares(values: Array) -> float:
    # Not `dot`: BLAS would wake its threads, and its last bits depend on how many there are.
    return float(np.einsum("i,i", values, values))


def _merged(parts: list[_Moments]) -> _Moments:
    size = sum(part.size for part in parts)
    # Halves, because the distance between two finite numbers can overflow.
    half_mean = math.fsum(part.mean / 2 * (part.size / size) for part in parts)
    half_spreads = (
        math.hypot(part.std / 2, part.mean / 2 - half_mean) * math.sqrt(part.size / size)
        for part in parts
    )
    return _Moments(
        size,
        min(part.low for part in parts),
        max(part.high for part in parts),
        2 * half_mean,
        2 * math.hypot(*half_spreads),
        math.hypot(*(part.norm for part in parts)),
    )


def _histogram(array: Array, least: float, most: float, bins: int) -> list[int]:
    # numpy.histogram refuses a range that overflows, or that is too narrow for its bins.
    shrink = 1.0 if max(-least, most) < _SAFE_HIGH else 0.5**12
    low = least * shrink
    span = (most * shrink - low) or 1.0
    counts = np.zeros(bins, np.int64)
    for block in blocks(_in_memory_order(array)):
        values = reals(block)
        places = (values[np.isfinite(values)] * shrink - low) * bins / span
        counts += np.bincount(np.clip(places.astype(np.intp), 0, bins - 1), minlength=bins)
    return [int(count) for count in counts]


def fingerprint_of(array: Array) -> str:
    """Return a hash of dtype, shape and every bit."""
    digest = hashlib.sha256(f"{dtype_name(array)}{array.shape}".encode())
    try:
        for part in element_bytes(array):
            digest.update(part)
    except CodecError:
        return ""  # Arbitrary objects have no bits to compare.
    return digest.hexdigest()[:32]
