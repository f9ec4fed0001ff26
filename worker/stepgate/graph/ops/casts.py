"""Changing a tensor's element type."""

from collections.abc import Callable
from typing import Any

from stepgate.graph import dtypes
from stepgate.graph.constants import convert_to_tensor, partial_value
from stepgate.graph.dtypes import DType, as_dtype
from stepgate.graph.errors import UnimplementedError
from stepgate.graph.graph import name_scope
from stepgate.graph.ops import binary, sparse
from stepgate.graph.ops.common import INDICES
from stepgate.graph.registry import Kernel, defop
from stepgate.graph.tensor import IndexedSlices, Operation, Tensor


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
    if isinstance(x, sparse.SparseTensor):
        return x.with_values(cast(x.values, dtype, name))
    if isinstance(x, Tensor) and x.dtype is dtype:
        return x
    with name_scope(name, "Cast", [x]) as scope:
        x = convert_to_tensor(x, name="x")
        return x if x.dtype is dtype else _CAST(x, name=scope, DstT=dtype)


def saturate_cast(value: Any, dtype: Any, name: str | None = None) -> Any:
    """Cast, holding values within the range of the new type."""
    dtype = as_dtype(dtype)
    with name_scope(name, "saturate_cast", [value]) as scope:
        value = convert_to_tensor(value, name="value")
        number = float if value.dtype.is_floating else int
        if float(value.dtype.min) < float(dtype.min):
            value = binary.maximum(value, number(dtype.min))
        if float(value.dtype.max) > float(dtype.max):
            # Rounded to a float, the largest integer can lie just out of range.
            slack = 1 - 2.0 ** (-24 if value.dtype.size < 8 else -53)
            inexact = (
                value.dtype.is_floating and dtype.is_integer and dtype.size >= value.dtype.size
            )
            value = binary.minimum(value, number(dtype.max) * (slack if inexact else 1))
        return cast(value, dtype, scope)


def _caster(dtype: DType, default_name: str) -> Callable[..., Any]:
    def to_type(x: Any, name: str | None = None) -> Any:
        return cast(x, dtype, name or default_name)

    return to_type


to_float = _caster(dtypes.float32, "ToFloat")
to_double = _caster(dtypes.float64, "ToDouble")
to_int32 = _caster(dtypes.int32, "ToInt32")
to_int64 = _caster(dtypes.int64, "ToInt64")
