"""The little that a console must know of a command line. The server parses the rest."""

from __future__ import annotations

import re

from stepgate_common.errors import StepgateError
from stepgate_common.language.command_line import characters, split

_EXIT_WORDS = frozenset({"exit", "quit", "q"})
# In these commands, and after the word `if`, a ">" may be a comparison.
_COMPARING_COMMANDS = frozenset(
    {"b", "break", "ev", "eval", "list_profile", "lp", "p", "print", "py", "set"}
)
_CLEARLY_A_FILE = re.compile(r"(\.{0,2}|~)/.+|.+\.(txt|log|json)", re.IGNORECASE)
_A_QUANTITY = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?(us|ms|s)?", re.IGNORECASE)


def is_blank(line: str) -> bool:
    """Whether a line is empty or a comment."""
    return line.lstrip()[:1] in ("", "#")


def is_exit(line: str) -> bool:
    return line.strip().lower() in _EXIT_WORDS


def split_redirect(line: str) -> tuple[str, str | None]:
    """Splits `COMMAND > FILE` in two. The file is None if the line ends in no redirect."""
    try:
        bare = "".join(char.text if char.bare else "_" for char in characters(line))
        before, sign, after = bare.rpartition(">")
        words, files = before.lower().split(), split(line[len(before) + 1 :])
    except StepgateError:  # The server says what is wrong with it.
        return line, None
    in_call = before.count("(") > before.count(")")
    if not (sign and words) or len(files) != 1 or before.endswith(">") or in_call:
        return line, None
    file, compares = files[0], words[0] in _COMPARING_COMMANDS or "if" in words
    is_operand = not file or after.lstrip().startswith("=") or "`" in file
    if is_operand or _A_QUANTITY.fullmatch(file):
        return line, None
    if compares and not _CLEARLY_A_FILE.fullmatch(file):
        return line, None
    return line[: len(before)].rstrip(), file


def names_path(line: str, path: str) -> bool:
    """Whether the user typed `path` as an argument, alone or joined to its flag."""
    joined = re.compile(rf"(--?\w[\w-]*=|-\w)?{re.escape(path)}")
    return bool(path) and any(joined.fullmatch(word) for word in split(line)[1:])
