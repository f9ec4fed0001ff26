"""Ending a job that this program launched."""

from __future__ import annotations

import subprocess
from contextlib import suppress
from typing import Any

import psutil

GRACE_SECONDS = 3.0


def end_process_tree(process: subprocess.Popen[Any]) -> None:
    """Ends a child and its descendants, which a launcher may have put in sessions of their own."""
    if process.poll() is not None:
        return
    family: list[psutil.Process] = []
    with suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
