"""Evenly spaced values, and grids of them."""

import math
from typing import Any

import numpy as np

from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import constant_value, convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.ops import binary, casts, logic, shaping
from stepgate.graph.ops.common import FLOATS, INDICES, inserted, require
from stepgate.graph.registry import Spec, defop


def _range_length(start: Any, limit: Any, delta: Any) -> int:
    if delta == 0:
        raise ValueError(f"Requires delta != 0: {delta}")
    if (start > limit) if delta > 0 else (start < limit):
        order = "<= limit when delta > 0" if delta > 0 else ">= limit when delta < 0"
        raise ValueError(f"Requires start {order}: {start}/{limit}")
    if start.dtype.kind == "i":
        return -((int(start) - int(limit)) // int(delta))
    return math.ceil(float((limit - start) / delta))


def _range(start: Any, limit: Any, delta: Any) -> Any:
    return start + np.arange(_range_length(start, limit, delta)).astype(start.dtype) * delta


def _infer_range(*bounds: Tensor) -> Spec:
    for bound in bounds:
        ranked(bound, 0)
    known = [constant_value(bound) for bound in bounds]
    count = None if any(value is None for value in known) else _range_length(*known)
    return require(bounds[0], (*FLOATS, *INDICES), "start"), [count]


_RANGE = defop("Range", kernel=_range, infer=_infer_range, grad=NO_GRADIENT, same_dtype=True)


def range_(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Count from `start` up to `limit`, in the widest type among the three unless told."""
    if limit is None:
        start, limit = 0, start
    with name_scope(name, "range", [start, limit, delta]) as scope:
        named = {"start": start, "limit": limit, "delta": delta}
        bounds = [convert_to_tensor(v, name=n, preferred_dtype=dtype) for n, v in named.items()]
        if dtype is None:
            dtype = max((b.dtype for b in bounds), key=lambda t: (t.is_floating, t.size))
        return _RANGE(*(casts.cast(bound, dtype) for bound in bounds), name=scope)


def linspace(start: Any, stop: Any, num: Any, name: str | None = None, axis: int = 0) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`, along a new axis."""
    with name_scope(name, "linspace", [start, stop, num]):
        start = convert_to_tensor(start, name="start")
        stop = convert_to_tensor(stop, start.dtype, "stop")
        if start.dtype.is_integer:
            start, stop = casts.to_double(start), casts.to_double(stop)
        count = casts.to_int32(num)
        share = casts.cast(range_(count), start.dtype)
        share /= casts.cast(binary.maximum(count - 1, 1), start.dtype)
        rank = max(start.shape.rank or 0, stop.shape.rank or 0)
        if rank:
            share = shaping.reshape(share, inserted((1,) * rank, axis, -1))
            span = shaping.shape(stop - start)
            start, stop = (
                shaping.expand_dims(shaping.broadcast_to(end, span), axis) for end in (start, stop)
            )
        return logic.where_v2(logic.equal(share, 1), stop, start + (stop - start) * share)


def meshgrid(*args: Any, indexing: str = "xy", name: str | None = None) -> list[Tensor]:
    """Return one grid of coordinates for each vector."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"`indexing` must be 'xy' or 'ij', but is {indexing!r}.")
    with name_scope(name, "meshgrid", args):
        axes = list(range(len(args)))
        if indexing == "xy":
            axes[:2] = axes[:2][::-1]
        sizes = [shaping.size(args[axis]) for axis in axes]
        lines = [[-1 if other == axis else 1 for other in range(len(args))] for axis in axes]
        return [
            shaping.broadcast_to(shaping.reshape(vector, line), sizes)
            for vector, line in zip(args, lines, strict=True)
        ]
