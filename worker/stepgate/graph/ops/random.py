"""Random tensors. Each op draws from a generator of its own, kept by the session."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import get_seed, name_scope
from stepgate.graph.framework.graph import Kernel, Tensor
from stepgate.graph.framework.state import OpContext
from stepgate.graph.ops import binary, shaping, slicing
from stepgate.graph.ops.common import FLOATS, INDICES, ints, invalid, known_int
from stepgate.graph.registry import OpDef, defop, like_input

TRUNCATION = 2.0  # In standard deviations.


def _native(dtype: DType) -> Any:
    return np.float64 if dtype is dtypes.float64 else np.float32


def _normal(rng: np.random.Generator, sizes: list[int], dtype: DType) -> Any:
    return rng.standard_normal(sizes, _native(dtype))


def _truncated(rng: np.random.Generator, sizes: list[int], dtype: DType) -> Any:
    values = _normal(rng, sizes, dtype)
    flat = values.reshape(-1)
    outside = np.flatnonzero(np.abs(flat) >= TRUNCATION)
    while outside.size:
        flat[outside] = _normal(rng, [outside.size], dtype)
        outside = outside[np.abs(flat[outside]) >= TRUNCATION]
    return values


def _uniform(rng: np.random.Generator, sizes: list[int], dtype: DType) -> Any:
    values = rng.random(sizes, _native(dtype))
    # Rounding to 16 bits could reach 1, so round down to a grid that both such types hold.
    grid = 1024 if dtype is dtypes.float16 else 128
    return np.floor(values * grid) / grid if dtype.size == 2 else values


def _sampler(type: str, draw: Kernel) -> OpDef:
    def kernel(ctx: OpContext, sizes: Any, *bounds: Any, dtype: DType, seeds: Any) -> Any:
        return np.asarray(draw(ctx.rng, sizes.ravel().tolist(), dtype, *bounds), dtype.np)

    return defop(
        type,
        kernel=kernel,
        infer=lambda sizes, *bounds, dtype, seeds: (dtype, shaping.described_by(sizes)),
        grad=NO_GRADIENT,
        args=("shape",),
        random=True,
    )


def _integers(rng: np.random.Generator, sizes: list[int], dtype: DType, low: Any, high: Any) -> Any:
    if low >= high:
        raise invalid(f"Need minval < maxval, got {low} >= {high}")
    return rng.integers(low, high, sizes)


def _multinomial(ctx: OpContext, logits: Any, count: Any, *, dtype: DType, seeds: Any) -> Any:
    usable = np.where(np.isfinite(logits), logits.astype(np.float64), -np.inf)
    totals = np.nan_to_num(np.exp(usable - usable.max(1, keepdims=True))).cumsum(1)
    draws = ctx.rng.random((len(logits), int(count))) * totals[:, -1:]
    picks = [np.searchsorted(row, drawn, "right") for row, drawn in zip(totals, draws, strict=True)]
    return np.array(picks, dtype.np).reshape(draws.shape)


_NORMAL = _sampler("RandomStandardNormal", _normal)
_TRUNCATED = _sampler("TruncatedNormal", _truncated)
_UNIFORM = _sampler("RandomUniform", _uniform)
_UNIFORM_INT = _sampler("RandomUniformInt", _integers)
_SHUFFLE = defop(
    "RandomShuffle",
    kernel=lambda ctx, x, *, seeds: ctx.rng.permutation(x) if x.ndim else x,
    infer=like_input,
    random=True,
)
_MULTINOMIAL = defop(
    "Multinomial",
    kernel=_multinomial,
    infer=lambda logits, count, *, dtype, seeds: (dtype, [ranked(logits, 2)[0], known_int(count)]),
    grad=NO_GRADIENT,
    random=True,
)


def _float_type(dtype: Any) -> DType:
    if as_dtype(dtype) not in FLOATS:
        raise TypeError(f"`dtype` must be a floating point type, but is {as_dtype(dtype).name}.")
    return as_dtype(dtype)


def _bell_shaped(op_def: OpDef, default_name: str) -> Callable[..., Tensor]:
    def build(
        shape: Any,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: Any = dtypes.float32,
        seed: int | None = None,
        name: str | None = None,
    ) -> Tensor:
        with name_scope(name, default_name, [shape, mean, stddev]) as scope:
            standard = op_def(ints(shape), dtype=_float_type(dtype), seeds=get_seed(seed))
            return binary.add(standard * stddev, mean, scope)

    return build


random_normal = _bell_shaped(_NORMAL, "random_normal")
truncated_normal = _bell_shaped(_TRUNCATED, "truncated_normal")


def random_uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draw from [minval, maxval); for floats, `maxval` is 1 unless told."""
    dtype = as_dtype(dtype)
    if dtype not in (*FLOATS, *INDICES):
        raise ValueError(f"`dtype` must be a float type, int32 or int64, but is {dtype.name}.")
    if maxval is None and dtype.is_integer:
        raise ValueError(f"Must specify maxval for integer dtype {dtype!r}")
    with name_scope(name, "random_uniform", [shape, minval, maxval]) as scope:
        if maxval is None and isinstance(minval, int) and minval == 0:
            return _UNIFORM(ints(shape), dtype=dtype, seeds=get_seed(seed))
        low = convert_to_tensor(minval, dtype, "min")
        high = convert_to_tensor(1 if maxval is None else maxval, dtype, "max")
        if dtype.is_integer:
            return _UNIFORM_INT(
                ints(shape), low, high, name=scope, dtype=dtype, seeds=get_seed(seed)
            )
        unit = _UNIFORM(ints(shape), dtype=dtype, seeds=get_seed(seed))
        return binary.add(unit * (high - low), low, scope)


def random_shuffle(value: Any, seed: int | None = None, name: str | None = None) -> Tensor:
    """Shuffle along the first axis."""
    with name_scope(name, "RandomShuffle", [value]) as scope:
        return _SHUFFLE(value, name=scope, seeds=get_seed(seed))


def categorical(
    logits: Any, num_samples: Any, dtype: Any = None, seed: int | None = None, name: Any = None
) -> Tensor:
    """Draw `num_samples` class numbers for each row of logits."""
    with name_scope(name, "categorical", [logits]):
        dtype = as_dtype(dtype or dtypes.int64)
        return _MULTINOMIAL(logits, num_samples, dtype=dtype, seeds=get_seed(seed))


def multinomial(
    logits: Any, num_samples: Any, seed: Any = None, name: Any = None, output_dtype: Any = None
) -> Tensor:
    return categorical(logits, num_samples, output_dtype, seed, name or "multinomial")


def random_crop(value: Any, size: Any, seed: int | None = None, name: str | None = None) -> Tensor:
    """Take a box of this size from a random place."""
    with name_scope(name, "random_crop", [value, size]) as scope:
        size = convert_to_tensor(size, dtypes.int32, "size")
        room = shaping.shape(value) - size + 1
        draws = random_uniform(shaping.shape(size), 0, dtypes.int32.max, dtypes.int32, seed)
        return slicing.slice_(value, draws % room, size, scope)
