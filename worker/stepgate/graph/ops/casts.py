"""Changing a tensor's element type."""

from collections.abc import Callable
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.base.errors import UnimplementedError
from stepgate.graph.framework.constants import convert_to_tensor, partial_value
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import IndexedSlices, Kernel, Operation, Tensor
from stepgate.graph.framework.sparse_tensor import SparseTensor
from stepgate.graph.ops.common import INDICES
from stepgate.graph.registry import defop


def _bind(op: Operation) -> Kernel:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype

    def refuse(x: Any) -> None:
        raise UnimplementedError.of(f"Cast {source.name} to {target.name} is not supported")

    if dtypes.string in (source, target):
        return refuse
    numpy_type = target.np
    if source.is_complex and not target.is_complex:
        return lambda x: x.real.astype(numpy_type)
    return lambda x: x.astype(numpy_type)


def _gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    source = op.inputs[0].dtype
    return [cast(grad, source) if source.is_floating and grad.dtype.is_floating else None]


_CAST = defop(
    "Cast",
    bind=_bind,
    infer=lambda x, *, DstT: (DstT, x.shape),
    grad=_gradient,
    partial=lambda op: partial_value(op.inputs[0]) if op.outputs[0].dtype in INDICES else None,
)


def cast(x: Any, dtype: Any, name: str | None = None) -> Any:
    """Return `x` with another type; floats become integers by dropping the fraction."""
    dtype = as_dtype(dtype)
    if isinstance(x, IndexedSlices):
        return IndexedSlices(cast(x.values, dtype, name), x.indices, x.dense_shape)
    if isinstance(x, SparseTensor):
        return x.with_values(cast(x.values, dtype, name))
    if isinstance(x, Tensor) and x.dtype is dtype:
        return x
    with name_scope(name, "Cast", [x]) as scope:
        x = convert_to_tensor(x, name="x")
        return x if x.dtype is dtype else _CAST(x, name=scope, DstT=dtype)


def _caster(dtype: DType, default_name: str) -> Callable[..., Any]:
    def to_type(x: Any, name: str | None = None) -> Any:
        return cast(x, dtype, name or default_name)

    return to_type


to_float = _caster(dtypes.float32, "ToFloat")
to_double = _caster(dtypes.float64, "ToDouble")
to_int32 = _caster(dtypes.int32, "ToInt32")
to_int64 = _caster(dtypes.int64, "ToInt64")
