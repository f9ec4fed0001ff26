"""The checkpoint format: one zip file with a JSON manifest and the raw bytes of each variable.

Nothing in it is executable, and zip's checksums catch damage. docs/tf1-training.md has the layout.
"""

import contextlib
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepgate.graph.base import errors
from stepgate_common.files import atomic_write
from stepgate_common.tensors.arrays import NUMERIC_DTYPES

FORMAT = "stepgate-checkpoint"
VERSION = 1
MODE = 0o666  # Less the umask: evaluators and servers that read checkpoints may be other users.
SUFFIX = ".variables"
TENSORFLOW_SUFFIX = ".index"
MAX_MANIFEST_BYTES = 64 << 20

_MANIFEST = "manifest.json"
_STRING = "string"
_LENGTH = np.dtype("<u8")
_DAMAGE = (
    zipfile.BadZipFile,
    ValueError,
    KeyError,
    TypeError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
)


def write(prefix: str, values: Mapping[str, Any]) -> None:
    """Store named arrays as the checkpoint `prefix`."""
    entries = {}
    with atomic_write(prefix + SUFFIX, mode=MODE) as file, zipfile.ZipFile(file, "w") as archive:
        for number, (name, value) in enumerate(values.items()):
            array = np.asarray(value, object if isinstance(value, bytes | str) else None)
            dtype, data = _encode(array)
            entries[name] = {"dtype": dtype, "shape": array.shape, "member": str(number)}
            archive.writestr(zipfile.ZipInfo(str(number)), data)
        manifest = {"format": FORMAT, "version": VERSION, "variables": entries}
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))


def _encode(array: NDArray[Any]) -> tuple[str, bytes]:
    if array.dtype.kind not in "OSU":
        little_endian = array.dtype.newbyteorder("<") if array.dtype.isbuiltin == 1 else array.dtype
        return array.dtype.name, array.astype(little_endian, copy=False).tobytes()
    items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return _STRING, np.array([len(item) for item in items], _LENGTH).tobytes() + b"".join(items)


def _decode(dtype: str, shape: list[int], data: bytes) -> NDArray[Any]:
    if dtype != _STRING:
        stored = NUMERIC_DTYPES[dtype] if dtype in NUMERIC_DTYPES else np.dtype(dtype)
        stored = stored.newbyteorder("<") if stored.isbuiltin == 1 else stored
        return np.frombuffer(data, stored).astype(dtype).reshape(shape)
    lengths = np.frombuffer(data, _LENGTH, math.prod(shape)).tolist()
    strings, start = np.empty(len(lengths), object), len(lengths) * _LENGTH.itemsize
    for index, length in enumerate(lengths):
        strings[index] = data[start : start + length]
        start += length
    if start != len(data):
        raise ValueError("its strings do not fill their space")
    return strings.reshape(shape)


def exists(prefix: str) -> bool:
    """Whether a checkpoint has this prefix. TensorFlow's count, so that none is trained over."""
    return os.path.isfile(prefix + SUFFIX) or os.path.isfile(prefix + TENSORFLOW_SUFFIX)


class CheckpointReader:
    """Reads the variables of one checkpoint by name."""

    def __init__(self, filepattern: str | os.PathLike[str]) -> None:
        prefix = os.fspath(filepattern)
        self._path = prefix + SUFFIX
        if not exists(prefix):
            raise errors.NotFoundError(None, None, f"There is no checkpoint at {prefix}.")
        if not os.path.isfile(self._path):
            raise errors.DataLossError(
                None,
                None,
                f"The checkpoint {prefix} was written by TensorFlow, whose format Stepgate does "
                "not read. Use another directory, or export the values and assign them.",
            )
        with self._open() as archive:
            manifest = json.loads(self._member(archive, _MANIFEST, MAX_MANIFEST_BYTES))
            if manifest["format"] != FORMAT:
                raise ValueError("its manifest names another format")
            if manifest["version"] > VERSION:
                raise errors.DataLossError(
                    None,
                    None,
                    f"The checkpoint {self._path} has format version {manifest['version']}, and "
                    f"this Stepgate reads up to version {VERSION}. Upgrade Stepgate to read it.",
                )
            self._entries = {
                name: (str(entry["dtype"]), [int(n) for n in entry["shape"]], str(entry["member"]))
                for name, entry in dict(manifest["variables"]).items()
            }

    @contextlib.contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        with open(self._path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            except _DAMAGE as error:
                raise errors.DataLossError(
                    None,
                    None,
                    f"{self._path} is truncated, damaged or not a Stepgate checkpoint ({error}). "
                    "No variable was changed. Restore an earlier checkpoint.",
                ) from None

    @staticmethod
    def _member(archive: zipfile.ZipFile, name: str, limit: float = math.inf) -> bytes:
        info = archive.getinfo(name)
        # Members are never compressed, so a read costs no more memory than the file has bytes.
        if info.compress_type != zipfile.ZIP_STORED or info.file_size > limit:
            raise ValueError(f"its member {name} is compressed or too large")
        return archive.read(info)

    def has_tensor(self, name: str) -> bool:
        return name in self._entries

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {name: list(shape) for name, (_, shape, _) in self._entries.items()}

    def get_tensor(self, name: str) -> Any:
        return self.read([name])[0][()]

    def read(self, names: list[str]) -> list[NDArray[Any]]:
        """Return the named values, all verified against their checksums."""
        for name in names:
            if name not in self._entries:
                raise errors.NotFoundError(
                    None,
                    None,
                    f"Key {name} not found in checkpoint {self._path}. The graph differs from the "
                    "one that was saved; tf.train.list_variables shows what the checkpoint holds.",
                )
        with self._open() as archive:
            entries = [self._entries[name] for name in names]
            return [
                _decode(dtype, shape, self._member(archive, member))
                for dtype, shape, member in entries
            ]
