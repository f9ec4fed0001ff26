"""The console with no prompt: commands from `-c`, a pipe or a file."""

from __future__ import annotations

import os
import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from stepgate_client.api.connection import Connection
from stepgate_client.api.errors import CommandError, ServerError
from stepgate_client.api.lines import is_blank, is_exit, split_redirect
from stepgate_client.api.results import Result
from stepgate_client.console.listener import attached
from stepgate_client.console.output import PROMPT, ConsoleOutput
from stepgate_common.language.command_line import MAX_LINE

_STDIN = 0
_MAX_LINE_BYTES = 4 * MAX_LINE


def attach_quietly(address: str) -> AbstractContextManager[Connection]:
    """Counts as an attached console, and shows no notices."""
    return attached(address, lambda notice: None)


def run_commands(
    connection: Connection, lines: Iterable[str], output: ConsoleOutput, *, echo: bool = False
) -> bool:
    """Runs each line, going on after one that fails. Returns whether all succeeded."""
    succeeded = True
    for line in map(str.strip, lines):
        if is_blank(line):
            continue
        if echo:
            output.say(PROMPT + line, "bold")
        if is_exit(line):
            output.result(Result("exit"))
            break
        command, file = split_redirect(line)
        try:
            result = connection.finish(command, connection.start(command))
        except CommandError as error:
            result = Result("", error=str(error))
        except ServerError as error:
            return output.result(Result("", error=str(error)))
        succeeded &= output.result(result, file)
    return succeeded


def input_lines(until_readable: int | None = None) -> Iterator[str]:
    """The lines of standard input, as they come.

    With `until_readable`, they also end when input has run dry and that descriptor is readable.
    """
    if sys.stdin is None:  # It was closed, and its descriptor may since have been reused.
        return
    watched = [_STDIN] if until_readable is None else [_STDIN, until_readable]
    pending = b""
    while _STDIN in select.select(watched, [], [])[0] and (data := os.read(_STDIN, 1 << 16)):
        *whole, pending = (pending + data).replace(b"\r", b"\n").split(b"\n")
        yield from map(_decode, whole)
        if len(pending) > _MAX_LINE_BYTES:
            raise CommandError(f"A line of input has over {MAX_LINE:,} characters.")
    yield _decode(pending)


def _decode(line: bytes) -> str:
    return line.decode("utf-8-sig", errors="replace")
