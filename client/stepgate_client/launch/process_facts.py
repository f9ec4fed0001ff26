"""What can be told of a job's processes from outside. One that has gone raises nothing."""

from __future__ import annotations

import os
import signal
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
from psutil import Process

TICK_SECONDS = 0.02
SHELLS = frozenset({"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"})


def is_running(process: Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_stopped(process: Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def children(process: Process, *, recursive: bool = False) -> list[Process]:
    try:
        return list(filter(is_running, process.children(recursive)))
    except psutil.Error:
        return []


def ancestors(process: Process) -> list[Process]:
    """The parent comes first."""
    try:
        return process.parents()
    except psutil.Error:
        return []


def group_of(process: Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def is_shell(process: Process) -> bool:
    try:
        return os.path.basename(process.exe()) in SHELLS or process.name() in SHELLS
    except psutil.Error:
        return False


def handles(process: Process, number: int) -> bool:
    """Whether it has a handler. Where the system does not tell, all but a shell are taken to."""
    caught = _signal_set(process, "SigCgt")
    return not is_shell(process) if caught is None else number in caught


def ignores(process: Process, number: int) -> bool:
    return number in (_signal_set(process, "SigIgn") or ())


def pending_signals(process: Process) -> set[int]:
    return _signal_set(process, "ShdPnd") or set()


def _signal_set(process: Process, field: str) -> set[int] | None:
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text(errors="replace").splitlines():
            name, _, mask = line.partition(":")
            if name == field:
                return {n for n in range(1, signal.NSIG) if int(mask, 16) >> (n - 1) & 1}
    return None


def is_under_nohup(process: Process) -> bool:
    """Whether the job put it under nohup. If we are ourselves, every process inherits that."""
    return ignores(process, signal.SIGHUP) and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN


def is_under_setsid(process: Process) -> bool:
    """Whether it has a session of its own, other than the one that a launcher gives a rank."""
    try:
        return os.getsid(process.pid) == process.pid and not _is_new_rank(process)
    except OSError:
        return False


def _is_new_rank(process: Process) -> bool:
    """Whether its parent gave it a rank, which tells a launcher's child before it has attached."""
    try:
        parent = process.parent()
        if parent is None or "LOCAL_RANK" not in process.environ():
            return False
        return "LOCAL_RANK" not in parent.environ() and "STEPGATE_ADDRESS" in parent.environ()
    except psutil.Error:
        return False


def reads_the_jobs_pipe(process: Process) -> bool:
    """Whether its input is a pipe other than our own input, as `tee`'s is."""
    try:
        theirs = os.stat(f"/proc/{process.pid}/fd/0")
        return stat.S_ISFIFO(theirs.st_mode) and not os.path.samestat(theirs, os.fstat(0))
    except OSError:
        return False


def send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(TICK_SECONDS)
