"""`tf.TensorArray`: rows that a loop writes and reads one at a time.

The rows are one dense tensor, `flow`. Until the first write tells their shape, it is a vector.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.control.control_flow import CompositeValue
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.ops import creation, gathering, ranges, shaping
from stepgate.graph.ops.basic import identity, no_op
from stepgate.graph.ops.common import blank, invalid, known_int, show
from stepgate.graph.registry import defop


def _scatter(flow: Any, indices: Any, rows: Any, *, grows: bool) -> list[Any]:
    size = max(len(flow), indices.max(initial=-1) + 1) if grows else len(flow)
    for index in indices[(indices < 0) | (indices >= size)]:
        raise invalid(
            f"Tried to write to index {index} but array is not resizeable and size is: {size}"
        )
    result = blank([size, *rows.shape[1:]], flow.dtype)
    if flow.shape[1:] == rows.shape[1:]:
        result[: len(flow)] = flow
    elif flow.ndim > 1 or flow.any():
        raise invalid(
            f"The elements of a TensorArray must have one shape, but are {show(flow.shape[1:])} "
            f"and {show(rows.shape[1:])}."
        )
    result[indices] = rows
    # With the old shape as an output, a loop's gradient need not keep each turn's whole array.
    return [result, np.array(flow.shape, np.int32)]


def _unwritten(grad: Any, indices: Any, sizes: Any) -> Any:
    if len(sizes) != grad.ndim:
        return np.zeros(sizes.tolist(), grad.dtype)
    result = grad.copy()
    result[indices] = 0
    return result[: sizes[0]]


_UNWRITTEN = defop(
    "TensorArrayScatterGrad", kernel=_unwritten, infer=lambda grad, *others: (grad.dtype, None)
)
_SCATTER = defop(
    "TensorArrayScatter",
    kernel=_scatter,
    infer=lambda flow, *others, grows: [(flow.dtype, None), (dtypes.int32, [None])],
    grad=lambda op, grad, _: [
        _UNWRITTEN(grad, op.inputs[1], op.outputs[1]),
        None,
        gathering.gather(grad, op.inputs[1]),
    ],
    same_dtype=(0, 2),
)


class TensorArray(CompositeValue):
    """Each write returns a new array. Elements have one shape, and unwritten ones are zeros."""

    def __init__(
        self,
        dtype: Any,
        size: Any = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        *,
        infer_shape: bool = True,
        element_shape: Any = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
    ) -> None:
        if size is None:
            raise ValueError("A TensorArray needs its `size`; give 0 with dynamic_size=True.")
        self.dtype, self.dynamic_size = dtypes.as_dtype(dtype), bool(dynamic_size)
        self.element_shape, self._infers = TensorShape(element_shape), infer_shape
        known = self.element_shape.as_list() if self.element_shape.is_fully_defined() else []
        with name_scope(name or tensor_array_name, "TensorArray", [size]):
            size = convert_to_tensor(size, dtypes.int32, "size")
            self._size = None if dynamic_size else known_int(size)
            self.flow = identity(creation.zeros([size, *known], self.dtype), "flow")
        self.flow.shape = TensorShape(None)  # A loop may change it.

    def with_flow(self, flow: Tensor) -> TensorArray:
        result = copy.copy(self)
        result.flow = flow
        return result

    def scatter(self, indices: Any, value: Any, name: str | None = None) -> TensorArray:
        with name_scope(name, "TensorArrayScatter", [self.flow]) as scope:
            op = _SCATTER.op(self.flow, indices, value, name=scope, grows=self.dynamic_size)
        result = self.with_flow(op.outputs[0])
        if self._infers:
            result.element_shape = self.element_shape.merge_with(op.inputs[2].shape[1:])
        return result

    def write(self, index: Any, value: Any, name: str | None = None) -> TensorArray:
        with name_scope(name, "TensorArrayWrite", [self.flow]) as scope:
            row = convert_to_tensor(value, self.dtype, "value")
            return self.scatter([index], shaping.expand_dims(row, 0), scope)

    def unstack(self, value: Any, name: str | None = None) -> TensorArray:
        with name_scope(name, "TensorArrayUnstack", [self.flow]) as scope:
            rows = convert_to_tensor(value, self.dtype, "value")
            return self.scatter(ranges.range_(shaping.length(rows, 0)), rows, scope)

    def gather(self, indices: Any, name: str | None = None) -> Tensor:
        rows = gathering.gather(self.flow, indices, name=name or "TensorArrayGather")
        rows.set_shape(rows.op.inputs[1].shape + self.element_shape)
        return rows

    def read(self, index: Any, name: str | None = None) -> Tensor:
        return self.gather(index, name or "TensorArrayRead")

    def stack(self, name: str | None = None) -> Tensor:
        rows = identity(self.flow, name or "TensorArrayStack")
        rows.set_shape([self._size] + self.element_shape)  # noqa: RUF005
        return rows

    def concat(self, name: str | None = None) -> Tensor:
        with name_scope(name, "TensorArrayConcat", [self.flow]):
            return shaping.merge_leading(self.stack(), 2)

    def size(self, name: str | None = None) -> Any:
        with name_scope(name, "TensorArraySize", [self.flow]):
            return shaping.shape(self.flow)[0]

    def close(self, name: str | None = None) -> Operation:
        return no_op(name)
