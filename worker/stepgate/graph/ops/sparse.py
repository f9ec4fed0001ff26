"""The ops that wide models need on sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.shapes import TensorShape, merge_size
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import control_dependencies, name_scope
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.framework.sparse_tensor import SparseTensor, SparseTensorValue
from stepgate.graph.ops import (
    casts,
    checks,
    creation,
    gathering,
    joining,
    logic,
    reductions,
    segments,
    shaping,
    transposition,
)
from stepgate.graph.ops.basic import ones_like, placeholder
from stepgate.graph.ops.common import axis_in, either, invalid, known_sizes, show, static_ints
from stepgate.graph.registry import defop


def require_sparse(value: Any, parameter: str = "sp_input") -> SparseTensor:
    if isinstance(value, SparseTensorValue):
        return SparseTensor(*value)
    if not isinstance(value, SparseTensor):
        raise TypeError(f"`{parameter}` must be a SparseTensor, but is {type(value).__name__}.")
    return value


def sparse_placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> SparseTensor:
    """Return a sparse tensor that each run must feed with a SparseTensorValue."""
    known, prefix = TensorShape(shape), f"{name}/" if name else None
    result = SparseTensor(
        placeholder(dtypes.int64, [None, known.rank], prefix and prefix + "indices"),
        placeholder(dtype, [None], prefix and prefix + "values"),
        placeholder(dtypes.int64, [known.rank], prefix and prefix + "shape"),
    )
    result.shape = known
    return result


def _to_dense(indices: Any, sizes: Any, values: Any, default: Any, *, validate: bool) -> Any:
    result = np.full(sizes.tolist(), default, values.dtype)
    rows = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    key = gathering.nd_key(rows, result.shape)
    if validate:
        steps = np.diff(np.ravel_multi_index(key[:-1], result.shape))
        for at in np.flatnonzero(steps <= 0)[:1] + 1:
            fault = "out of order. Use `tf.sparse.reorder`." if steps[at - 1] else "repeated"
            raise invalid(f"indices[{at}] = {show(rows[at])} is {fault}")
    result[key] = values
    return result


def _to_dense_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    indices, sizes, values, _ = op.inputs
    picked = gathering.gather_nd(grad, shaping.reshape(indices, [-1, shaping.size(sizes)]))
    rest = reductions.reduce_sum(grad) - reductions.reduce_sum(picked)
    return [None, None, shaping.sum_like(picked, values), rest]


_TO_DENSE = defop(
    "SparseToDense",
    kernel=_to_dense,
    infer=lambda indices, sizes, values, default, *, validate: (
        values.dtype,
        shaping.described_by(sizes),
    ),
    grad=_to_dense_gradient,
)
_ROW_MAJOR_ORDER = defop(
    "RowMajorOrder",
    kernel=lambda indices: np.lexsort(indices.T[::-1]).astype(np.int64),
    infer=lambda indices: (dtypes.int64, indices.shape[:1]),
    grad=NO_GRADIENT,
)


def _reshape(indices: Any, old: Any, new: Any) -> tuple[Any, Any]:
    rest = new[new != -1].prod()
    new = np.where(new == -1, old.prod() // max(rest, 1), new)
    if new.prod() != old.prod():
        raise invalid(f"Cannot reshape a SparseTensor of shape {show(old)} to {show(new)}")
    flat = np.ravel_multi_index(tuple(indices.T), old) if len(indices) else indices[:, 0]
    return np.stack(np.unravel_index(flat, np.maximum(new, 1)), 1).astype(np.int64), new


_RESHAPE = defop(
    "SparseReshape",
    kernel=_reshape,
    infer=lambda indices, old, new: [
        (dtypes.int64, [indices.shape[0], new.shape[0]]),
        (dtypes.int64, new.shape),
    ],
    grad=NO_GRADIENT,
)


def sparse_to_dense(
    sparse_indices: Any,
    output_shape: Any,
    sparse_values: Any,
    default_value: Any = 0,
    validate_indices: bool = True,
    name: str | None = None,
) -> Tensor:
    with name_scope(name, "SparseToDense", [sparse_indices, output_shape, sparse_values]) as scope:
        values = convert_to_tensor(sparse_values, name="sparse_values")
        if default_value is None or (isinstance(default_value, int) and default_value == 0):
            default_value = creation.zeros([], values.dtype)
        default = convert_to_tensor(default_value, values.dtype, "default_value")
        return _TO_DENSE(
            sparse_indices, output_shape, values, default, name=scope, validate=validate_indices
        )


def to_dense(
    sp_input: Any, default_value: Any = None, validate_indices: bool = True, name: Any = None
) -> Tensor:
    sp = require_sparse(sp_input)
    dense = sparse_to_dense(
        sp.indices, sp.dense_shape, sp.values, default_value, validate_indices, name
    )
    dense.set_shape(sp.shape)
    return dense


def from_dense(tensor: Any, name: str | None = None) -> SparseTensor:
    with name_scope(name, "dense_to_sparse", [tensor]):
        x = convert_to_tensor(tensor)
        indices = logic.where(logic.not_equal(x, creation.zeros([], x.dtype)))
        sizes = shaping.shape(x, out_type=dtypes.int64)
        return SparseTensor(indices, gathering.gather_nd(x, indices), sizes)


def _elements(sp: SparseTensor, chosen: Tensor) -> SparseTensor:
    indices, values = gathering.gather(sp.indices, chosen), gathering.gather(sp.values, chosen)
    return SparseTensor(indices, values, sp.dense_shape)


def sparse_reorder(sp_input: Any, name: str | None = None) -> SparseTensor:
    sp = require_sparse(sp_input)
    with name_scope(name, "SparseReorder", [sp.values]):
        return _elements(sp, _ROW_MAJOR_ORDER(sp.indices))


def sparse_retain(sp_input: Any, to_retain: Any) -> SparseTensor:
    return _elements(require_sparse(sp_input), logic.where(to_retain)[:, 0])


def sparse_reshape(sp_input: Any, shape: Any, name: str | None = None) -> SparseTensor:
    sp = require_sparse(sp_input)
    indices, sizes = _RESHAPE.op(
        sp.indices, sp.dense_shape, casts.to_int64(shape), name=name
    ).outputs
    return SparseTensor(indices, sp.values, sizes)


def sparse_concat(
    axis: Any = None,
    sp_inputs: Sequence[Any] = (),
    name: str | None = None,
    expand_nonconcat_dim: bool = False,
    concat_dim: Any = None,
) -> SparseTensor:
    axis = either("axis", axis, "concat_dim", concat_dim)
    parts = [require_sparse(part, "sp_inputs") for part in sp_inputs]
    with name_scope(name, "SparseConcat", [part.values for part in parts]):
        sizes = joining.stack([part.dense_shape for part in parts])
        rank = shaping.length(sizes, 1)
        along = creation.one_hot(axis % rank, rank, dtype=dtypes.int64)
        lengths, others = sizes * along, sizes * (1 - along)
        starts = joining.unstack(reductions.cumsum(lengths, exclusive=True))
        widest = reductions.reduce_max(others, 0)
        message = "Input shapes must match; or pass expand_nonconcat_dim=True."
        guards = (
            [] if expand_nonconcat_dim else [checks.assert_equal(others, widest, message=message)]
        )
        with control_dependencies(guards):
            indices = [part.indices + start for part, start in zip(parts, starts, strict=True)]
        joined = SparseTensor(
            joining.concat(indices, 0),
            joining.concat([part.values for part in parts], 0),
            widest + reductions.reduce_sum(lengths, 0),
        )
        return sparse_reorder(joined)


def empty_rows(sp: SparseTensor) -> Tensor:
    """Tell which rows hold no element."""
    rows = sp.indices[:, 0]
    return logic.equal(segments.unsorted_segment_sum(ones_like(rows), rows, sp.dense_shape[0]), 0)


def sparse_fill_empty_rows(
    sp_input: Any, default_value: Any, name: str | None = None
) -> tuple[SparseTensor, Tensor]:
    """Put `default_value` first in each empty row of a matrix; also tell which those were."""
    sp = require_sparse(sp_input)
    with name_scope(name, "SparseFillEmptyRows", [sp.values]):
        empty = empty_rows(sp)
        added = joining.pad(logic.where(empty), [[0, 0], [0, 1]])
        defaults = creation.fill(
            shaping.shape(added)[:1], convert_to_tensor(default_value, sp.dtype)
        )
        indices = joining.concat([sp.indices, added], 0)
        values = joining.concat([sp.values, defaults], 0)
        return sparse_reorder(SparseTensor(indices, values, sp.dense_shape)), empty


def sparse_dense_matmul(
    sp_a: Any, b: Any, adjoint_a: bool = False, adjoint_b: bool = False, name: str | None = None
) -> Tensor:
    sp = require_sparse(sp_a, "sp_a")
    outer, inner = (1, 0) if adjoint_a else (0, 1)
    with name_scope(name, "SparseTensorDenseMatMul", [sp.values, b]):
        b = convert_to_tensor(b, sp.dtype, "b")
        b = transposition.transpose(b) if adjoint_b else b
        merge_size(sp.shape[inner].value, ranked(b, 2)[0])
        terms = gathering.gather(b, sp.indices[:, inner]) * sp.values[:, None]
        return segments.unsorted_segment_sum(terms, sp.indices[:, outer], sp.dense_shape[outer])


def sparse_reduce_sum(
    sp_input: Any, axis: Any = None, keepdims: bool | None = None, keep_dims: bool | None = None
) -> Any:
    """Sum along `axis` into a dense tensor, without ever making the input dense."""
    sp = require_sparse(sp_input)
    keep = either("keepdims", keepdims, "keep_dims", keep_dims)
    with name_scope("SparseReduceSum", values=[sp.values]):
        rank = len(known_sizes(to_dense(sp), "tf.sparse.reduce_sum"))
        axes = (
            range(rank) if axis is None else [axis_in(a, rank) for a in static_ints(axis, "axis")]
        )
        kept = np.array([a not in axes for a in range(rank)], np.int64)
        total = gathering.scatter_nd(sp.indices * kept, sp.values, sp.dense_shape * kept + 1 - kept)
        return total if keep else shaping.squeeze(total, axes)
