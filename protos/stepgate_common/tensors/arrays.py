"""Element types by name, and walking an array of any layout in bounded memory."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepgate_common.errors import CodecError, quoted

Array = NDArray[Any]
DType = np.dtype[Any]

BLOCK_ELEMENTS = 1 << 16
_PLAIN = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQgGefdFD"}


@cache
def _narrow() -> dict[str, DType]:
    try:
        import ml_dtypes
    except ImportError:
        return {}
    return {
        name: np.dtype(scalar)
        for name, scalar in vars(ml_dtypes).items()
        if isinstance(scalar, type) and issubclass(scalar, np.generic)
    }


class _DTypes(Mapping[str, DType]):
    """Some plain types and the narrow ones, whose library is slow to import and seldom needed."""

    def __init__(self, plain: Mapping[str, DType]) -> None:
        self._plain = plain

    def __getitem__(self, name: str) -> DType:
        ordinary = name in _PLAIN or name in ("bytes", "str", "object")
        return self._plain[name] if ordinary else _narrow()[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._plain, *_narrow()])

    def __len__(self) -> int:
        return len(self._plain) + len(_narrow())


EXTENSION_DTYPES: Mapping[str, DType] = _DTypes({})
"""bfloat16, fp8 and the other narrow types that numpy itself lacks, if ml-dtypes is here."""
NUMERIC_DTYPES: Mapping[str, DType] = _DTypes(_PLAIN)


def is_narrow_float(name: str) -> bool:
    """Whether a type is one of those whose values stand as float32 where ml-dtypes is missing."""
    return name == "bfloat16" or name.startswith("float8_")


def held_as(name: str) -> DType | None:
    """Return the type in which this process holds numbers of a named type; None for no numbers."""
    return NUMERIC_DTYPES.get(name, np.dtype("float32") if is_narrow_float(name) else None)


def numeric_dtype(name: str) -> DType:
    if name not in NUMERIC_DTYPES:
        raise CodecError(
            f"The dtype {quoted(name)} is unknown here. Install ml-dtypes, or upgrade it: "
            "with numpy 1, pip install 'ml-dtypes<0.6'."
        )
    return NUMERIC_DTYPES[name]


def dtype_name(array: Array) -> str:
    """Return numpy's name for the element type, or "bytes" or "str" for any kind of string."""
    dtype = array.dtype
    if dtype.kind != "O":
        return _name(dtype)
    # Frameworks hold strings as objects. An empty array of them is bytes, as in TensorFlow.
    first = array[(0,) * array.ndim] if array.size else b""
    return "bytes" if isinstance(first, bytes) else "str" if isinstance(first, str) else "object"


@lru_cache(maxsize=256)
def _name(dtype: DType) -> str:
    return {"S": "bytes", "U": "str", "T": "str"}.get(dtype.kind) or str(dtype.name)


@lru_cache(maxsize=256)
def plain_dtype(dtype: DType) -> DType:
    """Return the numpy type that holds every value of an extension type; others are unchanged.

    Ask for `kind` on the result: an extension type's own says nothing.
    """
    name = dtype.name
    if dtype.kind in "SUT" or name not in EXTENSION_DTYPES:
        return dtype
    return np.dtype("int8" if "int" in name else "complex64" if "complex" in name else "float32")


def is_numeric(array: Array) -> bool:
    """Whether its elements are numbers or bools."""
    return plain_dtype(array.dtype).kind in "biufc"


def widened(array: Array) -> Array:
    """Return an array of an extension type as a plain one, and any other as it is."""
    dtype = plain_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def blocks(array: Array, limit: int = BLOCK_ELEMENTS) -> Iterator[Array]:
    """Yield the elements in row-major order, as contiguous vectors of 1 to `limit` elements.

    Where the blocks end depends on the shape alone, so two arrays can be walked in step.
    """
    if array.size <= limit:
        if array.size:
            yield array.ravel()
    elif rows := limit // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows].ravel()
    else:
        for row in array:
            yield from blocks(row, limit)
