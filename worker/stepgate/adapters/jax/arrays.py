"""Check, copy and convert JAX arrays."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stepgate.adapters.figures import figures, from_figures
from stepgate.adapters.jax import processes
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Array, Output
from stepgate_common.tensors.stats import has_non_finite, join, summarise
from stepgate_protos.v1.tensor_pb2 import TensorStats


def is_tensor(value: Any) -> bool:
    """Whether a leaf is an array or a number, and not some other object."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array | bool | int | float | complex)


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def is_float(value: Any) -> bool:
    if hasattr(value, "dtype"):
        return bool(jnp.issubdtype(value.dtype, jnp.inexact))
    return isinstance(value, float | complex)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def output_of(name: str, value: Any) -> Output:
    """Describe an array, a number or an abstract value. A key is shown as its words."""
    if is_key(value):
        return Output(name, "uint32", None)
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    return Output(name, str(dtype), shape_of(value))


def size_of(value: Any) -> int:
    return math.prod(shape_of(value)) * int(getattr(getattr(value, "dtype", None), "itemsize", 8))


def is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and bool(value.is_deleted())


def is_local(value: Any) -> bool:
    """Whether this process holds all of it, so that computing with it needs no other."""
    return bool(getattr(value, "is_fully_addressable", True))


def differ(old: Any, new: Any) -> bool:
    """Whether two arrays are seen to differ. Those that span processes are not looked at."""
    return is_local(old) and is_local(new) and not jnp.array_equal(old, new)


def to_array(value: Any) -> Array:
    if is_deleted(value):
        raise NoValueError("it was donated to the step")
    if processes.is_split(value):
        if is_key(value) or (part := processes.own_part(value)) is None:
            raise NoValueError("parts of it are on other processes")
        return part
    if not is_tensor(value) or getattr(value, "dtype", None) == jax.dtypes.float0:
        raise NoValueError("an internal handle")
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def summary(name: str, value: Any) -> TensorStats:
    """Summarise an array. Of floats on an accelerator, only the figures come to the host."""
    whole = isinstance(value, jax.Array) and not is_deleted(value) and is_local(value)
    floats = whole and value.size and jnp.issubdtype(value.dtype, jnp.floating)
    if floats and next(iter(value.devices())).platform != "cpu":
        return summary_on_device(name, value)
    stats = summarise(name, to_array(value))
    if processes.is_split(value):
        stats.shard.CopyFrom(processes.shard_of(value))
    return stats


def summary_on_device(name: str, value: Any) -> TensorStats:
    row = [float(each) for each in jax.device_get(_figures(value))]
    return join(name, str(value.dtype), value.shape, [from_figures(row, value.size)])


@jax.jit  # type: ignore[untyped-decorator]
def _figures(value: Any) -> list[Any]:
    return figures(jnp, value if value.dtype == jnp.float64 else value.astype(jnp.float32))


def sample(value: Any, limit: int) -> Array:
    """Return at most `limit` elements, and move no others off an accelerator."""
    stride = -(-math.prod(shape_of(value)) // limit) or 1
    if isinstance(value, jax.Array) and not is_deleted(value):
        if not is_local(value):
            value = value.addressable_data(0)
        if next(iter(value.devices())).platform != "cpu":
            return to_array(value.reshape(-1)[::stride])
    return to_array(value).flat[::stride]


def like(old: Any, value: Array) -> Any:
    """Return `value` as the kind of leaf that `old` is, so that nothing has to compile again."""
    if not isinstance(old, jax.Array):
        return np.array(value) if hasattr(old, "dtype") else value.item()
    if not is_local(old):  # Putting it on the devices in the usual way would be a collective.
        whole = np.asarray(value, old.dtype)
        return jax.make_array_from_callback(old.shape, old.sharding, lambda index: whole[index])
    if is_key(old):
        new = jax.random.wrap_key_data(jnp.array(value), impl=jax.random.key_impl(old))
    elif old.weak_type and not old.shape:
        new = jnp.asarray(value.item())
    else:
        new = jnp.array(value, old.dtype)
    return jax.device_put(new, old.sharding) if old.committed else new


def own_bytes(value: Any) -> int:
    """Return how much memory an array takes on this process's devices."""
    part = math.prod(value.sharding.shard_shape(value.shape)) * size_of(value) // (value.size or 1)
    return int(part * len(value.sharding.addressable_devices))


def has_room(values: Sequence[Any], size: int) -> bool:
    """Whether each device that tells has twice that much free, beyond the most that it has used."""
    devices = {device for value in values for device in value.sharding.addressable_devices}
    known = [each for each in (device.memory_stats() for device in devices) if each]
    free = (e.get("bytes_limit", math.inf) - e.get("peak_bytes_in_use", 0) for e in known)
    return min(free, default=math.inf) >= 2 * size


@jax.jit  # type: ignore[untyped-decorator]
def _copies(values: Sequence[Any]) -> list[Any]:
    return [value.copy() for value in values]


def copies(values: Sequence[Any]) -> list[Any]:
    """Return the same values in buffers of their own. No other process need take part."""
    if all(map(is_local, values)):
        with suppress(ValueError):  # They are on different devices.
            return _copies(values)  # type: ignore[no-any-return]
    return [
        value.copy()
        if is_local(value)
        else jax.make_array_from_single_device_arrays(
            value.shape, value.sharding, [shard.data.copy() for shard in value.addressable_shards]
        )
        for value in values
    ]


@jax.jit  # type: ignore[untyped-decorator]
def _finite_on_device(values: Sequence[Any]) -> Any:
    return jnp.stack([jnp.isfinite(value).all() for value in values])


def readable_in_place(values: Sequence[Any]) -> bool:
    """Whether numpy can check these arrays with no copy, which is quicker than a dispatch."""
    return all(
        isinstance(value, jax.Array)
        and value.dtype in (np.float32, np.float64)
        and [device.platform for device in value.devices()] == ["cpu"]
        for value in values
    )


def non_finite(values: Sequence[Any], in_place: bool) -> list[int]:
    """Return the places of the float arrays that hold a NaN or an Inf on this process."""
    if in_place:
        # One pass and no temporary. It also trips on overflow, so a trip is confirmed.
        return [
            place
            for place, view in enumerate(map(np.asarray, values))
            if not abs(np.vdot(view, view)) < math.inf and has_non_finite(view)
        ]
    groups: dict[Any, list[tuple[int, Any]]] = {}
    for place, value in enumerate(values):
        # A check of a whole array that spans processes would be a collective.
        for part in [value] if is_local(value) else [s.data for s in value.addressable_shards]:
            where = frozenset(part.devices()) if isinstance(part, jax.Array) else None
            groups.setdefault(where, []).append((place, part))
    verdicts = [_finite_on_device([part for _, part in group]) for group in groups.values()]
    # The one wait. A scalar, such as the loss, keeps the copy that comes with it.
    verdicts, _ = jax.device_get((verdicts, [each for each in values[:1] if not shape_of(each)]))
    bad = {
        place
        for group, verdict in zip(groups.values(), verdicts, strict=True)
        for (place, _), finite in zip(group, np.asarray(verdict).tolist(), strict=True)
        if not finite
    }
    return sorted(bad)
