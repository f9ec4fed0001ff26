"""Line editing: completion, history and the status line."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.search import accept_search
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.styles import Style

from stepgate_client.api.connection import Connection
from stepgate_client.api.errors import CommandError
from stepgate_client.api.files import replacing
from stepgate_client.console.output import PROMPT
from stepgate_client.render.terminal import wants_color
from stepgate_client.render.values import one_line
from stepgate_common.errors import StepgateError
from stepgate_common.files import state_folder

MAX_HISTORY = 1000


def line_editor(connection: Connection, status: Callable[[], str]) -> PromptSession[str]:
    return PromptSession(
        [("class:prompt", PROMPT)],
        completer=_ServerCompleter(connection),
        complete_in_thread=True,
        complete_while_typing=False,
        complete_style=CompleteStyle.MULTI_COLUMN,
        history=_CommandHistory(),
        enable_history_search=True,
        key_bindings=_key_bindings(),
        enable_suspend=True,
        bottom_toolbar=lambda: f" {one_line(status())}",
        style=Style.from_dict({"prompt": "bold ansicyan"}),
        color_depth=None if wants_color() else ColorDepth.MONOCHROME,
    )


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter", filter=is_searching)
    def run_what_was_found(event: KeyPressEvent) -> None:
        """As in a shell. By default it would take a second Enter."""
        accept_search()
        event.app.current_buffer.validate_and_handle()

    return bindings


class _ServerCompleter(Completer):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        with suppress(StepgateError):
            replace, candidates = self._connection.complete(document.text_before_cursor)
            yield from (Completion(one_line(candidate), -replace) for candidate in candidates)


class _CommandHistory(History):
    """One command per line of a file. The console works without it if it cannot be used."""

    def __init__(self) -> None:
        super().__init__()
        self._path = state_folder() / "history"

    def load_history_strings(self) -> list[str]:
        commands: list[str] = []
        with suppress(OSError, CommandError):
            commands = self._path.read_text("utf-8", "replace").splitlines()
            if len(commands) > 2 * MAX_HISTORY:
                with replacing(str(self._path)) as file:
                    file.write("".join(f"{line}\n" for line in commands[-MAX_HISTORY:]).encode())
        return commands[::-1][:MAX_HISTORY]

    def store_string(self, string: str) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{string}\n")
