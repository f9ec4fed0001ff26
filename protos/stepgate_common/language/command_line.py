"""The words of a command line, as the server and every console read them.

This is not a shell: a backslash is an ordinary character, because patterns are full of them, and
brackets and backticks keep their contents together, because slices hold blanks.
"""

from collections.abc import Iterator
from typing import NamedTuple

from stepgate_common.errors import StepgateError

MAX_LINE = 8192


class Character(NamedTuple):
    text: str
    """Empty for a quote mark that is no part of its word."""
    bare: bool
    """False inside quotes or brackets, where it separates nothing."""


def characters(line: str) -> Iterator[Character]:
    """Yield one for each of the line's. Raises StepgateError at the end if a quote is open."""
    quote, depth = "", 0
    for char in line:
        if char == quote or (not quote and char in "'\"`"):
            quote = "" if quote else char
            yield Character(char * (char == "`"), False)
            continue
        if not quote and char in "[]":
            depth = max(0, depth + (1 if char == "[" else -1))
        yield Character(char, not quote and not depth)
    if quote:
        raise StepgateError(f"A {quote} is never closed. Close it, or remove it.")


def split(line: str) -> list[str]:
    if len(line) > MAX_LINE:
        raise StepgateError(f"A command may have {MAX_LINE:,} characters. Shorten it.")
    words: list[list[str]] = [[]]
    for char in characters(line.lstrip("\ufeff")):
        if char.bare and char.text.isspace():
            words.append([])
        else:
            words[-1].append(char.text)
    return ["".join(word) for word in words if word]
