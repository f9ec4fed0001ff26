"""The gRPC settings on which the server and those who dial it must agree."""

import os
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import grpc

from stepgate_common.transport import access
from stepgate_common.transport.access import Credentials
from stepgate_common.transport.address import Address
from stepgate_common.transport.private_servers import find_offer

MAX_MESSAGE_BYTES = 64 << 20
"""The largest message that the server accepts: stock TensorFlow sends its tracebacks in one."""
MAX_RESULT_BYTES = 64 << 20
"""The largest message that the server may send."""

UNSUPPORTED = ("stepgate-unsupported", "1")
"""Trailing metadata of a failed call: the framework, or a recording, cannot do that."""

_PING_INTERVAL_MS = 10_000
_PING_TIMEOUT_MS = 20_000
_MAX_BACKOFF_MS = 2_000

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", _PING_INTERVAL_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    # Recent gRPC releases time a keepalive ping by this one, which is a minute by default.
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    # A console can wait for hours on a stream that carries no data.
    ("grpc.http2.max_pings_without_data", 0),
]


_chosen: dict[Address, tuple[Credentials, str | None]] = {}


def use_credentials(address: Address, credentials: Credentials, via: str | None = None) -> None:
    """Have this process dial `address` with these, and through the gRPC target `via` if given."""
    _chosen[address] = credentials, via


def has_token(address: Address) -> bool:
    """Whether a call to that server would show one."""
    return find_offer(address) is not None or credentials_for(address).token is not None


def credentials_for(address: Address) -> Credentials:
    """Return those chosen for `address`, or else the environment's.

    A token that this user's own server offers is left out, since it lasts only as that server does.
    """
    if address in _chosen:
        return _chosen[address][0]
    if offer := find_offer(address):
        return Credentials(tls=None if offer.private else access.find_tls())
    return Credentials(access.find_token(), access.find_tls())


@cache
def start_grpc_quietly() -> None:
    """Keep gRPC's notices, such as one at each fork and each failed handshake, off stderr.

    gRPC reads its level once, as it starts, so the job's environment is then put back. Turning its
    fork handlers off would be as quiet, but would hang a child that uses gRPC itself.
    """
    if "GRPC_VERBOSITY" not in os.environ:
        os.environ["GRPC_VERBOSITY"] = "ERROR"
        try:
            grpc.insecure_channel("unix:unused").close()  # It never dials.
        finally:
            os.environ.pop("GRPC_VERBOSITY", None)


def open_channel(address: Address, *, as_worker: bool = False) -> grpc.Channel:
    """Return a channel that dials on first use, and redials for as long as it is open.

    A worker that was given a console's token sends only the weaker one made from it.
    """
    start_grpc_quietly()
    options = [
        *_KEEPALIVE,
        # A cluster's web proxy cannot reach a server inside the cluster.
        ("grpc.enable_http_proxy", 0),
        # With the shared pool, a new channel would inherit an older one's backoff.
        ("grpc.use_local_subchannel_pool", 1),
        # min_reconnect_backoff_ms stays unset: despite its name it is the time allowed to connect.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", _MAX_BACKOFF_MS),
        # A server that restarts on another machine keeps its name, but not its IP address.
        ("grpc.dns_min_time_between_resolutions_ms", _MAX_BACKOFF_MS),
        ("grpc.max_receive_message_length", MAX_RESULT_BYTES),
    ]
    # Without the scheme, a host called "unix" or "dns" would be read as one.
    target = "dns:///" + str(address).replace("%", "%25")
    credentials, via = _chosen.get(address) or (credentials_for(address), None)
    if (tls := credentials.tls) is None:
        channel = grpc.insecure_channel(via or target, options)
    else:
        proof = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
        channel = grpc.secure_channel(via or target, proof, options)
    is_chosen = address in _chosen and credentials.token is not None

    def present_token() -> str | None:
        # Each call looks again: the port may have passed to a new server, or to a stranger.
        offer = None if is_chosen else find_offer(address)
        token = offer.token if offer else credentials.token
        return access.worker_token(token) if token and as_worker else token

    return grpc.intercept_channel(channel, _ShowToken(present_token))


class _ShowToken(
    grpc.UnaryUnaryClientInterceptor,  # type: ignore[type-arg]
    grpc.UnaryStreamClientInterceptor,  # type: ignore[type-arg]
    grpc.StreamUnaryClientInterceptor,  # type: ignore[type-arg]
    grpc.StreamStreamClientInterceptor,  # type: ignore[type-arg]
):
    """gRPC's own call credentials work only under TLS, and a token is of use without it too."""

    def __init__(self, present_token: Callable[[], str | None]) -> None:
        self._present_token = present_token

    def _intercept(self, proceed: Any, details: Any, request: Any) -> Any:
        if (token := self._present_token()) is None:
            return proceed(details, request)
        header = access.TOKEN_HEADER, f"{access.TOKEN_SCHEME} {token}"
        metadata = [*(details.metadata or ()), header]
        return proceed(SimpleNamespace(**details._asdict() | {"metadata": metadata}), request)

    intercept_unary_unary = intercept_unary_stream = _intercept  # type: ignore[assignment]
    intercept_stream_unary = intercept_stream_stream = _intercept  # type: ignore[assignment]


def server_options() -> list[tuple[str, int]]:
    """Return the options for a server that `open_channel` will dial."""
    return [
        *_KEEPALIVE,
        # By default a second server would share the port, in silence.
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", _PING_INTERVAL_MS // 2),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_send_message_length", MAX_RESULT_BYTES),
    ]
