"""Following a private server's jobs and findings, with nobody at a console."""

from __future__ import annotations

import sys
import time
from typing import Any

from stepgate_client._blocks import Block
from stepgate_client._client import Client
from stepgate_client._errors import CommandError, ServerError
from stepgate_client.render.terminal import render, render_message, screen_of

Row = dict[str, Any]
POLL_SECONDS = 0.2
ANSWER_SECONDS = 20.0
LAST_WORDS_SECONDS = 3.0
NO_WORKER = (
    "no worker attached, so nothing was examined. A worker attaches at its first run of a model; "
    "its Python needs Stepgate installed, and none of the flags -E, -I and -S."
)


class Watch:
    """One command may start several jobs, in turn or at once. A lost server harms none of them."""

    def __init__(self, address: str) -> None:
        self.jobs: dict[str, Row] = {}
        """The row that `jobs` last gave for each job."""
        self.broken = False
        """Whether the server has gone, so that what is known may be incomplete."""
        self._client = Client(address)
        self._findings: dict[str, list[Row]] = {}
        self._warnings: dict[str, list[Row]] = {}
        self._released: set[str] = set()

    def close(self) -> None:
        self._client.close()

    @property
    def findings(self) -> list[Row]:
        """Every job's findings, the oldest job first."""
        return [finding for name in self.jobs for finding in self.findings_of(name)]

    @property
    def warnings(self) -> list[Row]:
        return [warning for name in self.jobs for warning in self._warnings.get(name, [])]

    def findings_of(self, name: str) -> list[Row]:
        return self._findings.get(name, [])

    def refresh(self) -> None:
        for job in reversed(self._ask("jobs --all", "jobs") or []):
            name = job["job"]
            if job["state"] == "ended" and job == self.jobs.get(name):
                continue
            self.jobs[name] = job
            for key, known in (("findings", self._findings), ("warnings", self._warnings)):
                found = self._ask("findings --all", key, name) if job[key] else []
                if found is not None:
                    known[name] = found

    def hear_last_words(self) -> None:
        """After the command has exited, waits for the server to see each job end."""
        deadline = time.monotonic() + LAST_WORDS_SECONDS
        self.refresh()
        while self._unfinished() and not self.broken and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
            self.refresh()

    def release(self) -> None:
        """Detaches each job, once, so that it trains to its end."""
        for name in self._unfinished() - self._released:
            self._ask("detach", "message", name)
            self._released.add(name)

    def lost_workers(self) -> list[Row]:
        rows = (self._ask("workers --all", "workers", name) or [] for name in self.jobs)
        return [worker for workers in rows for worker in workers if worker["state"] == "lost"]

    def _unfinished(self) -> set[str]:
        return {name for name, job in self.jobs.items() if job["state"] != "ended"}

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


def findings_text(findings: list[Row], stream: Any) -> str:
    return render([Block("findings", "findings", findings)], screen_of(stream))


def remark(message: str) -> None:
    """Says something of our own, on stderr: stdout is the job's."""
    text = render_message(f"stepgate: {message}", screen_of(sys.stderr), "")
    print(text, file=sys.stderr, flush=True)
