"""Where a console's results go: the screen, and the file of `COMMAND > FILE`."""

from __future__ import annotations

import json
import sys
from collections.abc import Hashable, Iterable
from typing import TextIO

from stepgate_client.api.blocks import Block
from stepgate_client.api.errors import CommandError
from stepgate_client.api.files import replacing
from stepgate_client.api.results import Result
from stepgate_client.render.terminal import render, render_message, screen_of
from stepgate_common.findings import identity

PROMPT = "stepgate> "


class ConsoleOutput:
    """Prints results as text, or with `as_json` as one object per line."""

    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._stdout = sys.stdout
        self._stderr = sys.stderr
        self.shown_findings: set[Hashable] = set()

    def result(self, result: Result, file: str | None = None) -> bool:
        """Shows a result and copies it to `file`. Returns whether all went well."""
        if file and not result.error:
            text = json.dumps(result.as_json()) if self._as_json else render(result.blocks)
            try:
                with replacing(file) as stream:
                    stream.write(f"{text}\n".encode())
            except CommandError as error:
                result = Result(result.command, result.blocks, error=str(error))
        if self._as_json:
            _print(json.dumps(result.as_json()), self._stdout)
        else:
            self.blocks(result.blocks)
            self.error(result.error)
        return not result.error

    def blocks(self, blocks: Iterable[Block]) -> None:
        blocks = list(blocks)
        for block in blocks:
            if block.kind == "findings" and isinstance(block.data, list):
                rows = (row for row in block.data if isinstance(row, dict))
                self.shown_findings.update(map(identity, rows))
        _print(render(blocks, screen_of(self._stdout)), self._stdout)

    def say(self, message: str, style: str = "") -> None:
        _print(render_message(message, screen_of(self._stdout), style), self._stdout)

    def error(self, message: str) -> None:
        if message:
            _print(render_message(message, screen_of(self._stderr), "red"), self._stderr)


def _print(text: str, stream: TextIO) -> None:
    if text:
        # One write, so that a job which shares the stream cannot cut into a line.
        stream.write(f"{text}\n")
        stream.flush()
