"""tfdbg's description of one tensor, as tensor filters and `DebugDumpDir` hand it to users."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stepgate_common.frame import Array

DEBUG_OP = "DebugIdentity"
DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


@dataclass(frozen=True)
class Datum:
    """What a tensor filter is told about the tensor that it judges."""

    node_name: str
    output_slot: int
    dump_size_bytes: int
    get_tensor: Callable[[], Array] = field(repr=False, compare=False)
    timestamp: int = field(default_factory=lambda: time.time_ns() // 1000)
    """Microseconds since 1970."""
    file_path: str | None = None
    debug_op: str = DEBUG_OP
    device_name: str = DEVICE

    @property
    def tensor_name(self) -> str:
        return f"{self.node_name}:{self.output_slot}"

    @property
    def watch_key(self) -> str:
        return f"{self.tensor_name}:{self.debug_op}"
