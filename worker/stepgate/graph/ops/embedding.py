"""Looking rows up in embedding tables. The gradients stay sparse."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.framework.sparse_tensor import SparseTensor
from stepgate.graph.ops import (
    binary,
    casts,
    gathering,
    joining,
    logic,
    norms,
    ranges,
    reductions,
    segments,
    shaping,
    sparse,
    unary,
)
from stepgate.graph.ops.basic import identity, ones_like
from stepgate.graph.ops.common import known_sizes


def _from_shards(shards: Sequence[Tensor], ids: Tensor, strategy: str) -> Tensor:
    flat, count = shaping.reshape(ids, [-1]), len(shards)
    if strategy == "mod":
        owners, rows = flat % count, flat // count
    else:
        lengths = [casts.cast(shaping.length(shard, 0), ids.dtype) for shard in shards]
        starts = joining.stack([0, *accumulate(lengths[:-1], operator.add)])
        owners = reductions.count_nonzero(flat[:, None] >= starts[1:], 1)
        rows = flat - gathering.gather(starts, owners)
    places = gathering.dynamic_partition(ranges.range_(shaping.size(flat)), owners, count)
    found = map(gathering.gather, shards, gathering.dynamic_partition(rows, owners, count))
    sizes = joining.concat([shaping.shape(ids), shaping.shape(shards[0])[1:]], 0)
    return shaping.reshape(gathering.dynamic_stitch(places, list(found)), sizes)


def embedding_lookup(
    params: Any,
    ids: Any,
    partition_strategy: str = "mod",
    name: str | None = None,
    validate_indices: bool = True,
    max_norm: Any = None,
) -> Tensor:
    """Return the rows that `ids` name, of one table or of a list of its shards."""
    if partition_strategy not in ("mod", "div"):
        raise ValueError(f"`partition_strategy` must be mod or div, not {partition_strategy!r}.")
    shards = list(params) if isinstance(params, list | tuple) else [params]
    if not shards:
        raise ValueError("`params` must hold at least one table.")
    with name_scope(name, "embedding_lookup", [*shards, ids]) as scope:
        shards = [convert_to_tensor(shard, name="params") for shard in shards]
        ids = convert_to_tensor(ids, name="ids")
        if len(shards) == 1:
            rows = gathering.gather(shards[0], ids, name=scope)
        else:
            rows = _from_shards(shards, ids, partition_strategy)
        if max_norm is not None:
            row_rank = len(known_sizes(shards[0], "`max_norm`")) - 1
            rows = norms.clip_by_norm(rows, max_norm, list(range(-row_rank, 0)))
        return identity(rows)


def _combined(
    rows: Tensor,
    sp_ids: SparseTensor,
    weights: Any,
    combiner: str | None,
    count: Any,
) -> Tensor:
    """Combine the rows that each example's ids found; an example with none gets zeros."""
    if combiner not in (None, "mean", "sqrtn", "sum"):
        raise ValueError(f"`combiner` must be mean, sqrtn or sum, but is {combiner!r}.")
    examples = sp_ids.indices[:, 0]
    column = [-1] + [1] * (len(known_sizes(rows, "tf.nn.embedding_lookup_sparse")) - 1)
    scale = ones_like(examples, rows.dtype) if weights is None else casts.cast(weights, rows.dtype)
    scale = shaping.reshape(scale, column)
    total = segments.unsorted_segment_sum(
        rows if weights is None else rows * scale, examples, count
    )
    if combiner == "sum":
        return total
    if combiner == "sqrtn":
        share = unary.sqrt(segments.unsorted_segment_sum(unary.square(scale), examples, count))
    else:
        share = segments.unsorted_segment_sum(scale, examples, count)
    return binary.div_no_nan(total, share)


def _weights_of(sp_ids: Any, sp_weights: Any) -> Any:
    sparse.require_sparse(sp_ids, "sp_ids")
    return None if sp_weights is None else sparse.require_sparse(sp_weights, "sp_weights").values


def embedding_lookup_sparse(
    params: Any,
    sp_ids: Any,
    sp_weights: Any,
    partition_strategy: str = "mod",
    name: str | None = None,
    combiner: str | None = None,
    max_norm: Any = None,
) -> Tensor:
    """Return one combined row for each example, up to the last that has an id."""
    weights = _weights_of(sp_ids, sp_weights)
    with name_scope(name, "embedding_lookup_sparse", [sp_ids.values]) as scope:
        # With one lookup for each distinct id, the gradient names no row twice.
        ids, places = gathering.unique(sp_ids.values)
        rows = embedding_lookup(params, ids, partition_strategy, max_norm=max_norm)
        count = segments.count_segments(sp_ids.indices[:, 0])
        return identity(
            _combined(gathering.gather(rows, places), sp_ids, weights, combiner, count), scope
        )


def safe_embedding_lookup_sparse(
    embedding_weights: Any,
    sparse_ids: Any,
    sparse_weights: Any = None,
    combiner: str = "mean",
    default_id: int | None = None,
    name: str | None = None,
    partition_strategy: str = "div",
    max_norm: Any = None,
) -> Tensor:
    """Like `embedding_lookup_sparse`, but drops negative ids and answers for every example."""
    weights = _weights_of(sparse_ids, sparse_weights)
    with name_scope(name, "embedding_lookup", [sparse_ids.values]):
        batch = casts.to_int32(sparse_ids.dense_shape)[:-1]
        ids = sparse.sparse_reshape(sparse_ids, [reductions.reduce_prod(batch), -1])
        usable = ids.values >= 0
        if weights is not None:
            usable = usable if combiner == "sum" else usable & (weights > 0)
            weights = gathering.boolean_mask(weights, usable)
        ids = sparse.sparse_retain(ids, usable)

        def lookup(numbers: Any) -> Tensor:
            return embedding_lookup(
                embedding_weights, numbers, partition_strategy, max_norm=max_norm
            )

        distinct, places = gathering.unique(ids.values)
        rows = gathering.gather(lookup(distinct), places)
        result = _combined(rows, ids, weights, combiner, ids.dense_shape[0])
        if default_id is not None:
            default = shaping.broadcast_to(lookup([default_id]), shaping.shape(result))
            result = logic.where(sparse.empty_rows(ids), default, result)
        return shaping.reshape(result, joining.concat([batch, shaping.shape(rows)[1:]], 0))


def _of_rows(default_name: str, reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def build(
        data: Any, indices: Any, segment_ids: Any, name: str | None = None, num_segments: Any = None
    ) -> Tensor:
        """Reduce only the rows of `data` that `indices` picks."""
        with name_scope(name, default_name, [data, indices, segment_ids]) as scope:
            count = segments.count_segments(segment_ids) if num_segments is None else num_segments
            return reduce(gathering.gather(data, indices), segment_ids, count, scope)

    return build


sparse_segment_sum = _of_rows("SparseSegmentSum", segments.unsorted_segment_sum)
sparse_segment_mean = _of_rows("SparseSegmentMean", segments.unsorted_segment_mean)
sparse_segment_sqrt_n = _of_rows("SparseSegmentSqrtN", segments.unsorted_segment_sqrt_n)
