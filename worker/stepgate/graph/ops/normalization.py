"""Keeping activations in hand: moments, normalisation and dropout."""

from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.ops import binary, casts, joining, logic, random, reductions, shaping, unary
from stepgate.graph.ops.basic import add_n, stop_gradient
from stepgate.graph.ops.common import channels_first, either, given, static_ints


def moments(
    x: Any,
    axes: Any,
    shift: Any = None,
    name: str | None = None,
    keep_dims: bool | None = None,
    keepdims: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance along `axes`. No `shift` can change them."""
    keep = either("keepdims", keepdims, "keep_dims", keep_dims)
    with name_scope(name, "moments", [x, axes]):
        x = convert_to_tensor(x, name="x")
        wide = casts.to_float(x) if x.dtype is dtypes.float16 else x
        mean = reductions.reduce_mean(wide, axes, True, "mean")
        spread = binary.squared_difference(wide, stop_gradient(mean))
        variance = reductions.reduce_mean(spread, axes, True, "variance")
        if not keep:
            dropped = None if axes is None else static_ints(axes, "axes")
            mean, variance = shaping.squeeze(mean, dropped), shaping.squeeze(variance, dropped)
        return casts.cast(mean, x.dtype), casts.cast(variance, x.dtype)


def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    offset: Any,
    scale: Any,
    variance_epsilon: Any,
    name: str | None = None,
) -> Tensor:
    """Return `scale * (x - mean) / sqrt(variance + epsilon) + offset`; both may be None."""
    with name_scope(name, "batchnorm", [x, mean, variance, scale, offset]):
        x = convert_to_tensor(x, name="x")
        factor = unary.rsqrt(
            convert_to_tensor(variance, preferred_dtype=x.dtype) + variance_epsilon
        )
        if scale is not None:
            factor *= scale
        scaled, moved = x * casts.cast(factor, x.dtype), factor * mean
        result: Tensor = scaled + casts.cast(-moved if offset is None else offset - moved, x.dtype)
        return result


def l2_normalize(
    x: Any, axis: Any = None, epsilon: float = 1e-12, name: str | None = None, dim: Any = None
) -> Tensor:
    axis = either("axis", axis, "dim", dim)
    with name_scope(name, "l2_normalize", [x]) as scope:
        x = convert_to_tensor(x, name="x")
        squares = reductions.reduce_sum(unary.square(x), axis, True)
        return binary.multiply(x, unary.rsqrt(binary.maximum(squares, epsilon)), scope)


def local_response_normalization(
    input: Any,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    name: str | None = None,
) -> Tensor:
    """Divide each channel by a power of the squares of the channels near it."""
    with name_scope(name, "LRN", [input]) as scope:
        x = convert_to_tensor(input, name="input")
        ranked(x, 4)
        squares = joining.pad(unary.square(x), [[0, 0]] * 3 + [[depth_radius, depth_radius]])
        width = 2 * depth_radius
        near = add_n([squares[..., start : start - width or None] for start in range(width + 1)])
        return binary.multiply(x, (bias + alpha * near) ** -beta, scope)


def dropout(
    x: Any,
    keep_prob: Any = None,
    noise_shape: Any = None,
    seed: int | None = None,
    name: str | None = None,
    rate: Any = None,
) -> Tensor:
    """Zero each element with probability `rate`, and scale the rest to keep the mean."""
    if either("rate", rate, "keep_prob", keep_prob) is None:
        raise ValueError("tf.nn.dropout needs its `rate` or its `keep_prob` argument.")
    with name_scope(name, "dropout", [x, keep_prob, rate]):
        x = convert_to_tensor(x, name="x")
        if not x.dtype.is_floating:
            raise ValueError(f"`x` must be a floating point tensor, but is {x.dtype.name}.")
        keep = keep_prob if rate is None else 1 - rate
        if isinstance(keep, int | float | np.number):
            if not 0 < keep <= 1:
                raise ValueError(
                    f"`rate` (1 - `keep_prob`) must be in the range [0, 1), but is {1 - keep}."
                )
            if keep == 1:
                return convert_to_tensor(x)
        keep = convert_to_tensor(keep, x.dtype, "keep_prob")
        ranked(keep, 0)
        if noise_shape is None:
            noise_shape = shaping.shape(x)
        elif isinstance(noise_shape, list | tuple):
            ends = enumerate(noise_shape, -len(noise_shape))
            noise_shape = [shaping.length(x, axis) if n is None else n for axis, n in ends]
        kept = random.random_uniform(noise_shape, dtype=x.dtype, seed=seed) < keep
        result = logic.where_v2(kept, x / keep, 0)
        result.set_shape(x.shape)
        return result


def fused_batch_norm(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any = None,
    variance: Any = None,
    epsilon: float = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Any, Any]:
    """Normalise images by channel; in training, also return the batch's mean and variance."""
    with name_scope(name, "FusedBatchNormV3", [x, scale, offset]):
        x = convert_to_tensor(x, name="x")
        ranked(x, 4)
        first = channels_first(data_format)
        used = variance
        if is_training:
            mean, used = moments(x, [0, 2, 3] if first else [0, 1, 2])
            count = casts.cast(shaping.size(x) // shaping.size(mean), x.dtype)
            variance = used * count / binary.maximum(count - 1, 1)  # The unbiased estimate.
        given("tf.nn.fused_batch_norm", mean=mean, variance=variance)
        center, spread, shift, gain = (
            shaping.reshape(vector, [-1, 1, 1] if first else [-1])
            for vector in (mean, used, offset, scale)
        )
        return batch_normalization(x, center, spread, shift, gain, epsilon), mean, variance
