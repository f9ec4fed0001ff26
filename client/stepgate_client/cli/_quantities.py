"""Options that take a size or a duration, and the recording options that use them."""

import re
from typing import Annotated

import typer
from pytimeparse.timeparse import timeparse

_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?)\s*"
MAX_DAYS = 365


def duration(text: str) -> float:
    """Reads "90", "90s", "30 min" or "1h30m" as seconds."""
    text = str(text).strip()
    try:
        seconds = float(text)
    except ValueError:
        # To some people "1:30" is 90 seconds, and to others 90 minutes.
        seconds = 0 if ":" in text else timeparse(text) or 0
    if not 0 < seconds <= MAX_DAYS * 86_400:
        raise typer.BadParameter(
            f"give a time above 0 and up to {MAX_DAYS} days, such as 90s, 2m or 1h30m."
        )
    return float(seconds)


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
