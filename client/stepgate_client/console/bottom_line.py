"""The status line while a command runs, when the line editor does not draw it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from stepgate_client.render.values import one_line

_SAVE, _RESTORE, _ERASE, _REVERSE, _PLAIN = "\x1b7", "\x1b8", "\x1b[2K", "\x1b[7m", "\x1b[0m"
_LEAST_ROWS = 3


class BottomLine:
    """Keeps the last row out of the scrolling, so that a job may print to the same terminal."""

    def __init__(self) -> None:
        self._rows = 0
        self._text = ""

    def draw(self, status: str) -> None:
        columns = rows = 0
        with suppress(OSError):  # The terminal may have gone.
            columns, rows = os.get_terminal_size(sys.stdout.fileno())
        text = f" {one_line(status)}"[: columns - 1].ljust(columns - 1)
        if rows < _LEAST_ROWS or (rows, text) == (self._rows, self._text):
            return
        if rows != self._rows:
            self.close()
            # Down and up again, which frees the last row if the cursor stood on it.
            _write(f"\x1bD\x1b[A{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}")
        self._rows, self._text = rows, text
        _write(f"{_SAVE}\x1b[{rows};1H{_REVERSE}{text}{_PLAIN}{_RESTORE}")

    def close(self) -> None:
        if self._rows:
            _write(f"{_SAVE}\x1b[r\x1b[{self._rows};1H{_ERASE}{_RESTORE}")
            self._rows = 0


def _write(codes: str) -> None:
    with suppress(OSError):
        sys.stdout.write(codes)
        sys.stdout.flush()
