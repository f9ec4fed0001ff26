"""Get the stack of a DataLoader's worker process, even one that is stuck in C.

Each worker has `faulthandler` write its stack to a file in memory at a signal that is otherwise
ignored. The training process finds that file among the worker's descriptors.
"""

import faulthandler
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepgate.adapters.torch import _internals
from stepgate.agent.dumps import MAX_DUMP_BYTES, read_dump
from stepgate_protos.v1.finding_pb2 import RankStack

_NAME = "stepgate-stack"
_LOOKS, _LOOK_SECONDS = 10, 0.02


def offer_stack() -> None:
    """In a worker, as it starts."""
    with suppress(AttributeError, OSError):  # It needs Linux.
        if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
            faulthandler.register(signal.SIGURG, os.memfd_create(_NAME))


def owing_worker(iterator: Any) -> RankStack:
    """Describe the worker that a loader waits for. With no workers, the result is empty."""
    if (worker := _internals.owing_worker(iterator)) is None:
        return RankStack()
    stack = read_dump(_dump_of(worker[1]))
    stack.process = "loader worker {} (pid {})".format(*worker)
    return stack


def _dump_of(pid: int) -> bytes:
    dump = b""
    with suppress(OSError, StopIteration):
        files = Path(f"/proc/{pid}/fd").iterdir()
        with next(file for file in files if _is_ours(file)).open("rb", buffering=0) as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, signal.SIGURG)
            for _ in range(_LOOKS):
                time.sleep(_LOOK_SECONDS)
                dump += (more := file.read(MAX_DUMP_BYTES))
                if dump and not more:
                    break
    return dump


def _is_ours(file: Path) -> bool:
    with suppress(OSError):
        return os.readlink(file).startswith(f"/memfd:{_NAME}")
    return False
