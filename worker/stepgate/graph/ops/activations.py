"""Activation functions, and adding a bias."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base.dtypes import DType
from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.ops import binary, casts, joining, logic, products, reductions, shaping, unary
from stepgate.graph.ops.common import (
    FLOATS,
    REALS,
    channels_first,
    invalid,
    known_sizes,
    precisely,
    require,
    show,
    widened,
)
from stepgate.graph.registry import OpDef, Spec, defop, like_input

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = 1.7580993408473768  # The scale times alpha: how far below zero it can go.


def _activation(
    type: str,
    kernel: Kernel,
    backward: Kernel,
    curvature: Callable[[Tensor], Tensor] | None = None,
    allowed: Sequence[DType] = FLOATS,
) -> OpDef:
    """Declare an activation and the op `backward(grad, x)`; None is for no second derivative."""

    def second_order(op: Operation, grad: Tensor) -> list[Tensor | None]:
        first, x = op.inputs
        return [slope(grad, x, **op.attrs), grad * first * curvature(x) if curvature else None]

    def binder(function: Kernel) -> Callable[[Operation], Kernel]:
        def bind(op: Operation) -> Kernel:
            attrs = op.attrs
            with_attrs = (lambda *values: function(*values, **attrs)) if attrs else function
            return widened(with_attrs, op.outputs[0].dtype)

        return bind

    slope: OpDef = defop(type + "Grad", bind=binder(backward), infer=like_input, grad=second_order)
    return defop(
        type,
        bind=binder(kernel),
        infer=lambda x, **attrs: (require(x, allowed, "features"), x.shape),
        grad=lambda op, grad: [slope(grad, op.inputs[0], **op.attrs)],
        args=("features",),
    )


def _builder(op_def: OpDef) -> Callable[..., Tensor]:
    return lambda features, name=None: op_def(features, name=name)


def _below_zero(x: Tensor) -> Tensor:
    return logic.where_v2(x < 0, unary.exp(x), 0)


# Multiplying by the mask lets a NaN gradient through a dead unit, as TensorFlow does.
relu = _builder(
    _activation("Relu", lambda x: np.maximum(x, 0), lambda g, x: g * (x > 0), None, REALS)
)
relu6 = _builder(
    _activation(
        "Relu6",
        lambda x: np.minimum(np.maximum(x, 0), 6),
        lambda g, x: g * ((x > 0) & (x < 6)),
        None,
        REALS,
    )
)
elu = _builder(
    _activation(
        "Elu",
        lambda x: np.where(x < 0, np.expm1(x), x),
        lambda g, x: np.where(x < 0, g * np.exp(x), g),
        _below_zero,
    )
)
selu = _builder(
    _activation(
        "Selu",
        lambda x: np.where(x < 0, _SELU_FLOOR * np.expm1(x), _SELU_SCALE * x),
        lambda g, x: g * np.where(x < 0, _SELU_FLOOR * np.exp(x), _SELU_SCALE),
        lambda x: _SELU_FLOOR * _below_zero(x),
    )
)
softplus = _builder(
    _activation(
        "Softplus",
        lambda x: np.logaddexp(x, 0),
        lambda g, x: g * unary.logistic(x),
        lambda x: unary.sigmoid(x) * unary.sigmoid(-x),
    )
)
softsign = _builder(
    _activation(
        "Softsign",
        lambda x: x / (1 + np.abs(x)),
        lambda g, x: g / np.square(1 + np.abs(x)),
        lambda x: -2 * unary.sign(x) / (1 + abs(x)) ** 3,
    )
)
_LEAKY_RELU = _activation(
    "LeakyRelu",
    lambda x, *, alpha: np.where(x > 0, x, x * alpha),
    lambda g, x, *, alpha: np.where(x > 0, g, g * alpha),
)


def leaky_relu(features: Any, alpha: Any = 0.2, name: str | None = None) -> Tensor:
    with name_scope(name, "LeakyRelu", [features, alpha]) as scope:
        x = convert_to_tensor(features, name="features")
        x = casts.to_float(x) if x.dtype.is_integer else x
        if isinstance(alpha, int | float | np.number):
            return _LEAKY_RELU(x, name=scope, alpha=float(alpha))
        return logic.where_v2(x > 0, x, x * alpha, scope)


def crelu(features: Any, name: str | None = None, axis: int = -1) -> Tensor:
    with name_scope(name, "CRelu", [features]):
        x = convert_to_tensor(features, name="features")
        return relu(joining.concat([x, -x], axis))


def swish(features: Any, beta: Any = 1.0) -> Tensor:
    with name_scope("swish", values=[features, beta]):
        x = convert_to_tensor(features, name="features")
        return x * unary.sigmoid(x * beta)


def log_sigmoid(x: Any, name: str | None = None) -> Tensor:
    with name_scope(name, "LogSigmoid", [x]) as scope:
        return unary.negative(softplus(unary.negative(x)), scope)


def _bias_add(value: Any, bias: Any) -> Any:
    if bias.shape != value.shape[-1:]:
        raise invalid(
            "Must provide as many biases as the last dimension of the input tensor: "
            f"{show(bias.shape)} vs. {show(value.shape)}"
        )
    return value + bias


def _infer_bias_add(value: Tensor, bias: Tensor) -> Spec:
    if value.shape.rank in (0, 1):
        raise ValueError(f"Shape must be at least rank 2 but is rank {value.shape.rank}")
    return value.dtype, value.shape[:-1] + value.shape[-1:].merge_with(ranked(bias, 1))


_BIAS_ADD = defop(
    "BiasAdd",
    kernel=_bias_add,
    infer=_infer_bias_add,
    grad=lambda op, grad: [grad, _BIAS_ADD_GRAD(grad)],
    args=("value", "bias"),
    same_dtype=True,
)
_BIAS_ADD_GRAD: OpDef = defop(
    "BiasAddGrad",
    bind=precisely(lambda grad: np.add.reduce(grad, tuple(range(grad.ndim - 1)))),
    infer=lambda grad: (grad.dtype, [grad.shape[-1]]),
    grad=lambda op, grad: [shaping.broadcast_to(grad, shaping.shape(op.inputs[0]))],
)


def bias_add(
    value: Any, bias: Any, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Add a vector along the channel axis."""
    if not channels_first(data_format):
        return _BIAS_ADD(value, bias, name=name)
    with name_scope(name, "BiasAdd", [value, bias]) as scope:
        value = convert_to_tensor(value, name="value")
        spatial = len(known_sizes(value, "tf.nn.bias_add")) - 2
        column = shaping.reshape(convert_to_tensor(bias, value.dtype), [-1] + [1] * spatial)
        return binary.add(value, column, scope)


def xw_plus_b(x: Any, weights: Any, biases: Any, name: str | None = None) -> Tensor:
    with name_scope(name, "xw_plus_b", [x, weights, biases]) as scope:
        return bias_add(products.matmul(x, weights), biases, name=scope)


def relu_layer(x: Any, weights: Any, biases: Any, name: str | None = None) -> Tensor:
    with name_scope(name, "relu_layer", [x, weights, biases]) as scope:
        return relu(bias_add(products.matmul(x, weights), biases), scope)


def zero_fraction(value: Any, name: str | None = None) -> Tensor:
    with name_scope(name, "zero_fraction", [value]):
        return reductions.reduce_mean(casts.to_float(logic.equal(value, 0)), name="fraction")
