"""What a tab has chosen, kept in its address so that a reload finds it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from urllib.parse import urlencode

MAX_VALUE = 1000
"""A longer name is not kept: the address must stay short enough to be requested."""


class Bookmark:
    """`query` is the address's as the page opens, and `write` puts another in its place."""

    def __init__(self, query: Mapping[str, str], write: Callable[[str], object]) -> None:
        self._opened_with, self._write = dict(query), write
        self._query = dict(query)

    def recall(self, key: str) -> str:
        """What was chosen before the page was loaded; empty if nothing was."""
        return self._opened_with.get(key, "")

    def note(self, **choices: object) -> None:
        """None, or an empty string, forgets a choice."""
        texts = {key: "" if value is None else str(value) for key, value in choices.items()}
        query = {k: text for k, text in (self._query | texts).items() if 0 < len(text) <= MAX_VALUE}
        if query != self._query:
            self._query = query
            self._write(urlencode(query))
