"""A page's connection to the debug server."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import TYPE_CHECKING, BinaryIO

from stepgate_client.api.blocks import Block
from stepgate_client.api.connection import Connection
from stepgate_client.api.errors import CommandError
from stepgate_client.api.results import Result
from stepgate_protos.v1.console_pb2 import Context

if TYPE_CHECKING:
    from stepgate_client.api.connection import PendingCommand

ANSWER_SECONDS = 120.0
MAX_DOWNLOAD_BYTES = 64 << 20
_PAGE_ROWS = 1000


class PageConnection(Connection):
    """A console that never writes to this machine's disk: its files go to `deliver`."""

    def __init__(self, address: str, deliver: Callable[[str, bytes], object]) -> None:
        super().__init__(address)
        self._deliver = deliver

    def ask(self, line: str) -> PendingCommand:
        """Sends one of the page's own commands, which is meant for the job wherever it is."""
        return self.start(line, rows=_PAGE_ROWS, timeout=ANSWER_SECONDS, any_stop=True)

    def answer(self, pending: PendingCommand) -> Result:
        """Waits for what was asked, and raises if it failed. The focus stays as it is."""
        with self._calling():
            response = pending.result()
        if response.error:
            raise CommandError(response.error)
        return Result(response.command, map(Block.from_proto, response.blocks))

    def look(self, line: str) -> Result:
        """Asks, and catches up with the job and the stop that the answer is about."""
        before, pending = self.context, self.ask(line)
        result = self.answer(pending)
        with self._lock:
            # A command that the user gave meanwhile may have moved the focus, and has the say.
            if self._context == before:
                self._context = pending.result().context
        return result

    def forget_focus(self) -> None:
        with self._lock:
            self._context = Context(settings=self._context.settings)

    def offer(self, path: str, content: bytes) -> None:
        """Hands a file to the browser, under the last part of its path."""
        if len(content) > MAX_DOWNLOAD_BYTES:
            raise CommandError(
                f"The page downloads at most {MAX_DOWNLOAD_BYTES >> 20} MiB. "
                "Take a slice, or give the command in `stepgate attach`."
            )
        self._deliver(PurePath(path).name or "download", content)

    @contextmanager
    def _open_for_writing(self, path: str) -> Iterator[BinaryIO]:
        file = io.BytesIO()
        yield file
        self.offer(path, file.getvalue())
