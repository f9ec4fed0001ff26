"""`stepgate run` on a server of its own: the console first, then the job to its end."""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain

from stepgate_client._embedded import embedded_server
from stepgate_client._errors import CommandError
from stepgate_client._lines import is_blank
from stepgate_client.cli._terminal import has_terminal
from stepgate_client.launch.process import JobProcess
from stepgate_client.launch.watch import (
    NO_WORKER,
    POLL_SECONDS,
    Row,
    Watch,
    findings_text,
    remark,
)

FIRST_COMMAND_SECONDS = 10.0
"""A scheduler or ssh may leave an input open that nobody will ever write to."""
_GATHER_SECONDS = 2.0


def run_job(command: Sequence[str], *serve_arguments: str) -> int:
    """Returns the command's exit status, or minus the signal that ended it."""
    with (
        embedded_server(*serve_arguments) as address,
        closing(Watch(address)) as watch,
        closing(JobProcess(command, address, keeps_input=False)) as job,
    ):
        if has_terminal():
            _prompt(address, job)
        else:
            _piped_commands(address, job, watch)
        with job.receiving_signals(lambda: None):
            _see_out(job, watch)
        if not watch.jobs and not watch.broken:
            remark(NO_WORKER)
        return job.status


def _prompt(address: str, job: JobProcess) -> None:
    from stepgate_client.console.interactive import interactive_console

    with (
        interactive_console(address) as console,
        job.receiving_signals(console.close, but=signal.SIGINT),
    ):
        job.on_exit(console.close)
        console.execute("wait")
        if not console.closed:
            console.output.say("`help` lists the commands. `exit` lets the job train on.", "dim")
        console.interact()
        if not console.closed:
            console.output.say("Detached. The job trains on; Ctrl-C now goes to it.")


def _piped_commands(address: str, job: JobProcess, watch: Watch) -> None:
    from stepgate_client.console.batch import attach_quietly, input_lines, run_commands
    from stepgate_client.console.output import Output

    over, ending = socket.socketpair()
    with over, ending, attach_quietly(address) as connection:

        def leave() -> None:
            ending.close()
            connection.close()

        job.on_exit(ending.close)
        with job.receiving_signals(leave):
            while not watch.jobs and not watch.broken:
                if select.select([over], [], [], POLL_SECONDS)[0]:
                    return
                watch.refresh()
            if not _has_input(over):
                return
            try:
                lines = _unless_empty(input_lines(over.fileno()))
                if lines is not None:
                    run_commands(connection, chain(["wait"], lines), Output(), echo=True)
            except CommandError as error:
                remark(str(error))


def _has_input(over: socket.socket) -> bool:
    if sys.stdin is None:
        return False
    if os.isatty(0):
        with suppress(OSError):
            if os.tcgetpgrp(0) != os.getpgrp():  # Reading would suspend a program started with &.
                return False
        remark("the job is held. Type commands; Ctrl-D lets it train on.")
        return True
    ready = select.select([0, over.fileno()], [], [], FIRST_COMMAND_SECONDS)[0]
    if not ready:
        remark(f"no command came in {FIRST_COMMAND_SECONDS:g} s, so the job trains on.")
    return 0 in ready


def _unless_empty(lines: Iterator[str]) -> Iterator[str] | None:
    first = next((line for line in lines if not is_blank(line.strip())), None)
    return None if first is None else chain([first], lines)


def _see_out(job: JobProcess, watch: Watch) -> None:
    """Lets every job run, and prints each finding once its consequences have had time to come."""
    first_seen: dict[str, float] = {}
    shown: set[str] = set()

    def show(older_than: float) -> None:
        now = time.monotonic()
        for finding in (*watch.findings, *watch.warnings):
            key = _identity(finding)
            if key not in shown and now - first_seen.setdefault(key, now) >= older_than:
                shown.add(key)
                print(findings_text([finding], sys.stderr), file=sys.stderr, flush=True)

    while not job.exited.is_set():
        watch.refresh()
        watch.release()
        show(_GATHER_SECONDS)
        job.exited.wait(POLL_SECONDS)
    watch.hear_last_words()
    show(0)


def _identity(finding: Row) -> str:
    return repr([finding[key] for key in ("kind", "rank", "step", "warning")])
