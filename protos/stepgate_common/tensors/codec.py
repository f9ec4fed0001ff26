"""Tensors to and from the wire. `save_npy` and `load_npy` do the same for files."""

import math
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from stepgate_common.errors import CodecError
from stepgate_common.tensors.arrays import (
    BLOCK_ELEMENTS,
    NUMERIC_DTYPES,
    Array,
    blocks,
    dtype_name,
    numeric_dtype,
)
from stepgate_common.tensors.npy import load_npy, save_npy
from stepgate_protos.v1.tensor_pb2 import TensorChunk, TensorHeader

__all__ = [
    "CHUNK_BYTES",
    "MAX_TENSOR_BYTES",
    "decode",
    "dtype_name",
    "element_bytes",
    "encode",
    "load_npy",
    "save_npy",
]

CHUNK_BYTES = 1 << 20
MAX_TENSOR_BYTES = 16 << 30
MAX_AXES = 64

_STRING_TYPES = {"bytes": bytes, "str": str}
_LENGTH_BYTES = 8
_X87_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 else None


def encode(array: Array, chunk_bytes: int = CHUNK_BYTES) -> Iterator[TensorChunk]:
    """Yield an array's pieces as they are asked for. It must not change in the meantime.

    An array that cannot be sent raises CodecError at once, before any piece is made.
    """
    if chunk_bytes < 1:
        raise CodecError(f"A chunk must hold at least 1 byte, not {chunk_bytes}.")
    array = np.asarray(array)
    name = dtype_name(array)
    size = array.nbytes if name in NUMERIC_DTYPES else sum(map(len, element_bytes(array)))
    header = TensorHeader(dtype=name, shape=array.shape, byte_count=size)
    return _chunks(header, element_bytes(array), chunk_bytes)


def _chunks(header: TensorHeader, parts: Iterable[bytes], size: int) -> Iterator[TensorChunk]:
    unsent: TensorHeader | None = header
    pending = bytearray()
    for part in parts:
        pending += part
        while len(pending) >= size:
            yield TensorChunk(header=unsent, data=bytes(pending[:size]))
            del pending[:size]
            unsent = None
    if pending or unsent is not None:
        yield TensorChunk(header=unsent, data=bytes(pending))


def element_bytes(array: Array) -> Iterator[bytes]:
    """Yield the elements in their wire form, which is the same whatever the array's layout."""
    name = dtype_name(array)
    if name in NUMERIC_DTYPES:
        yield from map(_number_bytes, blocks(array))
    elif name in _STRING_TYPES:
        for block in blocks(array, max(1, BLOCK_ELEMENTS // max(1, array.itemsize))):
            for item in block.tolist():
                if not isinstance(item, _STRING_TYPES[name]):
                    raise CodecError(
                        f"This tensor mixes {name} with {type(item).__name__}. "
                        "Slice it to elements of one type."
                    )
                data = item.encode("utf-8", "surrogatepass") if isinstance(item, str) else item
                yield len(data).to_bytes(_LENGTH_BYTES, "little") + data
    else:
        raise CodecError(f"A tensor of {name} cannot be sent: only numbers, bools and strings can.")


def _number_bytes(block: Array) -> bytes:
    if block.dtype.isnative != (sys.byteorder == "little"):
        block = block.byteswap()
    if _X87_BYTES and block.dtype.type in (np.longdouble, np.clongdouble):
        # The rest of an 80-bit float's slot is stale memory, which would upset fingerprints.
        block = block.view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize).copy()
        block[:, _X87_BYTES:] = 0
    return block.tobytes()


def decode(chunks: Iterable[TensorChunk], max_bytes: int = MAX_TENSOR_BYTES) -> Array:
    """Rebuild an array. Strings come back as an array of objects.

    Memory grows with the bytes that arrive, never with what the header claims.
    """
    pieces = iter(chunks)
    piece = next(pieces, None)
    if piece is None or not piece.HasField("header"):
        raise _damaged("it has no header")
    header = piece.header
    _check(header, max_bytes)
    data = bytearray()
    while piece is not None:
        more = piece.data
        if len(data) + len(more) > header.byte_count:
            raise _damaged(f"it is longer than the {header.byte_count:,} bytes announced")
        data += more
        piece = next(pieces, None)
        if piece is not None and piece.HasField("header"):
            raise _damaged("it has a second header")
    if len(data) < header.byte_count:
        raise _damaged(f"only {len(data):,} of its {header.byte_count:,} bytes came")
    try:
        return _elements(header, data).reshape(tuple(header.shape))
    except ValueError as error:
        raise _damaged(str(error).rstrip(".")) from None


def _damaged(reason: str) -> CodecError:
    return CodecError(f"The tensor is damaged: {reason}. Ask for it again.")


def _check(header: TensorHeader, max_bytes: int) -> None:
    if header.byte_count > max_bytes:
        raise CodecError(
            f"The tensor is {header.byte_count:,} bytes, and the limit is {max_bytes:,}. "
            "Ask for a slice of it."
        )
    if len(header.shape) > MAX_AXES or any(length < 0 for length in header.shape):
        raise _damaged(f"its shape has a negative length or more than {MAX_AXES} axes")
    count = math.prod(header.shape)
    if header.dtype in _STRING_TYPES:
        fits = count * _LENGTH_BYTES <= header.byte_count
    else:
        fits = count * numeric_dtype(header.dtype).itemsize == header.byte_count
    if not fits:
        raise _damaged(f"its shape does not fit its {header.byte_count:,} bytes")


def _elements(header: TensorHeader, data: bytearray) -> Array:
    if header.dtype in _STRING_TYPES:
        return _strings(data, math.prod(header.shape), header.dtype == "str")
    flat = np.frombuffer(data, NUMERIC_DTYPES[header.dtype])
    if header.dtype == "bool":
        raw = flat.view(np.uint8)
        np.minimum(raw, 1, out=raw)
    return flat if sys.byteorder == "little" else flat.byteswap(inplace=True)


def _strings(data: bytearray, count: int, as_text: bool) -> Array:
    flat = np.empty(count, object)
    end = 0
    for index in range(count):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("a string runs past its end")
        item = data[start:end]
        flat[index] = item.decode("utf-8", "surrogatepass") if as_text else bytes(item)
    if end != len(data):
        raise ValueError("bytes are left over after its last string")
    return flat
