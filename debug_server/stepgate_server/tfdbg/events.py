"""Read the three kinds of event: a run's metadata, and the chunks of graphs and of tensors."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stepgate_common.frame import Array
from stepgate_common.tensors.arrays import NUMERIC_DTYPES
from stepgate_common.tensors.codec import MAX_AXES
from stepgate_server.tfdbg.limits import MAX_GRAPH_BYTES, MAX_RUN_BYTES, Allowance
from stepgate_server.tfdbg.messages import Message, ProtocolError

IDENTITY = "DebugIdentity"
"""The one debug op that sends a tensor as it is."""
DTYPES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "bytes"},
    **{8: "complex64", 9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128"},
    **{19: "float16", 20: "resource", 21: "variant", 22: "uint32", 23: "uint64"},
    **{24: "float8_e5m2", 25: "float8_e4m3fn"},
}
MAX_JSON_BYTES = 4 << 20
MAX_OPEN_TENSORS = 256
"""How many tensors of one stream may be part way through their chunks."""

_STRING_OVERHEAD = 48
_GRAPH_HEADER = re.compile(rb"([^|]{0,1000})\|(\d{1,9})\|(\d{1,9})\|")
_WATCH = re.compile(r"(.{1,4096}:\d{1,9}):([^:]+)", re.DOTALL)


class Request(NamedTuple):
    """What a `Session.run` was asked for. TensorFlow sends one graph for each such request."""

    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    targets: tuple[str, ...]


class Metadata(NamedTuple):
    request: Request
    run_index: int
    """Counts the runs of the worker's process."""
    path: str


def read_metadata(text: str) -> Metadata:
    data = _json_object(text)
    lists = [data.get(key, []) for key in ("input_names", "output_names", "target_nodes")]
    run_index, path = data.get("session_run_index"), data.get("grpc_path", "")
    if not (
        isinstance(run_index, int)
        and _is_text(path)
        and all(isinstance(names, list) and all(map(_is_text, names)) for names in lists)
    ):
        raise ProtocolError("A run's metadata lacks its index, or its names are not text.")
    return Metadata(Request(*(tuple(sorted(names)) for names in lists)), run_index, path)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _json_object(text: str | bytes) -> dict[str, Any]:
    try:
        data = json.loads(text) if len(text) <= MAX_JSON_BYTES else None
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise ProtocolError(f"Metadata must be a JSON object of at most {MAX_JSON_BYTES:,} bytes.")
    return data


class GraphChunks:
    """Gathers the graphs that come before one run's metadata."""

    def __init__(self, allowance: Allowance) -> None:
        self.whole: list[bytes] = []
        self.too_large = False
        self._allowance = allowance
        self._size = 0
        self._open: dict[bytes, list[bytes]] = {}

    def add(self, chunk: bytes) -> bool:
        """Return whether that was a graph's last chunk, after which the worker waits."""
        header = _GRAPH_HEADER.match(chunk)
        if not header or int(header[2]) >= int(header[3]):
            raise ProtocolError("A graph's chunk does not begin with a valid header.")
        index, last = int(header[2]), int(header[2]) + 1 == int(header[3])
        size = len(chunk) + 1024  # Many tiny chunks must also reach the limit.
        self._size += size
        if self.too_large or self._size > MAX_GRAPH_BYTES or not self._allowance.take(self, size):
            self.too_large, self.whole, self._open = True, [], {}
            return last
        parts = self._open.setdefault(header[1], [])
        if index != len(parts):
            raise ProtocolError("A graph's chunks came out of order.")
        parts.append(chunk[header.end() :])
        if last:
            self.whole.append(b"".join(self._open.pop(header[1])))
        return last


class Arrival(NamedTuple):
    """A tensor whose last chunk has come."""

    watch: str
    """NODE:SLOT, as TensorFlow's optimized graph names it."""
    value: Array | str
    """The value, or why there is none."""


@dataclass(eq=False)
class _Partial:
    dtype: str
    shape: tuple[int, ...]
    chunks: int = 0
    size: int = 0
    data: bytearray = field(default_factory=bytearray)
    strings: list[bytes] = field(default_factory=list)
    dropped: bool = False


class TensorChunks:
    """Gathers a stream's tensors. Memory grows with the bytes that come, not with their claims."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._open: dict[tuple[str, float], _Partial] = {}

    def add(self, event: Message) -> Arrival | None:
        if len(event.summary.values) != 1:
            raise ProtocolError("An event must carry one tensor.")
        value = event.summary.values[0]
        watch, about = _WATCH.fullmatch(value.watch), _json_object(value.metadata.plugin.content)
        index, count = about.get("chunkIndex", 0), about.get("numChunks", 1)
        if not (watch and isinstance(index, int) and isinstance(count, int) and 0 <= index < count):
            raise ProtocolError("A tensor's name or chunk number is malformed.")
        if watch[2] != IDENTITY:
            return None
        key = watch[1], event.wall_time
        partial = self._open.pop(key, None) or _begin(value.tensor)
        if index != partial.chunks:
            raise ProtocolError("A tensor's chunks came out of order.")
        self._extend(partial, value.tensor)
        if partial.chunks < count:
            if len(self._open) >= MAX_OPEN_TENSORS:
                raise ProtocolError(f"Over {MAX_OPEN_TENSORS} tensors are unfinished at once.")
            self._open[key] = partial
            return None
        return Arrival(watch[1], _finish(partial))

    def _extend(self, partial: _Partial, tensor: Message) -> None:
        content, strings = tensor.content, tensor.strings[:]
        size = len(content) + sum(map(len, strings)) + _STRING_OVERHEAD * len(strings)
        partial.chunks += 1
        partial.size += size
        fits = not partial.dropped and partial.size <= MAX_RUN_BYTES
        if fits and (not size or self._allowance.take(partial, size)):
            partial.data += content
            partial.strings += strings
        else:
            partial.dropped, partial.data, partial.strings = True, bytearray(), []


def _begin(tensor: Message) -> _Partial:
    axes = tensor.shape.axes
    if len(axes) > MAX_AXES or any(axis.size < 0 for axis in axes):
        raise ProtocolError(f"A tensor has a negative length, or more than {MAX_AXES} axes.")
    return _Partial(DTYPES.get(tensor.dtype, ""), tuple(axis.size for axis in axes))


NO_ROOM = "too large for the server to keep beside the other tensors"


def _finish(partial: _Partial) -> Array | str:
    if partial.dropped:
        return NO_ROOM
    if partial.dtype != "bytes" and partial.dtype not in NUMERIC_DTYPES:
        return "of a type that cannot be shown"
    if not partial.size and all(partial.shape):
        return "uninitialised"
    try:
        if partial.dtype == "bytes":
            return np.array(partial.strings, object).reshape(partial.shape)
        return np.frombuffer(partial.data, NUMERIC_DTYPES[partial.dtype]).reshape(partial.shape)
    except ValueError:
        raise ProtocolError("A tensor's data does not fit its shape and type.") from None
