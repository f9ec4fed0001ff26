"""What an interactive console knows of its job, and which notices are still news."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from stepgate_client.api.blocks import Block
from stepgate_client.api.connection import Connection
from stepgate_client.api.results import Notice, Result
from stepgate_client.console.listener import SERVER_BACK, SERVER_LOST
from stepgate_common.errors import StepgateError
from stepgate_common.findings import identity

if TYPE_CHECKING:
    from stepgate_client.api.connection import PendingCommand

# The event of a line printed by a job that this console launched.
JOB_OUTPUT = "output"
MAX_WAITING = 1000
# A command's result and the notices of its stop travel apart, but no further apart than this.
ECHO_SECONDS = 5.0
STATUS_SECONDS = 0.5
_STATES = {"held": "held", "hung": "held", "running": "running"}


class News:
    """Only `post` may be called from another thread."""

    def __init__(self) -> None:
        self.status = ""
        # "held" or "running"; empty when no live job is in focus.
        self.state = ""
        self._job = ""
        self._waiting: deque[tuple[float, Notice]] = deque(maxlen=MAX_WAITING)
        self._shown: dict[Hashable, float] = {}
        self._asked: PendingCommand | None = None
        self._asked_at = 0.0

    def post(self, notice: Notice) -> None:
        self._waiting.append((time.monotonic(), notice))

    def refresh_status(self, connection: Connection) -> None:
        """Follows a running job's step, of which no notice tells. It never waits."""
        if self.state != "running":
            self._asked = None
        elif self._asked is None:
            if time.monotonic() - self._asked_at >= STATUS_SECONDS:
                self._asked_at = time.monotonic()
                with suppress(StepgateError):
                    self._asked = connection.ask_status()
        elif self._asked.done():
            asked, self._asked = self._asked, None
            if not asked.cancelled() and asked.exception() is None:
                self.status = asked.result().status or self.status

    def will_show(self, result: Result, connection: Connection) -> None:
        """Marks the stop and the findings in a result as known."""
        for block in result.blocks:
            if block.kind == "stop" and isinstance(block.data, dict):
                job, state = str(block.data.get("job")), block.data.get("state")
                self._is_new((job, "ended" if state == "ended" else connection.context.stop))
        self._without_known_findings(result.blocks)

    def showed(self, result: Result, connection: Connection) -> None:
        if not result.status:
            return
        self.status = result.status
        context = connection.context
        if context.job != self._job or self.state:
            self._job, self.state = context.job, "held" if context.stop else "running"
        for block in result.blocks:
            if block.kind == "stop" and isinstance(block.data, dict):
                self.state = _STATES.get(str(block.data.get("state")), "")

    def take(self, connection: Connection, *, older_than: float = 0.0) -> list[Block]:
        """What to show of the notices that have waited so many seconds."""
        blocks: list[Block] = []
        while self._waiting and time.monotonic() - self._waiting[0][0] >= older_than:
            notice = self._waiting.popleft()[1]
            if notice.event == JOB_OUTPUT:
                blocks += notice.blocks
            else:
                self._track(notice, connection)
                blocks += self._tell(notice, connection)
        return blocks

    def _track(self, notice: Notice, connection: Connection) -> None:
        connection.saw(notice)
        if notice.event == SERVER_LOST:
            self.status, self.state = "no server", ""
        elif notice.event == SERVER_BACK:
            self.status = ""
            self._shown.clear()
        elif notice.job == self._job or not self.state:
            self._job, self.status = notice.job, notice.status
            self.state = "" if notice.event == "ended" else "held" if notice.stop else "running"

    def _tell(self, notice: Notice, connection: Connection) -> Iterator[Block]:
        if notice.dropped:
            yield _text(f"{notice.dropped} notices were missed. See `jobs` and `findings`.")
        if notice.event == SERVER_LOST:
            yield _text(f"Lost the server at {connection.address}. Redialling.")
        elif notice.event == SERVER_BACK:
            yield _text("The server is back.")
        elif self._is_echo(notice):
            return
        elif notice.event != "resumed" and (blocks := self._without_known_findings(notice.blocks)):
            if notice.job != self._job and notice.event not in ("joined", "lost"):
                yield _text(f"In job {notice.job}:")
            yield from blocks

    def _is_echo(self, notice: Notice) -> bool:
        if notice.event == "stopped":
            return not self._is_new((notice.job, notice.stop))
        return notice.event == "ended" and not self._is_new((notice.job, "ended"))

    def _without_known_findings(self, blocks: Iterable[Block]) -> list[Block]:
        kept = []
        for block in blocks:
            if block.kind != "findings" or not isinstance(block.data, list):
                kept.append(block)
            elif new := [finding for finding in block.data if self._is_unseen(finding)]:
                kept.append(replace(block, data=new))
        return kept

    def _is_unseen(self, finding: object) -> bool:
        return self._is_new(identity(finding) if isinstance(finding, dict) else repr(finding))

    def _is_new(self, key: Hashable) -> bool:
        now = time.monotonic()
        self._shown = {old: when for old, when in self._shown.items() if now - when < ECHO_SECONDS}
        new = key not in self._shown
        self._shown[key] = now
        return new


def _text(message: str) -> Block:
    return Block("message", "text", message)
