"""The first values of variables. An initializer is called with a shape, and returns a tensor."""

import math
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import constant
from stepgate.graph.framework.graph import Operand, Tensor
from stepgate.graph.ops import creation, linalg, random, shaping
from stepgate.graph.registry import defop, like_input

# The standard deviation that is left of a unit normal once its tails are cut off.
_TAIL_DENSITY = math.exp(-(random.TRUNCATION**2) / 2) / math.sqrt(2 * math.pi)
_TRUNCATED_STDDEV = math.sqrt(
    1 - 2 * random.TRUNCATION * _TAIL_DENSITY / math.erf(random.TRUNCATION / math.sqrt(2))
)


class Initializer:
    """Makes a tensor of any shape; `dtype` is the type used when a call names none."""

    def __init__(self, dtype: Any = dtypes.float32) -> None:
        self.dtype = as_dtype(dtype)

    def __call__(self, shape: Any, dtype: Any = None, partition_info: Any = None) -> Tensor:
        unsupported("an initializer", partition_info=partition_info)
        sizes = shape if isinstance(shape, Operand) else TensorShape(shape).as_list()
        return self._make(sizes, self.dtype if dtype is None else as_dtype(dtype))

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        raise NotImplementedError("An initializer must define __call__(shape, dtype).")


class zeros_initializer(Initializer):
    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return creation.zeros(shape, dtype)


class ones_initializer(Initializer):
    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return creation.ones(shape, dtype)


class constant_initializer(Initializer):
    def __init__(
        self, value: Any = 0, dtype: Any = dtypes.float32, verify_shape: bool = False
    ) -> None:
        if isinstance(value, Operand):
            raise TypeError("Invalid type for initial value: pass a number, a list or an array.")
        super().__init__(dtype)
        self.value, self.verify_shape = value, verify_shape

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return constant(self.value, dtype, shape, verify_shape=self.verify_shape)


class random_uniform_initializer(Initializer):
    def __init__(
        self, minval: Any = 0.0, maxval: Any = None, seed: Any = None, dtype: Any = dtypes.float32
    ) -> None:
        super().__init__(dtype)
        self.minval, self.maxval, self.seed = minval, maxval, seed

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return random.random_uniform(shape, self.minval or 0, self.maxval, dtype, self.seed)


class _NormalInitializer(Initializer):
    def __init__(
        self, mean: Any = 0.0, stddev: Any = 1.0, seed: Any = None, dtype: Any = dtypes.float32
    ) -> None:
        super().__init__(dtype)
        self.mean, self.stddev, self.seed = mean, stddev, seed


class random_normal_initializer(_NormalInitializer):
    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return random.random_normal(shape, self.mean, self.stddev, dtype, self.seed)


class truncated_normal_initializer(_NormalInitializer):
    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return random.truncated_normal(shape, self.mean, self.stddev, dtype, self.seed)


def _fans(shape: list[int]) -> dict[str, float]:
    """Count the inputs and outputs of a unit; a convolution's window multiplies both."""
    ins, outs = shape[-2:] if len(shape) > 1 else (shape or [1]) * 2
    window = math.prod(shape[:-2])
    return {"fan_in": ins * window, "fan_out": outs * window, "fan_avg": (ins + outs) * window / 2}


class variance_scaling_initializer(Initializer):
    """Draws with a variance of `scale` over the number of inputs, outputs, or their mean."""

    def __init__(
        self,
        scale: float = 1.0,
        mode: str = "fan_in",
        distribution: str = "truncated_normal",
        seed: Any = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        super().__init__(dtype)
        self.scale, self.seed = scale, seed
        self.mode, self.distribution = mode.lower(), distribution.lower()
        if scale <= 0:
            raise ValueError(f"`scale` must be positive, but is {scale}.")
        if self.mode not in _fans([]):
            raise ValueError(f"`mode` must be fan_in, fan_out or fan_avg, but is {mode!r}.")
        known = ("normal", "truncated_normal", "untruncated_normal", "uniform")
        if self.distribution not in known:
            raise ValueError(f"`distribution` must be one of {known}, but is {distribution!r}.")

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        stddev = math.sqrt(self.scale / max(1.0, _fans(shape)[self.mode]))
        if self.distribution == "uniform":
            limit = math.sqrt(3) * stddev
            return random.random_uniform(shape, -limit, limit, dtype, self.seed)
        if self.distribution == "untruncated_normal":
            return random.random_normal(shape, 0.0, stddev, dtype, self.seed)
        return random.truncated_normal(shape, 0.0, stddev / _TRUNCATED_STDDEV, dtype, self.seed)


def _preset(name: str, scale: float, mode: str, distribution: str) -> Any:
    class Preset(variance_scaling_initializer):
        def __init__(self, seed: Any = None, dtype: Any = dtypes.float32) -> None:
            super().__init__(scale, mode, distribution, seed, dtype)

    Preset.__name__ = Preset.__qualname__ = name
    return Preset


glorot_uniform_initializer = _preset("glorot_uniform_initializer", 1.0, "fan_avg", "uniform")
glorot_normal_initializer = _preset("glorot_normal_initializer", 1.0, "fan_avg", "normal")
he_uniform = _preset("he_uniform", 2.0, "fan_in", "uniform")
he_normal = _preset("he_normal", 2.0, "fan_in", "normal")
lecun_uniform = _preset("lecun_uniform", 1.0, "fan_in", "uniform")
lecun_normal = _preset("lecun_normal", 1.0, "fan_in", "normal")


class uniform_unit_scaling_initializer(variance_scaling_initializer):
    def __init__(self, factor: float = 1.0, seed: Any = None, dtype: Any = dtypes.float32) -> None:
        super().__init__(factor**2, "fan_in", "uniform", seed, dtype)

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        limit = math.sqrt(3 * self.scale / max(math.prod(shape[:-1]), 1))
        return random.random_uniform(shape, -limit, limit, dtype, self.seed)


def _orthonormal(matrix: Any) -> Any:
    wide = matrix.shape[0] < matrix.shape[1]
    q, r = np.linalg.qr((matrix.T if wide else matrix).astype(np.float64))
    q = q * np.sign(np.diagonal(r))  # Without this, some rotations are likelier than others.
    return (q.T if wide else q).astype(matrix.dtype)


_ORTHONORMALIZE = defop("Orthonormalize", kernel=_orthonormal, infer=like_input, grad=NO_GRADIENT)


class orthogonal_initializer(Initializer):
    def __init__(self, gain: float = 1.0, seed: Any = None, dtype: Any = dtypes.float32) -> None:
        super().__init__(dtype)
        self.gain, self.seed = gain, seed

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        if len(shape) < 2:
            raise ValueError(f"The tensor to initialize must be at least two-dimensional: {shape}.")
        drawn = random.random_normal(
            [math.prod(shape[:-1]), shape[-1]], dtype=dtype, seed=self.seed
        )
        return shaping.reshape(_ORTHONORMALIZE(drawn), shape) * self.gain


class identity_initializer(Initializer):
    def __init__(self, gain: float = 1.0, dtype: Any = dtypes.float32) -> None:
        super().__init__(dtype)
        self.gain = gain

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        if len(shape) != 2:
            raise ValueError(f"The identity initializer makes only matrices, not shape {shape}.")
        return linalg.eye(shape[0], shape[1], dtype=dtype) * self.gain
