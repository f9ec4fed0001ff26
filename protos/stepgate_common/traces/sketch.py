"""Sketches: a few fixed random projections of a tensor, from which a difference can be measured.

Each axis is contracted with a row of ones and a few seeded random rows, by global index. That is
linear, so the sketches of shards add up to the whole's. Where only the row of ones is used, an axis
is summed over, so that the sketches of micro-batches add up too, in any order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np

from stepgate_common.tensors.arrays import Array
from stepgate_protos.v1.tensor_pb2 import Shard
from stepgate_protos.v1.trace_pb2 import Sketch

ROWS = (1, 16, 8, 5, 4, 3, 3)
"""How many rows each axis is contracted with, by the number of axes. The format depends on it."""
MAX_AXES = len(ROWS) - 1
PERIOD = 4096
BLOCK = 2**17
"""At most this many elements are widened to doubles at a time, on the host."""
MASKED = -9e8
"""Anything below this is taken for -Inf, as masks are spelled in many ways."""
STAND_INS = {"nan": 1.5, "posinf": 2.5, "neginf": -2.5}
"""What is projected in the place of values that are not finite."""

Box = tuple[Any, tuple[int, ...]]
"""Some of a tensor's elements, and the global index of the first of them."""


@cache
def _table(axes: int, axis: int, salt: int) -> Array:
    """A hash, and not a library's generator, whose stream may change. No entry is near zero."""
    rows, first = ROWS[axes], ((axes * 8 + axis) * 2 + salt) * 16 * PERIOD
    bits = (np.arange(rows * PERIOD, dtype=np.uint64) + np.uint64(first + 1)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    uniform = (bits >> np.uint64(11)).astype(np.float64) / 2**52 - 1
    table: Array = (uniform + np.copysign(0.5, uniform)).reshape(rows, PERIOD) / math.sqrt(13 / 12)
    table[0] = 1
    return table


def coefficients(axes: int, axis: int, start: int, length: int) -> Array:
    """Return the rows for some indices along one axis. Their variance is 1, but for the first."""
    if start + length <= PERIOD:
        return _table(axes, axis, 0)[:, start : start + length]
    turn, place = np.divmod(np.arange(start, start + length), PERIOD)
    signs = np.sign(_table(axes, axis, 1)[:, turn % PERIOD])
    signs[:, turn == 0] = 1
    rows: Array = _table(axes, axis, 0)[:, place] * signs
    return rows


def project(block: Any, starts: Sequence[int], rows: Callable[[int, int, int, int], Any]) -> Any:
    """Contract a block of doubles, of any array library. `rows` is `coefficients` for it."""
    shape = block.shape
    for axis in reversed(range(len(shape))):
        block = rows(len(shape), axis, starts[axis], shape[axis]) @ block.reshape(-1, shape[axis]).T
    return block.reshape(-1)


def boxes(values: Any, shard: Shard | None, limit: int) -> Iterator[Box]:
    """Cut a tensor, or this rank's part of one, into views of at most `limit` elements."""
    if shard is None:
        yield from _bounded(values, (0,) * len(values.shape), limit)
    elif shard.flat:
        for start in shard.axes[0].bounds[:1]:
            for box in _unflattened(values.reshape(-1), start, tuple(shard.shape)):
                yield from _bounded(*box, limit)
    else:
        for spans in product(*(_spans(axis.bounds) for axis in shard.axes)):
            view = values[tuple(held for held, _ in spans)] if spans else values
            yield from _bounded(view, tuple(start for _, start in spans), limit)


def _spans(bounds: Sequence[int]) -> list[tuple[slice, int]]:
    found, held = [], 0
    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        found.append((slice(held, held := held + stop - start), start))
    return found


def _unflattened(flat: Any, start: int, shape: tuple[int, ...]) -> Iterator[Box]:
    """A run of a flattened tensor is the end of one row, some whole rows, and the start of one."""
    if not shape:
        yield flat.reshape(()), ()
        return
    width = math.prod(shape[1:])
    while len(flat):
        row, offset = divmod(start, width)
        if whole := 0 if offset else len(flat) // width:
            taken = whole * width
            yield flat[:taken].reshape(whole, *shape[1:]), (row, *(0 for _ in shape[1:]))
        else:
            taken = min(len(flat), width - offset)
            for view, starts in _unflattened(flat[:taken], offset, shape[1:]):
                yield view[None], (row, *starts)
        flat, start = flat[taken:], start + taken


def _bounded(values: Any, starts: tuple[int, ...], limit: int) -> Iterator[Box]:
    shape = values.shape
    if (count := math.prod(shape)) <= limit and max(shape, default=0) <= 2 * PERIOD:
        if count:
            yield values, starts
        return
    long = [axis for axis, length in enumerate(shape) if length > 2 * PERIOD]
    axis = long[0] if long else next(axis for axis, length in enumerate(shape) if length > 1)
    stride = PERIOD if long else max(1, limit * shape[axis] // count)
    for at in range(0, shape[axis], stride):
        part = values[(*(slice(None),) * axis, slice(at, at + stride))]
        yield from _bounded(part, (*starts[:axis], starts[axis] + at, *starts[axis + 1 :]), limit)


def can_sketch(shape: Sequence[int], shard: Shard | None) -> bool:
    if shard is None:
        return len(shape) <= MAX_AXES
    return len(shard.shape) <= MAX_AXES and bool(shard.axes or shard.terms or not shard.shape)


def make_sketch(
    dtype: str, shape: Sequence[int], shard: Shard | None, figures: Sequence[Any]
) -> Sketch:
    """`figures` are the projections, the sum of squares, the count of NaN and the checksum."""
    projections, squares, nan, checksum = figures
    sketch = Sketch(dtype=dtype, shape=shape if shard is None else shard.shape, squares=squares)
    sketch.nan, sketch.checksum = int(nan), (int(checksum) + 2**63) % 2**64 - 2**63
    projections = np.zeros(ROWS[len(sketch.shape)] ** len(sketch.shape)) + projections
    if shard is not None:
        held = hash(tuple(tuple(axis.bounds) for axis in shard.axes))
        sketch.piece, sketch.is_term = f"{held:x}/{shard.term}", shard.terms > 1
        sketch.first_rank = min(shard.ranks, default=0)
        projections /= shard.terms if shard.averaged else 1
    sketch.projections = projections.astype("<f8").tobytes()
    return sketch


def sketch_array(values: Array, shard: Shard | None = None) -> Sketch | None:
    """Return None for what holds no numbers, or has too many axes."""
    dtype = values.dtype
    if dtype.kind == "c" and shard is None:
        values = np.stack([values.real, values.imag], -1)
    if values.dtype.kind not in "biufV" or dtype.names or not can_sketch(values.shape, shard):
        return None
    projections: Any = 0.0
    squares = nan = checksum = 0
    for view, starts in boxes(values, shard, BLOCK):
        bits = np.dtype(f"i{view.itemsize}")
        checksum += int(np.asarray(view).view(bits).sum(dtype=bits))
        with np.errstate(all="ignore"):
            block = np.array(view, np.float64, order="C")
            if not np.vdot(block, block) < MASKED**2:
                nan += int(np.isnan(block).sum())
                block = np.nan_to_num(np.where(block < MASKED, -np.inf, block), **STAND_INS)  # type: ignore[call-overload]
            squares += np.vdot(block, block)
            projections += project(block, starts, coefficients)
    return make_sketch(dtype.name, values.shape, shard, (projections, squares, nan, checksum))


@lru_cache(maxsize=64)
def epsilon_of(dtype: str) -> float:
    """Return the gap between 1 and the next number of a type; 0 if it is no float."""
    bits = {"float64": 52, "complex128": 52, "float32": 23, "complex64": 23, "float16": 10}
    if dtype.startswith("float8"):
        return 2.0**-2 if "m2" in dtype else 2.0**-3
    return 2.0**-7 if dtype == "bfloat16" else 2.0 ** -bits[dtype] if dtype in bits else 0.0
