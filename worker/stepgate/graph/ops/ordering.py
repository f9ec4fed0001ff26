"""Finding the largest and smallest elements, and sorting."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.base.shapes import merge_size
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.ops import shaping
from stepgate.graph.ops.common import (
    BOOLS,
    FLOATS,
    INDICES,
    REALS,
    either,
    invalid,
    known_int,
    replaced,
    require,
    static_int,
)
from stepgate.graph.registry import Spec, defop


def _arg_extreme(type: str, find: Callable[..., Any], worst: float) -> Callable[..., Tensor]:
    def kernel(x: Any, *, axis: int, output_type: DType) -> Any:
        if x.shape[axis] == 0:
            raise invalid(f"Reduction axis {axis} is empty in shape {list(x.shape)}")
        if x.dtype.kind == "f" and np.isnan(x).any():  # numpy would pick the NaN.
            x = np.where(np.isnan(x), worst, x)
        return find(x, axis).astype(output_type.np, copy=False)

    def infer(x: Tensor, *, axis: int, output_type: DType) -> Spec:
        require(x, (*REALS, *BOOLS), "input")
        return output_type, replaced(x.shape.sizes, axis)

    op_def = defop(type, kernel=kernel, infer=infer, grad=NO_GRADIENT, args=("input",))

    def build(
        input: Any,
        axis: Any = None,
        name: str | None = None,
        dimension: Any = None,
        output_type: Any = dtypes.int64,
    ) -> Tensor:
        axis = either("axis", axis, "dimension", dimension)
        axis = 0 if axis is None else static_int(axis, "axis")
        return op_def(input, name=name, axis=axis, output_type=as_dtype(output_type))

    return build


argmax = _arg_extreme("ArgMax", np.argmax, -np.inf)
argmin = _arg_extreme("ArgMin", np.argmin, np.inf)


def _order(x: Any, *, axis: int, descending: bool) -> Any:
    """Sort stably in either direction; negating would overflow on integers."""
    if not descending:
        return np.argsort(x, axis, kind="stable").astype(np.int32)
    backwards = np.argsort(np.flip(x, axis), axis, kind="stable")
    return (x.shape[axis] - 1 - np.flip(backwards, axis)).astype(np.int32)


def _check_k(columns: int | None, k: int | None) -> int | None:
    if k is not None and (k < 0 or (columns is not None and columns < k)):
        raise ValueError(f"input must have at least k columns. Had {columns}, needed {k}")
    return k


def _top_k(x: Any, k: Any) -> tuple[Any, Any]:
    indices = _order(x, axis=-1, descending=True)[..., : _check_k(x.shape[-1], int(k))]
    return np.take_along_axis(x, indices, -1), indices


def _infer_top_k(x: Tensor, k: Tensor) -> list[Spec]:
    count = _check_k(x.shape.with_rank_at_least(1)[-1].value, known_int(k))
    sizes = replaced(x.shape.sizes, -1, count)
    return [(require(x, REALS, "input"), sizes), (dtypes.int32, sizes)]


def _put_along(values: Any, indices: Any, sizes: Any, *, axis: int) -> Any:
    result = np.zeros(sizes.tolist(), values.dtype)
    np.put_along_axis(result, indices, values, axis)
    return result


def _in_top_k(predictions: Any, targets: Any, k: Any) -> Any:
    valid = (targets >= 0) & (targets < predictions.shape[1])
    own = np.take_along_axis(predictions, np.where(valid, targets, 0)[:, None], 1)
    return valid & np.isfinite(predictions).all(1) & ((predictions > own).sum(1) < k)


def _infer_in_top_k(predictions: Tensor, targets: Tensor, k: Tensor) -> Spec:
    require(predictions, FLOATS, "predictions")
    require(targets, INDICES, "targets")
    return dtypes.bool_, [merge_size(ranked(predictions, 2)[0], ranked(targets, 1)[0])]


_ARGSORT = defop(
    "ArgSort", kernel=_order, infer=lambda x, **attrs: (dtypes.int32, x.shape), grad=NO_GRADIENT
)
# These two are each other's gradient as long as no index repeats along the axis.
_TAKE_ALONG = defop(
    "TakeAlongAxis",
    kernel=np.take_along_axis,
    infer=lambda x, indices, *, axis: (x.dtype, indices.shape),
    grad=lambda op, grad: [
        _PUT_ALONG(grad, op.inputs[1], shaping.shape(op.inputs[0]), **op.attrs),
        None,
    ],
)
_PUT_ALONG: Any = defop(
    "PutAlongAxis",
    kernel=_put_along,
    infer=lambda values, indices, sizes, *, axis: (values.dtype, shaping.described_by(sizes)),
    grad=lambda op, grad: [_TAKE_ALONG(grad, op.inputs[1], **op.attrs), None, None],
)
_TOP_K = defop(
    "TopKV2",
    kernel=_top_k,
    infer=_infer_top_k,
    grad=lambda op, grad, _: [
        _PUT_ALONG(grad, op.outputs[1], shaping.shape(op.inputs[0]), axis=-1),
        None,
    ],
    args=("input", "k"),
)
_IN_TOP_K = defop("InTopKV2", kernel=_in_top_k, infer=_infer_in_top_k, grad=NO_GRADIENT)


class TopKV2(NamedTuple):
    values: Tensor
    indices: Tensor


def top_k(input: Any, k: Any = 1, sorted: bool = True, name: str | None = None) -> TopKV2:
    """Return the `k` largest along the last axis. They come sorted even when they need not."""
    return TopKV2(*_TOP_K.op(input, k, name=name).outputs)


def in_top_k(predictions: Any, targets: Any, k: Any, name: str | None = None) -> Tensor:
    """Tell whether each target is among its row's `k` largest; ties count in its favour."""
    with name_scope(name, "in_top_k", [predictions, targets]):
        return _IN_TOP_K(predictions, targets, k)


def argsort(
    values: Any,
    axis: Any = -1,
    direction: str = "ASCENDING",
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the order that sorts `values`. It is stable even when it need not be."""
    if direction.upper() not in ("ASCENDING", "DESCENDING"):
        raise ValueError(f"`direction` must be ASCENDING or DESCENDING, but is {direction}.")
    descending, axis = direction.upper() == "DESCENDING", static_int(axis, "axis")
    return _ARGSORT(values, name=name or "argsort", axis=axis, descending=descending)


def sort(values: Any, axis: Any = -1, direction: str = "ASCENDING", name: Any = None) -> Tensor:
    with name_scope(name, "sort", [values]) as scope:
        values, axis = convert_to_tensor(values), static_int(axis, "axis")
        return _TAKE_ALONG(values, argsort(values, axis, direction), name=scope, axis=axis)
