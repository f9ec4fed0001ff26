"""Admits only the person who holds the printed address, from the page itself."""

from __future__ import annotations

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

# Any port, since an SSH tunnel may change it. Any other name may have been pointed here by DNS.
_OWN_HOST = re.compile(r"(localhost\.?|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_WRONG_TOKEN = (
    "Open the whole address that `stepgate web` printed, with its token.\n"
    "The token changes each time it starts, so an earlier address no longer works.\n"
)
_HEADERS = {
    # Vue compiles its templates in the browser, hence the two "unsafe" sources.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class PageGuard:
    """ASGI middleware. Every path begins with the token: a cookie would go to other ports too."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        if refusal := self._refusal(request):
            if scope["type"] == "websocket":
                await WebSocket(scope, receive, send).send_denial_response(refusal)
            else:
                await refusal(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> PlainTextResponse | None:
        host = request.headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            return PlainTextResponse("Open this page at 127.0.0.1 or localhost.\n", 403)
        own_origin = f"http://{host}".lower()
        if request.headers.get("origin", own_origin).lower() != own_origin:
            return PlainTextResponse("Other sites may not use this page.\n", 403)
        given = request.scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self._token.encode()):
            return PlainTextResponse(_WRONG_TOKEN, 401)
        return None
