"""The `--hang-after` option, which `serve`, `run` and `check` share."""

from typing import Annotated

import typer

from stepgate_client.cli._quantities import duration

HangAfter = Annotated[
    float | None,
    typer.Option(
        metavar="DURATION",
        parser=duration,
        help="How long ranks may wait for one another before it is a hang. 60s by default.",
    ),
]
