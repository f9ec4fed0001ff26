"""Get the stack of a DataLoader's worker process, even one that is stuck in C.

Each worker has `faulthandler` write its stack to a file in memory, which the training process finds
among the worker's descriptors. A thread does that when a pipe tells it to. A signal does it only if
that thread cannot run: one that interrupts running Python code can crash the process.
"""

import faulthandler
import os
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepgate.adapters.torch import _internals
from stepgate.agent.dumps import MAX_DUMP_BYTES, read_dump
from stepgate.agent.memory_file import memory_file
from stepgate_protos.v1.finding_pb2 import RankStack

_OFFER = re.compile(r"/memfd:stepgate-stack-(?P<thread>\d+)-(?P<pipe>\d+)-(?P<signal>\d+)")
_THREAD_SECONDS, _SIGNAL_SECONDS, _LOOK_SECONDS = 1.0, 0.2, 0.02


def offer_stack() -> None:
    """In a worker, as it starts."""
    with suppress(AttributeError, ImportError, OSError, RuntimeError):  # It needs Linux.
        import fcntl

        number = signal.SIGURG * (signal.getsignal(signal.SIGURG) == signal.SIG_DFL)
        asked, asking = os.pipe()
        file = memory_file(f"stepgate-stack-{threading.get_ident()}-{asking}-{number}")
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        threading.Thread(target=_answer, args=(asked, file), name="stepgate", daemon=True).start()
        if number:
            faulthandler.register(number, file)


def _answer(asked: int, file: int) -> None:
    with suppress(OSError):
        while os.read(asked, 4096):
            faulthandler.dump_traceback(file)


def owing_worker(iterator: Any) -> RankStack:
    """Describe the worker that a loader waits for. With no workers, the result is empty."""
    if (worker := _internals.owing_worker(iterator)) is None:
        return RankStack()
    stack = RankStack()
    with suppress(OSError, StopIteration):
        stack = _stack_of(worker[1])
    stack.process = "loader worker {} (pid {})".format(*worker)
    return stack


def _stack_of(pid: int) -> RankStack:
    folder = Path(f"/proc/{pid}/fd")
    file, offer = next((each, found) for each in folder.iterdir() if (found := _offer_in(each)))
    os.truncate(file, 0)
    pipe = os.open(folder / offer["pipe"], os.O_WRONLY | os.O_NONBLOCK)
    try:
        os.write(pipe, b"?")
    finally:
        os.close(pipe)
    if not (dump := _await_dump(file, _THREAD_SECONDS)) and int(offer["signal"]):
        os.kill(pid, int(offer["signal"]))
        dump = _await_dump(file, _SIGNAL_SECONDS)
    return read_dump(dump, int(offer["thread"]))


def _await_dump(path: Path, seconds: float) -> bytes:
    dump, deadline = b"", time.monotonic() + seconds
    with path.open("rb", buffering=0) as file:
        while time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
            dump += (more := file.read(MAX_DUMP_BYTES))
            if dump and not more:
                break
    return dump


def _offer_in(file: Path) -> re.Match[str] | None:
    with suppress(OSError):
        return _OFFER.match(os.readlink(file))
    return None
