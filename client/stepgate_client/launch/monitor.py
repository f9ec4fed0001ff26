"""Following a private server's jobs and findings, with nobody at a console."""

from __future__ import annotations

import signal
import socket
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from stepgate_client.api.connection import Connection
from stepgate_client.api.errors import CommandError, ServerError
from stepgate_client.launch.ignoring import check_kinds
from stepgate_client.launch.messages import remark
from stepgate_client.signals import ENDING
from stepgate_common.control.gate import DEATH_SECONDS, HANG_SECONDS
from stepgate_common.findings import identity
from stepgate_common.language.ignores import Ignore
from stepgate_protos.v1.jobs_pb2 import (
    JOB_STATE_ENDED,
    JOB_STATE_HUNG,
    JOB_STATE_RUNNING,
    JobInfo,
    WorkerInfo,
)

Row = dict[str, Any]
POLL_SECONDS = 0.2
ENDINGS_SECONDS = DEATH_SECONDS + 2
RECOVERY_SECONDS = 5.0
"""A job that completes a step this long after SIGUSR1 or SIGUSR2 has not been ended by it."""
EXCUSED_HANG_TIMES = 10
"""For this many times `--hang-after`, a job that hangs after one of those may be acting on it."""
NO_WORKER = (
    "No worker attached. A worker attaches at its first run of a model, or prints why it cannot; "
    "its Python needs Stepgate installed, and none of the flags -E, -I and -S."
)


@dataclass(frozen=True)
class _Signalled:
    number: signal.Signals
    at: float
    first_at: float
    """When the first came of those since which the job has not been seen to train."""
    known: frozenset[Hashable]
    """The findings that came before it."""


class JobMonitor:
    """One command may start several jobs, in turn or at once. A lost server harms none of them."""

    def __init__(self, address: str, ignores: Sequence[Ignore], hang_seconds: float | None) -> None:
        self.jobs: dict[str, JobInfo] = {}
        self.broken = False
        """Whether the server has gone, so that what is known may be incomplete."""
        self._connection = Connection(address)
        self._server = self._connection.jobs
        kinds = self._server.kinds()
        check_kinds(ignores, [kind.name for kind in kinds])
        self._breakdowns = {kind.name for kind in kinds if kind.breakdown}
        self._ignores = ignores
        self._excused_seconds = EXCUSED_HANG_TIMES * (hang_seconds or HANG_SECONDS)
        self._findings: dict[str, list[Row]] = {}
        self._warnings: dict[str, list[Row]] = {}
        self._pids: dict[str, dict[int, int]] = {}
        self._released: set[str] = set()
        self._signalled: _Signalled | None = None

    def close(self) -> None:
        self._connection.close()

    @property
    def findings(self) -> list[Row]:
        """Every job's findings, the oldest job first."""
        return [finding for name in self.jobs for finding in self.findings_of(name)]

    @property
    def warnings(self) -> list[Row]:
        return [warning for name in self.jobs for warning in self.warnings_of(name)]

    @property
    def ignored(self) -> list[Row]:
        return list(filter(self._is_ignored, _joined(self._findings) + _joined(self._warnings)))

    @property
    def is_excusing(self) -> bool:
        """Whether the job may still be acting on a signal."""
        return self._signalled is not None

    def findings_of(self, name: str, *, ignored: bool = False) -> list[Row]:
        """One job's findings that count, or else those that are ignored."""
        found = (each for each in self._findings.get(name, []) if not self._is_excused(each))
        return [finding for finding in found if self._is_ignored(finding) == ignored]

    def warnings_of(self, name: str) -> list[Row]:
        return [each for each in self._warnings.get(name, []) if not self._is_ignored(each)]

    @property
    def unseen(self) -> list[str]:
        """What could not be examined, a sentence each."""
        sentences = []
        for name, job in self.jobs.items():
            own = [*job.unseen, *["No training step was seen."] * (not job.steps)]
            sentences += [f"{name}: " * (len(self.jobs) > 1) + each for each in own]
        if self.broken:
            sentences.append("The debug server went away, so the job was not examined to its end.")
        elif not self.jobs:
            sentences.append(NO_WORKER)
        if self._signalled and any(map(self._is_excused, _joined(self._findings))):
            sentences.append(
                f"Errors, hangs and lost ranks after {self._signalled.number.name} "
                "were put down to that signal."
            )
        return sentences

    def local_workers(self, names: Iterable[str] | None = None) -> dict[int, int]:
        """The pid of each worker on this machine, with its job's size. Any thread may ask."""
        known = self._pids
        jobs = (known[name] for name in names or known if name in known)
        return {pid: size for workers in jobs for pid, size in workers.items()}

    def excuse(self, number: signal.Signals) -> None:
        """What a signal does to the ranks is no finding. A signal handler may call this."""
        before = self._signalled
        if before is None or before.number not in ENDING:
            known = before.known if before else frozenset(map(identity, _joined(self._findings)))
            now = time.monotonic()
            self._signalled = _Signalled(number, now, before.first_at if before else now, known)

    def refresh(self) -> None:
        with self._asking():
            for job in self._server.all():
                if job.state != JOB_STATE_ENDED or job != self.jobs.get(job.name):
                    with suppress(CommandError):  # It has just been forgotten.
                        self._refresh(job)

    def _refresh(self, job: JobInfo) -> None:
        name, before = job.name, self.jobs.get(job.name)
        self.jobs[name] = job
        # A restart brings new processes one by one, and the job's counts do not show that.
        if not before or job.attempts > 1 or job.workers != before.workers:
            here = (w for w in self._server.workers(name) if w.host == socket.gethostname())
            self._pids = {**self._pids, name: {worker.pid: job.world_size for worker in here}}
        found = self._server.findings(name) if job.findings or job.warnings else []
        self._findings[name] = [each for each in found if not each["warning"]]
        self._warnings[name] = [each for each in found if each["warning"]]
        trains = bool(before and job.steps > before.steps and job.state == JOB_STATE_RUNNING)
        self._stop_excusing(trains=trains, hangs=job.state == JOB_STATE_HUNG)

    @contextmanager
    def refreshing(self) -> Iterator[None]:
        """Refreshes on another thread, while this one is busy with a console."""
        over = threading.Event()

        def follow() -> None:
            while not over.wait(POLL_SECONDS):
                self.refresh()

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def wait_for_endings(self) -> None:
        """After the command has exited, waits for the server to see each job end."""
        deadline = time.monotonic() + ENDINGS_SECONDS
        self.refresh()
        while self.unfinished() and not self.broken and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
            self.refresh()

    def release(self, *, again: bool = False) -> None:
        """Detaches each job once, so that it trains to its end unless a console takes hold."""
        for name in self.unfinished():
            if again or name not in self._released:
                self.detach(name)

    def detach(self, name: str) -> None:
        with self._asking():
            self._server.detach(name)
            self._released.add(name)

    def abort(self, name: str) -> None:
        with self._asking():
            self._server.abort(name)

    def lost_workers(self) -> list[WorkerInfo]:
        workers: list[WorkerInfo] = []
        for name in self.jobs:
            with self._asking():
                workers += self._server.workers(name)
        return [worker for worker in workers if worker.lost]

    def unfinished(self) -> list[str]:
        return [name for name, job in self.jobs.items() if job.state != JOB_STATE_ENDED]

    def _is_ignored(self, finding: Row) -> bool:
        return any(ignore.matches(finding) for ignore in self._ignores)

    def _is_excused(self, finding: Row) -> bool:
        signalled = self._signalled
        if signalled is None or finding["kind"] not in self._breakdowns:
            return False
        return identity(finding) not in signalled.known

    def _stop_excusing(self, *, trains: bool, hangs: bool) -> None:
        last, now = self._signalled, time.monotonic()
        if last is None or last.number in ENDING:
            return
        recovered = trains and now - last.at > RECOVERY_SECONDS
        if recovered or (hangs and now - last.first_at > self._excused_seconds):
            self._signalled = None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """A call that gets no answer ends the block, and raises nothing."""
        try:
            yield
        except CommandError:  # The job has just ended, or been forgotten.
            pass
        except ServerError:
            if not self.broken:
                self.broken = True
                self._connection.close()  # Or each later call would wait as long.
                remark("the debug server has gone. The job goes on undebugged.")


def _joined(by_job: dict[str, list[Row]]) -> list[Row]:
    return [finding for found in list(by_job.values()) for finding in found]
