"""A command line, and a log of what was typed or clicked."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from contextlib import suppress

from nicegui import events, ui

from stepgate_client.api.lines import is_blank, is_exit
from stepgate_client.api.results import Result
from stepgate_client.render.markup import Content, tag
from stepgate_client.render.notebook import blocks_html
from stepgate_client.web.session import PageState
from stepgate_client.web.widgets import Card, Markup, box
from stepgate_common.errors import StepgateError
from stepgate_common.language.command_line import MAX_LINE

MAX_ENTRIES = 100
MAX_SUGGESTIONS = 12
TURN_SECONDS = 3.0
"""For how long a command holds up those typed after it. A `continue` may take hours."""
# The browser empties the line itself: the next keys may come before any answer from here.
_SUBMIT = """e => {
    if (e.isComposing) return;
    emit(e.target.value);
    e.target.value = '';
    e.target.dispatchEvent(new Event('input'));
}"""


class ConsolePanel(Card):
    def __init__(self, session: PageState) -> None:
        super().__init__(session, "Console")
        session.on_result = self._log
        self._history: deque[str] = deque(maxlen=MAX_ENTRIES)
        self._back = 0
        self._turn = asyncio.Lock()
        with self.body:
            # The outer box runs bottom to top, which keeps it scrolled to the newest entry.
            with box("scroll log") as self._scroller, box("entries") as self._entries:
                Markup("faint").show("Any console command works here. Start with help.")
            self._status = Markup("suggestions")
            self._input = ui.input(prefix="stepgate>").classes("prompt")
        self._input.props(f"dense borderless spellcheck=false maxlength={MAX_LINE}")
        self._input.props("aria-label=Command autocomplete=off")
        self._input.on("keydown.enter", self._submit, js_handler=_SUBMIT)
        # An empty line lets Tab move on, so that the keyboard is not trapped here.
        finish = "e => { if (e.target.value) { e.preventDefault(); emit(); } }"
        self._input.on("keydown.tab", self._complete, js_handler=finish)
        self._input.on("keydown.up.prevent", lambda: self._recall(1))
        self._input.on("keydown.down.prevent", lambda: self._recall(-1))

    async def _submit(self, event: events.GenericEventArguments) -> None:
        line, self._back = str(event.args).strip(), 0
        if is_blank(line):
            return
        self._history.append(line)
        if is_exit(line):
            self._add(line, tag("pre", "Close the tab to leave. The job stays as it is."))
            return
        async with self._turn:
            self._status.show(f"{line} …")
            running = asyncio.create_task(self.session.run(line))
            await asyncio.wait([running], timeout=TURN_SECONDS)
        await running

    def _recall(self, further: int) -> None:
        self._back = max(0, min(len(self._history), self._back + further))
        self._input.value = self._history[-self._back] if self._back else ""

    async def _complete(self) -> None:
        line = self._input.value or ""
        with suppress(StepgateError):
            replaced, words = await asyncio.to_thread(self.session.link.complete, line)
            shared = os.path.commonprefix(words)  # noqa: RUF071 (words, not paths)
            if words and len(shared) >= replaced and self._input.value == line:
                self._input.value = line[: len(line) - replaced] + shared
            self._status.show("  ".join(words[:MAX_SUGGESTIONS]) if len(words) > 1 else None)

    def _log(self, line: str, result: Result) -> None:
        files = [block for block in result.blocks if block.kind == "download"]
        self._add(
            line,
            blocks_html(block for block in result.blocks if block not in files),
            tag("pre", "Sent to the browser as a download.") if files else None,
            tag("pre.bad", result.error) if result.error else None,
        )

    def _add(self, line: str, *output: Content) -> None:
        if self._entries.is_deleted:
            return
        self._status.show()
        with self._entries:
            Markup("entry").show(tag("pre.typed", line), output)
        if len(self._entries.default_slot.children) > MAX_ENTRIES:
            self._entries.remove(0)
        self._scroller.client.run_javascript(f"getHtmlElement({self._scroller.id}).scrollTop = 0")
