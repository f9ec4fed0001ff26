"""The gRPC settings on which the server and those who dial it must agree."""

import grpc

from stepgate_protos.address import Address

MAX_MESSAGE_BYTES = 64 << 20
"""The largest message that the server accepts: stock TensorFlow sends its tracebacks in one."""
MAX_RESULT_BYTES = 64 << 20
"""The largest message that the server may send."""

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


def open_channel(address: Address) -> grpc.Channel:
    """Return a channel that dials on first use, and redials for as long as it is open."""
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
    return grpc.insecure_channel("dns:///" + str(address).replace("%", "%25"), options)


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
