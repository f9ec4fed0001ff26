"""Sketches add up over any cut of a tensor, and tell apart what a norm does not."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepgate_common.traces import sketch
from stepgate_protos.v1.tensor_pb2 import Shard

shapes = st.lists(st.integers(1, 6), min_size=1, max_size=5)


def values_of(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def projections(values, shard=None):
    return np.frombuffer(sketch.sketch_array(values, shard).projections)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(shapes, st.data())
def test_flat_shards_add_up(shape, data):
    flat = values_of(shape).ravel()
    cuts = sorted(data.draw(st.lists(st.integers(0, flat.size), min_size=2, max_size=2)))

    parts = [
        projections(flat[a:b], Shard(shape=shape, flat=True, axes=[{"bounds": [a, b]}]))
        for a, b in zip([0, *cuts], [*cuts, flat.size], strict=True)
    ]

    np.testing.assert_allclose(sum(parts), projections(flat.reshape(shape)), atol=1e-9)


def test_strided_shards_add_up():
    values = values_of((6, 5))

    def part(*bounds):
        rows = np.concatenate([values[a:b] for a, b in zip(bounds[::2], bounds[1::2], strict=True)])
        return projections(rows, Shard(shape=(6, 5), axes=[{"bounds": bounds}, {"bounds": [0, 5]}]))

    np.testing.assert_allclose(part(0, 1, 3, 5) + part(1, 3, 5, 6), projections(values))


@pytest.mark.parametrize("shape", [(20_000,), (3, 9000), (70, 50, 60)])
def test_blocks_give_what_one_contraction_would(shape):
    values = values_of(shape)

    whole = sketch.project(values.astype(float), [0] * len(shape), sketch.coefficients)

    np.testing.assert_allclose(projections(values), whole, atol=1e-7)


@pytest.mark.parametrize(
    "change", [np.negative, np.flipud, np.fliplr, np.transpose, lambda x: np.roll(x, 1)]
)
def test_a_change_that_keeps_the_norm_is_measured(change):
    values = values_of((40, 40))

    apart = (projections(values) - projections(change(values))).reshape(8, 8)[1:, 1:]

    measured, true = math.sqrt(np.mean(apart**2)), np.linalg.norm(values - change(values))
    assert 0.6 < measured / true < 1.6


def test_masks_are_alike_however_they_are_spelled():
    def masked(value):
        return projections(np.where(np.eye(4), np.float32(value), values_of((4, 4))))

    assert (masked(-np.inf) == masked(-1e9)).all()
    assert (masked(-np.inf) == masked(np.finfo(np.float32).min)).all()
    assert (masked(-np.inf) != masked(0)).any()


def test_pytorch_gives_the_same_sketch():
    import torch

    from stepgate.adapters.torch.tracing.sketches import sketch_tensor

    values = values_of((300, 30, 20))
    values[0, 0, :3] = np.nan, np.inf, -np.inf

    ours, theirs = (
        sketch.sketch_array(values.T),
        sketch_tensor(torch.tensor(values).permute(2, 1, 0))(),
    )

    assert (ours.nan, ours.checksum % 2**32) == (1, theirs.checksum % 2**32)
    np.testing.assert_allclose(*(np.frombuffer(each.projections) for each in (ours, theirs)))
