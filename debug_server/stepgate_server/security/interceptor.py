"""The token check. It runs before a call's first message is parsed."""

import hmac
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import grpc

from stepgate_common.transport.access import (
    TOKEN,
    TOKEN_FILE,
    TOKEN_HEADER,
    TOKEN_SCHEME,
    worker_token,
)
from stepgate_server.logs import log_event

REFUSAL_LOG_SECONDS = 10.0
FOR_WORKERS = ("stepgate.v1.WorkerService", "grpc.reflection.v1alpha.ServerReflection")
_REFUSALS = {
    "no_token": (grpc.StatusCode.UNAUTHENTICATED, "It needs a token. {how}"),
    "wrong_token": (grpc.StatusCode.UNAUTHENTICATED, "The token is wrong. {how}"),
    "worker_token": (
        grpc.StatusCode.PERMISSION_DENIED,
        "A worker's token cannot open a console. Use the one in console.token.",
    ),
}
Metadata = Iterable[tuple[str, Any]] | None


class TokenInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[type-arg]
    """A service that is neither `open_to_all` nor for workers needs the console's token."""

    def __init__(self, token: str, open_to_all: Collection[str], refused: Counter[str]) -> None:
        self.token_file: Path | None = None
        """Where the server keeps a token of its own making, for those who are refused."""
        self._console, self._worker = token.encode(), worker_token(token).encode()
        self._open_to_all = open_to_all
        self._refused = refused
        self._log_at = 0.0

    def knows(self, metadata: Metadata) -> bool:
        """Whether a call shows either of the tokens."""
        return self._lack(metadata) in (None, "worker_token")

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        service = handler_call_details.method.lstrip("/").partition("/")[0]
        reason = self._judge(service, handler_call_details.invocation_metadata)
        if reason is None:
            return await continuation(handler_call_details)

        async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            self._note(reason, context.peer())
            code, words = _REFUSALS[reason]
            await context.abort(code, words.format(how=self._how()))

        # On the wire every kind of call is a stream, so this one handler ends them all.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _judge(self, service: str, metadata: Metadata) -> str | None:
        if service in self._open_to_all:
            return None
        lack = self._lack(metadata)
        return None if lack == "worker_token" and service in FOR_WORKERS else lack

    def _lack(self, metadata: Metadata) -> str | None:
        """Say why a call is not a console's, or return None if it is."""
        if (header := dict(metadata or ()).get(TOKEN_HEADER)) is None:
            return "no_token"
        scheme, _, text = header.partition(" ")
        shown = text.strip().encode(errors="replace") if scheme.title() == TOKEN_SCHEME else b""
        if hmac.compare_digest(shown, self._console):
            return None
        return "worker_token" if hmac.compare_digest(shown, self._worker) else "wrong_token"

    def _how(self) -> str:
        if self.token_file is None:
            return f"Set {TOKEN} or {TOKEN_FILE} to the server's."
        return (
            f"The server's own user can read it in {self.token_file} on the server's machine, "
            f"and it is new at each start. Set {TOKEN} to it, or give a copy with --token-file."
        )

    def _note(self, reason: str, peer: str) -> None:
        """Refused workers redial for ever, so most refusals are only counted."""
        self._refused[reason] += 1
        if (now := time.monotonic()) >= self._log_at:
            self._log_at = now + REFUSAL_LOG_SECONDS
            log_event("refused", reason=reason, peer=peer, total=self._refused.total())
