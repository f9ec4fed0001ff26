"""Any slice of a tensor can be put together from its shards."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from stepgate_common.tensors import regions
from stepgate_protos.v1.tensor_pb2 import Shard, Spans


@settings(derandomize=True, database=None, deadline=None)
@given(array_shapes(max_dims=3, max_side=6), st.booleans(), st.data())
def test_the_shards_pieces_of_a_region_are_the_slice_of_the_whole(shape, flat, data):
    whole = np.arange(np.prod(shape)).reshape(shape)
    keys = np.index_exp[data.draw(basic_indices(shape))]
    selection = regions.select(shape, keys)
    axes = regions.from_proto(regions.to_proto("x", selection.axes))
    source = whole.ravel() if flat else whole
    axis = data.draw(st.integers(0, source.ndim - 1))
    length = source.shape[axis]
    low, high = sorted(data.draw(st.tuples(*[st.integers(0, length)] * 2)))

    joined = np.full(regions.lengths(axes), -1)
    for bounds in ([low, high], [high, length, 0, low]):  # The second is strided, and out of order.
        held = np.concatenate([np.arange(*pair) for pair in np.reshape(bounds, (-1, 2))])
        spans = [Spans(bounds=bounds if n == axis else [0, m]) for n, m in enumerate(source.shape)]
        in_shard, in_region = regions.locate(Shard(shape=shape, axes=spans, flat=flat), axes)
        target = joined.reshape(-1) if flat else joined
        target[np.ix_(*in_region)] = source.take(held, axis)[np.ix_(*in_shard)]
    np.testing.assert_array_equal(joined.reshape(selection.shape), whole[keys])
