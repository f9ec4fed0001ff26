"""The console at a prompt.

Everything is printed from the main thread: notices wait in `News` until the prompt, or the wait
for a command, picks them up.
"""

from __future__ import annotations

import asyncio
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.utils import is_dumb_terminal

from stepgate_client.api.connection import Connection
from stepgate_client.api.lines import is_blank, is_exit, split_redirect
from stepgate_client.api.results import Result
from stepgate_client.console.bottom_line import BottomLine
from stepgate_client.console.editing import line_editor
from stepgate_client.console.listener import attached
from stepgate_client.console.news import News
from stepgate_client.console.output import ConsoleOutput
from stepgate_client.signals import TERMINATING, handling
from stepgate_common.errors import StepgateError

POLL_SECONDS = 0.05
# During a command, a notice waits this long in case the result is about to say the same.
NOTICE_DELAY_SECONDS = 1.0
# How long a command may still take once the console has been told to close.
CLOSING_SECONDS = 1.0


@contextmanager
def interactive_console(address: str, *, owns_server: bool = False) -> Iterator[Console]:
    """With `owns_server`, Ctrl-C at the prompt leaves, as one expects of a server."""
    news = News()
    with attached(address, news.post) as connection:
        console = Console(connection, news, owns_server)
        with handling(TERMINATING, console.close):
            yield console


class Console:
    """Only `close` and `news.post` may be called from another thread."""

    def __init__(self, connection: Connection, news: News, owns_server: bool) -> None:
        self.output = ConsoleOutput()
        self.news = news
        self.closed = False
        self._connection = connection
        self._owns_server = owns_server
        self._editor = line_editor(connection, lambda: news.status or "no job")
        self._just_interrupted = False

    def close(self) -> None:
        """Makes `interact` return soon."""
        self.closed = True

    def show_position(self) -> None:
        """Says where the job is, without waiting for it."""
        result = self._call("wait --timeout 0")
        if result is not None:
            self.output.blocks(result.blocks)
            self.output.say(result.error)

    def execute(self, line: str) -> None:
        command, file = split_redirect(line)
        if (result := self._call(command)) is not None:
            self.output.result(result, file)

    def interact(self) -> None:
        """Runs what the user types, until they leave or `close` is called."""
        try:
            while not self.closed:
                try:
                    # A paste may hold several lines.
                    for line in self._read().splitlines():
                        self._just_interrupted = False
                        if is_exit(line):
                            return
                        if not is_blank(line):
                            self.execute(line.strip())
                except KeyboardInterrupt:
                    self._interrupted_at_prompt()
        except EOFError:
            pass
        finally:
            self.output.blocks(self.news.take(self._connection))

    def _read(self, editor: PromptSession[str] | None = None) -> str:
        editor = editor or self._editor
        self.output.blocks(self.news.take(self._connection))
        with patch_stdout(raw=True):
            return editor.prompt(
                pre_run=lambda: self._follow_news(editor), set_exception_handler=False
            )

    def _follow_news(self, editor: PromptSession[str]) -> None:
        async def follow() -> None:
            while not self.closed:
                status = self.news.status
                if blocks := self.news.take(self._connection):
                    await run_in_terminal(partial(self.output.blocks, blocks))
                self.news.refresh_status(self._connection)
                if self.news.status != status:
                    editor.app.invalidate()
                await asyncio.sleep(POLL_SECONDS)
            if not editor.app.is_done:
                editor.app.exit(exception=EOFError)

        editor.app.create_background_task(follow())

    def _call(self, line: str) -> Result | None:
        """Runs a command. Returns None if the user gave up waiting for it."""
        size = shutil.get_terminal_size()
        try:
            pending = self._connection.start(line, rows=size.lines, columns=size.columns)
            done = threading.Event()
            pending.add_done_callback(lambda _: done.set())
            if not self._wait(done):
                pending.cancel()
                return None
            result = self._connection.finish(line, pending)
        except StepgateError as error:
            return Result("", error=str(error))
        self.news.will_show(result, self._connection)
        self.output.blocks(self.news.take(self._connection))
        self.news.showed(result, self._connection)
        return result

    def _wait(self, done: threading.Event) -> bool:
        """Waits for a command, and answers Ctrl-C. Returns False to give the command up."""
        presses: list[None] = []
        pause = None
        with handling([signal.SIGINT], lambda: presses.append(None)), closing(BottomLine()) as line:
            while not done.wait(POLL_SECONDS) and len(presses) < 2:
                if self.closed:
                    return done.wait(CLOSING_SECONDS)
                self.output.blocks(
                    self.news.take(self._connection, older_than=NOTICE_DELAY_SECONDS)
                )
                self.news.refresh_status(self._connection)
                if self.news.state == "running" and not is_dumb_terminal():
                    line.draw(self.news.status)
                if presses and pause is None:
                    self._just_interrupted = True
                    self.output.say(" Pausing. Press Ctrl-C again to end the job.", "dim")
                    pause = self._connection.start("pause", any_stop=True)
                elif pause is not None and pause.done() and not done.wait(CLOSING_SECONDS):
                    # There was no job to pause, or the command is not one that a stop ends.
                    self.output.say("Gave up waiting for the command.", "dim")
                    return False
        if done.is_set():
            return True
        self._offer_abort()
        return False

    def _interrupted_at_prompt(self) -> None:
        if self._editor.default_buffer.text:
            return
        again, self._just_interrupted = self._just_interrupted, True
        if self.news.state == "running" and not again:
            self.execute("pause")
        elif self._owns_server and (again or not self.news.state):
            self.close()
        elif self._owns_server:
            self.output.say("Press Ctrl-C again to stop the server and release the job.", "dim")
        elif not self.news.state:
            self.output.say("Type `exit`, or press Ctrl-D, to leave.", "dim")
        elif again:
            self._offer_abort()
        else:
            self.output.say("The job is held. Ctrl-D leaves; Ctrl-C again offers to end it.", "dim")

    def _offer_abort(self) -> None:
        self._just_interrupted = False
        try:
            answer = self._read(PromptSession("End the job? [y/N] "))
        except (EOFError, KeyboardInterrupt):
            return
        if answer.strip().lower() in ("y", "yes"):
            self.execute("abort")
