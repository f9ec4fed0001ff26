"""Dataset rows, between Python and the wire."""

from collections.abc import Sequence
from typing import Any

from stepgate_protos.v1.history_pb2 import Rows

MAX_BLAMED = 256
"""A finding lists this many indices, or a quarter as many names, and counts the rest."""

RowIds = Sequence[int] | Sequence[str]


def rows_to_proto(ids: Sequence[Any], limit: int = MAX_BLAMED) -> Rows:
    if isinstance(ids, list) and any(isinstance(each, str) for each in ids):
        names = ids[: limit // 4]
        return Rows(names=map(str, names), omitted=len(ids) - len(names))
    return Rows(indices=ids[:limit], omitted=max(0, len(ids) - limit))


def ids_of(rows: Rows) -> list[Any]:
    return list(rows.indices or rows.names)
