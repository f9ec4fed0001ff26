"""The user's command, started so that its Python processes attach themselves."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NoReturn

import psutil
from psutil import Process

from stepgate_client.launch import process_facts
from stepgate_client.launch.broadcast import BroadcastDetector
from stepgate_client.launch.messages import remark
from stepgate_client.launch.relay import Relay
from stepgate_client.signals import ENDING
from stepgate_common.errors import StepgateError, quoted

GRACE_SECONDS = 10.0
"""From SIGTERM to SIGKILL, for a job that we end. An aborted rank has as long to exit."""
ORPHAN_SECONDS = 60.0
"""The same for ranks whose launcher has died. They are healthy, and may write a checkpoint."""
_LAUNCHER_SECONDS = 2.0
_DESCENDANTS_SECONDS = 1.0
_ECHO_SECONDS = 0.1
"""`timeout` signals its child and then its whole group, which is one request and not two."""
_MAX_NAMED = 4


class LaunchError(StepgateError):
    """The command could not be started. `status` is what a shell would exit with."""

    def __init__(self, command: Sequence[str], error: OSError | ValueError) -> None:
        reason = getattr(error, "strerror", None) or error
        super().__init__(
            f"Cannot run {quoted(command[0])}: {reason}. "
            "Give a whole command after --, such as: python train.py"
        )
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def job_environment(address: str, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """An environment, with what makes a script report to `address`."""
    worker = find_spec("stepgate")
    assert worker and worker.origin
    bootstrap = str(Path(worker.origin).parent / "_bootstrap")
    path = os.pathsep.join(filter(None, [bootstrap, base.get("PYTHONPATH")]))
    return {**base, "STEPGATE_ADDRESS": address, "PYTHONPATH": path}


def breakpoint_variables() -> dict[str, str]:
    """What sends Python's own `breakpoint()` to the console, unless the user has chosen."""
    return {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT") or "stepgate.breakpoint"}


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the command, which so keeps its input, signals and status."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        raise LaunchError(command, error) from None


def exit_as(status: int) -> NoReturn:
    """Ends this process as the job ended: with its exit status, or by its signal."""
    if status < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core must not replace the job's.
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


class JobProcess:
    """The command, in a session of its own so that Ctrl-C reaches it only through us.

    `workers` gives the pid of each worker on this machine, with the size of its job.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        workers: Callable[[], Mapping[int, int]] = dict,
        *,
        keeps_input: bool,
        captures_output: bool = False,
    ) -> None:
        try:
            self._popen = subprocess.Popen(
                command,
                env=environment,
                stdin=None if keeps_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE if captures_output else None,
                stderr=subprocess.STDOUT if captures_output else None,
                text=True,
                errors="replace",
                close_fds=False,  # Those that we inherited are the job's, as with <(command).
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise LaunchError(command, error) from None
        self.output = self._popen.stdout
        """Both of its streams, if they are captured."""
        self.exited = threading.Event()
        """Set when the command has exited, and after a signal, the rest of the job too."""
        self.insisted = False
        """Whether Ctrl-C has followed a signal to end."""
        self._command = Process(self._popen.pid)
        self._address, self._world_sizes = environment.get("STEPGATE_ADDRESS", ""), workers
        self._family = {self._command}
        self._signals: SimpleQueue[int] = SimpleQueue()
        self._signalled_at: dict[int, float] = {}
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def status(self) -> int:
        """The exit status, or minus the signal. It waits for the exit."""
        return self._popen.wait()

    def on_exit(self, action: Callable[[], object]) -> None:
        """Calls `action` on another thread once `exited` is set."""

        def wait() -> None:
            self.exited.wait()
            action()

        threading.Thread(target=wait, daemon=True).start()

    def pass_on(self, number: int) -> None:
        """Has a signal sent to the job. A signal handler may call this."""
        now, before = time.monotonic(), self._signalled_at
        if number in before and now - before[number] < _ECHO_SECONDS:
            return
        self.insisted |= number == signal.SIGINT and any(each in before for each in ENDING)
        self._signalled_at = {**before, number: now}
        self._signals.put(number)

    def end_orphans(self) -> None:
        """After the command has failed, ends the ranks that have lost their launcher.

        After a success they are left alone: one may be writing the last checkpoint.
        """
        self._note_descendants()
        tops = self._tops()
        orphans = [w for w in self._workers() if w in tops and not self._is_left_on_purpose(w)]
        if orphans and not self.status:
            remark(f"the command has exited, and left {_name(orphans)} running, undebugged.")
        elif orphans:
            remark(
                f"ending {_name(orphans)}, whose launcher has gone: "
                f"SIGTERM now, and SIGKILL in {ORPHAN_SECONDS:g} s."
            )
            self._end(orphans, ORPHAN_SECONDS)

    def end(self) -> None:
        """Ends the command and what it started, apart from tasks that it left on purpose."""
        self._note_descendants()
        self._end(self._tops(), GRACE_SECONDS)

    def end_after(self, abort: Callable[[], object], pids: Collection[int]) -> None:
        """The same, but the workers `pids` get no signal that they could handle.

        `abort` asks them to exit.
        """
        self._note_descendants()
        ranks = [worker for worker in self._workers() if worker.pid in pids]
        if process_facts.is_shell(self._command) and not process_facts.handles(
            self._command, signal.SIGTERM
        ):
            # Or it would go on to its next command.
            process_facts.send([self._command], signal.SIGTERM)
        abort()
        self._wait_for(ranks, GRACE_SECONDS)
        forked = [each for rank in ranks for each in process_facts.children(rank, recursive=True)]
        process_facts.send(ranks + [p for p in forked if not self._is_spared(p)], signal.SIGKILL)
        self._wait_for([*ranks, self._command], _LAUNCHER_SECONDS)  # It has their last output.
        self.end()

    def _end(self, tops: list[Process], seconds: float) -> None:
        def below() -> set[Process]:
            return {each for top in tops for each in process_facts.children(top, recursive=True)}

        members, workers = {*tops, *below()}, self._workers()
        spared = set(filter(self._is_spared, members))
        if not self.insisted:
            relay = Relay(self._command)
            relay.send(signal.SIGTERM, [top for top in tops if top not in spared], workers)
            awaited = (relay.told | members.intersection(workers)) - spared
            self._wait_for(awaited, seconds, relay.follow_up)
        doomed = (members - spared) | {p for p in below() - members if not self._is_spared(p)}
        process_facts.send(doomed, signal.SIGKILL)
        process_facts.wait_until(
            lambda: not any(map(process_facts.is_running, doomed)), _LAUNCHER_SECONDS
        )

    def _wait_for(
        self,
        processes: Collection[Process],
        seconds: float,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        def is_over() -> bool:
            tick()
            return self.insisted or not any(map(process_facts.is_running, processes))

        process_facts.wait_until(is_over, seconds)

    def _follow(self) -> None:
        relay, broadcasts = Relay(self._command), BroadcastDetector()
        descendants_due = 0.0

        def attend() -> None:
            nonlocal descendants_due
            if time.monotonic() >= descendants_due:
                self._note_descendants()
                descendants_due = time.monotonic() + _DESCENDANTS_SECONDS
            broadcasts.poll()
            with suppress(Empty):
                number = self._signals.get(timeout=process_facts.TICK_SECONDS)
                self._note_descendants()
                has_it = broadcasts.reached_all(number)
                relay.send(number, self._tops(), self._workers(), has_it=has_it)
            relay.follow_up()

        try:
            while self._popen.poll() is None or not self._signals.empty():
                attend()
            now = time.monotonic()
            if any(n in ENDING or now - at < GRACE_SECONDS for n, at in self._signalled_at.items()):
                tell_at = now + _LAUNCHER_SECONDS
                while awaited := self._awaited(relay):
                    if time.monotonic() >= tell_at:
                        remark(f"the command has exited. Waiting for {_name(awaited)}.")
                        tell_at = float("inf")
                    attend()
        finally:
            self.exited.set()
            broadcasts.close()

    def _awaited(self, relay: Relay) -> list[Process]:
        """Those that may be writing a checkpoint, after a signal."""
        workers = self._workers()
        told = (
            each for each in relay.told if each in workers or not process_facts.is_under_nohup(each)
        )
        ranks = (worker for worker in workers if not self._is_left_on_purpose(worker))
        return list(filter(process_facts.is_running, {*told, *ranks}))

    def _note_descendants(self) -> None:
        """Notes descendants while their parents live: a launcher that is killed orphans them."""
        self._family = {*filter(process_facts.is_running, self._family), *self._workers()}
        born = [
            each for top in self._tops() for each in process_facts.children(top, recursive=True)
        ]
        self._family = {*self._family, *born}

    def _tops(self) -> list[Process]:
        """The job's live processes that have no parent in it."""
        members, tops = self._family, []
        pids = {member.pid for member in members}
        for member in filter(process_facts.is_running, members):
            with suppress(psutil.Error):
                tops += [member] * (member.ppid() not in pids)
        return tops

    def _workers(self) -> list[Process]:
        """A pid may have been reused, or be a container's, so each must prove to be of this job."""
        found = []
        for pid in self._world_sizes():
            with suppress(psutil.Error):
                one = Process(pid)
                if one in self._family or one.environ().get("STEPGATE_ADDRESS") == self._address:
                    found.append(one)
        return list(filter(process_facts.is_running, found))

    def _is_left_on_purpose(self, process: Process) -> bool:
        """By nohup or setsid. A rank among several has its own session from its launcher."""
        is_rank = self._world_sizes().get(process.pid, 1) > 1
        apart = process_facts.is_under_setsid(process) and not is_rank
        return process != self._command and (apart or process_facts.is_under_nohup(process))

    def _is_spared(self, process: Process) -> bool:
        """Whether it belongs to a task that was left on purpose, and that has no worker in it."""
        line = [
            process,
            *(each for each in process_facts.ancestors(process) if each in self._family),
        ]
        pids = self._world_sizes()
        return any(
            self._is_left_on_purpose(task)
            and not any(
                each.pid in pids for each in [task, *process_facts.children(task, recursive=True)]
            )
            for task in line
        )


def _name(processes: Collection[Process]) -> str:
    pids = sorted(process.pid for process in processes)
    listed = ", ".join(map(str, pids[:_MAX_NAMED])) + ", ..." * (len(pids) > _MAX_NAMED)
    return f"process{'es' * (len(pids) > 1)} {listed}"
