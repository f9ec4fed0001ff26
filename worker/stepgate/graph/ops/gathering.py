"""Picking elements by index, and putting them back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import as_dtype
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import (
    convert_alike,
    convert_to_tensor,
    partial_value,
    ranked,
)
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import IndexedSlices, Operation, Tensor
from stepgate.graph.ops import (
    binary,
    casts,
    creation,
    joining,
    logic,
    ranges,
    reductions,
    shaping,
    transposition,
)
from stepgate.graph.ops.basic import zeros_like
from stepgate.graph.ops.common import (
    INDICES,
    axis_in,
    blank,
    check_indices,
    combine,
    either,
    given,
    ints,
    invalid,
    known_sizes,
    require,
    show,
    static_int,
)
from stepgate.graph.registry import Spec, defop


def _blocks(sizes: Sequence[int], indices: Any, axis: int, batch_dims: int) -> tuple[Any, Any]:
    """View a gather as one on [batch, outer, axis, inner]; return that shape and its key."""
    if tuple(sizes[:batch_dims]) != indices.shape[:batch_dims]:
        raise invalid(
            f"params {show(sizes)} and indices {show(indices.shape)} differ in batch size"
        )
    batch, outer, inner = map(
        math.prod, (sizes[:batch_dims], sizes[batch_dims:axis], sizes[axis + 1 :])
    )
    picks = indices.reshape(batch, 1, math.prod(indices.shape[batch_dims:]))
    key = (np.arange(batch)[:, None, None], np.arange(outer)[:, None], picks)
    return (batch, outer, sizes[axis], inner), key


def _gather(params: Any, indices: Any, *, axis: int, batch_dims: int) -> Any:
    axis = axis_in(axis, params.ndim)
    check_indices(indices, params.shape[axis])
    if not batch_dims:
        return np.asarray(params.take(indices, axis), params.dtype)
    blocks, key = _blocks(params.shape, indices, axis, batch_dims)
    sizes = params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1 :]
    return params.reshape(blocks)[key].reshape(sizes)


def _ungather(grad: Any, indices: Any, sizes: Any, *, axis: int, batch_dims: int) -> Any:
    blocks, key = _blocks(sizes.tolist(), indices, axis % len(sizes), batch_dims)
    result = np.zeros(blocks, grad.dtype)
    np.add.at(result, key, grad.reshape(*blocks[:2], key[2].shape[2], blocks[3]))
    return result.reshape(sizes.tolist())


def _infer_gather(params: Tensor, indices: Tensor, *, axis: int, batch_dims: int) -> Spec:
    require(indices, INDICES, "indices")
    if params.shape.rank is None:
        return params.dtype, None
    axis = axis_in(axis, params.shape.rank)
    if axis < batch_dims:
        raise ValueError(f"batch_dims ({batch_dims}) must be less than or equal to axis ({axis})")
    return params.dtype, params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1 :]


def _gather_gradient(op: Operation, grad: Tensor) -> list[Any]:
    params, indices = op.inputs
    sizes = shaping.shape(params)
    if op.attrs["axis"] != 0:
        return [_GATHER_GRAD(grad, indices, sizes, **op.attrs), None]
    if indices.shape.rank != 1:
        rows = joining.concat([[shaping.size(indices)], sizes[1:]], 0)
        grad, indices = shaping.reshape(grad, rows), shaping.reshape(indices, [-1])
    return [IndexedSlices(grad, indices, sizes), None]


_GATHER = defop(
    "GatherV2",
    kernel=_gather,
    infer=_infer_gather,
    grad=_gather_gradient,
    args=("params", "indices"),
)
_GATHER_GRAD: Any = defop(
    "GatherGrad",
    kernel=_ungather,
    infer=lambda grad, indices, sizes, **attrs: (grad.dtype, shaping.described_by(sizes)),
    grad=lambda op, grad: [_GATHER(grad, op.inputs[1], **op.attrs), None, None],
)


def gather(
    params: Any,
    indices: Any,
    validate_indices: Any = None,
    name: str | None = None,
    axis: Any = None,
    batch_dims: int = 0,
) -> Tensor:
    """Pick slices along `axis`. Indices are always checked, whatever `validate_indices` says."""
    if batch_dims < 0:
        batch_dims += len(known_sizes(convert_to_tensor(indices), "tf.gather"))
    axis = batch_dims if axis is None else static_int(axis, "axis")
    return _GATHER(params, ints(indices), name=name, axis=axis, batch_dims=batch_dims)


def batch_gather(params: Any, indices: Any, name: str | None = None) -> Tensor:
    return gather(params, indices, name=name or "BatchGather", batch_dims=-1)


def nd_key(indices: Any, sizes: Sequence[int], batch_dims: int = 0) -> tuple[Any, ...]:
    """Turn rows of coordinates into a numpy key, refusing those out of bounds."""
    limits = sizes[batch_dims : batch_dims + indices.shape[-1]]
    if len(limits) < indices.shape[-1]:
        raise invalid(f"indices {show(indices.shape)} have more axes than shape {show(sizes)}")
    outside = ((indices < 0) | (indices >= limits)).any(-1)
    if outside.any():
        where = tuple(np.argwhere(outside)[0])
        raise invalid(
            f"indices{show(where)} = {indices[where].tolist()} does not index into shape "
            f"{show(sizes)}"
        )
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batches, *np.moveaxis(indices, -1, 0), ...)


def _infer_gather_nd(params: Tensor, indices: Tensor, *, batch_dims: int) -> Spec:
    require(indices, INDICES, "indices")
    depth = indices.shape.with_rank_at_least(1)[-1].value
    if depth is None:
        return params.dtype, None
    rest = params.shape.with_rank_at_least(batch_dims + depth)[batch_dims + depth :]
    return params.dtype, indices.shape[:-1] + rest


def _scatter_nd(indices: Any, updates: Any, sizes: Any, *, batch_dims: int) -> Any:
    result = blank(sizes.tolist(), updates.dtype)
    if updates.shape != indices.shape[:-1] + result.shape[batch_dims + indices.shape[-1] :]:
        raise invalid(
            f"updates {show(updates.shape)} must match indices {show(indices.shape)} and "
            f"shape {show(sizes)}"
        )
    np.add.at(result, nd_key(indices, result.shape, batch_dims), updates)
    return result


def _overwrite(tensor: Any, indices: Any, updates: Any) -> Any:
    result = np.array(tensor)
    result[nd_key(indices, result.shape)] = updates
    return result


_GATHER_ND = defop(
    "GatherNd",
    kernel=lambda params, indices, *, batch_dims: params[nd_key(indices, params.shape, batch_dims)],
    infer=_infer_gather_nd,
    grad=lambda op, grad: [
        _SCATTER_ND(op.inputs[1], grad, shaping.shape(op.inputs[0]), **op.attrs),
        None,
    ],
    args=("params", "indices"),
)
_SCATTER_ND: Any = defop(
    "ScatterNd",
    kernel=_scatter_nd,
    infer=lambda indices, updates, sizes, **attrs: (updates.dtype, shaping.described_by(sizes)),
    grad=lambda op, grad: [None, _GATHER_ND(grad, op.inputs[0], **op.attrs), None],
    args=("indices", "updates", "shape"),
)
_TENSOR_SCATTER_UPDATE = defop(
    "TensorScatterUpdate",
    kernel=_overwrite,
    infer=lambda tensor, indices, updates: (tensor.dtype, tensor.shape),
    grad=lambda op, grad: [
        tensor_scatter_nd_update(grad, op.inputs[1], zeros_like(op.inputs[2])),
        None,
        gather_nd(grad, op.inputs[1]),
    ],
    args=("tensor", "indices", "updates"),
    same_dtype=(0, 2),
)


def gather_nd(params: Any, indices: Any, name: str | None = None, batch_dims: int = 0) -> Tensor:
    """Pick the slices whose coordinates are the rows of `indices`."""
    return _GATHER_ND(params, indices, name=name, batch_dims=batch_dims)


def scatter_nd(indices: Any, updates: Any, shape: Any, name: str | None = None) -> Any:
    """Add `updates` into zeros at the coordinates that are the rows of `indices`."""
    return _SCATTER_ND(indices, updates, shape, name=name, batch_dims=0)


def tensor_scatter_nd_update(
    tensor: Any, indices: Any, updates: Any, name: str | None = None
) -> Tensor:
    return _TENSOR_SCATTER_UPDATE(tensor, indices, updates, name=name)


def tensor_scatter_nd_add(tensor: Any, indices: Any, updates: Any, name: str | None = None) -> Any:
    with name_scope(name, "TensorScatterAdd", [tensor, indices, updates]) as scope:
        tensor = convert_to_tensor(tensor)
        updates = convert_to_tensor(updates, tensor.dtype)
        return binary.add(tensor, scatter_nd(indices, updates, shaping.shape(tensor)), scope)


def boolean_mask(tensor: Any, mask: Any, name: str | None = None, axis: Any = None) -> Tensor:
    """Keep the slices where `mask` is true; the masked axes become one."""
    with name_scope(name, "boolean_mask", [tensor, mask]):
        tensor, mask = (
            convert_to_tensor(tensor, name="tensor"),
            convert_to_tensor(mask, name="mask"),
        )
        count = len(known_sizes(mask, "tf.boolean_mask"))
        if not count:
            raise ValueError("mask cannot be scalar.")
        start = 0 if axis is None else static_int(axis, "axis")
        tensor.shape[start : start + count].assert_is_compatible_with(mask.shape)
        if count > 1:
            sizes = shaping.shape(tensor)
            merged = [sizes[:start], [shaping.size(mask)], sizes[start + count :]]
            tensor = shaping.reshape(tensor, joining.concat(merged, 0))
            mask = shaping.reshape(mask, [-1])
        return gather(tensor, logic.where(mask)[:, 0], axis=start)


def _unique(x: Any, *, out_idx: Any) -> tuple[Any, ...]:
    if x.ndim != 1:
        raise invalid("unique expects a 1D vector.")
    _, first, inverse, counts = np.unique(x, True, True, True, equal_nan=False)
    order = np.argsort(first)
    index = np.argsort(order)[inverse]
    return x[first[order]], index.astype(out_idx.np), counts[order].astype(out_idx.np)


def _infer_unique(x: Tensor, *, out_idx: Any) -> list[Spec]:
    return [(x.dtype, [None]), (out_idx, ranked(x, 1)), (out_idx, [None])]


_UNIQUE = defop("Unique", kernel=_unique, infer=_infer_unique, grad=NO_GRADIENT, args=("x",))


class Unique(NamedTuple):
    y: Tensor
    idx: Tensor


def unique(x: Any, out_idx: Any = dtypes.int32, name: str | None = None) -> Unique:
    """Return the distinct elements in order of first sight, and where each of `x` went."""
    return Unique(*unique_with_counts(x, out_idx, name or "Unique")[:2])


def unique_with_counts(x: Any, out_idx: Any = dtypes.int32, name: Any = None) -> tuple[Tensor, ...]:
    return _UNIQUE.op(x, name=name or "UniqueWithCounts", out_idx=as_dtype(out_idx)).values()


def dynamic_partition(
    data: Any, partitions: Any, num_partitions: int, name: str | None = None
) -> list[Tensor]:
    """Sort the slices of `data` into `num_partitions` tensors."""
    with name_scope(name, "DynamicPartition", [data, partitions]):
        data = convert_to_tensor(data)
        # Looking the numbers up refuses those that are out of range.
        partitions = gather(ranges.range_(num_partitions), partitions)
        return [boolean_mask(data, logic.equal(partitions, n)) for n in range(num_partitions)]


def dynamic_stitch(indices: Sequence[Any], data: Sequence[Any], name: str | None = None) -> Tensor:
    """Interleave `data` so that each slice lands at its index."""
    with name_scope(name, "DynamicStitch", [*indices, *data]) as scope:
        parts = [convert_to_tensor(ints(part)) for part in indices]
        ranks = [len(known_sizes(part, "tf.dynamic_stitch")) for part in parts]
        rows = joining.concat(list(map(shaping.merge_leading, convert_alike(data), ranks)), 0)
        places = joining.concat([shaping.reshape(part, [-1, 1]) for part in parts], 0)
        count = binary.maximum(reductions.reduce_max(places) + 1, 0)
        empty = creation.zeros(joining.concat([[count], shaping.shape(rows)[1:]], 0), rows.dtype)
        return tensor_scatter_nd_update(empty, places, rows, scope)


def reverse_sequence(
    input: Any,
    seq_lengths: Any,
    seq_axis: int | None = None,
    batch_axis: int | None = None,
    name: str | None = None,
    seq_dim: int | None = None,
    batch_dim: int | None = None,
) -> Tensor:
    """Reverse the first `seq_lengths` steps of each sequence, and leave its padding in place."""
    seq_axis = either("seq_axis", seq_axis, "seq_dim", seq_dim)
    batch_axis = either("batch_axis", batch_axis, "batch_dim", batch_dim) or 0
    given("tf.reverse_sequence", seq_axis=seq_axis)
    with name_scope(name, "ReverseSequence", [input, seq_lengths]) as scope:
        x = convert_to_tensor(input)
        axes = range(len(known_sizes(x, "tf.reverse_sequence")))
        front = [axis_in(batch_axis, len(axes)), axis_in(seq_axis, len(axes))]
        order = front + [axis for axis in axes if axis not in front]
        steps = ranges.range_(shaping.length(x, seq_axis))
        lengths = casts.to_int32(seq_lengths)[:, None]
        sources = logic.where_v2(steps < lengths, lengths - 1 - steps, steps)
        result = gather(transposition.transpose(x, order), sources, batch_dims=1)
        return transposition.transpose(result, np.argsort(order), scope)


def repeat(input: Any, repeats: Any, axis: int | None = None, name: str | None = None) -> Tensor:
    """Repeat each element along `axis`, or of the flattened input."""
    with name_scope(name, "Repeat", [input, repeats]):
        x = shaping.reshape(input, [-1]) if axis is None else convert_to_tensor(input)
        counts = shaping.broadcast_to(repeats, [shaping.length(x, axis or 0)])
        return gather(x, _REPEATED_PLACES(counts), axis=axis or 0)


_REPEATED_PLACES = defop(
    "RepeatedPlaces",
    kernel=lambda counts: np.repeat(np.arange(len(counts), dtype=counts.dtype), counts),
    infer=lambda counts: (
        require(counts, INDICES, "repeats"),
        [combine(sum, partial_value(counts) or [None])],
    ),
)
