"""Read the stacks of other processes with py-spy, which here neither pauses nor signals them."""

from __future__ import annotations

import json
import linecache
import math
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from stepgate_common.errors import StepgateError
from stepgate_common.run_queue import queued_seconds

SAMPLES = 6
PROFILE_RATE, PROFILE_SECONDS = 500, 3
DUMP_SECONDS = 20.0
MAX_SOURCE_BYTES = 2**21
_THREADS, _TRIES = 8, 3
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib(64)?/python3|^<")
_NO_RIGHT = (
    "You lack the right to trace process {pid}. Run this as root: "
    'sudo env "PATH=$PATH" stepgate stacks {pid}. In Docker, start the container with '
    "--cap-add SYS_PTRACE; in Kubernetes, add SYS_PTRACE to its capabilities. For your own "
    "processes, root can set: sysctl kernel.yama.ptrace_scope=0"
)


class NoRightError(StepgateError):
    def __init__(self, pid: int) -> None:
        super().__init__(_NO_RIGHT.format(pid=pid))


class StackLine(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not _LIBRARY.search(self.file)


Stack = tuple[StackLine, ...]


@dataclass
class Sampled:
    """One process's main thread, seen several times."""

    process: psutil.Process
    stacks: list[Stack] = field(default_factory=list)
    """Each is innermost first."""
    busy: float = 0.0
    """The share of the time that it ran."""
    others_busy: float = 0.0
    """How many processors its other threads kept busy, or waited for."""
    wakes: int = 0
    """How often it woke from a wait."""
    trouble: str = ""

    @property
    def stack(self) -> Stack:
        return self.stacks[-1]

    @property
    def moved(self) -> bool:
        return len(set(self.stacks)) > 1

    def has(self, file: str) -> bool:
        return any(file in at.file for at in self.stack)

    def text_of(self, at: StackLine) -> str:
        """The file is looked for as the process sees it, which may be in a container."""
        path = f"/proc/{self.process.pid}/{'root' if at.file[:1] == '/' else 'cwd'}/{at.file}"
        with suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) <= MAX_SOURCE_BYTES:
                return linecache.getline(path, at.line).strip()[:300]
        return ""


def sample(processes: Sequence[psutil.Process], seconds: float) -> list[Sampled]:
    """Raises NoRightError if none of them may be traced."""
    program = _py_spy()
    found, began = [Sampled(each) for each in processes], time.monotonic()
    before = list(map(_usage, processes))
    with ThreadPoolExecutor(_THREADS) as pool:
        for number in range(SAMPLES):
            time.sleep(max(0.0, began + seconds * number / (SAMPLES - 1) - time.monotonic()))
            list(pool.map(lambda each: _add_stack(program, each), found))
            if all("Permission" in each.trouble for each in found):
                raise NoRightError(processes[0].pid)
    for each, used in zip(found, before, strict=True):
        now, seconds = _usage(each.process), time.monotonic() - began
        each.busy, each.others_busy = (now[0] - used[0]) / seconds, (now[1] - used[1]) / seconds
        each.wakes = now[2] - used[2]
    return found


def profile(sampled: Sequence[Sampled], seconds: float) -> None:
    """Read each many times a second, and add every other line of the script that it is seen on."""
    rounds = math.ceil(len(sampled) / _THREADS) or 1
    duration = max(1, min(int(seconds), PROFILE_SECONDS) // rounds)
    with ThreadPoolExecutor(_THREADS) as pool:
        profiles = pool.map(lambda each: _profiled(each, duration), sampled)
        for each, stacks in zip(sampled, profiles, strict=True):
            # A library may poll in Python, so its own lines are no sign that a call has returned.
            lines = _script_lines(each.stack)
            each.stacks[:0] = [stack for stack in stacks if _script_lines(stack) != lines]


def _script_lines(stack: Stack) -> Stack:
    return tuple(at for at in stack if at.is_users) or stack


def _profiled(sampled: Sampled, seconds: int) -> set[Stack]:
    """Return the main thread's distinct stacks; none if it cannot be read."""
    pid = sampled.process.pid
    options = f"--nonblocking --idle --full-filenames -f speedscope -r {PROFILE_RATE} -d {seconds}"
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "profile.json")
        command = [_py_spy(), "record", *options.split(), "--pid", str(pid), "-o", str(output)]
        try:
            subprocess.run(command, capture_output=True, timeout=seconds + DUMP_SECONDS)
            found = json.loads(output.read_bytes())
        except (subprocess.TimeoutExpired, OSError, ValueError):
            return set()
    lines = [StackLine(f["file"], f["line"], f["name"]) for f in found["shared"]["frames"]]
    main = (t for t in found["profiles"] if re.search(f'^Thread {pid} |"MainThread"', t["name"]))
    return {tuple(lines[i] for i in reversed(each)) for t in main for each in t["samples"] if each}


def _py_spy() -> str:
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if (program := shutil.which("py-spy", path=places)) is None:
        raise StepgateError("py-spy is missing. Install it: pip install py-spy")
    return program


def _usage(process: psutil.Process) -> tuple[float, float, int]:
    """Return the processor time of the main thread and of the rest, and the main one's waits."""
    with suppress(psutil.Error):
        pid, threads = process.pid, process.threads()
        main = sum(t.user_time + t.system_time for t in threads if t.id == pid)
        queued = sum(queued_seconds(pid, t.id) for t in threads if t.id != pid)
        others = sum(process.cpu_times()[:2]) - main + queued
        return main, others, process.num_ctx_switches().voluntary
    return 0.0, 0.0, 0


def _add_stack(program: str, into: Sampled) -> None:
    """A read of a process that is not paused can fail half-way, and is then tried again."""
    pid = into.process.pid
    for _ in range(_TRIES):
        command = [program, "dump", "--json", "--nonblocking", "--pid", str(pid)]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=DUMP_SECONDS
            )
            threads = json.loads(done.stdout)
        except subprocess.TimeoutExpired:
            into.trouble = f"py-spy gave no answer in {DUMP_SECONDS:g} s"
            return
        except ValueError:
            is_shut = os.path.exists(f"/proc/{pid}") and not os.access(f"/proc/{pid}/exe", os.F_OK)
            into.trouble = "Permission denied" if is_shut else done.stderr.partition("\n")[0][:200]
            continue
        main = [t for t in threads if t["os_thread_id"] == pid or t["thread_name"] == "MainThread"]
        frames = (main or threads)[-1]["frames"] if threads else []
        into.stacks.append(tuple(StackLine(f["filename"], f["line"], f["name"]) for f in frames))
        into.trouble = ""
        return
