"""All that an expression can call. Each function takes the budget, then its own arguments.

The parser checks a call against the function's signature, so numpy's `out=` is out of reach.
An ExpressionError raised here continues a sentence that starts with the function's name.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate_common.errors import ExpressionError
from stepgate_common.frame import Array
from stepgate_common.language.expressions.budget import Budget, extent
from stepgate_common.tensors.arrays import numeric_dtype

Function = Callable[..., Any]

_MAX_INTEGERS = 64
# The work for each element, relative to an addition.
_MATH_WORK = 8
_SORT_WORK = 32
_PRODUCTS_PER_WORK = 16  # BLAS is that much quicker than a plain loop.


def _integers(value: Any) -> tuple[int, ...]:
    array = np.asarray(value)
    if (
        array.ndim > 1
        or array.size > _MAX_INTEGERS
        or (array.size and array.dtype.kind not in "iu")
    ):
        raise ExpressionError("needs a whole number, or a short list of them, as a shape or axis.")
    return tuple(array.ravel().tolist())


def _axis(value: Any) -> Any:
    if value is None:
        return None
    axes = _integers(value)
    return axes[0] if len(axes) == 1 else axes


def _is_literal(value: Any) -> bool:
    return type(value) in (bool, int, float)


def _broadcast(budget: Budget, function: Function, work: int, *values: Any) -> Any:
    arrays = [budget.numbers(value) for value in values]
    size = extent(np.broadcast_shapes(*(array.shape for array in arrays)))
    if all(map(_is_literal, values)):
        return _of_literals(function, values)
    budget.spend(size, size * work, *(array for array in arrays if array.ndim))
    # A literal stays a Python number, so that `x * 2.5` keeps the dtype of x.
    return function(*(v if _is_literal(v) else a for v, a in zip(values, arrays, strict=True)))


def _of_literals(function: Function, values: tuple[Any, ...]) -> Any:
    if function in (np.add, np.subtract, np.multiply, np.power):
        # Whole numbers would wrap in `10**30`, and be refused in `10**-3`.
        rough = function(float(values[0]), float(values[1])).item()
        if not (abs(rough) < 2**63 and rough.is_integer()) or min(values) < 0:
            whole = all(type(value) is int for value in values) and abs(rough) < 2**53
            return int(rough) if whole and rough.is_integer() else rough
    return np.asarray(function(*values)).item()


def _unary(function: Function, work: int = 1) -> Function:
    return lambda budget, x: _broadcast(budget, function, work, x)


def _binary(function: Function, work: int = 1) -> Function:
    return lambda budget, x, y: _broadcast(budget, function, work, x, y)


def _where(budget: Budget, condition: Any, x: Any = ..., y: Any = ...) -> Any:
    if x is ... and y is ...:
        return _argwhere(budget, condition).T
    return _broadcast(budget, np.where, 2, condition, x, y)


def _clip(budget: Budget, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _broadcast(budget, np.maximum, 1, x, min)
    return x if max is None else _broadcast(budget, np.minimum, 1, x, max)


def _round(budget: Budget, x: Any, decimals: Any = 0) -> Any:
    if abs(_axis(decimals)) > 308:
        raise ExpressionError("takes at most 308 decimals.")
    return _broadcast(budget, lambda array: np.round(array, _axis(decimals)), _MATH_WORK, x)


def _isclose(budget: Budget, x: Any, y: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    gap = FUNCTIONS["abs"](budget, FUNCTIONS["subtract"](budget, x, y))
    slack = FUNCTIONS["multiply"](budget, FUNCTIONS["abs"](budget, y), rtol)
    near = FUNCTIONS["less_equal"](budget, gap, FUNCTIONS["add"](budget, slack, atol))
    return near & np.isfinite(gap) | FUNCTIONS["equal"](budget, x, y)


def _allclose(budget: Budget, x: Any, y: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return np.all(_isclose(budget, x, y, rtol, atol))


def _cast(name: str) -> Function:
    def cast(budget: Budget, x: Any) -> Array:
        array = budget.numbers(x)
        budget.spend(array.size, array.size, np.empty(0, numeric_dtype(name)))
        return array.real.astype(numeric_dtype(name))

    return cast


def _reducible(budget: Budget, x: Any, axis: Any, work: int, copies: int) -> Array:
    """Pay for a reduction that makes `copies` temporary arrays as large as its input."""
    array = budget.numbers(x)
    axes = range(array.ndim) if axis is None else _integers(axis)
    kept = [n for i, n in enumerate(array.shape) if i not in axes and i - array.ndim not in axes]
    budget.spend(extent(kept) + copies * array.size, extent(array.shape) * work, array)
    return array


def _reduction(function: Function, work: int = 1, copies: int = 0) -> Function:
    def reduce(budget: Budget, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        array = _reducible(budget, x, axis, work, copies)
        return function(array, axis=_axis(axis), keepdims=bool(keepdims))

    return reduce


def _average(function: Function) -> Function:
    """Wrap a kind of mean so that it gives NaN for no elements, where numpy would also warn."""

    def average(array: Array, axis: Any, keepdims: bool) -> Any:
        if not array.size:
            return array.sum(axis, keepdims=keepdims) * np.nan
        return function(array, axis=axis, keepdims=keepdims)

    return average


def _nanmean(array: Array, **options: Any) -> Any:
    return np.nansum(array, **options) / np.count_nonzero(~np.isnan(array), **options)


def _norm(
    budget: Budget, x: Any, ord: Any = None, axis: Any = None, *, keepdims: Any = False
) -> Any:
    array = _reducible(budget, x, axis, _MATH_WORK, copies=1)
    order = None if ord is None else float(budget.numbers(ord).item())
    of_matrix = (array.ndim if axis is None else len(_integers(axis))) == 2
    if of_matrix and order in (2, -2):
        raise ExpressionError("cannot find singular values. Leave out `ord` for the L2 norm.")
    return np.linalg.norm(array, order, _axis(axis), bool(keepdims))


def _percentile(scale: float) -> Function:
    def percentile(budget: Budget, x: Any, q: Any, axis: Any = None) -> Any:
        shares = budget.numbers(q)
        array = _reducible(budget, x, axis, _SORT_WORK * max(1, shares.size), 1 + shares.size)
        return np.quantile(array, shares / scale, axis=_axis(axis))

    return percentile


def _along(function: Function, work: int, default_axis: int | None) -> Function:
    def along(budget: Budget, x: Any, axis: Any = default_axis) -> Any:
        return function(_reducible(budget, x, None, work, copies=2), axis=_axis(axis))

    return along


def _unique(budget: Budget, x: Any) -> Array:
    return np.unique(_reducible(budget, x, None, 4 * _SORT_WORK, copies=4))


def _argwhere(budget: Budget, x: Any) -> Array:
    array = _reducible(budget, x, None, 2, copies=0)
    indices = 2 * int(np.count_nonzero(array)) * array.ndim
    budget.spend(indices, indices)
    return np.argwhere(array)


def _matmul(budget: Budget, x: Any, y: Any) -> Any:
    left, right = budget.numbers(x), budget.numbers(y)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    size = extent(batch + left.shape[-2:-1] + right.shape[1:][-1:])
    work = size * extent(left.shape[-1:])
    dtype = np.result_type(left, right)
    if dtype.char in "fd":
        work //= _PRODUCTS_PER_WORK
    budget.spend(size + left.size + right.size, 2 * work + size, left, right)
    # numpy may use its slow loop on strided operands.
    return np.matmul(np.asarray(left, dtype, "C"), np.asarray(right, dtype, "C"))


def _dot(budget: Budget, x: Any, y: Any) -> Any:
    if np.ndim(y) > 2:
        raise ExpressionError("takes a vector or a matrix on its right. Use @ for batches.")
    if np.ndim(x) and np.ndim(y):
        return _matmul(budget, x, y)
    return FUNCTIONS["multiply"](budget, x, y)


def _reshape(budget: Budget, x: Any, shape: Any = -1) -> Array:
    array = np.asarray(x)
    if not array.flags.c_contiguous:
        budget.spend(array.size, array.size, array)
    return array.reshape(_integers(shape))


def _transpose(budget: Budget, x: Any, axes: Any = None) -> Array:
    return np.transpose(x, None if axes is None else _integers(axes))


def _full(budget: Budget, shape: Any, fill_value: Any) -> Array:
    lengths = _integers(shape)
    fill = budget.numbers(fill_value)
    budget.spend(extent(lengths), extent(lengths), fill)
    return np.full(lengths, fill)


def _full_like(budget: Budget, x: Any, fill_value: Any) -> Array:
    like = np.asarray(x)
    budget.numbers(np.empty(0, like.dtype))
    budget.spend(like.size, like.size, like)
    return np.full(like.shape, budget.numbers(fill_value).real, like.dtype)


def _arange(budget: Budget, start: Any, stop: Any = None, step: Any = 1) -> Array:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (budget.numbers(bound).item() for bound in bounds)
    size = max(0, math.ceil((stop - start) / step))
    budget.spend(size, size)
    return np.arange(start, stop, step)


def _eye(budget: Budget, n: Any) -> Array:
    size = extent(2 * _integers(n))
    budget.spend(size, size)
    return np.eye(_axis(n))


def make_list(budget: Budget, *items: Any) -> Array:
    """Stack the items of `[a, b]` or `(a, b)`."""
    arrays = [budget.numbers(item) for item in items]
    size = sum(array.size for array in arrays)
    budget.spend(size, size, *arrays)
    return np.stack(arrays) if arrays else np.empty(0)


def make_slice(budget: Budget, *bounds: Any) -> slice:
    """Build `start:stop:step`."""
    return slice(*bounds)


def subscript(budget: Budget, x: Any, *keys: Any) -> Array:
    """Index as numpy does. Whole numbers and slices give a view, and cost nothing."""
    array = np.asarray(x)
    exact: list[Any] = []
    # The same keys, but with one place on each axis that an array picks from.
    probe: list[Any] = []
    picks: list[tuple[int, ...]] = []
    for key in keys:
        if key is None or key is ... or isinstance(key, slice):
            probe.append(key)
        elif (key := np.asarray(key)).dtype.kind == "b":
            budget.spend(0, key.size)
            picks.append((int(np.count_nonzero(key)),))
            budget.spend(picks[-1][0] * key.ndim, 0)
            probe += [slice(1)] * key.ndim
        elif key.size and key.dtype.kind not in "iu":
            raise ExpressionError("needs whole numbers, slices or a mask, as in x[0, 2:5].")
        elif key.ndim:
            budget.spend(key.size, key.size)
            key = key.astype(np.intp)
            picks.append(key.shape)
            probe.append(slice(1))
        else:
            key = int(key)
            probe.append(key)
        exact.append(key)
    # With an ellipsis, a single element comes back as an array of the same dtype.
    rest = () if any(key is ... for key in keys) else (...,)
    if picks:
        size = extent(np.broadcast_shapes(*picks) + array[(*probe, *rest)].shape)
        budget.spend(size, size * (len(picks) + _MATH_WORK), array)
    return np.asarray(array[(*exact, *rest)])


def _numpy(wrap: Callable[..., Function], names: str, *costs: Any) -> dict[str, Function]:
    return {name: wrap(getattr(np, name), *costs) for name in names.split()}


FUNCTIONS: dict[str, Function] = {
    **_numpy(_unary, "abs absolute negative positive sign square floor ceil real imag"),
    **_numpy(_unary, "isnan isinf isfinite isposinf isneginf invert logical_not"),
    **_numpy(_unary, "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh", _MATH_WORK),
    **_numpy(_unary, "nan_to_num", _MATH_WORK),
    **_numpy(_binary, "add subtract multiply divide maximum minimum"),
    **_numpy(_binary, "equal not_equal less less_equal greater greater_equal"),
    **_numpy(_binary, "bitwise_and bitwise_or bitwise_xor logical_and logical_or"),
    **_numpy(_binary, "power mod floor_divide", 4 * _MATH_WORK),
    **_numpy(_reduction, "sum prod min max amin amax any all"),
    **_numpy(_reduction, "argmin argmax count_nonzero nansum ptp", 2, 1),
    **_numpy(_along, "sort argsort", _SORT_WORK, -1),
    **_numpy(_along, "cumsum", 2, None),
    **{name: _cast(name) for name in ("bool", "int32", "int64", "float16", "float32", "float64")},
    "bfloat16": _cast("bfloat16"),
    "mean": _reduction(_average(np.mean)),
    "std": _reduction(_average(np.std), 4, 1),
    "var": _reduction(_average(np.var), 4, 1),
    "median": _reduction(_average(np.median), _SORT_WORK, 1),
    "nanmin": _reduction(np.fmin.reduce, 2),
    "nanmax": _reduction(np.fmax.reduce, 2),
    "nanmean": _reduction(_nanmean, 4, 1),
    "norm": _norm,
    "percentile": _percentile(100),
    "quantile": _percentile(1),
    "where": _where,
    "clip": _clip,
    "round": _round,
    "isclose": _isclose,
    "allclose": _allclose,
    "unique": _unique,
    "argwhere": _argwhere,
    "matmul": _matmul,
    "dot": _dot,
    "shape": lambda budget, x: np.array(np.shape(x), np.int64),
    "size": lambda budget, x: np.size(x),
    "ndim": lambda budget, x: np.ndim(x),
    "len": lambda budget, x: len(x),
    "array": lambda budget, x: np.asarray(x),
    "reshape": _reshape,
    "ravel": lambda budget, x: _reshape(budget, x),
    "transpose": _transpose,
    "squeeze": lambda budget, x, axis=None: np.squeeze(x, _axis(axis)),
    "expand_dims": lambda budget, x, axis: np.expand_dims(x, _axis(axis)),
    "zeros": lambda budget, shape: _full(budget, shape, 0.0),
    "ones": lambda budget, shape: _full(budget, shape, 1.0),
    "full": _full,
    "zeros_like": lambda budget, x: _full_like(budget, x, 0),
    "ones_like": lambda budget, x: _full_like(budget, x, 1),
    "full_like": _full_like,
    "arange": _arange,
    "eye": _eye,
}
