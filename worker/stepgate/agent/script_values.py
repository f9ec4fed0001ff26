"""What a script hands over with `stepgate.set_rows` and `stepgate.log`, until a step takes it."""

import functools
from array import array
from collections import deque
from collections.abc import Callable
from typing import Any

from stepgate.agent.log import warn
from stepgate_common.history.rows import RowIds

MAX_ROWS = 2**20
MAX_ROW_NAME = 200
MAX_LOGGED_NAMES, MAX_LOGGED_NAME = 64, 100
MAX_WAITING = 4096

Later = Callable[[], Any]
"""Gives a value that is on a device. After the step's sync it does not wait."""


def as_rows(ids: Any) -> RowIds | None:
    """Return a copy of some whole numbers or some names; None for anything else."""
    try:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        ids = [ids] if isinstance(ids, int | str) else ids
        if not 0 < len(ids) <= MAX_ROWS:
            return None
        try:
            return array("q", ids if type(ids) is list else list(ids))
        except (TypeError, OverflowError):
            names = [_row_name(each) for each in ids]
            return names if all(names) else None
    except (TypeError, ValueError, RuntimeError):
        return None


def _row_name(row: Any) -> str:
    if isinstance(row, bytes):
        row = row.decode(errors="replace")
    elif hasattr(row, "__fspath__") or hasattr(row, "urn") or type(row) is int:  # A path or a UUID.
        row = str(row)
    return row[-MAX_ROW_NAME:].encode(errors="replace").decode() if isinstance(row, str) else ""


@functools.lru_cache(maxsize=MAX_LOGGED_NAMES)
def warn_once(words: str) -> None:
    warn(words)


class ScriptValues:
    def __init__(self) -> None:
        self.rows: RowIds | Later | None = None
        self.logged: deque[tuple[int | None, str, float | Later]] = deque(maxlen=MAX_WAITING)
        """Each with its step, or None if it came before there was an agent."""
        self._names: set[str] = set()

    def take_rows(self) -> RowIds | Later | None:
        rows, self.rows = self.rows, None
        return rows

    def log(self, step: int | None, name: str, value: float | Later) -> None:
        if name not in self._names:
            if (
                len(self._names) >= MAX_LOGGED_NAMES
                or not name.isprintable()
                or not 0 < len(name) <= MAX_LOGGED_NAME
            ):
                warn_once(
                    f"stepgate.log keeps {MAX_LOGGED_NAMES} names of up to {MAX_LOGGED_NAME} "
                    "printable characters. Others are left out."
                )
                return
            self._names.add(name)
        self.logged.append((step, name, value))


told = ScriptValues()
