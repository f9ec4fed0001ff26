"""Sums, means, extremes and running totals along axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType
from stepgate.graph.base.shapes import Sizes
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import constant, constant_value, convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.ops import binary, casts, logic, ranges, shaping, unary
from stepgate.graph.ops.basic import stop_gradient
from stepgate.graph.ops.common import (
    BOOLS,
    INDICES,
    NUMBERS,
    REALS,
    axis_in,
    blank,
    either,
    ints,
    like_float,
    require,
    static_int,
    widened,
)
from stepgate.graph.registry import OpDef, Spec, defop

Axes = tuple[int, ...]

# Called directly, these skip the Python layer of np.sum and its kin.
_add: Kernel = np.add.reduce
_multiply: Kernel = np.multiply.reduce
_maximum: Kernel = np.maximum.reduce
_minimum: Kernel = np.minimum.reduce


def _axes(axes: Any, rank: int) -> Axes:
    listed = axes.ravel().tolist()
    for axis in listed:
        if not -rank <= axis < rank:
            raise ValueError(f"Invalid reduction dimension {axis} for input with {rank} dimensions")
    return tuple(sorted({axis % rank for axis in listed}))


def _fixed_axes(axes: Tensor, rank: int | None) -> Axes | None:
    known = constant_value(axes)
    return None if known is None or rank is None else _axes(known, rank)


def _reduced(sizes: Sizes, axes: Axes, keep: bool) -> Sizes:
    return tuple(1 if a in axes else n for a, n in enumerate(sizes) if keep or a not in axes)


def _reduction(
    type: str, reduce: Callable[[Any, Axes, bool], Any], allowed: Sequence[DType], grad: Any
) -> OpDef:
    def infer(x: Tensor, axes: Tensor, *, keep_dims: bool) -> Spec:
        require(x, allowed, "input")
        require(axes, INDICES, "reduction_indices")
        sizes, fixed = x.shape.sizes, _fixed_axes(axes, x.shape.rank)
        if sizes is None or fixed is None:
            return x.dtype, [None] * len(sizes) if keep_dims and sizes is not None else None
        return x.dtype, _reduced(sizes, fixed, keep_dims)

    def bind(op: Operation) -> Kernel:
        x, keep = op.inputs[0], op.attrs["keep_dims"]
        fixed = _fixed_axes(op.inputs[1], x.shape.rank)
        if fixed is None:
            return widened(lambda x, axes: reduce(x, _axes(axes, x.ndim), keep), x.dtype)
        return widened(lambda x, axes: reduce(x, fixed, keep), x.dtype)

    return defop(type, bind=bind, infer=infer, grad=grad, args=("input", "reduction_indices"))


def _mean(x: Any, axes: Axes, keep: bool) -> Any:
    whole = x.dtype.kind in "iu"
    total = _add(x, axes, np.int64 if whole else None, keepdims=keep)
    count = x.size // (total.size or 1)
    return binary.truncated_quotient(total, count).astype(x.dtype) if whole else total / count


def extreme(dtype: np.dtype[Any], highest: bool) -> Any:
    """Return the highest or the lowest value of a type, infinities included."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return np.inf if highest else -np.inf


def _bind_spread(op: Operation) -> Kernel:
    average, fixed = op.attrs["average"], _fixed_axes(op.inputs[2], op.outputs[0].shape.rank)

    def spread(x: Any, sizes: Any, axes: Any) -> Any:
        result = np.empty(sizes.tolist(), x.dtype)
        if x.ndim:
            x = x.reshape(_reduced(result.shape, fixed or _axes(axes, result.ndim), True))
        result[...] = x / (result.size // (x.size or 1) or 1) if average else x
        return result

    return spread


def _spread_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    total = (_MEAN if op.attrs["average"] else _SUM)(grad, op.inputs[2], keep_dims=False)
    return [shaping.reshape(total, shaping.shape(op.inputs[0])), None, None]


# Copies a reduction's result back over the axes that it reduced.
_SPREAD = defop(
    "Spread",
    bind=_bind_spread,
    infer=lambda x, sizes, axes, *, average: (x.dtype, shaping.described_by(sizes)),
    grad=_spread_gradient,
)


def _spread(op: Operation, value: Tensor, average: bool = False) -> Tensor:
    return _SPREAD(value, shaping.shape(op.inputs[0]), op.inputs[1], average=average)


def _extreme_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    """Share the gradient evenly among ties."""
    x, axes = op.inputs
    chosen = casts.cast(logic.equal(x, _spread(op, op.outputs[0])), grad.dtype)
    return [chosen / _SUM(chosen, axes, keep_dims=True) * _spread(op, grad), None]


def _product_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    """Multiply by the product of the other elements, with care not to divide by a zero."""
    x, axes = op.inputs
    zero = casts.cast(logic.equal(x, 0), x.dtype)
    nonzero = x + zero
    others = _PROD(nonzero, axes, keep_dims=True) / nonzero
    spoiled = _SUM(zero, axes, keep_dims=True) > zero
    return [_spread(op, grad) * logic.where_v2(spoiled, 0, others), None]


_SUM = _reduction(
    "Sum",
    lambda x, axes, keep: _add(x, axes, x.dtype, keepdims=keep),
    NUMBERS,
    lambda op, grad: [_spread(op, grad), None],
)
_MEAN = _reduction("Mean", _mean, NUMBERS, lambda op, grad: [_spread(op, grad, True), None])
_PROD = _reduction(
    "Prod",
    lambda x, axes, keep: _multiply(x, axes, x.dtype, keepdims=keep),
    NUMBERS,
    _product_gradient,
)
_MAX = _reduction(
    "Max",
    lambda x, axes, keep: _maximum(x, axes, keepdims=keep, initial=extreme(x.dtype, False)),
    REALS,
    _extreme_gradient,
)
_MIN = _reduction(
    "Min",
    lambda x, axes, keep: _minimum(x, axes, keepdims=keep, initial=extreme(x.dtype, True)),
    REALS,
    _extreme_gradient,
)
_ALL = _reduction("All", lambda x, axes, keep: x.all(axes, keepdims=keep), BOOLS, NO_GRADIENT)
_ANY = _reduction("Any", lambda x, axes, keep: x.any(axes, keepdims=keep), BOOLS, NO_GRADIENT)


def _reducer(default_name: str, build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool | None = None,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: bool | None = None,
    ) -> Tensor:
        """Reduce along `axis`, or along every axis if it is None."""
        axis = either("axis", axis, "reduction_indices", reduction_indices)
        keep = bool(either("keepdims", keepdims, "keep_dims", keep_dims))
        with name_scope(name, default_name, [input_tensor, axis]) as scope:
            x = convert_to_tensor(input_tensor, name="input")
            if axis is not None:
                return build(x, ints(axis), name=scope, keep_dims=keep)
            rank = x.shape.rank
            axes = ranges.range_(shaping.rank(x)) if rank is None else ints(range(rank))
            result = build(x, axes, name=scope, keep_dims=keep)
            result.set_shape(None if keep else ())
            return result

    return reduce


def _log_sum_exp(x: Tensor, axes: Any, *, name: str, keep_dims: bool) -> Tensor:
    peak = reduce_max(x, axes, True)
    peak = stop_gradient(logic.where_v2(logic.is_finite(peak), peak, 0))
    logs = unary.log(reduce_sum(unary.exp(x - peak), axes, keep_dims))
    return binary.add(logs, reduce_sum(peak, axes, keep_dims), name)


def _variance(x: Tensor, axes: Any, *, name: str, keep_dims: bool) -> Tensor:
    like_float(x)
    return reduce_mean(unary.square(x - reduce_mean(x, axes, True)), axes, keep_dims)


reduce_sum = _reducer("Sum", _SUM)
reduce_mean = _reducer("Mean", _MEAN)
reduce_prod = _reducer("Prod", _PROD)
reduce_max = _reducer("Max", _MAX)
reduce_min = _reducer("Min", _MIN)
reduce_all = _reducer("All", _ALL)
reduce_any = _reducer("Any", _ANY)
reduce_logsumexp = _reducer("ReduceLogSumExp", _log_sum_exp)
reduce_variance = _reducer("reduce_variance", _variance)
reduce_std = _reducer(
    "reduce_std",
    lambda x, axes, *, name, keep_dims: unary.sqrt(reduce_variance(x, axes, keep_dims)),
)


def count_nonzero(
    input_tensor: Any = None,
    axis: Any = None,
    keepdims: bool | None = None,
    dtype: Any = dtypes.int64,
    name: str | None = None,
    reduction_indices: Any = None,
    keep_dims: bool | None = None,
    input: Any = None,
) -> Any:
    values = either("input", input, "input_tensor", input_tensor)
    with name_scope(name, "count_nonzero", [values]):
        x = convert_to_tensor(values)
        zero = constant(blank((), x.dtype.np), name="zeros")
        hits = casts.cast(logic.not_equal(x, zero), dtypes.int64)
        return casts.cast(
            reduce_sum(hits, axis, keepdims, None, reduction_indices, keep_dims), dtype
        )


def _scan(type: str, ufunc: np.ufunc, grad: Any) -> Callable[..., Tensor]:
    def kernel(x: Any, *, axis: int, exclusive: bool, reverse: bool) -> Any:
        order = slice(None, None, -1 if reverse else 1)
        totals = ufunc.accumulate(x.swapaxes(axis, 0)[order], 0, x.dtype)
        if exclusive:
            totals = np.roll(totals, 1, 0)
            totals[:1] = ufunc.identity
        return totals[order].swapaxes(axis, 0)

    def infer(x: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Spec:
        if x.shape.rank is not None:
            axis_in(axis, x.shape.rank)
        return require(x, NUMBERS), x.shape

    op_def = defop(type, kernel=kernel, infer=infer, grad=grad, args=("x",))

    def build(
        x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: Any = None
    ) -> Tensor:
        axis = static_int(axis, "axis")
        return op_def(x, name=name, axis=axis, exclusive=exclusive, reverse=reverse)

    return build


def _sum_backwards(op: Operation, grad: Tensor) -> Tensor:
    return cumsum(grad, op.attrs["axis"], op.attrs["exclusive"], not op.attrs["reverse"])


cumsum = _scan("Cumsum", np.add, lambda op, grad: [_sum_backwards(op, grad)])
cumprod = _scan(
    "Cumprod",
    np.multiply,
    lambda op, grad: [binary.div_no_nan(_sum_backwards(op, grad * op.outputs[0]), op.inputs[0])],
)
