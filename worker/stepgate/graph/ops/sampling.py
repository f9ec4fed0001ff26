"""Losses over very many classes that score only the true ones and a random few."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import get_seed, name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.framework.state import OpContext
from stepgate.graph.ops import (
    casts,
    embedding,
    entropy,
    joining,
    logic,
    products,
    reductions,
    shaping,
    unary,
)
from stepgate.graph.ops.basic import ones_like, stop_gradient, zeros_like
from stepgate.graph.registry import Spec, defop


class Candidates(NamedTuple):
    sampled_candidates: Tensor
    true_expected_count: Tensor
    sampled_expected_count: Tensor


def _sampler(
    type: str, quantile: Callable[[Any, int], Any], chance: Callable[[Any, int], Any]
) -> Callable[..., Candidates]:
    """Declare a sampler from its inverse distribution function and each class's probability."""

    def kernel(
        ctx: OpContext, true: Any, *, count: int, unique: bool, limit: int, seeds: Any
    ) -> Any:
        picks: list[int] = []
        tries = 0
        while missing := count - len(picks):
            drawn = quantile(ctx.rng.random(missing), limit).astype(np.int64) % limit
            picks, tries = picks + drawn.tolist(), tries + missing
            picks = list(dict.fromkeys(picks)) if unique else picks

        def expected(classes: Any) -> Any:
            p = chance(classes, limit)
            return (p * count if tries == count else -np.expm1(tries * np.log1p(-p))).astype("f4")

        sampled = np.array(picks, np.int64)
        return sampled, expected(true), expected(sampled)

    def infer(true: Tensor, *, count: int, **attrs: Any) -> list[Spec]:
        return [(dtypes.int64, [count]), (dtypes.float32, true.shape), (dtypes.float32, [count])]

    op_def = defop(type, kernel=kernel, infer=infer, grad=NO_GRADIENT, random=True)

    def build(
        true_classes: Any,
        num_true: int,
        num_sampled: int,
        unique: bool,
        range_max: int,
        seed: int | None = None,
        name: str | None = None,
    ) -> Candidates:
        if unique and num_sampled > range_max:
            raise ValueError(f"Cannot draw {num_sampled} distinct classes out of {range_max}.")
        with name_scope(name, type, [true_classes]) as scope:
            true = convert_to_tensor(true_classes, dtypes.int64)
            true.shape.assert_is_compatible_with([None, num_true])
            attrs = {"count": int(num_sampled), "unique": unique, "limit": int(range_max)}
            return Candidates(*op_def.op(true, name=scope, seeds=get_seed(seed), **attrs).outputs)

    return build


uniform_candidate_sampler = _sampler(
    "UniformCandidateSampler",
    lambda u, limit: u * limit,
    lambda classes, limit: np.full(classes.shape, 1 / limit),
)
log_uniform_candidate_sampler = _sampler(
    "LogUniformCandidateSampler",
    lambda u, limit: np.expm1(u * math.log1p(limit)),
    lambda classes, limit: np.log1p(1 / (classes + 1)) / math.log1p(limit),
)


def _sampled_loss(
    default_name: str, loss: Callable[[Tensor, Tensor], Tensor], removes_hits: bool
) -> Callable[..., Tensor]:
    def build(
        weights: Any,
        biases: Any,
        labels: Any,
        inputs: Any,
        num_sampled: int,
        num_classes: int,
        num_true: int = 1,
        sampled_values: Any = None,
        remove_accidental_hits: bool = removes_hits,
        partition_strategy: str = "mod",
        name: str | None = None,
        seed: int | None = None,
    ) -> Tensor:
        with name_scope(name, default_name, [weights, biases, labels, inputs]):
            labels, inputs = casts.to_int64(labels), convert_to_tensor(inputs)
            if sampled_values is None:
                sampled_values = log_uniform_candidate_sampler(
                    labels, num_true, num_sampled, True, num_classes, seed
                )
            sampled, true_count, sampled_count = map(stop_gradient, sampled_values)
            sampled = casts.to_int64(sampled)

            def rows(table: Any, classes: Tensor) -> Any:
                found = embedding.embedding_lookup(table, classes, partition_strategy)
                return casts.cast(found, inputs.dtype)

            def prior(classes: Tensor, count: Tensor) -> Any:
                return rows(biases, classes) - unary.log(casts.cast(count, inputs.dtype))

            true = reductions.reduce_sum(shaping.expand_dims(inputs, 1) * rows(weights, labels), 2)
            true += prior(labels, true_count)
            false = products.matmul(inputs, rows(weights, sampled), transpose_b=True)
            false += prior(sampled, sampled_count)
            if remove_accidental_hits:
                hits = reductions.reduce_any(logic.equal(labels[..., None], sampled), 1)
                false = logic.where_v2(hits, false.dtype.min, false)
            targets = joining.concat([ones_like(true) / num_true, zeros_like(false)], 1)
            return loss(stop_gradient(targets), joining.concat([true, false], 1))

    return build


nce_loss = _sampled_loss(
    "nce_loss",
    lambda z, x: reductions.reduce_sum(entropy.sigmoid_cross_entropy_with_logits(z, x), 1),
    removes_hits=False,
)
sampled_softmax_loss = _sampled_loss(
    "sampled_softmax_loss",
    lambda z, x: entropy.softmax_cross_entropy_with_logits_v2(z, x),
    removes_hits=True,
)
