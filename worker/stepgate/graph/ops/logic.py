"""Comparisons, boolean operators, and choosing elements by a condition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType
from stepgate.graph.base.shapes import broadcast_shapes
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.ops import shaping
from stepgate.graph.ops.basic import zeros_like
from stepgate.graph.ops.common import BOOLS, FLOATS, NUMBERS, REALS, invalid, require, show
from stepgate.graph.ops.pairwise import pairwise
from stepgate.graph.registry import Spec, defop

_ANY = (*NUMBERS, dtypes.bool_, dtypes.string)

equal = pairwise("Equal", np.equal, _ANY, result=dtypes.bool_)
not_equal = pairwise("NotEqual", np.not_equal, _ANY, result=dtypes.bool_)
less = pairwise("Less", np.less, REALS, result=dtypes.bool_)
less_equal = pairwise("LessEqual", np.less_equal, REALS, result=dtypes.bool_)
greater = pairwise("Greater", np.greater, REALS, result=dtypes.bool_)
greater_equal = pairwise("GreaterEqual", np.greater_equal, REALS, result=dtypes.bool_)
logical_and = pairwise("LogicalAnd", np.logical_and, BOOLS)
logical_or = pairwise("LogicalOr", np.logical_or, BOOLS)
logical_xor = pairwise("LogicalXor", np.logical_xor, BOOLS)


def _predicate(type: str, kernel: Kernel, allowed: Sequence[DType]) -> Callable[..., Tensor]:
    def infer(x: Tensor) -> Spec:
        require(x, allowed)
        return dtypes.bool_, x.shape

    op_def = defop(type, kernel=kernel, infer=infer, grad=NO_GRADIENT, args=("x",))
    return lambda x, name=None: op_def(x, name=name)


logical_not = _predicate("LogicalNot", np.logical_not, BOOLS)
is_nan = _predicate("IsNan", np.isnan, FLOATS)
is_inf = _predicate("IsInf", np.isinf, FLOATS)
is_finite = _predicate("IsFinite", np.isfinite, FLOATS)


def _select(condition: Any, x: Any, y: Any) -> Any:
    if x.shape != y.shape or condition.shape not in (x.shape, x.shape[:1], ()):
        raise invalid(
            "Inputs to Select must have the same size and shape, but the condition is "
            f"{show(condition.shape)}, 'then' is {show(x.shape)} and 'else' is {show(y.shape)}"
        )
    return np.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


def _infer_select(condition: Tensor, x: Tensor, y: Tensor) -> Spec:
    require(condition, BOOLS, "condition")
    shape, rank = x.shape.merge_with(y.shape), condition.shape.rank
    if rank == 1 and shape.rank is not None:
        return x.dtype, shape[:1].merge_with(condition.shape).concatenate(shape[1:])
    return x.dtype, shape.merge_with(condition.shape) if rank and rank > 1 else shape


def _select_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    zeros = zeros_like(grad)
    return [None, where(op.inputs[0], grad, zeros), where(op.inputs[0], zeros, grad)]


def _infer_select_v2(condition: Tensor, x: Tensor, y: Tensor) -> Spec:
    require(condition, BOOLS, "condition")
    return x.dtype, broadcast_shapes(condition.shape, broadcast_shapes(x.shape, y.shape))


def _select_v2_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    condition, x, y = op.inputs
    return [
        None,
        shaping.unbroadcast(where_v2(condition, grad, 0), x, y, condition),
        shaping.unbroadcast(where_v2(condition, 0, grad), y, x, condition),
    ]


_CHOICE: dict[str, Any] = {"args": ("condition", "t", "e"), "same_dtype": (1, 2)}
_SELECT = defop("Select", kernel=_select, infer=_infer_select, grad=_select_gradient, **_CHOICE)
_SELECT_V2 = defop(
    "SelectV2", kernel=np.where, infer=_infer_select_v2, grad=_select_v2_gradient, **_CHOICE
)
_WHERE = defop(
    "Where",
    kernel=lambda condition: np.argwhere(condition).astype(np.int64, copy=False),
    infer=lambda condition: (dtypes.int64, [None, condition.shape.rank]),
    grad=NO_GRADIENT,
    args=("condition",),
)


def _chooser(select: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def choose(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
        """Take from `x` where `condition` holds, else from `y`; with neither, list the places."""
        if (x is None) != (y is None):
            raise ValueError("x and y must both be non-None or both be None.")
        return _WHERE(condition, name=name) if x is None else select(condition, x, y, name=name)

    return choose


# The first takes a vector condition to choose rows; the second broadcasts as numpy does.
where = _chooser(_SELECT)
where_v2 = _chooser(_SELECT_V2)
