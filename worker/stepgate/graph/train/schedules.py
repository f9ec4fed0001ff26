"""Learning rates that follow the global step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.framework.constants import convert_alike, convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import identity


@contextmanager
def _schedule(name: str, rate: Any, step: Any, *others: Any) -> Iterator[tuple[str, list[Tensor]]]:
    """Enter the schedule's scope, and yield its arguments in the type of the rate."""
    if step is None:
        raise ValueError(f"global_step is required for {name}.")
    with name_scope(name, values=[rate, step]) as scope:
        first = convert_to_tensor(rate, name="learning_rate")
        if not first.dtype.is_floating:
            first = ops.cast(first, dtypes.float32)
        rest = [convert_to_tensor(x, preferred_dtype=first.dtype) for x in (step, *others)]
        yield scope, [first, *(ops.cast(x, first.dtype) for x in rest)]


def _periods(step: Tensor, length: Tensor, staircase: bool) -> Tensor:
    return ops.floor(step / length) if staircase else step / length


def exponential_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    given = (learning_rate, global_step, decay_steps, decay_rate)
    with _schedule(name or "ExponentialDecay", *given) as (scope, (rate, step, length, decay)):
        return ops.multiply(rate, decay ** _periods(step, length, staircase), name=scope)


def natural_exp_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    with _schedule("NaturalExpRate", learning_rate, global_step, decay_rate) as (_, (_, _, decay)):
        factor = ops.exp(-decay)
    return exponential_decay(learning_rate, global_step, decay_steps, factor, staircase, name)


def inverse_time_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    given = (learning_rate, global_step, decay_steps, decay_rate)
    with _schedule(name or "InverseTimeDecay", *given) as (scope, (rate, step, length, decay)):
        return ops.truediv(rate, 1 + decay * _periods(step, length, staircase), name=scope)


def polynomial_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    end_learning_rate: Any = 0.0001,
    power: Any = 1.0,
    cycle: bool = False,
    name: str | None = None,
) -> Tensor:
    given = (learning_rate, global_step, decay_steps, end_learning_rate, power)
    with _schedule(name or "PolynomialDecay", *given) as (scope, (rate, step, length, end, p)):
        if cycle:
            length = length * ops.maximum(ops.ceil(step / length), 1)
        left = 1 - ops.minimum(step, length) / length
        return ops.add((rate - end) * left**p, end, name=scope)


def _cosine(rate: Tensor, fraction: Tensor, floor: Tensor, height: Any, name: str) -> Tensor:
    wave = 0.5 * height * (1 + ops.cos(math.pi * fraction))
    return ops.multiply(rate, (1 - floor) * wave + floor, name=name)


def cosine_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    alpha: Any = 0.0,
    name: str | None = None,
) -> Tensor:
    given = (learning_rate, global_step, decay_steps, alpha)
    with _schedule(name or "CosineDecay", *given) as (scope, (rate, step, length, floor)):
        return _cosine(rate, ops.minimum(step, length) / length, floor, 1.0, scope)


def cosine_decay_restarts(
    learning_rate: Any,
    global_step: Any,
    first_decay_steps: Any,
    t_mul: float = 2.0,
    m_mul: Any = 1.0,
    alpha: Any = 0.0,
    name: str | None = None,
) -> Tensor:
    given = (learning_rate, global_step, first_decay_steps, t_mul, m_mul, alpha)
    with _schedule(name or "SGDRDecay", *given) as (scope, (rate, step, length, t, m, floor)):
        done = step / length
        if t_mul == 1.0:
            restarts = ops.floor(done)
            fraction = done - restarts
        else:
            restarts = ops.floor(ops.log(1 - done * (1 - t)) / ops.log(t))
            fraction = (done - (1 - t**restarts) / (1 - t)) / t**restarts
        return _cosine(rate, fraction, floor, m**restarts, scope)


def piecewise_constant(
    x: Any, boundaries: Sequence[Any], values: Sequence[Any], name: str | None = None
) -> Tensor:
    """Return `values[i]`, where `i` counts the boundaries that `x` is above."""
    if len(boundaries) != len(values) - 1:
        raise ValueError("The length of boundaries should be 1 less than the length of values")
    with name_scope(name, "PiecewiseConstant", [x]) as scope:
        step = convert_to_tensor(x)
        result, *later = convert_alike(list(values))
        for boundary, value in zip(boundaries, later, strict=True):
            result = ops.where(step > ops.cast(boundary, step.dtype), value, result)
        return identity(result, scope)
