"""The options that only `stepgate serve` takes."""

from typing import Annotated

import typer

from stepgate_client.cli._quantities import duration

Listen = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes a free one.")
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
        parser=duration,
        help="Let a job go on after this long held with no console, such as 90s, 30m or 2h.",
    ),
]
OnFinding = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Run this with each finding, as JSON on its input."),
]

# How `run`, `check`, `open` and the others start a server of their own. These are not public.
Playback = Annotated[str | None, typer.Option(hidden=True)]
Embedded = Annotated[bool, typer.Option("--embedded", hidden=True)]
EveryOp = Annotated[
    bool,
    typer.Option(
        "--every-op", help="PyTorch: look at each op as it runs, with no replay. It is slow."
    ),
]
Unattended = Annotated[bool, typer.Option("--unattended", hidden=True)]
