"""The `stepgate` program. A subcommand is one module, which imports what it needs when it runs."""

from __future__ import annotations

import io
import signal
import sys
from typing import Annotated

import typer

from stepgate_client.cli import (
    attach,
    check,
    comparing,
    demo,
    export,
    local,
    recording,
    replay,
    run,
    serve,
    stacks,
    web,
)
from stepgate_client.cli._report import ReportingCommand
from stepgate_client.signals import TERMINATING, handling
from stepgate_common.errors import StepgateError

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command(context_settings=run.TAKES_A_COMMAND)(run.run)
app.command(cls=ReportingCommand, context_settings=run.TAKES_A_COMMAND)(check.check)
app.command(context_settings=run.TAKES_A_COMMAND)(comparing.trace)
app.command(cls=ReportingCommand)(comparing.compare)
app.command(cls=ReportingCommand)(stacks.stacks)
app.command()(serve.serve)
app.command()(attach.attach)
app.command("token")(serve.make_tokens)
app.command("open")(recording.open_recording)
app.command()(export.export)
app.command()(web.web)
app.command()(replay.replay)
app.command(hidden=True)(local.local)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"stepgate {version('stepgate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Stepgate is gdb for training jobs. Start with `stepgate demo`."""


def main() -> None:
    """Runs the program. This is the one place where an error becomes a message and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        # Exiting by an exception lets each subcommand end what it started.
        with handling(TERMINATING, lambda: sys.exit(128 + signal.SIGTERM)):
            app(prog_name="stepgate")
    except StepgateError as error:
        from stepgate_client.console.output import ConsoleOutput

        ConsoleOutput().error(f"stepgate: {error}")
        sys.exit(1)
