"""A job of several JAX processes: who this one is, its part of an array, and replays together."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stepgate.adapters.compiled.frame import NoReplay, Obstacle
from stepgate.adapters.jax import _internals
from stepgate.agent.identity import Identity, Launch, discover
from stepgate.agent.replays import JointReplays
from stepgate_common.frame import Array
from stepgate_protos.v1.tensor_pb2 import Shard

BARRIER_SECONDS = 20
_ALONE = Obstacle(
    "The step's arrays span processes, and not all of them could replay it.",
    "Hold every process at this step, and ask again.",
)


def are_several() -> bool:
    return bool(jax.distributed.is_initialized() and jax.process_count() > 1)


def identify() -> Identity:
    if not are_several():
        return discover()
    host, _, port = _internals.coordinator().rpartition(":")
    return discover(group=Launch(jax.process_index(), jax.process_count(), f"jax@{port}", host))


def agree(replays: JointReplays | None, step: int) -> None:
    """Return once every process is about to replay this step. Raises NoReplay on all, or on none.

    The server brings them together. JAX's own barrier then decides, in case the server fails.
    """
    roster = replays and replays.gather(step, None)
    if not roster or len(roster.ranks) != jax.process_count():
        raise NoReplay(_ALONE)
    try:
        _internals.barrier(f"stepgate-{roster.round}", BARRIER_SECONDS)
    except (RuntimeError, AttributeError):
        raise NoReplay(_ALONE) from None


def is_split(value: Any) -> bool:
    """Whether other processes hold parts of it that this one lacks."""
    return not getattr(value, "is_fully_addressable", True) and not value.is_fully_replicated


def _blocks(value: Any) -> tuple[dict[tuple[Any, ...], Any], list[list[tuple[int, int]]]]:
    """Return this process's distinct blocks by their spans, and the spans along each axis."""
    blocks = {
        tuple(
            cut.indices(n)[:2] for cut, n in zip(shard.index, value.shape, strict=True)
        ): shard.data
        for shard in value.addressable_shards
    }
    return blocks, [sorted({spans[axis] for spans in blocks}) for axis in range(value.ndim)]


def own_part(value: Any) -> Array | None:
    """Put this process's blocks together; None if they make no grid."""
    blocks, axes = _blocks(value)
    if len(blocks) != math.prod(map(len, axes)):
        return None

    def nested(spans: tuple[Any, ...]) -> Any:
        if len(spans) == len(axes):
            return np.asarray(blocks[spans])
        return [nested((*spans, span)) for span in axes[len(spans)]]

    return np.block(nested(()))


def shard_of(value: Any) -> Shard:
    ranks = sorted({device.process_index for device in value.sharding.device_set})
    axes = [{"bounds": [end for span in spans for end in span]} for spans in _blocks(value)[1]]
    return Shard(shape=value.shape, placement=placement_of(value), ranks=ranks, axes=axes)


def placement_of(value: Any) -> str:
    return str(getattr(value.sharding, "spec", "sharded"))


@jax.jit  # type: ignore[untyped-decorator]
def _nan_and_inf(value: Any) -> Any:
    return jnp.stack([jnp.isnan(value).any(), jnp.isinf(value).any()])


def nan_and_inf(value: Any) -> tuple[bool, bool]:
    """Of an array that is split this is a collective, and is only for a replay that all are in."""
    if is_split(value):
        nan, inf = np.asarray(_nan_and_inf(value))
        return bool(nan), bool(inf)
    return bool(np.isnan(array := np.asarray(value)).any()), bool(np.isinf(array).any())


def is_bad_elsewhere(value: Any) -> bool:
    """A collective: whether other processes' parts have a NaN or an Inf that this one's lacks."""
    own = [nan_and_inf(shard.data) for shard in value.addressable_shards]
    return any(
        anywhere and not any(each[n] for each in own)
        for n, anywhere in enumerate(nan_and_inf(value))
    )
