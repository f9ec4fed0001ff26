"""The `--hang-after` option, which `serve`, `run` and `check` share."""

from typing import Annotated

import typer

MAX_SECONDS = 10**7


def _checked(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= MAX_SECONDS:
        raise typer.BadParameter(f"give seconds above 0, and at most {MAX_SECONDS:,}.")
    return seconds


HangAfter = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        callback=_checked,
        help="How long ranks may wait for one another before it is a hang. 60 by default.",
    ),
]
