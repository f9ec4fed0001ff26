"""The words of a command line, as the server and every console read them.

This is not a shell: a backslash is an ordinary character, because patterns are full of them, and
brackets and backticks keep their contents together, because slices hold blanks.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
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


class Typed(str):
    """A word that also knows how it was `typed`, quote marks and all."""

    typed: str


def split(line: str, *, keep_empty: bool = False) -> list[Typed]:
    """With `keep_empty`, a pair of quote marks with nothing between them is a word."""
    if len(line) > MAX_LINE:
        raise StepgateError(f"A command may have {MAX_LINE:,} characters. Shorten it.")
    line = line.lstrip("\ufeff")
    pairs = zip(list(characters(line)), line, strict=True)
    words = []
    for is_gap, group in groupby(pairs, lambda pair: pair[0].bare and pair[1].isspace()):
        read, typed = zip(*group, strict=True)
        word = Typed("".join(char.text for char in read))
        word.typed = "".join(typed)
        words += [word] * (not is_gap and bool(word or keep_empty))
    return words


def as_typed(words: Iterable[str]) -> str:
    return " ".join(word.typed if isinstance(word, Typed) else word for word in words)
