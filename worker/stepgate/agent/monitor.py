"""Start a worker's monitor: a small process that outlives it, and says how it died."""

import faulthandler
import json
import mmap
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stepgate.agent import monitor_process
from stepgate.agent.collective_log import SHARED_BYTES, CollectiveWriter
from stepgate.agent.memory_file import memory_file
from stepgate.agent.monitor_process import DISMISSED, SLOTS, STEP, THREAD
from stepgate_common.transport.address import Address

START_SECONDS = 10.0


class Monitor:
    """The two share a page of counters, and a pipe that closes when the worker is gone."""

    def __init__(self, collectives: CollectiveWriter) -> None:
        self._collectives = collectives
        self.counters = memoryview(bytearray(8 * SLOTS)).cast("Q")
        self._pipe: int | None = None
        self._has_fault_handler = False

    def start(self, addresses: Sequence[Address], incarnation: str) -> bool:
        """Return whether it runs. It needs Linux, and an ordinary Python to start."""
        is_python = os.path.basename(sys.executable).startswith("python")
        if sys.platform != "linux" or not is_python or hasattr(sys, "frozen"):
            return False
        page, (theirs, ours) = memory_file("stepgate"), os.pipe()
        try:
            os.ftruncate(page, 8 * SLOTS + SHARED_BYTES)
            shared = memoryview(mmap.mmap(page, 8 * SLOTS + SHARED_BYTES))
            self.counters, self._collectives.shared = (
                shared[: 8 * SLOTS].cast("Q"),
                shared[8 * SLOTS :],
            )
            orders = {
                "pid": os.getpid(),
                "pipe": theirs,
                "page": page,
                "addresses": [str(address) for address in addresses],
                "incarnation": incarnation,
                "script": getattr(sys.modules.get("__main__"), "__file__", None),
                "path": [*map(str, sys.path), *_our_folders()],
            }
            subprocess.run(
                [sys.executable, "-I", "-S", monitor_process.__file__],
                input=json.dumps(orders).encode(),
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs, page],
                start_new_session=True,
                timeout=START_SECONDS,
                check=True,
            )
            self._pipe = ours
        except (OSError, subprocess.SubprocessError):
            os.close(ours)
            return False
        finally:
            os.close(theirs)
            os.close(page)
        if not _handles_crashes():
            faulthandler.enable(ours)
            self._has_fault_handler = True
        return True

    def note(self, step: int, thread: int) -> None:
        self.counters[STEP], self.counters[THREAD] = step, thread

    def dismiss(self) -> None:
        """The worker is ending in good order. The monitor still passes on a late crash's stack."""
        self.counters[DISMISSED] = 1

    def leave_to_parent(self) -> None:
        """In a forked child, which must neither keep the pipe open nor write to it."""
        pipe, self._pipe = self._pipe, None
        self.counters = memoryview(bytearray(8 * SLOTS)).cast("Q")
        self._collectives.shared = memoryview(bytearray(SHARED_BYTES))
        if pipe is not None and self._has_fault_handler:
            with suppress(OSError):
                os.dup2(2, pipe, inheritable=False)
                return
        if pipe is not None:
            os.close(pipe)


def _our_folders() -> list[str]:
    packages = (sys.modules[name].__file__ for name in ("stepgate", "stepgate_protos"))
    return [str(Path(file).parents[1]) for file in packages if file]


def _handles_crashes() -> bool:
    """Whether something has a handler for SIGSEGV. A JVM needs its own to work at all."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    return caught is None or bool(int(caught[1], 16) >> (signal.SIGSEGV - 1) & 1)
