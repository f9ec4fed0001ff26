"""Putting tensors together and taking them apart: concat, split, stack, tile, pad, reverse."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.constants import constant_value, convert_to_tensor, partial_value
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.ops import ranges, reductions, segments, shaping, slicing
from stepgate.graph.ops.basic import identity
from stepgate.graph.ops.common import (
    INDICES,
    axis_in,
    blank,
    combine,
    inserted,
    ints,
    invalid,
    replaced,
    require,
    show,
    static_int,
    static_ints,
)
from stepgate.graph.registry import Spec, defop


def _concat(*parts: Any, axis: int) -> Any:
    try:
        return np.concatenate(parts, axis)
    except ValueError:
        shapes = " vs. ".join(show(part.shape) for part in parts)
        raise invalid(f"ConcatOp : Dimensions of inputs should match: {shapes}") from None


def _infer_concat(*parts: Tensor, axis: int) -> Spec:
    shape = TensorShape(None)
    for part in parts:
        if part.shape.rank == 0:
            raise ValueError("Can't concatenate scalars (use tf.stack instead)")
        shape = shape.merge_with(replaced(part.shape.sizes, axis, None))
    total = combine(sum, (part.shape[axis].value for part in parts))
    return parts[0].dtype, replaced(shape.sizes, axis, total)


def _concat_gradient(op: Operation, grad: Tensor) -> list[Tensor]:
    axis = op.attrs["axis"]
    return split(grad, [shaping.length(part, axis) for part in op.inputs], axis)


def _joined_values(op: Operation) -> list[int | None] | None:
    parts = [partial_value(part) for part in op.inputs]
    if op.outputs[0].shape.rank != 1 or None in parts:
        return None
    return [size for part in parts for size in part or ()]


def _infer_stack(*parts: Tensor, axis: int) -> Spec:
    shape = TensorShape(None)
    for part in parts:
        shape = shape.merge_with(part.shape)
    return parts[0].dtype, inserted(shape.sizes, axis, len(parts))


def _stack(*parts: Any, axis: int) -> Any:
    if any(part.shape != parts[0].shape for part in parts):
        shapes = " vs. ".join(show(part.shape) for part in parts)
        raise invalid(f"Shapes of all inputs must match: {shapes}")
    if axis == 0 and parts[0].dtype.kind != "O":
        return np.array(parts)
    return np.stack(parts, axis)


def _unstack(x: Any, *, num: int, axis: int) -> list[Any]:
    if x.shape[axis] != num:
        raise invalid(f"Input shape axis {axis} must equal {num}, got shape {show(x.shape)}")
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, index, ...)] for index in range(num)]


def _infer_unstack(x: Tensor, *, num: int, axis: int) -> list[Spec]:
    rest = replaced(x.shape.sizes, axis)
    x.shape[axis].merge_with(num)
    return [(x.dtype, rest)] * num


def _even_sizes(total: int | None, count: int) -> list[int | None]:
    if count < 1 or (total is not None and total % count):
        raise ValueError(
            "Number of ways to split should evenly divide the split dimension: "
            f"its size must be evenly divisible by {count} but is {total}"
        )
    return [None if total is None else total // count] * count


def _listed_sizes(total: int | None, sizes: Sequence[int | None]) -> list[int | None]:
    """Work out a size given as -1, and check that the sizes add up."""
    listed = combine(sum, (size for size in sizes if size != -1))
    rest = None if total is None or listed is None else total - listed
    bad_sum = rest is not None and (rest < 0 if -1 in sizes else rest != 0)
    if bad_sum or sizes.count(-1) > 1 or any(size is not None and size < -1 for size in sizes):
        raise ValueError(f"can't split axis of size {total} into pieces of size {show(sizes)}")
    return [rest if size == -1 else size for size in sizes]


def _cut(x: Any, sizes: Sequence[Any], axis: int) -> list[Any]:
    before, start, parts = (slice(None),) * (axis % x.ndim), 0, []
    for size in sizes:
        parts.append(x[(*before, slice(start, start + size))])
        start += size
    return parts


def _pieces(x: Tensor, axis: int, sizes: Sequence[int | None]) -> list[Spec]:
    return [(x.dtype, replaced(x.shape.sizes, axis, size)) for size in sizes]


def _extent(x: Tensor, axis: int) -> int | None:
    sizes = x.shape.sizes
    return None if sizes is None else sizes[axis_in(axis, len(sizes))]


def _infer_split_v(x: Tensor, sizes: Tensor, *, num_split: int, axis: int) -> list[Spec]:
    require(sizes, INDICES, "size_splits")
    known = partial_value(sizes) or [None] * num_split
    return _pieces(x, axis, _listed_sizes(_extent(x, axis), known))


def _split_gradient(op: Operation, *grads: Tensor) -> list[Tensor | None]:
    return [concat(grads, op.attrs["axis"]), *[None] * (len(op.inputs) - 1)]


_CONCAT = defop(
    "ConcatV2",
    kernel=_concat,
    infer=_infer_concat,
    grad=_concat_gradient,
    partial=_joined_values,
    same_dtype=True,
)
_PACK = defop(
    "Pack",
    kernel=_stack,
    infer=_infer_stack,
    grad=lambda op, grad: unstack(grad, len(op.inputs), op.attrs["axis"]),
    partial=_joined_values,
    same_dtype=True,
)
_UNPACK = defop(
    "Unpack",
    kernel=_unstack,
    infer=_infer_unstack,
    grad=lambda op, *grads: [stack(grads, op.attrs["axis"])],
)
_SPLIT = defop(
    "Split",
    kernel=lambda x, *, num_split, axis: _cut(x, _even_sizes(x.shape[axis], num_split), axis),
    infer=lambda x, *, num_split, axis: _pieces(x, axis, _even_sizes(_extent(x, axis), num_split)),
    grad=_split_gradient,
)
_SPLIT_V = defop(
    "SplitV",
    kernel=lambda x, sizes, *, num_split, axis: _cut(
        x, _listed_sizes(x.shape[axis], sizes.tolist()), axis
    ),
    infer=_infer_split_v,
    grad=_split_gradient,
)


def _listed(values: Any, function: str) -> Sequence[Any]:
    if not isinstance(values, list | tuple):
        return [values]
    if not values:
        raise ValueError(f"{function} needs at least one tensor.")
    return values


def concat(values: Any, axis: Any, name: str | None = None) -> Tensor:
    parts = _listed(values, "tf.concat")
    if len(parts) == 1:
        return identity(parts[0], name or "concat")
    return _CONCAT(*parts, name=name or "concat", axis=static_int(axis, "axis"))


def stack(values: Any, axis: int = 0, name: str | None = None) -> Tensor:
    if not isinstance(values, list | tuple) or not values:
        whole = convert_to_tensor(values, name=name or "stack")
        return whole if axis == 0 else stack(unstack(whole), axis, name)
    return _PACK(*values, name=name or "stack", axis=axis)


def unstack(
    value: Any, num: int | None = None, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    value = convert_to_tensor(value)
    num = _extent(value, axis) if num is None else int(num)
    if num is None:
        raise ValueError(f"Cannot infer argument `num` from shape {value.shape}")
    parts = _UNPACK.op(value, name=name or "unstack", num=num, axis=axis).outputs
    for part, size in zip(parts, value.partial or (), strict=False):  # The known sizes of a shape.
        if size is not None:
            part.constant = np.array(size, value.dtype.np)
    return list(parts)


def split(
    value: Any,
    num_or_size_splits: Any,
    axis: Any = 0,
    num: int | None = None,
    name: str | None = None,
) -> list[Tensor]:
    """Cut along `axis` into so many equal parts, or into parts of the listed sizes."""
    axis = static_int(axis, "axis")
    with name_scope(name, "split", [value]) as scope:
        sizes = convert_to_tensor(num_or_size_splits, name="size_splits")
        if sizes.shape.rank == 0:
            count = static_int(sizes, "num_or_size_splits")
            return list(_SPLIT.op(value, name=scope, num_split=count, axis=axis).outputs)
        num = sizes.shape.num_elements() if num is None else num
        if num is None:
            raise ValueError(f"Cannot infer argument `num` from shape {sizes.shape}")
        return list(_SPLIT_V.op(value, sizes, name=scope, num_split=num, axis=axis).outputs)


def _tile(x: Any, multiples: Any) -> Any:
    if multiples.shape != (x.ndim,):
        raise invalid(f"Expected multiples argument to be a vector of length {x.ndim}")
    return np.tile(x, multiples.tolist())


def _infer_tile(x: Tensor, multiples: Tensor) -> Spec:
    times = shaping.described_by(multiples).sizes
    if times is None:
        return x.dtype, None if x.shape.rank is None else [None] * x.shape.rank
    pairs = zip(x.shape.with_rank(len(times)).as_list(), times, strict=True)
    return x.dtype, [combine(math.prod, pair) for pair in pairs]


def _tile_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    x, multiples = op.inputs
    sizes = shaping.reshape(stack([multiples, shaping.shape(x, out_type=multiples.dtype)], 1), [-1])
    copies = ranges.range_(0, shaping.size(sizes), 2)
    total = reductions.reduce_sum(shaping.reshape(grad, sizes), copies)
    total.set_shape(x.shape)
    return [total, None]


_TILE = defop(
    "Tile", kernel=_tile, infer=_infer_tile, grad=_tile_gradient, args=("input", "multiples")
)


def tile(input: Any, multiples: Any, name: str | None = None) -> Tensor:
    return _TILE(input, ints(multiples), name=name)


def _infer_pad(x: Tensor, paddings: Tensor, *value: Tensor, **attrs: Any) -> Spec:
    require(paddings, INDICES, "paddings")
    rank = paddings.shape.merge_with([x.shape.rank, 2])[0].value
    pairs = constant_value(paddings)
    if pairs is None:
        return x.dtype, None if rank is None else [None] * rank
    if (pairs < 0).any():
        raise ValueError("Paddings must be non-negative")
    sizes = x.shape.with_rank(len(pairs)).as_list()
    return x.dtype, [combine(sum, [n, *pair]) for n, pair in zip(sizes, pairs, strict=True)]


def _pad(x: Any, paddings: Any, *value: Any) -> Any:
    if (paddings < 0).any():
        raise invalid("Paddings must be non-negative")
    spans = list(zip(x.shape, paddings.tolist(), strict=True))
    result = blank([n + sum(pair) for n, pair in spans], x.dtype)
    if value:
        result[...] = value[0]
    result[tuple(slice(pair[0], pair[0] + n) for n, pair in spans)] = x
    return result


def _mirror(x: Any, paddings: Any, *, mode: str) -> Any:
    if (paddings.max(1) > np.array(x.shape) - (mode == "REFLECT")).any():
        raise invalid(f"paddings {paddings.tolist()} are too large for shape {show(x.shape)}")
    return np.pad(x, paddings, "reflect" if mode == "REFLECT" else "symmetric")


def _pad_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    x, paddings = op.inputs[:2]
    inner = slicing.slice_(grad, paddings[:, 0], shaping.shape(x, out_type=paddings.dtype))
    return [inner, *[None] * (len(op.inputs) - 1)]


def _mirror_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    """Mirror each element's position, and sum the gradient by where it came from."""
    x, paddings = op.inputs
    sizes, count = shaping.shape(x), shaping.size(x)
    sources = pad(shaping.reshape(ranges.range_(count), sizes), paddings, op.attrs["mode"])
    return [shaping.reshape(segments.unsorted_segment_sum(grad, sources, count), sizes), None]


_PAD_ARGS = ("input", "paddings", "constant_values")
_PAD = defop("Pad", kernel=_pad, infer=_infer_pad, grad=_pad_gradient, args=_PAD_ARGS)
_PAD_V2 = defop(
    "PadV2", kernel=_pad, infer=_infer_pad, grad=_pad_gradient, args=_PAD_ARGS, same_dtype=(0, 2)
)
_MIRROR_PAD = defop(
    "MirrorPad", kernel=_mirror, infer=_infer_pad, grad=_mirror_gradient, args=_PAD_ARGS
)


def pad(
    tensor: Any,
    paddings: Any,
    mode: str = "CONSTANT",
    name: str | None = None,
    constant_values: Any = 0,
) -> Tensor:
    mode = mode.upper()
    if mode in ("REFLECT", "SYMMETRIC"):
        return _MIRROR_PAD(tensor, paddings, name=name, mode=mode)
    if mode != "CONSTANT":
        raise ValueError(f"`mode` must be CONSTANT, REFLECT or SYMMETRIC, but is {mode}.")
    if isinstance(constant_values, int | float) and constant_values == 0:
        return _PAD(tensor, paddings, name=name)
    return _PAD_V2(tensor, paddings, constant_values, name=name)


def _infer_along(x: Tensor, *shifts: Tensor, axes: tuple[int, ...]) -> Spec:
    for axis in axes:
        _extent(x, axis)
    return x.dtype, x.shape


_REVERSE = defop(
    "ReverseV2",
    kernel=lambda x, *, axes: np.flip(x, axes),
    infer=_infer_along,
    grad=lambda op, grad: [reverse(grad, op.attrs["axes"])],
)
_ROLL = defop(
    "Roll",
    kernel=lambda x, shift, *, axes: np.roll(x, shift.tolist(), axes),
    infer=_infer_along,
    grad=lambda op, grad: [roll(grad, -op.inputs[1], op.attrs["axes"]), None],
)


def reverse(tensor: Any, axis: Any, name: str | None = None) -> Tensor:
    return _REVERSE(tensor, name=name, axes=static_ints(axis, "axis"))


def roll(input: Any, shift: Any, axis: Any, name: str | None = None) -> Tensor:
    return _ROLL(input, shift, name=name, axes=static_ints(axis, "axis"))
