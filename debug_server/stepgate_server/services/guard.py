"""The token check. It runs before a call's first message is parsed."""

import hmac
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import grpc

from stepgate_protos.access import TOKEN, TOKEN_FILE, TOKEN_HEADER, TOKEN_SCHEME, worker_token
from stepgate_server.logs import log_event

REFUSAL_LOG_SECONDS = 10.0
_FOR_WORKERS = ("stepgate.v1.WorkerService", "grpc.reflection.v1alpha.ServerReflection")
_HOW = f"Set {TOKEN} or {TOKEN_FILE} to the server's."
_REFUSALS = {
    "no_token": (grpc.StatusCode.UNAUTHENTICATED, f"It needs a token. {_HOW}"),
    "wrong_token": (grpc.StatusCode.UNAUTHENTICATED, f"The token is wrong. {_HOW}"),
    "worker_token": (
        grpc.StatusCode.PERMISSION_DENIED,
        "A worker's token cannot open a console. Use the one in console.token.",
    ),
}


class Guard(grpc.aio.ServerInterceptor):  # type: ignore[type-arg]
    """A service that is neither `open_to_all` nor for workers needs the console's token."""

    def __init__(self, token: str, open_to_all: Collection[str], refused: Counter[str]) -> None:
        self._console, self._worker = token.encode(), worker_token(token).encode()
        self._open_to_all = open_to_all
        self._refused = refused
        self._log_at = 0.0

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        service = handler_call_details.method.lstrip("/").partition("/")[0]
        reason = self._judge(service, dict(handler_call_details.invocation_metadata or ()))
        if reason is None:
            return await continuation(handler_call_details)

        async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            self._note(reason, context.peer())
            await context.abort(*_REFUSALS[reason])

        # On the wire every kind of call is a stream, so this one handler ends them all.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _judge(self, service: str, metadata: dict[str, str]) -> str | None:
        if service in self._open_to_all:
            return None
        if TOKEN_HEADER not in metadata:
            return "no_token"
        scheme, _, text = metadata[TOKEN_HEADER].partition(" ")
        shown = text.strip().encode(errors="replace") if scheme.title() == TOKEN_SCHEME else b""
        if hmac.compare_digest(shown, self._console):
            return None
        if hmac.compare_digest(shown, self._worker):
            return None if service in _FOR_WORKERS else "worker_token"
        return "wrong_token"

    def _note(self, reason: str, peer: str) -> None:
        """Refused workers redial for ever, so most refusals are only counted."""
        self._refused[reason] += 1
        if (now := time.monotonic()) >= self._log_at:
            self._log_at = now + REFUSAL_LOG_SECONDS
            log_event("refused", reason=reason, peer=peer, total=self._refused.total())
