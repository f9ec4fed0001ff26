"""Following a private server's jobs and findings, with nobody at a console."""

from __future__ import annotations

import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stepgate_client._client import Client
from stepgate_client._errors import CommandError, ServerError
from stepgate_client._signals import ENDING
from stepgate_client.launch.ignoring import Ignore
from stepgate_client.launch.remarks import remark
from stepgate_common.control.gate import DEATH_SECONDS

Row = dict[str, Any]
POLL_SECONDS = 0.2
ANSWER_SECONDS = 20.0
LAST_WORDS_SECONDS = DEATH_SECONDS + 2
RECOVERY_SECONDS = 5.0
"""A job that completes a step this long after SIGUSR1 or SIGUSR2 has not been ended by it."""
NO_WORKER = (
    "No worker attached. A worker attaches at its first run of a model; "
    "its Python needs Stepgate installed, and none of the flags -E, -I and -S."
)
_SIGNAL_EFFECTS = ("exception", "hang", "lost_worker")


@dataclass(frozen=True)
class _Signalled:
    number: signal.Signals
    at: float
    known: frozenset[str]
    """The findings that came before it."""


class Watch:
    """One command may start several jobs, in turn or at once. A lost server harms none of them."""

    def __init__(self, address: str, ignores: Sequence[Ignore]) -> None:
        self.jobs: dict[str, Row] = {}
        """The row that `jobs` last gave for each job."""
        self.broken = False
        """Whether the server has gone, so that what is known may be incomplete."""
        self._client = Client(address)
        self._ignores = ignores
        self._findings: dict[str, list[Row]] = {}
        self._warnings: dict[str, list[Row]] = {}
        self._pids: dict[str, dict[int, int]] = {}
        self._released: set[str] = set()
        self._signalled: _Signalled | None = None

    def close(self) -> None:
        self._client.close()

    @property
    def findings(self) -> list[Row]:
        """Every job's findings, the oldest job first."""
        return [finding for name in self.jobs for finding in self.findings_of(name)]

    @property
    def warnings(self) -> list[Row]:
        return [each for each in _joined(self._warnings) if not self._is_ignored(each)]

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

    @property
    def unseen(self) -> list[str]:
        """What could not be examined, a sentence each."""
        sentences = []
        for name, job in self.jobs.items():
            own = [*job["unseen"], *["No training step was seen."] * (not job["steps"])]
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
            self._signalled = _Signalled(number, time.monotonic(), known)

    def refresh(self) -> None:
        for job in reversed(self._ask("jobs --all", "jobs") or []):
            name, before = job["job"], self.jobs.get(job["job"])
            if job["state"] == "ended" and job == before:
                continue
            self.jobs[name] = job
            # A restart seats new processes one by one, and the job's row does not show that.
            if not before or job["attempts"] > 1 or job["workers"] != before["workers"]:
                self._find_pids(job)
            for key, known in (("findings", self._findings), ("warnings", self._warnings)):
                found = self._ask("findings --all", key, name) if job[key] else []
                if found is not None:
                    known[name] = found
            if before and job["steps"] > before["steps"] and job["state"] == "running":
                self._stop_excusing()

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

    def hear_last_words(self) -> None:
        """After the command has exited, waits for the server to see each job end."""
        deadline = time.monotonic() + LAST_WORDS_SECONDS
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
        if self._ask("detach", "message", name) is not None:
            self._released.add(name)

    def abort(self, name: str) -> None:
        self._ask("abort", "stop", name)

    def lost_workers(self) -> list[Row]:
        rows = (self._ask("workers --all", "workers", name) or [] for name in self.jobs)
        return [worker for workers in rows for worker in workers if worker["state"] == "lost"]

    def unfinished(self) -> list[str]:
        return [name for name, job in self.jobs.items() if job["state"] != "ended"]

    def _is_ignored(self, finding: Row) -> bool:
        return any(ignore.matches(finding) for ignore in self._ignores)

    def _is_excused(self, finding: Row) -> bool:
        signalled = self._signalled
        if signalled is None or finding["kind"] not in _SIGNAL_EFFECTS:
            return False
        return identity(finding) not in signalled.known

    def _stop_excusing(self) -> None:
        last = self._signalled
        if last and last.number not in ENDING and time.monotonic() - last.at > RECOVERY_SECONDS:
            self._signalled = None

    def _find_pids(self, job: Row) -> None:
        if (rows := self._ask("workers --all", "workers", job["job"])) is not None:
            here = socket.gethostname()
            sizes = {row["pid"]: job["world_size"] for row in rows if row["host"] == here}
            self._pids = {**self._pids, job["job"]: sizes}

    def _ask(self, line: str, key: str, job: str = "") -> Any:
        """Returns one block's data, or None if there is no answer."""
        if self.broken:
            return None
        try:
            if job:
                quoted = "'\"'".join(f'"{part}"' for part in job.split('"'))
                self._client.execute(f"focus {quoted}", timeout=ANSWER_SECONDS)
            return self._client.execute(line, timeout=ANSWER_SECONDS)[key]
        except CommandError:  # The job has just ended, or been forgotten.
            return None
        except ServerError:
            self.broken = True
            remark("the debug server has gone. The job goes on undebugged.")
            return None


def identity(finding: Row) -> str:
    """What stays the same while a finding gathers its consequences."""
    return repr([finding[key] for key in ("kind", "rank", "step", "warning")])


def _joined(by_job: dict[str, list[Row]]) -> list[Row]:
    return [finding for found in list(by_job.values()) for finding in found]
