"""Collectives over mpi4py. A process that no launcher started is a job of one."""

import functools
import os
import time
from typing import Any

import numpy as np

from stepgate._uncaught import on_uncaught
from stepgate.graph.base import dtypes
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.graph import IndexedSlices, Operation, Tensor
from stepgate.graph.framework.state import OpContext
from stepgate.graph.ops.basic import group
from stepgate.graph.registry import Spec, defop
from stepgate.graph.variables.state_ops import assign
from stepgate.graph.variables.variables import global_variables

_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LAUNCHER_RANKS = ("PMIX_RANK", "PMI_RANK")
_SPINS, _SHORT_NAPS = 100, 2000
_SHORT_NAP_SECONDS, _LONG_NAP_SECONDS = 2e-5, 1e-3


@functools.cache
def _world() -> Any:
    """Return the communicator, or None for a lone process, which needs no MPI."""
    sizes = [os.environ[name] for name in _LAUNCHER_SIZES if name in os.environ]
    if sizes[:1] == ["1"] or not (sizes or any(name in os.environ for name in _LAUNCHER_RANKS)):
        return None
    try:
        from mpi4py import MPI
        from mpi4py.run import set_abort_status
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "This process was started by an MPI launcher, but mpi4py cannot be loaded "
            f"({error}). In a clone of Stepgate: pip install '.[mpi]'"
        ) from None
    on_uncaught(lambda _: set_abort_status(1))  # Or its peers would wait in a collective for ever.
    return MPI.COMM_WORLD


def _finish(request: Any) -> None:
    """Wait for a collective. MPI's own wait spins, which starves ranks that share a core."""
    polls = 0
    while not request.Test():
        polls += 1
        if polls > _SPINS:
            time.sleep(_SHORT_NAP_SECONDS if polls < _SHORT_NAPS else _LONG_NAP_SECONDS)


def rank() -> int:
    """Return this process's number in the job, from 0."""
    return 0 if _world() is None else int(_world().Get_rank())


def size() -> int:
    """Return how many processes the job has."""
    return 1 if _world() is None else int(_world().Get_size())


def _reduce(ctx: OpContext, value: Any, *, average: bool) -> Any:
    if _world() is None:
        return value
    # MPI has no 16-bit floats.
    narrow = value.itemsize == 2 and dtypes.as_dtype(value.dtype).is_floating
    mine = np.asarray(value, np.float32 if narrow else None, order="C")
    total = np.empty_like(mine)
    _finish(_world().Iallreduce(mine, total))
    if average:
        divide = np.floor_divide if total.dtype.kind in "iu" else np.divide
        divide(total, size(), out=total)
    return total.astype(value.dtype, copy=False)


def _broadcast(ctx: OpContext, value: Any, *, root: int) -> Any:
    if _world() is None:
        return value
    shared = np.array(value, order="C")
    _finish(_world().Ibcast(shared.reshape(-1).view(np.uint8), root=root))
    return shared


def _gather(ctx: OpContext, value: Any, *, average: bool) -> Any:
    if _world() is None:
        return value
    _finish(_world().Ibarrier())
    rows = np.concatenate(_world().allgather(np.asarray(value)))
    return (rows / size()).astype(rows.dtype) if average else rows


def _infer(value: Tensor, **attrs: Any) -> Spec:
    if value.dtype.np.kind == "O" or (value.dtype.is_bool and "root" not in attrs):
        raise TypeError(f"A collective cannot take {value.name}, which is {value.dtype.name}.")
    return value.dtype, value.shape


def _infer_rows(value: Tensor, **attrs: Any) -> Spec:
    sizes = value.shape.with_rank_at_least(1).sizes
    return _infer(value)[0], None if sizes is None else (None, *sizes[1:])


_ALL_REDUCE = defop(
    "AllReduce",
    kernel=_reduce,
    infer=_infer,
    grad=lambda op, grad: [all_reduce(grad, op.attrs["average"])],
    collective=True,
)
_BROADCAST = defop("Broadcast", kernel=_broadcast, infer=_infer, grad=NO_GRADIENT, collective=True)
_ALL_GATHER = defop("AllGather", kernel=_gather, infer=_infer_rows, collective=True)


def all_reduce(tensor: Any, average: bool = False, name: str | None = None) -> Any:
    """Return the sum or the mean over all ranks. Sparse stays sparse, and None stays None."""
    size()  # Fails now, with advice, if MPI is needed and missing.
    if tensor is None:
        return None
    if isinstance(tensor, IndexedSlices):
        values = _ALL_GATHER(tensor.values, name=name, average=average)
        indices = _ALL_GATHER(tensor.indices, name=name, average=False)
        return IndexedSlices(values, indices, tensor.dense_shape)
    return _ALL_REDUCE(tensor, name=name, average=average)


def broadcast(tensor: Any, root: int = 0, name: str | None = None) -> Tensor:
    """Return, on every rank, the value that `root` has."""
    if not 0 <= root < size():
        raise ValueError(f"`root` must be a rank from 0 to {size() - 1}, but is {root}.")
    return _BROADCAST(tensor, name=name, root=root)


def broadcast_global_variables(root: int = 0) -> Operation:
    """Return an op that gives every rank the variables of `root`."""
    return group([assign(v, broadcast(v, root)) for v in global_variables()], name="broadcast")
