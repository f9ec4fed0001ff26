"""`stepgate attach`: the remote console."""

from __future__ import annotations

from typing import Annotated

import typer

from stepgate_client.cli._access import TlsCa, TlsCert, TlsKey, TokenFile, dial_with
from stepgate_client.terminals import has_terminal
from stepgate_common.transport.address import DEFAULT_PORT

DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"

Commands = Annotated[
    list[str] | None,
    typer.Option(
        "--command", "-c", metavar="COMMAND", help="Run this command, then exit. May be repeated."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object per command.")]


def attach(
    address: Annotated[
        str, typer.Argument(metavar="[HOST:PORT]", help="The server's address.")
    ] = DEFAULT_ADDRESS,
    commands: Commands = None,
    as_json: AsJson = False,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Open a console on a running server.

    Commands come from -c, from piped input, or from a prompt. With the first two, the exit status
    is 1 if any command failed.
    """
    dial_with(address, token_file, tls_ca, tls_cert, tls_key)
    if commands or as_json or not has_terminal():
        run_batch(address, commands, as_json)
    else:
        _run_prompt(address)


def run_batch(address: str, commands: list[str] | None, as_json: bool) -> None:
    from stepgate_client.console.batch import attach_quietly, input_lines, run_commands
    from stepgate_client.console.output import ConsoleOutput

    with attach_quietly(address) as connection:
        if not run_commands(connection, commands or input_lines(), ConsoleOutput(as_json=as_json)):
            raise typer.Exit(1)


def _run_prompt(address: str) -> None:
    from stepgate_client.console.interactive import interactive_console

    with interactive_console(address) as console:
        console.output.say(f"Attached to {address}. `help` lists the commands.", "dim")
        console.show_position()
        console.interact()
        if console.news.state == "held":
            console.output.say(
                f"The job stays held. To release it: stepgate attach {address} -c detach"
            )
        elif console.news.state == "running":
            console.output.say("The job runs on, and its breakpoints stay set.")
