"""The collectives that a rank has begun, for the server to compare with other ranks'.

A mismatch may abort the process at once, so the last ones are also kept where its monitor can
read them.
"""

import struct
from collections import deque
from collections.abc import Iterable

from stepgate_protos.v1.worker_pb2 import CollectiveCall, CollectiveLog

MAX_UNSENT = 16_384
MAX_CALLS = 1024
"""Past this many ways of calling, as with sizes that vary, all are described anew."""
KEPT_ENTRIES, KEPT_CALLS, CALL_BYTES = 1024, 64, 1024
_ENTRY, _LENGTH = struct.Struct("QIIQqQ"), struct.Struct("I")
_CALLS_START = KEPT_ENTRIES * _ENTRY.size
SHARED_BYTES = _CALLS_START + KEPT_CALLS * CALL_BYTES

Entry = tuple[int, int, int, int, int]
"""A call's id, its group, its place there, how many were unseen, and the step."""


class CollectiveWriter:
    """Any thread may add to it, and the link's drains it."""

    def __init__(self) -> None:
        self.shared = memoryview(bytearray(SHARED_BYTES))
        self.described: set[int] = set()
        self._entries: deque[Entry] = deque(maxlen=MAX_UNSENT)
        self._calls: deque[CollectiveCall] = deque(maxlen=MAX_CALLS)
        self._count = self._call_count = 0

    def describe(self, call: CollectiveCall) -> None:
        if len(self.described) >= MAX_CALLS:
            self.described.clear()
        self.described.add(call.id)
        while call.ByteSize() > CALL_BYTES - _LENGTH.size and call.frames:
            del call.frames[-1], call.branches[len(call.frames) :]
            call.own_reduction = False
        self._calls.append(call)
        data = call.SerializeToString()[: CALL_BYTES - _LENGTH.size]
        start, self._call_count = (
            _CALLS_START + self._call_count % KEPT_CALLS * CALL_BYTES,
            self._call_count + 1,
        )
        self.shared[start : start + _LENGTH.size + len(data)] = _LENGTH.pack(len(data)) + data

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._count += 1
        _ENTRY.pack_into(self.shared, self._count % KEPT_ENTRIES * _ENTRY.size, self._count, *entry)

    def drain(self, log: CollectiveLog) -> None:
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        log.calls.extend(self._calls.popleft() for _ in range(len(self._calls)))
        _add_runs(log, entries)

    @property
    def has_news(self) -> bool:
        return bool(self._entries)


def _add_runs(log: CollectiveLog, entries: Iterable[Entry]) -> None:
    runs: dict[int, tuple[tuple[int, int, int], list[int]]] = {}
    finished = []
    for call, group, place, unseen, step in entries:
        head, calls = runs.get(group, ((0, 0, 0), []))
        if not calls or head != (place - len(calls), unseen, step):
            runs[group] = head, calls = (place, unseen, step), []
            finished.append((group, head, calls))
        calls.append(call)
    for group, (first, unseen, step), calls in finished:
        log.runs.add(group=group, first=first, unseen=unseen, step=step, calls=calls)


def left_behind(shared: bytes) -> CollectiveLog:
    """Read what a dead worker last wrote."""
    log = CollectiveLog()
    entries = sorted(each for each in _ENTRY.iter_unpack(shared[:_CALLS_START]) if each[0])
    _add_runs(log, (each[1:] for each in entries))
    for start in range(_CALLS_START, SHARED_BYTES, CALL_BYTES):
        if length := _LENGTH.unpack_from(shared, start)[0]:
            log.calls.add().MergeFromString(shared[start + _LENGTH.size :][:length])
    return log
