"""Tensors that list only their nonzero elements."""

from __future__ import annotations

from typing import Any, NamedTuple

from stepgate.graph.base import dtypes
from stepgate.graph.base.shapes import TensorShape, merge_size
from stepgate.graph.framework.constants import constant_shape, convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.defaults import session_for
from stepgate.graph.framework.graph import Sparse


class SparseTensorValue(NamedTuple):
    """What a SparseTensor is fed, and what fetching one returns."""

    indices: Any
    values: Any
    dense_shape: Any


class SparseTensor(Sparse):
    """`values` at the coordinates that are the rows of `indices`, in a tensor of `dense_shape`."""

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        with name_scope(None, "SparseTensor", [indices, values, dense_shape]):
            self.indices = convert_to_tensor(indices, dtypes.int64, "indices")
            self.values = convert_to_tensor(values, name="values")
            self.dense_shape = convert_to_tensor(dense_shape, dtypes.int64, "dense_shape")
        count, rank = ranked(self.indices, 2)
        merge_size(count, ranked(self.values, 1)[0])
        merge_size(rank, ranked(self.dense_shape, 1)[0])
        self.shape = constant_shape(self.dense_shape)

    def get_shape(self) -> TensorShape:
        return self.shape

    def with_values(self, new_values: Any) -> SparseTensor:
        result = SparseTensor(self.indices, new_values, self.dense_shape)
        result.shape = self.shape
        return result

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        return session_for(self.values, session).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"SparseTensor(indices={self.indices}, values={self.values}, shape={self.shape})"
