"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from stepgate.graph.base.dtypes import DType
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.graph import Kernel, Tensor
from stepgate.graph.ops.basic import zeros_like
from stepgate.graph.ops.common import FLOATS, NUMBERS, REALS, precisely, require
from stepgate.graph.registry import OpDef, defop, like_input

# Takes the gradient of the output, the input and the output.
Slope = Callable[[Tensor, Tensor, Tensor], Tensor]


class Unary(Protocol):
    def __call__(self, x: Any, name: str | None = None) -> Tensor: ...


def _unary(
    type: str, kernel: Kernel, slope: Slope | None, allowed: Sequence[DType] = FLOATS
) -> Unary:
    def gradient(op: Any, grad: Tensor) -> Sequence[Tensor | None]:
        return [None if slope is None else slope(grad, op.inputs[0], op.outputs[0])]

    op_def = defop(
        type,
        bind=precisely(kernel),
        infer=lambda x: (require(x, allowed), x.shape),
        grad=gradient if slope else NO_GRADIENT,
        args=("x",),
    )

    def build(x: Any, name: str | None = None) -> Tensor:
        return op_def(x, name=name)

    return build


def _from_output(
    type: str, kernel: Kernel, curvature: Callable[[Tensor, Tensor], Tensor]
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Declare one op for a gradient `kernel(y, dy)`; `curvature` is its derivative in `y`."""
    op_def: OpDef = defop(
        type,
        bind=precisely(kernel),
        infer=like_input,
        grad=lambda op, grad: [grad * curvature(*op.inputs), op_def(op.inputs[0], grad)],
    )
    return lambda grad, x, y: op_def(y, grad)


def _zero_stays(kernel: Kernel) -> Kernel:
    """Keep a zero gradient zero even where the slope is infinite, as TensorFlow does."""
    return lambda y, dy: np.where(dy == 0, dy, kernel(y, dy))


def _each(function: Callable[[float], float]) -> Kernel:
    """Lift a function that numpy lacks from Python's math module."""
    lifted = np.vectorize(function, otypes=[np.float64])
    return lambda x: lifted(x).astype(x.dtype)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _digamma(x: float) -> float:
    if x <= 0:
        pole = math.isinf(x) or x == math.floor(x)
        return math.nan if pole else _digamma(1 - x) - math.pi / math.tan(math.pi * x)
    # The series is accurate only for large arguments, which the recurrence reaches.
    shift, x = sum(1 / (x + k) for k in range(12)), x + 12
    r = 1 / (x * x)
    series = r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * (1 / 240 - r / 132))))
    return math.log(x) - 0.5 / x - series - shift


def logistic(x: Any) -> Any:
    """The sigmoid's kernel."""
    return 1 / (1 + np.exp(-x))


def _bell(x: Tensor) -> Tensor:
    return exp(-square(x)) * (2 / math.sqrt(math.pi))


_TANH_SLOPE = _from_output("TanhGrad", lambda y, dy: dy * (1 - y * y), lambda y, dy: -2 * y * dy)
_SIGMOID_SLOPE = _from_output(
    "SigmoidGrad", lambda y, dy: dy * y * (1 - y), lambda y, dy: (1 - 2 * y) * dy
)
_SQRT_SLOPE = _from_output(
    "SqrtGrad", _zero_stays(lambda y, dy: 0.5 * dy / y), lambda y, dy: -0.5 * dy / square(y)
)
_RSQRT_SLOPE = _from_output(
    "RsqrtGrad",
    _zero_stays(lambda y, dy: -0.5 * (dy * y) * (y * y)),
    lambda y, dy: -1.5 * dy * square(y),
)
_RECIPROCAL_SLOPE = _from_output(
    "ReciprocalGrad", _zero_stays(lambda y, dy: -dy * y * y), lambda y, dy: -2 * dy * y
)

negative = _unary("Neg", np.negative, lambda g, x, y: -g, NUMBERS)
abs_ = _unary("Abs", np.abs, lambda g, x, y: g * sign(x), REALS)
sign: Unary = _unary("Sign", np.sign, lambda g, x, y: zeros_like(x), REALS)
square: Unary = _unary("Square", np.square, lambda g, x, y: g * (x * 2), NUMBERS)
sqrt: Unary = _unary("Sqrt", np.sqrt, _SQRT_SLOPE)
rsqrt: Unary = _unary("Rsqrt", lambda x: 1 / np.sqrt(x), _RSQRT_SLOPE)
reciprocal: Unary = _unary("Reciprocal", np.reciprocal, _RECIPROCAL_SLOPE)
exp: Unary = _unary("Exp", np.exp, lambda g, x, y: g * y)
expm1 = _unary("Expm1", np.expm1, lambda g, x, y: g * exp(x))
log = _unary("Log", np.log, lambda g, x, y: g * reciprocal(x))
log1p = _unary("Log1p", np.log1p, lambda g, x, y: g * reciprocal(1 + x))
sigmoid = _unary("Sigmoid", logistic, _SIGMOID_SLOPE)
tanh = _unary("Tanh", np.tanh, _TANH_SLOPE)
sin: Unary = _unary("Sin", np.sin, lambda g, x, y: g * cos(x))
cos: Unary = _unary("Cos", np.cos, lambda g, x, y: -g * sin(x))
tan = _unary("Tan", np.tan, lambda g, x, y: g / square(cos(x)))
asin = _unary("Asin", np.arcsin, lambda g, x, y: g * rsqrt(1 - square(x)))
acos = _unary("Acos", np.arccos, lambda g, x, y: -g * rsqrt(1 - square(x)))
atan = _unary("Atan", np.arctan, lambda g, x, y: g / (1 + square(x)))
sinh: Unary = _unary("Sinh", np.sinh, lambda g, x, y: g * cosh(x))
cosh: Unary = _unary("Cosh", np.cosh, lambda g, x, y: g * sinh(x))
asinh = _unary("Asinh", np.arcsinh, lambda g, x, y: g / cosh(y))
acosh = _unary("Acosh", np.arccosh, lambda g, x, y: g / sinh(y))
atanh = _unary("Atanh", np.arctanh, lambda g, x, y: g / (1 - square(x)))
erf = _unary("Erf", _each(math.erf), lambda g, x, y: g * _bell(x))
erfc = _unary("Erfc", _each(math.erfc), lambda g, x, y: -g * _bell(x))
lgamma = _unary("Lgamma", _each(_lgamma), lambda g, x, y: g * digamma(x))
floor = _unary("Floor", np.floor, None)
ceil = _unary("Ceil", np.ceil, None)
rint = _unary("Rint", np.rint, None)
round_ = _unary("Round", np.round, None, REALS)

_DIGAMMA = defop(
    "Digamma", kernel=_each(_digamma), infer=lambda x: (require(x, FLOATS), x.shape), args=("x",)
)


def digamma(x: Any, name: str | None = None) -> Tensor:
    """The derivative of `lgamma`. It has no gradient of its own."""
    return _DIGAMMA(x, name=name)
