"""The pieces of a result. Commands return these, and never format anything for a screen."""

import json
from collections.abc import Sequence
from typing import Any

from stepgate_common.inspection.display import strict
from stepgate_protos.v1 import console_pb2 as pb

Block = pb.Block
Row = dict[str, Any]


def block(
    kind: pb.BlockKind, key: str, data: object, title: str = "", columns: Sequence[str] = ()
) -> Block:
    encoded = json.dumps(strict(data), allow_nan=False, separators=(",", ":"))
    return Block(key=key, kind=kind, json=encoded, title=title, columns=columns)


def text(message: str, key: str = "message") -> Block:
    return block(pb.BLOCK_KIND_TEXT, key, message)


def record(key: str, values: Row, title: str = "", hidden: Sequence[str] = ()) -> Block:
    """Empty values stay in the data, and out of sight."""
    shown = [name for name, value in values.items() if value not in (None, "", [], {})]
    columns = [name for name in shown if name not in hidden]
    return block(pb.BLOCK_KIND_RECORD, key, values, title, columns)


def table(key: str, rows: Sequence[Row], columns: Sequence[str], title: str = "") -> Block:
    return block(pb.BLOCK_KIND_TABLE, key, rows, title, columns)


def tree(key: str, rows: Sequence[Row], title: str = "") -> Block:
    return block(pb.BLOCK_KIND_TREE, key, rows, title)


def download(path: str, expression: str | None, rank: int) -> Block:
    data = {"path": path, "expression": expression, "rank": rank}
    return block(pb.BLOCK_KIND_DOWNLOAD, "download", data)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], most: int = 6) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
