"""`stepgate web`: the browser view."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Annotated

import typer

from stepgate_client.api.embedded import recording_server
from stepgate_client.cli._access import TlsCa, TlsCert, TlsKey, TokenFile, dial_with
from stepgate_client.cli.attach import DEFAULT_ADDRESS
from stepgate_common.errors import StepgateError
from stepgate_common.transport.address import MAX_PORT


def web(
    target: Annotated[
        str, typer.Argument(metavar="[HOST:PORT|DIR]", help="A server, or a recording's folder.")
    ] = DEFAULT_ADDRESS,
    port: Annotated[
        int,
        typer.Option(min=0, max=MAX_PORT, metavar="N", help="The page's port; 0 for a free one."),
    ] = 0,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Show a job or a recording in a browser. Only this machine can open the page."""
    if find_spec("nicegui") is None:
        raise StepgateError(
            "The browser view needs NiceGUI. In a clone of Stepgate: pip install '.[web]'"
        )
    from stepgate_client.api.connection import Connection

    server: AbstractContextManager[str] = nullcontext(target)
    if os.path.exists(target) or ("/" in target and ":" not in target):
        server = recording_server(target)
    else:
        dial_with(target, token_file, tls_ca, tls_cert, tls_key)
    with server as address:
        Connection(address).close()  # A wrong address is reported here, and not in the browser.
        from stepgate_client.web.serving import serve

        serve(address, port)
