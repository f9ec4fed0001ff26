"""`stepgate serve`: the debug server. No other module of the client imports the server."""

from __future__ import annotations

import gc
import os
import select
import signal
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from stepgate_client.cli import _port_file
from stepgate_client.cli import _serve_options as options
from stepgate_client.cli._access import TlsCert, TlsClientCa, TlsKey, TokenFile
from stepgate_client.cli._hang_after import HangAfter
from stepgate_client.cli._orders import Breaks, KeepSize, KeepWeights, SkipBadSteps, read_orders
from stepgate_client.cli._quantities import Folder, FolderSize
from stepgate_client.cli.attach import DEFAULT_ADDRESS
from stepgate_client.signals import PASSED_ON, TERMINATING, handling
from stepgate_client.terminals import has_terminal
from stepgate_common.transport.access import Credentials
from stepgate_common.transport.address import parse_address
from stepgate_common.transport.channels import use_credentials

LISTENING = "Stepgate is listening on "
_POLL_SECONDS = 0.1


def serve(
    listen: options.Listen = DEFAULT_ADDRESS,
    port_file: options.PortFile = None,
    no_hold: options.NoHold = False,
    insecure: options.Insecure = False,
    require_token: options.RequireToken = False,
    token_file: TokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_client_ca: TlsClientCa = None,
    log_file: options.LogFile = None,
    metrics: options.Metrics = None,
    hang_after: HangAfter = None,
    folder: Folder = None,
    dir_size: FolderSize = None,
    breaks: Breaks = None,
    skip_bad_steps: SkipBadSteps = 0,
    keep_weights: KeepWeights = None,
    keep_size: KeepSize = None,
    max_hold: options.MaxHold = None,
    on_finding: options.OnFinding = None,
    playback: options.Playback = None,
    embedded: options.Embedded = False,
    unattended: options.Unattended = False,
    every_op: options.EveryOp = False,
    ignored: options.Ignored = None,
) -> None:
    """Run the debug server. In a terminal, it shows the console too.

    A console needs a token. On loopback your own programs find it by themselves. Beyond loopback
    workers need one too, and it is generated if none is given.
    """
    address = parse_address(listen, listening=True)
    orders = read_orders(breaks, skip_bad_steps, keep_weights, keep_size)
    from stepgate_common.language.ignores import Ignore
    from stepgate_server.core.holds import Unattended
    from stepgate_server.logs import log_event, server_log
    from stepgate_server.operations.background import BackgroundSettings
    from stepgate_server.security.policy import AccessPolicy, private_socket
    from stepgate_server.server import DebugServer, ServerSettings
    from stepgate_server.services import standard

    needs_token = require_token or not (address.is_loopback or insecure)
    tls_files = tls_client_ca, tls_cert, tls_key
    policy = (
        AccessPolicy.private()
        if embedded
        else AccessPolicy.choose(token_file, tls_files, needs_token=needs_token, insecure=insecure)
    )
    token, prompt = policy.credentials.token, not embedded and has_terminal()
    by_default = Unattended.NOTHING if no_hold else Unattended.START_AND_FAULTS
    settings = ServerSettings(
        listen=address,
        insecure=insecure,
        hang_seconds=hang_after or ServerSettings.hang_seconds,
        unattended=Unattended.NAN if unattended else by_default,
        every_op=every_op,
        orders=orders,
        ignores=[Ignore.parse(text) for text in ignored or ()],
        background=BackgroundSettings(
            folder,
            dir_size,
            keeps_evidence=not unattended and playback is None,
            max_hold=max_hold or BackgroundSettings.max_hold,
            on_finding=on_finding,
            playback=playback,
        ),
        credentials=policy.credentials,
        audience=policy.audience,
        metrics=None if metrics is None else parse_address(metrics, listening=True),
    )
    signals: list[None] = []
    with (
        # A scheduler signals every process. A private server ends with its parent, and no sooner.
        handling(PASSED_ON, lambda: None)
        if embedded
        else handling([signal.SIGINT, *TERMINATING], lambda: signals.append(None)),
        server_log(log_file, to_stderr=not (embedded or prompt)),
        private_socket(prompt and policy.credentials.tls is not None) as side,
        DebugServer(replace(settings, private_socket=side)) as server,
        _port_file.port_file(port_file, server.address.port),
    ):
        if embedded:
            # The parent reads only the port, so anything more would fill the pipe.
            with suppress(OSError):
                os.dup2(2, 1)
        else:
            advice = policy.advice(server.address)
            advice += [standard.MISSING] * (not prompt and not standard.are_installed())
            print(f"{LISTENING}{server.address}", *advice, sep="\n", flush=True)
        gc.freeze()  # Or full collections walk every imported module, in mid-command.
        log_event("listening", address=server.address, token=bool(token), tls=policy.encryption)
        if prompt and not signals:
            use_credentials(server.address, Credentials(token), via=side)
            _run_prompt(str(server.address))
            return
        parent_pipe = [0] if embedded else []
        while not signals and not select.select(parent_pipe, [], [], _POLL_SECONDS)[0]:
            pass


def make_tokens(
    folder: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="Default: ~/.config/stepgate.")
    ] = None,
) -> None:
    """Write a console token and the workers' weaker one, for your eyes only.

    A console.token that is already in the folder is kept, and worker.token is made from it.
    """
    from stepgate_server.security.tokens import make_token_files

    print(make_token_files(folder))


def _run_prompt(address: str) -> None:
    from stepgate_client.console.interactive import interactive_console

    with interactive_console(address, owns_server=True) as console:
        console.output.say("Jobs appear here as they join. `help` lists the commands.", "dim")
        console.interact()
        released = " Its jobs train on." if console.news.state else ""
        console.output.say(f"Stopping the server.{released}")
