"""One piece of a result, with its data parsed."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from stepgate_protos.v1 import console_pb2

_KINDS = {
    number: name.removeprefix("BLOCK_KIND_").lower()
    for name, number in console_pb2.BlockKind.items()
}


@dataclass(frozen=True)
class Block:
    """`kind` is a BlockKind in lower case, such as "table"; `data` is plain JSON data."""

    key: str
    kind: str
    data: Any
    title: str = ""
    columns: tuple[str, ...] = ()

    @classmethod
    def from_proto(cls, block: console_pb2.Block) -> Block:
        try:
            data = json.loads(block.json or "null")
        except (ValueError, RecursionError):
            return cls(block.key, "text", block.json, block.title)
        kind = _KINDS.get(block.kind, "unspecified")
        return cls(block.key, kind, data, block.title, tuple(block.columns))
