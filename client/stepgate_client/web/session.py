"""One open page: its connection, what it has selected, and the loops that keep it current."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from shlex import quote
from typing import TYPE_CHECKING

from async_timeout import timeout

from stepgate_client.api.connection import Subscription
from stepgate_client.api.errors import CommandError, ServerError
from stepgate_client.api.lines import split_redirect
from stepgate_client.api.results import Result
from stepgate_client.render.terminal import render
from stepgate_client.web.bookmark import Bookmark
from stepgate_client.web.link import PageConnection
from stepgate_client.web.overview import Overview, Row, survey
from stepgate_common.errors import StepgateError
from stepgate_common.findings import identity

if TYPE_CHECKING:
    from stepgate_client.api.connection import PendingCommand

POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 10.0
MAX_SEEN_STOPS = 50
MAX_SEEN_JOBS = 100
_COLUMNS = 80
_log = logging.getLogger("stepgate.web")

SeenStops = dict[str, deque[int]]
"""By job, the steps at which any page saw it stop. The server keeps no such list."""


@dataclass(frozen=True)
class ChosenTensor:
    """An op that the user picked, and its tensor if it has one."""

    op: str
    tensor: str | None


class PageState:
    """Handlers change its state and `wake` it; only its loops draw, so none draws over another."""

    def __init__(
        self,
        address: str,
        seen: SeenStops,
        bookmark: Bookmark,
        deliver: Callable[[str, bytes], object],
    ) -> None:
        self.address, self.seen, self.bookmark = address, seen, bookmark
        self.overview = Overview()
        self.selection: ChosenTensor | None = None
        self._picked: Hashable = None
        self.on_result: Callable[[str, Result], object] = lambda line, result: None
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._link: PageConnection | None = None
        self._subscription: Subscription | None = None
        self._alarms: list[asyncio.Event] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._dialling = threading.Lock()
        self._closed = self._restored = False

    @property
    def link(self) -> PageConnection:
        if self._link is None:
            raise ServerError(self.overview.trouble or "The server has not answered yet.")
        return self._link

    @property
    def frame(self) -> object:
        """This changes when another of the script's frames is chosen."""
        context = self._link and self._link.context
        return context and (context.frame, context.frame_of, dict(context.settings))

    @property
    def picked_finding(self) -> Row | None:
        """The finding whose tab was clicked at this stop."""
        return self._listed(self._picked)

    @property
    def finding(self) -> Row | None:
        """The finding to show: the one picked, else that of this stop, else the root cause."""
        now = self.overview
        own = now.fault and (self._listed(identity(now.fault)) or now.fault)
        return self.picked_finding or own or next(iter(now.findings), None)

    def _listed(self, wanted: Hashable) -> Row | None:
        return next((each for each in self.overview.findings if identity(each) == wanted), None)

    def pick_finding(self, finding: Row) -> None:
        self._picked, self.selection = identity(finding), None
        self.wake()

    async def look(self, line: str) -> Result:
        return self.link.answer(await self._settled(self.link.ask(line)))

    async def has_left(self, then: Overview) -> bool:
        """Whether the job's state is no longer that. It asks, since the last poll may not know."""
        try:
            return bool((await self.look("focus"))["stop"]["state"] != then.state)
        except StepgateError:
            return True

    async def _settled(self, pending: PendingCommand) -> PendingCommand:
        """Waits without holding one of the few threads: `continue` may take hours."""
        done = asyncio.Event()
        pending.add_done_callback(lambda _: self._from_thread(done.set))
        try:
            await done.wait()
        finally:
            pending.cancel()
        return pending

    async def run(self, line: str) -> None:
        """Runs a command of the user's, typed or clicked, and reports it to `on_result`."""
        try:
            result = await self._execute(line)
        except StepgateError as error:
            result = Result("", error=str(error))
        self.on_result(line, result)
        self.wake()

    async def _execute(self, line: str) -> Result:
        command, file = split_redirect(line)
        pending = await self._settled(self.link.start(command, columns=_COLUMNS))
        result = await asyncio.to_thread(self.link.finish, command, pending)
        if file and not result.error:
            self.link.offer(file, f"{render(result.blocks)}\n".encode())
        return result

    def select(self, selection: ChosenTensor) -> None:
        self.selection = selection
        self.wake()

    def wake(self) -> None:
        for alarm in self._alarms:
            alarm.set()

    def keep(self, refresh: Callable[[], Awaitable[None]]) -> None:
        """Calls `refresh` at each poll and each `wake`, until the session closes."""
        alarm = asyncio.Event()
        self._alarms.append(alarm)

        async def repeat() -> None:
            while True:
                alarm.clear()
                started = time.monotonic()
                try:
                    await refresh()
                except Exception:
                    _log.exception("a part of the page could not be drawn")
                # A server that is slow to answer is asked less often.
                rest = min(max(POLL_SECONDS, 3 * (time.monotonic() - started)), MAX_POLL_SECONDS)
                with suppress(asyncio.TimeoutError):
                    async with timeout(rest):
                        await alarm.wait()

        self._tasks.append(asyncio.create_task(repeat()))

    async def poll(self) -> None:
        """Renews the overview."""
        last = self.overview
        try:
            await asyncio.to_thread(self._dial)
            now = await asyncio.to_thread(survey, self.link, last)
            if now.stop and not self._restored:
                last = now = await self._restore(now)
        except (ServerError, CommandError) as error:
            now = replace(last, trouble=str(error))
        self.overview = now
        if now.job != last.job or (now.fault and now.fault != last.fault):
            self.selection = None
        if (now.job, now.stop_number) != (last.job, last.stop_number):
            self._picked = None
        if now.state == "held":
            self._note_stop(now.job, now.stop["step"])
        if self._restored:
            self._note_choices(now)
        if now.version != last.version:
            self.wake()

    async def _restore(self, now: Overview) -> Overview:
        """Goes back to what was chosen before a reload, unless a new fault has come since."""
        recall = self.bookmark.recall
        job, rank, op = recall("job"), recall("rank"), recall("op")
        if recall("pinned") and job in now.jobs:
            now = await self._focus(f"job {quote(job)}", now)
        if job == now.job and (not now.fault or recall("stop") == str(now.stop_number)):
            if rank in (str(worker["rank"]) for worker in now.workers):
                now = await self._focus(f"rank {rank}", now)
            self.selection = ChosenTensor(op, recall("tensor") or None) if op else None
        self._restored = True
        self.wake()
        return now

    async def _focus(self, words: str, last: Overview) -> Overview:
        await asyncio.to_thread(self.link.look, f"focus {words}")
        return await asyncio.to_thread(survey, self.link, last)

    def _note_choices(self, now: Overview) -> None:
        context, chosen = self.link.context, self.selection
        self.bookmark.note(
            job=now.job,
            pinned=1 if context.pinned else None,
            stop=now.stop_number or None,
            rank=context.rank if context.HasField("rank") else None,
            op=chosen and chosen.op,
            tensor=chosen and chosen.tensor,
        )

    def _note_stop(self, job: str, step: int) -> None:
        steps = self.seen.setdefault(job, deque(maxlen=MAX_SEEN_STOPS))
        if step not in steps:
            steps.append(step)
        if len(self.seen) > MAX_SEEN_JOBS:
            del self.seen[next(iter(self.seen))]

    def _dial(self) -> None:
        """Connects if need be. The subscription makes the page count as an attached console."""
        with self._dialling:
            if self._closed:
                return
            if self._link is None:
                self._link = PageConnection(self.address, self._deliver_from_thread)
            if self._subscription is None:
                self._subscription = self._link.subscribe()
                threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(StepgateError):
            for notice in self._subscription or ():
                if notice.event == "stopped" and (stop := notice.get("stop")):
                    self._from_thread(self._note_stop, notice.job, stop["step"])
                if notice.event != "resumed":  # A step is over before it could be shown.
                    self._from_thread(self.wake)
        self._subscription = None

    def _deliver_from_thread(self, name: str, content: bytes) -> None:
        self._from_thread(self._deliver, name, content)

    def _from_thread(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed: the program is ending.
            self._loop.call_soon_threadsafe(function, *arguments)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.to_thread(self._hang_up)

    def _hang_up(self) -> None:
        self._closed = True
        with self._dialling:
            if self._link:
                self._link.close()
