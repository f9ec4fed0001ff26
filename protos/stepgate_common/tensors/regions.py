"""Regions of a tensor, and which of a region's elements a shard holds.

The worker picks its elements with `locate`, and the server puts them in place with it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stepgate_common.errors import ExpressionError
from stepgate_common.tensors.arrays import Array
from stepgate_protos.v1.inspect_pb2 import Indices, Region
from stepgate_protos.v1.tensor_pb2 import Shard

MAX_ELEMENTS = 2**24
"""The most that one region may hold."""
EDGE = 3
"""How many places a large tensor shows at each end of an axis."""

Axes = Sequence[Sequence[range]]
"""A region: along each axis, the ranges of indices that it takes."""


class Selection(NamedTuple):
    """What a plain subscript picks."""

    axes: Axes
    shape: tuple[int, ...]
    """Of the result, which lacks each axis that a single number picked from."""


def select(shape: Sequence[int], keys: Sequence[Any]) -> Selection | None:
    """Return None unless the keys are whole numbers and slices that fit the shape."""
    keys = list(keys)
    gap = next((place for place, key in enumerate(keys) if key is ...), len(keys))
    keys[gap : gap + 1] = [slice(None)] * (len(shape) - len(keys) + (gap < len(keys)))
    try:
        picked = [range(length)[key] for length, key in zip(shape, keys, strict=True)]
    except (IndexError, TypeError, ValueError):
        return None
    axes = [[each if isinstance(each, range) else range(each, each + 1)] for each in picked]
    return Selection(axes, tuple(len(each) for each in picked if isinstance(each, range)))


def corners(shape: Sequence[int]) -> Axes:
    return [[range(n)] if n <= 2 * EDGE else [range(EDGE), range(n - EDGE, n)] for n in shape]


def lengths(axes: Axes) -> tuple[int, ...]:
    return tuple(sum(map(len, ranges)) for ranges in axes)


def indices(axes: Axes) -> list[Array]:
    if (count := math.prod(max(1, length) for length in lengths(axes))) > MAX_ELEMENTS:
        raise ExpressionError(
            f"That is {count:,} elements of a sharded tensor, and at most {MAX_ELEMENTS:,} are "
            "put together at once. Take a smaller slice, or save it with `pt NAME -w FILE`."
        )
    return [_joined([np.arange(r.start, r.stop, r.step) for r in ranges]) for ranges in axes]


def to_proto(tensor: str, axes: Axes) -> Region:
    ranges = ([n for r in ranges for n in (r.start, r.stop, r.step)] for ranges in axes)
    return Region(tensor=tensor, axes=[Indices(ranges=each) for each in ranges])


def from_proto(region: Region) -> Axes:
    triples = (zip(*[iter(axis.ranges)] * 3, strict=False) for axis in region.axes)
    return [[range(*triple) for triple in each] for each in triples]


def locate(shard: Shard, axes: Axes) -> tuple[list[Array], list[Array]]:
    """Return the indices, in the shard and in the region, of the elements that both have.

    For a flat shard they are along one axis, that of the flattened region.
    """
    wanted = indices(axes)
    if shard.flat:
        flat = np.ravel_multi_index(np.ix_(*wanted), shard.shape) if wanted else 0
        wanted = [np.ravel(flat)]
    in_shard, in_region = [], []
    for spans, along in zip(shard.axes, wanted, strict=True):
        mine, theirs, before = [], [], 0
        for start, stop in zip(spans.bounds[::2], spans.bounds[1::2], strict=True):
            places = np.flatnonzero((start <= along) & (along < stop))
            mine.append(along[places] - start + before)
            theirs.append(places)
            before += stop - start
        in_shard.append(_joined(mine))
        in_region.append(_joined(theirs))
    return in_shard, in_region


def _joined(parts: list[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *parts])
