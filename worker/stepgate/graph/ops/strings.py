"""Ops on strings: hashing them into buckets, and converting to and from numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import farmhash
import numpy as np

from stepgate.graph.app.compat import as_bytes
from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.framework.sparse_tensor import SparseTensor
from stepgate.graph.ops.common import BOOLS, REALS, either, invalid, require
from stepgate.graph.registry import OpDef, Spec, defop

_STRINGS = (dtypes.string,)


def _mapping(type: str, convert: Callable[..., Any], allowed: Sequence[DType] = _STRINGS) -> OpDef:
    """Declare an op that calls `convert` on each element, with the op's other attrs."""

    def kernel(x: Any, *, out_type: DType, **attrs: Any) -> Any:
        items = [convert(item, **attrs) for item in x.ravel().tolist()]
        return np.array(items, out_type.np).reshape(x.shape)

    def infer(x: Tensor, *, out_type: DType, **attrs: Any) -> Spec:
        require(x, allowed, "input")
        return out_type, x.shape

    return defop(type, kernel=kernel, infer=infer, grad=NO_GRADIENT, args=("input",))


def _format(value: Any, *, pattern: str) -> bytes:
    return (str(value).lower() if isinstance(value, bool) else pattern % value).encode()


def _parse(text: bytes, *, number: Callable[[bytes], Any]) -> Any:
    try:
        return number(text)
    except ValueError:
        shown = text.decode(errors="replace")
        raise invalid(f"StringToNumberOp could not correctly convert string: {shown}") from None


def _join(*parts: Any, separator: bytes) -> Any:
    joined = np.frompyfunc(lambda *items: separator.join(items), len(parts), 1)(*parts)
    return np.asarray(joined, object)


def _infer_join(*parts: Tensor, separator: bytes) -> Spec:
    shape = TensorShape(None)
    for part in parts:
        require(part, _STRINGS, "inputs")
        shape = shape if part.shape.rank == 0 else shape.merge_with(part.shape)
    return dtypes.string, () if all(part.shape.rank == 0 for part in parts) else shape


def _tokens(text: bytes, separators: bytes, skip_empty: bool) -> list[bytes]:
    if not separators or not text:
        return [bytes([byte]) for byte in text]
    unified = text.translate(bytes.maketrans(separators, separators[:1] * len(separators)))
    return [token for token in unified.split(separators[:1]) if token or not skip_empty]


def _split(texts: Any, *, separators: bytes, skip_empty: bool) -> tuple[Any, ...]:
    rows = [_tokens(text, separators, skip_empty) for text in texts]
    places = [(row, column) for row, tokens in enumerate(rows) for column in range(len(tokens))]
    return (
        np.array(places, np.int64).reshape(-1, 2),
        np.array([token for tokens in rows for token in tokens], object),
        np.array([len(rows), max(map(len, rows), default=0)], np.int64),
    )


def _infer_split(texts: Tensor, **attrs: Any) -> list[Spec]:
    ranked(texts, 1)
    return [(dtypes.int64, [None, 2]), (require(texts, _STRINGS), [None]), (dtypes.int64, [2])]


_HASH = _mapping(
    "StringToHashBucketFast",
    lambda text, *, num_buckets: farmhash.Fingerprint64(text) % num_buckets,
)
_AS_STRING = _mapping("AsString", _format, (*REALS, *BOOLS))
_TO_NUMBER = _mapping("StringToNumber", _parse)
_LENGTH = _mapping("StringLength", len)
_JOIN = defop("StringJoin", kernel=_join, infer=_infer_join, grad=NO_GRADIENT)
_SPLIT = defop("StringSplit", kernel=_split, infer=_infer_split, grad=NO_GRADIENT)


def to_hash_bucket_fast(input: Any, num_buckets: int, name: str | None = None) -> Tensor:
    """Hash each string into one of `num_buckets`: the same one that TensorFlow picks."""
    if num_buckets < 1:
        raise ValueError(f"`num_buckets` must be at least 1, but is {num_buckets}.")
    return _HASH(input, name=name, out_type=dtypes.int64, num_buckets=int(num_buckets))


def as_string(
    input: Any,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
    name: str | None = None,
) -> Tensor:
    x = convert_to_tensor(input)
    if x.dtype is dtypes.string:
        return x
    style = "d" if x.dtype.is_integer else "e" if scientific else "g" if shortest else "f"
    digits = f".{precision}" if precision >= 0 else ""
    pattern = f"%{fill.strip()}{width if width >= 0 else ''}{digits}{style}"
    return _AS_STRING(x, name=name, out_type=dtypes.string, pattern=pattern)


def to_number(
    string_tensor: Any = None, out_type: Any = dtypes.float32, name: Any = None, input: Any = None
) -> Tensor:
    texts, dtype = either("input", input, "string_tensor", string_tensor), as_dtype(out_type)
    return _TO_NUMBER(texts, name=name, out_type=dtype, number=int if dtype.is_integer else float)


def length(input: Any, name: str | None = None) -> Tensor:
    """Count the bytes in each string."""
    return _LENGTH(input, name=name, out_type=dtypes.int32)


def join(inputs: Sequence[Any], separator: str = "", name: str | None = None) -> Tensor:
    return _JOIN(*inputs, name=name, separator=as_bytes(separator))


def string_split(
    source: Any,
    sep: str | None = None,
    skip_empty: bool = True,
    delimiter: str | None = None,
    name: str | None = None,
) -> SparseTensor:
    """Split each string at any of the characters in `sep`, a space unless told."""
    sep = either("sep", sep, "delimiter", delimiter)
    separators = as_bytes(" " if sep is None else sep)
    op = _SPLIT.op(source, name=name, separators=separators, skip_empty=skip_empty)
    return SparseTensor(*op.outputs)
