"""Elementwise arithmetic on two tensors, with broadcasting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_alike, convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import IndexedSlices, Kernel, Operation, Tensor
from stepgate.graph.ops import casts, logic, shaping, unary
from stepgate.graph.ops.basic import add_n
from stepgate.graph.ops.common import FLOATS, NUMBERS, REALS, invalid
from stepgate.graph.ops.pairwise import Binary, pairwise

# Takes the gradient of the output, both inputs and the output; broadcasting is undone afterwards.
Slopes = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _binary(
    type: str,
    kernel: Kernel,
    slopes: Slopes | None,
    allowed: Sequence[DType] = REALS,
    name: str | None = None,
) -> Binary:
    def gradient(op: Operation, grad: Tensor) -> list[Tensor]:
        assert slopes is not None
        x, y = op.inputs
        dx, dy = slopes(grad, x, y, op.outputs[0])
        return [shaping.unbroadcast(dx, x, y), shaping.unbroadcast(dy, y, x)]

    return pairwise(type, kernel, allowed, grad=gradient if slopes else NO_GRADIENT, name=name)


def _dividing(on_integers: Kernel, on_floats: Kernel) -> Kernel:
    def kernel(x: Any, y: Any) -> Any:
        if y.dtype.kind not in "iu":
            return on_floats(x, y)
        if x.size and not y.all():
            raise invalid("Integer division by zero")
        return on_integers(x, y)

    return kernel


def truncated_quotient(x: Any, y: Any) -> Any:
    """Divide integers, rounding towards zero."""
    return (x - np.fmod(x, y)) // y


def _add(x: Any, y: Any) -> Any:
    total = np.add(x, y)
    return np.array(total, object) if isinstance(total, bytes) else total


def _pow_slopes(g: Tensor, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    return g * y * pow_(x, y - 1), g * z * unary.log(logic.where_v2(x > 0, x, 1))


def _routed(first: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return logic.where_v2(first, g, 0), logic.where_v2(first, 0, g)


def _opposed(slope: Tensor) -> tuple[Tensor, Tensor]:
    return slope, -slope


def _atan2_slopes(g: Tensor, y: Tensor, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    scaled = g / (unary.square(x) + unary.square(y))
    return x * scaled, -y * scaled


_add_numbers = _binary("AddV2", np.add, lambda g, x, y, z: (g, g), NUMBERS, "Add")
_add_strings = _binary("Add", _add, None, [dtypes.string])
subtract = _binary("Sub", np.subtract, lambda g, x, y, z: _opposed(g), NUMBERS)
multiply = _binary("Mul", np.multiply, lambda g, x, y, z: (g * y, x * g), NUMBERS)
realdiv = _binary(
    "RealDiv",
    _dividing(truncated_quotient, np.divide),
    lambda g, x, y, z: (g / y, g * (-z / y)),
    NUMBERS,
)
floordiv = _binary(
    "FloorDiv", _dividing(np.floor_divide, lambda x, y: np.floor(x / y)), None, name="floordiv"
)
truncatediv = _binary(
    "TruncateDiv", _dividing(truncated_quotient, lambda x, y: np.trunc(x / y)), None
)
floormod = _binary("FloorMod", _dividing(np.mod, np.mod), lambda g, x, y, z: (g, -g * (x // y)))
truncatemod = _binary("TruncateMod", _dividing(np.fmod, np.fmod), None)
pow_ = _binary("Pow", np.power, _pow_slopes, NUMBERS)
maximum = _binary("Maximum", np.maximum, lambda g, x, y, z: _routed(x >= y, g))
minimum = _binary("Minimum", np.minimum, lambda g, x, y, z: _routed(x <= y, g))
squared_difference = _binary(
    "SquaredDifference",
    lambda x, y: np.square(x - y),
    lambda g, x, y, z: _opposed(2 * g * (x - y)),
)
div_no_nan: Binary = _binary(
    "DivNoNan",
    lambda x, y: np.where(y == 0, y, x / y),
    lambda g, x, y, z: (div_no_nan(g, y), g * div_no_nan(-z, y)),
    FLOATS,
    "div_no_nan",
)
multiply_no_nan: Binary = _binary(
    "MulNoNan",
    lambda x, y: np.where(y == 0, y, x * y),
    lambda g, x, y, z: (multiply_no_nan(g, y), multiply_no_nan(x, g)),
    FLOATS,
    "multiply_no_nan",
)
_atan2 = _binary("Atan2", np.arctan2, _atan2_slopes, FLOATS)
xlogy: Binary = _binary(
    "Xlogy",
    lambda x, y: np.where(x == 0, x, x * np.log(y)),
    lambda g, x, y, z: (
        g * xlogy(casts.cast(logic.not_equal(x, 0), x.dtype), y),
        g * xdivy(x, y),
    ),
    FLOATS,
)
xdivy: Binary = _binary(
    "Xdivy",
    lambda x, y: np.where(x == 0, x, x / y),
    lambda g, x, y, z: (
        g * xdivy(casts.cast(logic.not_equal(x, 0), x.dtype), y),
        g * xdivy(-x, unary.square(y)),
    ),
    FLOATS,
)


def add(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Add numbers, or join strings."""
    with name_scope(name, "Add", [x, y]) as scope:
        x, y = convert_alike([x, y], ["x", "y"])
        return (_add_strings if x.dtype is dtypes.string else _add_numbers)(x, y, scope)


def atan2(y: Any, x: Any, name: str | None = None) -> Tensor:
    return _atan2(y, x, name)


def truediv(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Divide as Python does: integers become floats first."""
    with name_scope(name, "truediv", [x, y]) as scope:
        x, y = convert_alike([x, y], ["x", "y"])
        if x.dtype.is_integer:
            wide = dtypes.float64 if x.dtype.size > 2 else dtypes.float32
            x, y = casts.cast(x, wide), casts.cast(y, wide)
        return realdiv(x, y, scope)


def div(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Divide as Python 2 did: the quotient of integers is rounded down."""
    with name_scope(name, "div", [x, y]) as scope:
        x, y = convert_alike([x, y], ["x", "y"])
        return (floordiv if x.dtype.is_integer else realdiv)(x, y, scope)


def scalar_mul(scalar: Any, x: Any, name: str | None = None) -> Any:
    """Scale a tensor, or the rows of an IndexedSlices."""
    if isinstance(x, IndexedSlices):
        return IndexedSlices(scalar_mul(scalar, x.values, name), x.indices, x.dense_shape)
    x = convert_to_tensor(x)
    scalar = convert_to_tensor(scalar, x.dtype, "scalar")
    ranked(scalar, 0)
    return multiply(scalar, x, name)


def accumulate_n(
    inputs: Any, shape: Any = None, tensor_dtype: Any = None, name: Any = None
) -> Tensor:
    """Like `add_n`, and checks the shape and type if they are given."""
    total = convert_to_tensor(add_n(inputs, name or "AccumulateNV2"), tensor_dtype)
    total.set_shape(shape)
    return total
