"""The web server: NiceGUI behind the guard, on a loopback port."""

from __future__ import annotations

import os
import secrets
import socket
from contextlib import suppress

import uvicorn
from fastapi import FastAPI
from nicegui import ui

from stepgate_client.web.guard import PageGuard
from stepgate_client.web.page import open_page
from stepgate_client.web.session import SeenStops
from stepgate_common.errors import StepgateError

HOST = "127.0.0.1"
RECONNECT_SECONDS = 15.0
"""How long a page outlives its browser's silence."""
SHUTDOWN_SECONDS = 2
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M1 15v-4h4V7h4V3h6v12z" fill="#2f6fdb"/></svg>'
)


def serve(address: str, port: int) -> None:
    """Prints the page's address, and serves it until a signal comes."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise StepgateError(f"Cannot use port {port}: {reason}. Choose another --port.") from None
    port, token = listener.getsockname()[1], secrets.token_urlsafe(32)
    seen: SeenStops = {}

    @ui.page("/")
    async def page() -> None:
        await open_page(address, seen)

    app = FastAPI(openapi_url=None)
    ui.run_with(
        app,
        mount_path=f"/{token}",
        title="Stepgate",
        favicon=_ICON,
        dark=None,  # As the browser prefers.
        language="en-US",
        tailwind=False,
        binding_refresh_interval=None,
        reconnect_timeout=RECONNECT_SECONDS,
        gzip_middleware_factory=None,
        show_welcome_message=False,
    )
    config = uvicorn.Config(
        PageGuard(app, token),
        log_level="error",
        access_log=False,  # It would print the token.
        proxy_headers=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    print(f"Open http://{HOST}:{port}/{token}/", flush=True)
    print("Ctrl-C closes the view, and leaves the job as it is.", flush=True)
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
