"""The options that only `stepgate serve` takes."""

import math
from typing import Annotated

import typer

from stepgate_client.cli._quantities import duration


def _duration_or_off(text: str) -> float:
    return math.inf if str(text).strip().lower() == "off" else duration(text)


Listen = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes a free one.")
]
PortFile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="Keep the port's number in this file while the server is up."
    ),
]
NoHold = Annotated[
    bool, typer.Option("--no-hold", help="Let new jobs train instead of holding them.")
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Generate no token, and admit stock TensorFlow anywhere.")
]
RequireToken = Annotated[
    bool, typer.Option("--require-token", help="Require a token of workers on loopback too.")
]
LogFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Append the log here, and not to stderr.")
]
Metrics = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")
]
MaxHold = Annotated[
    float | None,
    typer.Option(
        metavar="DURATION",
        parser=_duration_or_off,
        help="Save the evidence and let a job go on after this long held with no console: "
        "30m by default, or `off`.",
    ),
]
OnFinding = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Run this with each finding, as JSON on its input."),
]

# How `run`, `check`, `open` and the others start a server of their own. These are not public.
Playback = Annotated[str | None, typer.Option(hidden=True)]
Ignored = Annotated[list[str] | None, typer.Option("--ignore", hidden=True)]
Embedded = Annotated[bool, typer.Option("--embedded", hidden=True)]
EveryOp = Annotated[
    bool,
    typer.Option(
        "--every-op", help="PyTorch: look at each op as it runs, with no replay. It is slow."
    ),
]
Unattended = Annotated[bool, typer.Option("--unattended", hidden=True)]
