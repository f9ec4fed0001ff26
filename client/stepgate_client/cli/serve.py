"""`stepgate serve`: the debug server. No other module of the client imports the server."""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress
from typing import Annotated

import typer

from stepgate_client._embedded import LISTENING
from stepgate_client._signals import TERMINATING, handling
from stepgate_client.cli._hang_after import HangAfter
from stepgate_client.cli._terminal import has_terminal
from stepgate_client.cli.attach import DEFAULT_ADDRESS
from stepgate_protos.address import parse_address

_POLL_SECONDS = 0.1


def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    no_hold: Annotated[
        bool, typer.Option("--no-hold", help="Let new jobs train instead of holding them.")
    ] = False,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow listening beyond loopback, open to anyone.")
    ] = False,
    hang_after: HangAfter = None,
    embedded: Annotated[bool, typer.Option("--embedded", hidden=True)] = False,
    unattended: Annotated[bool, typer.Option("--unattended", hidden=True)] = False,
) -> None:
    """Run the debug server. In a terminal, it shows the console too."""
    address = parse_address(listen, listening=True)
    from stepgate_server.server import DebugServer, Settings

    settings = Settings(
        listen=address,
        hold=not no_hold,
        insecure=insecure,
        hang_seconds=hang_after or Settings.hang_seconds,
        unattended=unattended,
    )
    signals: list[None] = []
    with (
        handling([signal.SIGINT, *TERMINATING], lambda: signals.append(None)),
        DebugServer(settings) as server,
    ):
        print(f"{LISTENING}{server.address}", flush=True)
        if embedded:
            # The parent reads that one line, so anything more would fill the pipe.
            with suppress(OSError):
                os.dup2(2, 1)
        elif has_terminal() and not signals:
            _run_prompt(str(server.address))
            return
        lifeline = [0] if embedded else []
        while not signals and not select.select(lifeline, [], [], _POLL_SECONDS)[0]:
            pass


def _run_prompt(address: str) -> None:
    from stepgate_client.console.interactive import interactive_console

    with interactive_console(address, owns_server=True) as console:
        console.output.say("Jobs appear here as they join. `help` lists the commands.", "dim")
        console.interact()
        released = " Its jobs train on." if console.news.state else ""
        console.output.say(f"Stopping the server.{released}")
