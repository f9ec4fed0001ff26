"""Tensors as .npy files that plain numpy can load, with no pickle.

What numpy cannot store is written in the nearest type that it can: bfloat16 and fp8 as float32,
string objects at a fixed width. A trailer after the data, which numpy never reads, then holds
`_TRAILER`, a version byte, and the true type's name on a line. For strings a second array follows
with their lengths, since a fixed width drops trailing NULs.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from tokenize import TokenError
from typing import IO

import numpy as np

from stepgate_common.errors import CodecError
from stepgate_common.tensors.arrays import (
    EXTENSION_DTYPES,
    Array,
    dtype_name,
    is_narrow_float,
    is_numeric,
    widened,
)

File = str | os.PathLike[str] | IO[bytes]

MAX_PADDED_BYTES = 1 << 30
"""The most that string objects may take once each is as wide as the longest."""

_TRAILER = b"\x93STEPGATE"
_VERSION = b"\x01"
_MAX_NAME_BYTES = 64


def save_npy(file: File, array: Array) -> None:
    """Write an array to a binary file, or to exactly the path given. OSError passes through."""
    array = np.asarray(array)
    name = dtype_name(array)
    lengths = None
    if array.dtype.kind in "OT":
        stored, lengths = _padded(array, name)
    elif is_numeric(array) or array.dtype.kind in "SU":
        stored = widened(array)
    else:
        raise CodecError(f"A tensor of {name} cannot be saved: only numbers and strings can.")
    with _opened(file, "wb") as stream:
        np.save(stream, stored, allow_pickle=False)
        if stored.dtype != array.dtype:
            stream.write(_TRAILER + _VERSION + name.encode() + b"\n")
        if lengths is not None:
            np.save(stream, lengths, allow_pickle=False)


def load_npy(file: File) -> Array:
    """Read what `save_npy` or `numpy.save` wrote. OSError passes through."""
    with _opened(file, "rb") as stream:
        try:
            return _restored(np.lib.format.read_array(stream, allow_pickle=False), stream)
        except CodecError:
            raise
        except (
            ArithmeticError,
            EOFError,
            MemoryError,
            SyntaxError,
            TokenError,
            TypeError,
            ValueError,
        ) as error:
            raise CodecError(
                f"This is not a whole .npy file of numbers or strings ({error}). Save it again."
            ) from None


def _opened(file: File, mode: str) -> AbstractContextManager[IO[bytes]]:
    return open(file, mode) if isinstance(file, str | os.PathLike) else nullcontext(file)


def _padded(array: Array, name: str) -> tuple[Array, Array]:
    items = array.ravel().tolist()
    kind, code, unit = (str, "U", 4) if name == "str" else (bytes, "S", 1)
    if not all(isinstance(item, kind) for item in items):
        raise CodecError("A tensor of objects can be saved only if all are bytes, or all are str.")
    lengths = np.array([len(item) for item in items], "<u8")
    width = int(lengths.max(initial=1))
    if width * unit * array.size > MAX_PADDED_BYTES:
        raise CodecError(
            f"At the width of the longest, these strings take over {MAX_PADDED_BYTES:,} bytes. "
            "Save a slice of them."
        )
    return np.array(items, f"{code}{width}").reshape(array.shape), lengths


def _restored(stored: Array, stream: IO[bytes]) -> Array:
    marker = stream.read(len(_TRAILER))
    if not marker or not _TRAILER.startswith(marker):
        return stored
    if stream.read(1) > _VERSION:
        raise CodecError("A newer Stepgate wrote this file. Upgrade, or read it with numpy.load.")
    name = stream.readline(_MAX_NAME_BYTES).decode().strip()
    if name in EXTENSION_DTYPES:
        with np.errstate(all="ignore"):
            return stored.astype(EXTENSION_DTYPES[name])
    if is_narrow_float(name):
        return stored
    if name not in ("bytes", "str") or name != dtype_name(stored):
        raise ValueError("its trailer names an unknown type")
    lengths = np.lib.format.read_array(stream, allow_pickle=False)
    if lengths.shape != (stored.size,) or lengths.max(initial=0) > stored.itemsize:
        raise ValueError("its strings do not fit their lengths")
    fill = "\0" if name == "str" else b"\0"
    pairs = zip(stored.ravel().tolist(), lengths.tolist(), strict=True)
    return np.array([item.ljust(n, fill) for item, n in pairs], object).reshape(stored.shape)
