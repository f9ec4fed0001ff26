"""The little that a console must know of a command line. The server parses the rest."""

from __future__ import annotations

import re
import shlex
from contextlib import suppress

MAX_LINE_LENGTH = 8192

_EXIT_WORDS = frozenset({"exit", "quit", "q"})
# In these commands, and after the word `if`, a ">" may be a comparison.
_COMPARING_COMMANDS = frozenset({"b", "break", "ev", "eval", "list_profile", "lp", "set"})
_CLEARLY_A_FILE = re.compile(r"(\.{0,2}|~)/.+|.+\.(txt|log|json)", re.IGNORECASE)
_A_QUANTITY = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?(us|ms|s)?", re.IGNORECASE)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`""")
_FILE_WORD = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'"`=][^\s'"`]*)""")


def is_blank(line: str) -> bool:
    """Whether a line is empty or a comment."""
    return line.lstrip()[:1] in ("", "#")


def is_exit(line: str) -> bool:
    return line.strip().lower() in _EXIT_WORDS


def split_redirect(line: str) -> tuple[str, str | None]:
    """Splits `COMMAND > FILE` in two. The file is None if the line ends in no redirect."""
    unquoted = _QUOTED.sub(lambda match: "_" * len(match[0]), line)
    at = unquoted.rfind(">")
    before = unquoted[: max(at, 0)]
    words = before.lower().split()
    word = _FILE_WORD.fullmatch(line[at + 1 :].strip())
    if not words or not word or before.endswith(">") or _is_open(before):
        return line, None
    file = word[1] or word[2] or word[3]
    compares = words[0] in _COMPARING_COMMANDS or "if" in words
    if _A_QUANTITY.fullmatch(file) or (compares and not _CLEARLY_A_FILE.fullmatch(file)):
        return line, None
    return line[:at].rstrip(), file


def _is_open(text: str) -> bool:
    """Whether text from which quoted parts are gone ends inside a quote or a bracket."""
    depth = sum(map(text.count, "([")) - sum(map(text.count, ")]"))
    return depth > 0 or any(quote in text for quote in "'\"`")


def names_path(line: str, path: str) -> bool:
    """Whether the user typed `path` as an argument, alone or joined to its flag."""
    words = line.split()[1:] + [match[0][1:-1] for match in _QUOTED.finditer(line)]
    with suppress(ValueError):
        words += shlex.split(line)[1:]
    joined = re.compile(rf"(--?\w[\w-]*=|-\w)?{re.escape(path)}")
    return bool(path) and any(joined.fullmatch(word) for word in words)
