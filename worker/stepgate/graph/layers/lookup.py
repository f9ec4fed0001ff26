"""Activations, initializers and regularizers, which a layer takes as objects or by name."""

import functools
from collections.abc import Callable
from typing import Any

from stepgate.graph.base.namespace import named
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops


def _linear(x: Any) -> Any:
    return x


ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "exponential": ops.exp,
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
    **{
        name: getattr(ops.nn, name)
        for name in ("relu", "relu6", "elu", "selu", "softmax", "softplus", "softsign")
    },
}


def _random_normal(mean: float = 0.0, stddev: float = 0.05, seed: int | None = None) -> Any:
    return ops.random_normal_initializer(mean, stddev, seed)


def _truncated_normal(mean: float = 0.0, stddev: float = 0.05, seed: int | None = None) -> Any:
    return ops.truncated_normal_initializer(mean, stddev, seed)


def _random_uniform(minval: float = -0.05, maxval: float = 0.05, seed: int | None = None) -> Any:
    return ops.random_uniform_initializer(minval, maxval, seed)


INITIALIZERS: dict[str, Callable[..., Any]] = {
    "zeros": ops.zeros_initializer,
    "ones": ops.ones_initializer,
    "constant": ops.constant_initializer,
    "orthogonal": ops.orthogonal_initializer,
    "variance_scaling": ops.variance_scaling_initializer,
    "random_normal": _random_normal,
    "normal": _random_normal,
    "truncated_normal": _truncated_normal,
    "random_uniform": _random_uniform,
    "uniform": _random_uniform,
    "glorot_uniform": ops.glorot_uniform_initializer,
    "glorot_normal": ops.glorot_normal_initializer,
    **{
        name: getattr(ops.initializers, name)
        for name in ("he_uniform", "he_normal", "lecun_uniform", "lecun_normal")
    },
}


class L1L2:
    """The penalty `l1 * sum(|w|) + l2 * sum(w ** 2)`."""

    def __init__(self, l1: Any = 0.0, l2: Any = 0.0) -> None:
        self.l1, self.l2 = l1, l2

    def __call__(self, weights: Any) -> Tensor:
        terms = [
            scale * ops.reduce_sum(size(weights))
            for scale, size in ((self.l1, ops.abs), (self.l2, ops.square))
            if isinstance(scale, Tensor) or scale
        ]
        return functools.reduce(ops.add, terms) if terms else ops.zeros([], weights.dtype)


def _l1_l2(l1: float = 0.01, l2: float = 0.01) -> L1L2:
    return L1L2(l1, l2)


REGULARIZERS: dict[str, Callable[..., L1L2]] = {
    "l1": lambda l1=0.01, l=None: L1L2(l1=l1 if l is None else l),  # noqa: E741
    "l2": lambda l2=0.01, l=None: L1L2(l2=l2 if l is None else l),  # noqa: E741
    "l1_l2": _l1_l2,
}


def activation(identifier: Any) -> Any:
    if isinstance(identifier, str):
        return named("activation", ACTIVATIONS, identifier)
    return _linear if identifier is None else identifier


def initializer(identifier: Any) -> Any:
    if isinstance(identifier, str):
        return named("initializer", INITIALIZERS, identifier)()
    return identifier() if isinstance(identifier, type) else identifier


def regularizer(identifier: Any) -> Any:
    if isinstance(identifier, str):
        return named("regularizer", REGULARIZERS, identifier)()
    return identifier
