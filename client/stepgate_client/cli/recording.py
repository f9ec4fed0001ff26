"""`stepgate open`: the console on a recording."""

from __future__ import annotations

from typing import Annotated

import typer

from stepgate_client.api.embedded import recording_server
from stepgate_client.cli.attach import AsJson, Commands, run_batch
from stepgate_client.terminals import has_terminal


def open_recording(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The recording's folder.")],
    commands: Commands = None,
    as_json: AsJson = False,
) -> None:
    """Open a console on a recording. It starts at the first finding."""
    with recording_server(folder) as address:
        if commands or as_json or not has_terminal():
            run_batch(address, commands, as_json)
            return
        from stepgate_client.console.interactive import interactive_console

        with interactive_console(address) as console:
            console.output.say("`stops` lists what was recorded, and `goto` goes there.", "dim")
            console.show_position()
            console.interact()
