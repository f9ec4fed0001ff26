"""Element types, under TensorFlow's names."""

from functools import cached_property
from typing import Any

import numpy as np

from stepgate_common.tensors.arrays import numeric_dtype

_BY_NAME: dict[str, "DType"] = {}
_BY_NUMPY: dict[np.dtype[Any], "DType"] = {}


class DType:
    """The type of a tensor's elements. There is one instance per type."""

    def __init__(self, name: str, numpy_type: Any) -> None:
        self.name = name
        self.np: np.dtype[Any] = np.dtype(numpy_type)
        self.is_floating = "float" in name
        self.is_integer = self.np.kind in "iu"
        self.is_unsigned = self.np.kind == "u"
        self.is_complex = self.np.kind == "c"
        self.is_bool = self.np.kind == "b"
        self.size = self.np.itemsize
        _BY_NAME[name] = self
        _BY_NUMPY.setdefault(self.np, self)

    @property
    def as_numpy_dtype(self) -> Any:
        return object if self.np.kind == "O" else self.np.type

    @property
    def base_dtype(self) -> "DType":
        return self

    @property
    def real_dtype(self) -> "DType":
        return as_dtype(np.finfo(self.np).dtype) if self.is_complex else self

    @property
    def min(self) -> Any:
        return self._limits().min

    @property
    def max(self) -> Any:
        return self._limits().max

    def _limits(self) -> Any:
        if self.is_floating:
            return np.finfo(self.np)
        if self.is_integer:
            return np.iinfo(self.np)
        raise TypeError(f"{self.name} has no smallest or largest value.")

    def is_compatible_with(self, other: Any) -> bool:
        return self is as_dtype(other)

    def __eq__(self, other: object) -> bool:
        try:
            return self is other or self is as_dtype(other)
        except TypeError:
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: '{self.name}'>"


class _BFloat16(DType):
    """Its numpy type comes from a library that is slow to import, so that waits for first use."""

    def __init__(self) -> None:
        vars(self).update(vars(float16), name="bfloat16")
        del vars(self)["np"]
        _BY_NAME[self.name] = self

    @cached_property
    def np(self) -> Any:  # type: ignore[override]
        return numeric_dtype(self.name)

    def _limits(self) -> Any:
        dtype = self.np  # This says what to do if the library is missing.
        import ml_dtypes

        return ml_dtypes.finfo(dtype)


float16 = DType("float16", np.float16)
float32 = DType("float32", np.float32)
float64 = DType("float64", np.float64)
bfloat16 = _BFloat16()
int8 = DType("int8", np.int8)
int16 = DType("int16", np.int16)
int32 = DType("int32", np.int32)
int64 = DType("int64", np.int64)
uint8 = DType("uint8", np.uint8)
uint16 = DType("uint16", np.uint16)
uint32 = DType("uint32", np.uint32)
uint64 = DType("uint64", np.uint64)
complex64 = DType("complex64", np.complex64)
complex128 = DType("complex128", np.complex128)
bool_ = DType("bool", np.bool_)
string = DType("string", object)
variant = DType("variant", object)

_BY_NAME.update(half=float16, float=float32, double=float64)


def as_dtype(type_value: Any) -> DType:
    """Return the DType for a DType, a name, a numpy dtype or a Python type."""
    if isinstance(type_value, DType):
        return type_value
    if isinstance(type_value, str) and type_value in _BY_NAME:
        return _BY_NAME[type_value]
    if type_value is float:
        return float32
    try:
        if type_value is not None:
            numpy_type = np.dtype(type_value)
            if numpy_type.kind == "V" and numpy_type.name == bfloat16.name:
                return bfloat16
            return string if numpy_type.kind in "SUT" else _BY_NUMPY[numpy_type.newbyteorder("=")]
    except (TypeError, ValueError, KeyError):
        pass
    raise TypeError(f"Cannot convert {type_value!r} to a TensorFlow DType.")
