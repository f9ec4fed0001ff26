"""Reordering a tensor's axes."""

from typing import Any

from stepgate.graph.framework.constants import constant_value, convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.ops import ordering, ranges
from stepgate.graph.ops.common import INDICES, axis_in, ints, require, show
from stepgate.graph.ops.shaping import rank, size
from stepgate.graph.registry import Spec, defop


def _infer_transpose(x: Tensor, perm: Tensor) -> Spec:
    require(perm, INDICES, "perm")
    order, sizes = constant_value(perm), x.shape.sizes
    if order is None or sizes is None:
        count = perm.shape.num_elements() if sizes is None else len(sizes)
        return x.dtype, None if count is None else [None] * count
    if len(order) != len(sizes):
        raise ValueError(f"{show(order)} is not a permutation of {len(sizes)} dimensions")
    return x.dtype, [sizes[axis_in(axis, len(sizes))] for axis in order]


def _transpose_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    perm = op.inputs[1]
    return [transpose(grad, ordering.argsort(perm % size(perm, out_type=perm.dtype))), None]


_TRANSPOSE = defop(
    "Transpose",
    kernel=lambda x, perm: x.transpose(perm.tolist()),
    infer=_infer_transpose,
    grad=_transpose_gradient,
    args=("a", "perm"),
)


def transpose(a: Any, perm: Any = None, name: str | None = None, conjugate: bool = False) -> Tensor:
    """Reorder the axes; reverse them if `perm` is None."""
    with name_scope(name, "transpose", [a]) as scope:
        a = convert_to_tensor(a, name="a")
        if conjugate and a.dtype.is_complex:
            raise NotImplementedError("Stepgate's graph engine cannot conjugate complex tensors.")
        if perm is None:
            count = a.shape.rank
            perm = ranges.range_(rank(a) - 1, -1, -1) if count is None else range(count)[::-1]
        return _TRANSPOSE(a, ints(perm), name=scope)
