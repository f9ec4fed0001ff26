"""Options that take a size or a duration, and the recording options that use them."""

import re
from typing import Annotated

import typer

_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?)\s*"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_TIME = re.compile(
    _NUMBER + r"(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:(?:ou)?rs?)?|(d)(?:ays?)?)?\s*"
)


def duration(text: str) -> float:
    """Reads "90", "90s", "30 min" or "1h30m" as seconds."""
    rest, seconds = str(text).strip().lower(), 0.0
    while rest and (part := _TIME.match(rest)):
        seconds += float(part[1]) * _SECONDS["".join(filter(None, part.groups()[1:]))]
        rest = rest[part.end() :]
    if rest or not seconds:
        raise typer.BadParameter("give a time above 0, such as 90s, 30m or 2h.")
    return seconds


def size(text: str) -> int:
    """Reads "50MiB", "2 GB" or "1g" as bytes. Only a unit with a B and no i counts in thousands."""
    parts = re.fullmatch(_NUMBER + r"([kmgt]?)(i?)(b?)", str(text).strip().lower())
    if not parts or not float(parts[1]):
        raise typer.BadParameter("give a size above 0, such as 50MiB or 2GB.")
    base: int = 1000 if parts[4] and not parts[3] else 1024
    return min(2**50, max(1, int(float(parts[1]) * base ** " kmgt".index(parts[2] or " "))))


Folder = Annotated[
    str | None, typer.Option("--dir", metavar="DIR", help="Record here, for `stepgate open`.")
]
FolderSize = Annotated[
    int | None,
    typer.Option(metavar="SIZE", parser=size, help="The recording's budget. 1GiB by default."),
]
