"""Passing a signal to a job, so that each of its handlers runs, and runs once.

A program that has a handler is trusted to tell its own children, as torchrun does. A shell is not,
and neither is a program with no handler, so the signal also goes to the processes below those.
"""

from __future__ import annotations

import signal
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from psutil import Process

from stepgate_client.launch import process_facts
from stepgate_client.signals import ENDING, FROM_KEYBOARD, PASSED_ON

TRAP_SECONDS = 0.5
"""How long a shell's trap has to pass a signal on, before we do."""


@dataclass
class _Recipients:
    """Who a signal is for. Each maps to the shell above it that has a trap for it, if any."""

    number: int
    command: Process
    workers: Collection[Process]
    handling: dict[Process, Process | None] = field(default_factory=dict)
    plain: dict[Process, Process | None] = field(default_factory=dict)
    trapping: list[Process] = field(default_factory=list)

    def __post_init__(self) -> None:
        above = (each for worker in self.workers for each in process_facts.ancestors(worker))
        self._training = {self.command, *self.workers, *above}

    def add(self, process: Process, trap: Process | None = None) -> None:
        below = process_facts.children(process)
        if not process_facts.handles(process, self.number):
            if process not in self._training:
                if process_facts.is_under_nohup(process) or process_facts.is_under_setsid(process):
                    return
                # If `tee` went first, the handler would die of its next print.
                if not process_facts.reads_the_jobs_pipe(process):
                    self.plain[process] = trap
            else:
                self.plain[process] = trap
            if process in self.workers:  # Its loader workers and helpers are its own to end.
                below = [child for child in below if child in self._training]
        elif process_facts.is_shell(process):
            self.trapping.append(trap := process)
        else:
            self.handling[process] = trap
            # A terminal sends Ctrl-C to a whole process group, and programs count on that.
            keyboard = self.number in FROM_KEYBOARD
            below = [c for c in below if keyboard and process_facts.group_of(c) == self.command.pid]
        for child in below:
            self.add(child, trap)


class Relay:
    """`follow_up` must be called now and then, for the signals that wait for another's exit."""

    def __init__(self, command: Process) -> None:
        self.told: set[Process] = set()
        """The processes that have had a signal, or will, and may be acting on it."""
        self._command = command
        self._postponed: list[tuple[Process, int, list[Process]]] = []

    def send(
        self,
        number: int,
        tops: Iterable[Process],
        workers: Collection[Process],
        *,
        has_it: bool = False,
    ) -> None:
        """`tops` are the job's processes that have no parent in it.

        If the job `has_it` already, this only notes who was told.
        """
        to = _Recipients(number, self._command, workers)
        for top in tops:
            to.add(top)
        if number not in ENDING and (to.handling or to.trapping):
            to.plain.clear()  # SIGUSR1 asks for a checkpoint, and would kill a launcher.
        self.told |= {*to.handling, *to.trapping}
        self.told |= {each for each in to.plain if not process_facts.ignores(each, number)}
        if has_it:
            return
        for process, trap in to.plain.items():
            self._send_unhandled(process, trap, to)
        self._send_handled(to)

    def follow_up(self) -> None:
        for entry in list(self._postponed):
            process, number, first = entry
            if not any(map(process_facts.is_running, first)):
                self._postponed.remove(entry)
                process_facts.send([process], number)

    def _send_unhandled(self, process: Process, trap: Process | None, to: _Recipients) -> None:
        first: list[Process] = []
        if trap and process_facts.ignores(process, signal.SIGQUIT):
            # It was started with &, so the trap may be ending it by other means.
            if any(process_facts.handles(process, other) for other in PASSED_ON - {signal.SIGINT}):
                return
            first = [trap]
        elif not process_facts.is_shell(process) and process not in to.workers:
            # The children of torch.multiprocessing.spawn are interrupted when their parent dies.
            first = [
                w for w in to.workers if w in to.handling and process in process_facts.ancestors(w)
            ]
        if first:
            self._postponed.append((process, to.number, first))
        else:
            process_facts.send([process], to.number)

    def _send_handled(self, to: _Recipients) -> None:
        """Whether a trap passes the signal on cannot be known beforehand, so we look.

        A signal stays pending, where it can be seen, while its process is stopped. A shell with
        job control would notice the stop, but that puts its children in other process groups.
        """
        watched = {
            process: trap
            for process, trap in to.handling.items()
            if trap and process_facts.group_of(process) == self._command.pid
        }

        def is_pending(process: Process) -> bool:
            return bool(process_facts.pending_signals(process) & PASSED_ON)

        try:
            process_facts.send(watched, signal.SIGSTOP)
            process_facts.wait_until(
                lambda: all(map(process_facts.is_stopped, watched)), TRAP_SECONDS
            )
            process_facts.send(to.trapping, to.number)
            process_facts.wait_until(
                lambda: all(
                    is_pending(p) or not process_facts.is_running(t) for p, t in watched.items()
                ),
                TRAP_SECONDS,
            )
            process_facts.send([each for each in to.handling if not is_pending(each)], to.number)
        finally:
            process_facts.send(watched, signal.SIGCONT)
