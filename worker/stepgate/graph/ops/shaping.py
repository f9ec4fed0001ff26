"""Reading a tensor's shape, and giving its elements another one."""

import math
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import as_dtype
from stepgate.graph.base.shapes import Sizes, TensorShape, broadcast_shapes
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import (
    constant,
    constant_shape,
    convert_to_tensor,
    partial_value,
)
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.framework.sparse_tensor import SparseTensor
from stepgate.graph.ops import casts
from stepgate.graph.ops.common import (
    INDICES,
    axis_in,
    combine,
    either,
    given,
    inserted,
    ints,
    invalid,
    require,
    show,
    static_int,
    static_ints,
    widened,
)
from stepgate.graph.registry import OpDef, Spec, defop

_SHAPE = defop(
    "Shape",
    kernel=lambda x, *, out_type: np.array(x.shape, out_type.np),
    infer=lambda x, *, out_type: (out_type, [x.shape.rank]),
    grad=NO_GRADIENT,
    partial=lambda op: op.inputs[0].shape.sizes,
)
_SIZE = defop(
    "Size",
    kernel=lambda x, *, out_type: out_type.np.type(x.size),
    infer=lambda x, *, out_type: (out_type, ()),
    grad=NO_GRADIENT,
)
_RANK = defop(
    "Rank",
    kernel=lambda x, *, out_type: out_type.np.type(x.ndim),
    infer=lambda x, *, out_type: (out_type, ()),
    grad=NO_GRADIENT,
)


def _measure(op_def: OpDef, value: Any, name: str | None, out_type: Any) -> Tensor:
    """Build a measuring op, or a constant where the static shape gives the answer."""
    out_type = as_dtype(out_type or dtypes.int32)
    with name_scope(name, op_def.type, [value]) as scope:
        value = convert_to_tensor(value)
        known: Any = value.shape.rank if op_def is _RANK else value.shape.num_elements()
        if known is None:
            return op_def(value, name=scope, out_type=out_type)
        known = value.shape.sizes if op_def is _SHAPE else known
        return constant(np.array(known, out_type.np), name=scope)


def shape(input: Any, name: str | None = None, out_type: Any = None) -> Any:
    if isinstance(input, SparseTensor):
        return casts.cast(input.dense_shape, out_type or dtypes.int32, name)
    return _measure(_SHAPE, input, name, out_type)


def size(input: Any, name: str | None = None, out_type: Any = None) -> Tensor:
    return _measure(_SIZE, input, name, out_type)


def rank(input: Any, name: str | None = None) -> Tensor:
    if isinstance(input, SparseTensor):
        return size(input.dense_shape, name)
    return _measure(_RANK, input, name, None)


def length(x: Tensor, axis: int) -> Any:
    """Return the size of one axis: an int if it is known, else a tensor."""
    known = x.shape[axis].value
    return shape(x)[axis] if known is None else known


def described_by(sizes: Tensor) -> TensorShape:
    """Return the static shape that a vector of sizes gives a new tensor."""
    require(sizes, INDICES, "shape")
    if sizes.shape.rank not in (None, 0, 1):
        raise ValueError(f"Shape must be rank 1 but is rank {sizes.shape.rank}")
    return TensorShape(partial_value(sizes))


def _reshape(x: Any, sizes: Any) -> Any:
    try:
        return x.reshape(sizes.tolist())
    except ValueError:
        wanted = math.prod(sizes.ravel().tolist())
        needs = f"requires a multiple of {-wanted}" if wanted < 0 else f"has {wanted}"
        raise invalid(
            f"Input to reshape is a tensor with {x.size} values, but the requested shape {needs}"
        ) from None


def _infer_reshape(x: Tensor, sizes: Tensor) -> Spec:
    require(sizes, INDICES, "shape")
    asked, have = partial_value(sizes), x.shape.num_elements()
    if asked is not None and any(n is not None and n < -1 for n in asked):
        raise ValueError(f"Dimension {min(n or 0 for n in asked)} must be >= -1")
    wanted = constant_shape(sizes).sizes
    if wanted is None or have is None or wanted.count(None) > 1:
        return x.dtype, wanted
    fixed = math.prod(n for n in wanted if n is not None)
    if None not in wanted and fixed != have:
        raise ValueError(
            f"Cannot reshape a tensor with {have} elements to shape {show(wanted)} "
            f"({fixed} elements)"
        )
    if fixed and have % fixed:
        raise ValueError(f"Dimension size must be evenly divisible by {fixed} but is {have}")
    return x.dtype, [have // fixed if n is None and fixed else n for n in wanted]


def restore_shape(op: Operation, grad: Tensor) -> list[Tensor | None]:
    """The gradient of an op that only rearranges the axes of its first input."""
    return [reshape(grad, shape(op.inputs[0])), *[None] * (len(op.inputs) - 1)]


def _squeezed(sizes: Sizes | None, axes: tuple[int, ...]) -> Sizes | None:
    if sizes is None or (not axes and None in sizes):
        return None
    dropped = [axis_in(a, len(sizes)) for a in axes] or [i for i, n in enumerate(sizes) if n == 1]
    for axis in dropped:
        if sizes[axis] not in (1, None):
            raise ValueError(
                f"Can not squeeze dim[{axis}], expected a dimension of 1, got {sizes[axis]}"
            )
    return tuple(n for axis, n in enumerate(sizes) if axis not in dropped)


def _broadcast(x: Any, sizes: Any) -> Any:
    result = np.empty(sizes.tolist(), x.dtype)
    if x.ndim > result.ndim:
        raise invalid(f"Unable to broadcast tensor of shape {show(x.shape)} to {show(sizes)}")
    result[...] = x
    return result


def _infer_broadcast(x: Tensor, sizes: Tensor) -> Spec:
    target = described_by(sizes)
    return x.dtype, target.merge_with(broadcast_shapes(x.shape, target))


def _sum_to_shape(x: Any, sizes: Any) -> Any:
    target = tuple(sizes.tolist())
    if x.shape == target:
        return x
    extra = x.ndim - len(target)
    axes = (*range(extra), *(extra + axis for axis, n in enumerate(target) if n == 1))
    return np.add.reduce(x, axes).reshape(target)


def _bind_sum_to_shape(op: Operation) -> Kernel:
    source, target = op.inputs[0].shape, op.outputs[0].shape
    kernel: Kernel = _sum_to_shape
    if source.sizes is not None and target.is_fully_defined() and 1 not in target.as_list():
        leading = tuple(range(len(source) - len(target)))
        kernel = lambda x, sizes: np.add.reduce(x, leading)  # noqa: E731
    return widened(kernel, op.outputs[0].dtype)


_RESHAPE = defop(
    "Reshape", kernel=_reshape, infer=_infer_reshape, grad=restore_shape, args=("tensor", "shape")
)
_EXPAND_DIMS = defop(
    "ExpandDims",
    kernel=lambda x, *, axis: x.reshape(inserted(x.shape, axis, 1)),
    infer=lambda x, *, axis: (x.dtype, inserted(x.shape.sizes, axis, 1)),
    grad=lambda op, grad: [squeeze(grad, op.attrs["axis"])],
    partial=lambda op: partial_value(op.inputs[0]) if op.inputs[0].shape.rank == 0 else None,
    args=("input",),
)
_SQUEEZE = defop(
    "Squeeze",
    kernel=lambda x, *, squeeze_dims: x.reshape(_squeezed(x.shape, squeeze_dims)),
    infer=lambda x, *, squeeze_dims: (x.dtype, _squeezed(x.shape.sizes, squeeze_dims)),
    grad=restore_shape,
    args=("input",),
)
_BROADCAST_TO = defop(
    "BroadcastTo",
    kernel=_broadcast,
    infer=_infer_broadcast,
    grad=lambda op, grad: [sum_like(grad, op.inputs[0]), None],
    args=("input", "shape"),
)
_SUM_TO_SHAPE = defop(
    "SumToShape",
    bind=_bind_sum_to_shape,
    infer=lambda x, sizes: (x.dtype, described_by(sizes)),
    grad=lambda op, grad: [broadcast_to(grad, shape(op.inputs[0])), None],
)


def _ensure(x: Any, *, shape: TensorShape) -> Any:
    if not shape.admits(x.shape):
        raise invalid(f"Shape of tensor {show(x.shape)} is not compatible with expected {shape}.")
    return x


_ENSURE_SHAPE = defop(
    "EnsureShape",
    kernel=_ensure,
    infer=lambda x, *, shape: (x.dtype, x.shape.merge_with(shape)),
    grad=lambda op, grad: [grad],
)


def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    return _RESHAPE(tensor, ints(shape), name=name)


def expand_dims(input: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    axis = either("axis", axis, "dim", dim)
    given("tf.expand_dims", axis=axis)
    return _EXPAND_DIMS(input, name=name, axis=static_int(axis, "axis"))


def squeeze(
    input: Any, axis: Any = None, name: str | None = None, squeeze_dims: Any = None
) -> Tensor:
    axis = either("axis", axis, "squeeze_dims", squeeze_dims)
    axes = () if axis is None else static_ints(axis, "axis")
    return _SQUEEZE(input, name=name, squeeze_dims=axes)


def broadcast_to(input: Any, shape: Any, name: str | None = None) -> Tensor:
    return _BROADCAST_TO(input, ints(shape), name=name)


def ensure_shape(x: Any, shape: Any, name: str | None = None) -> Tensor:
    """Give `x` a static shape, and check it in each run."""
    return _ENSURE_SHAPE(x, name=name, shape=TensorShape(shape))


def sum_like(grad: Tensor, x: Tensor) -> Tensor:
    """Sum `grad` over the axes along which `x` was broadcast."""
    if x.shape.is_fully_defined() and grad.shape == x.shape:
        return grad
    return _SUM_TO_SHAPE(grad, shape(x))


def unbroadcast(grad: Tensor, x: Tensor, *others: Tensor) -> Tensor:
    """Like `sum_like`, but with no op where the shapes of `others` cannot have stretched `x`."""
    kept = all(other is x or _covers(x.shape.sizes, other.shape.sizes) for other in others)
    return grad if kept else sum_like(grad, x)


def _covers(mine: Sizes | None, theirs: Sizes | None) -> bool:
    if mine is None or theirs is None or len(mine) < len(theirs):
        return theirs == ()
    return all(b == 1 or a not in (1, None) for a, b in zip(mine[::-1], theirs[::-1], strict=False))


def merge_leading(x: Tensor, count: int) -> Tensor:
    """Make one axis of the first `count`, or add one if `count` is 0."""
    if count == 1:
        return x
    sizes = x.shape.as_list()
    rows = combine(math.prod, sizes[:count])
    rest = [length(x, axis) for axis in range(count, len(sizes))]
    return reshape(x, [-1 if rows is None else rows, *rest])


def shape_n(input: Any, out_type: Any = None, name: str | None = None) -> list[Tensor]:
    return [shape(tensor, name or "ShapeN", out_type) for tensor in input]
