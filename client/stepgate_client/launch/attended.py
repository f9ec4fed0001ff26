"""`stepgate run` on a server of its own: the console first, then the job to its end."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import stat
import sys
import termios
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress

from stepgate_client.api.embedded import embedded_server
from stepgate_client.api.errors import CommandError, ServerError
from stepgate_client.launch.ignoring import ignore_flags
from stepgate_client.launch.messages import print_findings, remark
from stepgate_client.launch.monitor import POLL_SECONDS, JobMonitor
from stepgate_client.launch.process import JobProcess, breakpoint_variables, job_environment
from stepgate_client.signals import ENDING, PASSED_ON, handling_each
from stepgate_client.terminals import has_terminal
from stepgate_common.findings import identity
from stepgate_common.language.ignores import Ignore
from stepgate_common.transport.access import ALLOW_PYTHON, WHILE_OWN

FROM_INPUT = "-"
"""As a command, this stands for the lines of standard input."""
_GATHER_SECONDS = 2.0


def run_job(
    command: Sequence[str],
    lines: Sequence[str],
    ignores: Sequence[Ignore],
    hang_seconds: float | None,
    *serve_arguments: str,
) -> int:
    """Returns the command's exit status, or minus the signal that ended it.

    `lines` are console commands. With none, they come from a terminal, if the input is one.
    """
    prompts = not lines and has_terminal()
    if not lines and not prompts and _is_at_keyboard():
        lines = [FROM_INPUT]
    # A job in the background has a session of its own, and would take what is typed at the shell.
    is_free = _is_at_keyboard() or not os.isatty(0)
    keeps_input = is_free and not prompts and FROM_INPUT not in lines
    with (
        embedded_server(*serve_arguments, *ignore_flags(ignores)) as address,
        closing(JobMonitor(address, ignores, hang_seconds)) as monitor,
    ):
        # A worker may report to other servers too, and runs Python for this one alone.
        allowed = os.environ.get(ALLOW_PYTHON, WHILE_OWN + address)
        environment = {**job_environment(address), ALLOW_PYTHON: allowed, **breakpoint_variables()}
        job = JobProcess(command, environment, monitor.local_workers, keeps_input=keeps_input)
        run = _AttendedJob(address, job, monitor)
        with run.passing_signals():
            try:
                if prompts:
                    run.prompt()
                elif lines:
                    run.commands(lines)
            except (CommandError, ServerError) as error:
                remark(str(error))
            run.follow_to_the_end()
            job.end_orphans()
        if keeps_input and not lines and _has_unread_input():
            remark("the job left input unread. If that was console commands, give `-c -`.")
        return job.status


class _AttendedJob:
    def __init__(self, address: str, job: JobProcess, monitor: JobMonitor) -> None:
        self._address, self._job, self._monitor = address, job, monitor
        self._endings = 0
        """How many signals have told the job to end."""
        self._shown_by_console: set[Hashable] = set()

    def passing_signals(
        self, leave: Callable[[], object] = lambda: None
    ) -> AbstractContextManager[None]:
        """Passes signals on to the job, and calls `leave` for those that end one."""

        def hear(number: signal.Signals) -> None:
            self._monitor.excuse(number)
            self._job.pass_on(number)
            if number in ENDING:
                self._endings += 1
                leave()

        return handling_each(PASSED_ON, hear)

    def prompt(self) -> None:
        from stepgate_client.console.interactive import interactive_console

        with (
            self._monitor.refreshing(),
            interactive_console(self._address) as console,
            self.passing_signals(console.close),
            suppress(KeyboardInterrupt),
            handling_each([signal.SIGINT], lambda n: signal.default_int_handler(n, None)),
        ):
            if self._endings:
                return
            self._shown_by_console = console.output.shown_findings
            self._job.on_exit(console.close)
            console.execute("wait")
            if not console.closed:
                console.output.say(
                    "`help` lists the commands. `exit` lets the job train on.", "dim"
                )
            console.interact()
            if not console.closed:
                console.output.say("Detached. The job trains on; Ctrl-C now goes to it.")

    def commands(self, lines: Sequence[str]) -> None:
        from stepgate_client.console.batch import attach_quietly, input_lines, run_commands
        from stepgate_client.console.output import ConsoleOutput

        over, ending = socket.socketpair()

        def expanded() -> Iterator[str]:
            yield "wait"
            for line in lines:
                if line == FROM_INPUT and os.isatty(0):
                    remark("the job is held. Type commands; Ctrl-D lets it train on.")
                yield from input_lines(over.fileno()) if line == FROM_INPUT else [line]

        with over, ending, self._monitor.refreshing(), attach_quietly(self._address) as connection:

            def leave() -> None:
                ending.close()
                connection.close()

            self._job.on_exit(ending.close)
            with self.passing_signals(leave):
                while not self._monitor.jobs and not self._monitor.broken:
                    if select.select([over], [], [], POLL_SECONDS / 4)[0] or self._endings:
                        return
                if not self._endings:
                    output = ConsoleOutput()
                    self._shown_by_console = output.shown_findings
                    run_commands(connection, expanded(), output, echo=True)

    def follow_to_the_end(self) -> None:
        """Lets every job run, and prints each new finding once its consequences have had time."""
        job, monitor = self._job, self._monitor
        first_seen: dict[Hashable, float] = {}
        shown: set[Hashable] = set()

        def show(older_than: float) -> None:
            now = time.monotonic()
            for name in monitor.jobs:
                for finding in (*monitor.findings_of(name), *monitor.warnings_of(name)):
                    key = name, identity(finding)
                    if key not in shown and now - first_seen.setdefault(key, now) >= older_than:
                        shown.add(key)
                        if identity(finding) in self._shown_by_console:
                            # The same finding in a later job of the command is news.
                            self._shown_by_console.remove(identity(finding))
                        else:
                            print_findings([finding], sys.stderr)

        endings = 0
        while not job.exited.is_set():
            monitor.refresh()
            before, endings = endings, self._endings
            monitor.release(again=endings > before)
            show(_GATHER_SECONDS)
            job.exited.wait(POLL_SECONDS)
        monitor.wait_for_endings()
        monitor.release(again=True)
        show(0)
        if monitor.ignored:
            remark(f"{len(monitor.ignored):,} ignored.")
        for sentence in monitor.unseen:
            remark(sentence)


def _is_at_keyboard() -> bool:
    """Whether the input is a terminal that can be read: a program started with & cannot."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0)


def _has_unread_input() -> bool:
    """Whether a pipe still holds data, without taking any from whoever reads it next."""
    try:
        is_pipe = sys.stdin is not None and stat.S_ISFIFO(os.fstat(0).st_mode)
        return is_pipe and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
