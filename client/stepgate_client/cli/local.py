"""`stepgate local`: the console in a training script's own terminal. Only the agent runs it."""

from __future__ import annotations

import os
import select
import signal
import socket
import threading
from contextlib import closing, suppress
from typing import Annotated

import typer

from stepgate_client.api.connection import Connection
from stepgate_client.api.embedded import embedded_server
from stepgate_client.signals import handling
from stepgate_client.terminals import has_terminal
from stepgate_common.errors import StepgateError

_POLL_SECONDS = 0.02


def local(link: Annotated[int, typer.Argument(help="A socket to the script.")]) -> None:
    """Start a server, send its address over the link, and leave when the link closes."""
    with socket.socket(fileno=link) as script, embedded_server() as address:
        if has_terminal():
            _run_prompt(address, script)
        else:
            _run_batch(address, script)


def _run_prompt(address: str, script: socket.socket) -> None:
    from stepgate_client.console.interactive import interactive_console

    with interactive_console(address) as console:

        def close_with_script() -> None:
            with suppress(OSError):
                script.recv(1)
            console.close()

        script.sendall(f"{address}\n".encode())
        threading.Thread(target=close_with_script, daemon=True).start()
        console.execute("wait")
        if not console.closed:
            console.output.say("`help` lists the commands. `exit` lets the script train on.", "dim")
        console.interact()
        if not console.closed:
            with handling([signal.SIGINT], lambda: None):
                _detach(address)
            console.output.say("Detached. The script trains on.")


def _run_batch(address: str, script: socket.socket) -> None:
    from stepgate_client.console.batch import attach_quietly, input_lines, run_commands
    from stepgate_client.console.output import ConsoleOutput

    output = ConsoleOutput()
    with attach_quietly(address) as connection:
        script.sendall(f"{address}\n".encode())
        joining = connection.start("wait")
        # A script may end without ever making a run.
        while not joining.done():
            if select.select([script], [], [], _POLL_SECONDS)[0]:
                return
        output.result(connection.finish("wait", joining))
        if os.isatty(0):
            output.say("Output is redirected, so there is no prompt. Type commands, or `exit`.")
        try:
            run_commands(connection, input_lines(script.fileno()), output, echo=True)
        finally:
            _detach(address)


def _detach(address: str) -> None:
    # The job may have ended. If this fails otherwise, the server's exit releases the job.
    with suppress(StepgateError), closing(Connection(address)) as connection:
        for job in connection.jobs.all():
            connection.jobs.detach(job.name)
