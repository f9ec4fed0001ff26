from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from stepgate_common.errors import AddressError
from stepgate_common.transport.address import Address, parse_address
from stepgate_common.transport.channels import MAX_MESSAGE_BYTES, open_channel, server_options


@pytest.mark.parametrize(
    ("text", "meant", "loopback"),
    [
        (" GRPC://Node-1:70/\r\n", "node-1:70", False),
        ("[::1]:70", "[::1]:70", True),
        ("::1", "[::1]:6064", True),
        ("localhost", "localhost:6064", True),
        ("localhost.example", "localhost.example:6064", False),
        ("0.0.0.0:70", "0.0.0.0:70", False),
        (":70", "127.0.0.1:70", True),
        (70, "127.0.0.1:70", True),
    ],
)
def test_spellings(text, meant, loopback):
    address = parse_address(text)
    assert (str(address), address.is_loopback) == (meant, loopback)


@pytest.mark.parametrize(
    "text", ["", "a:", "a:b", "a:0", "a:65536", "http://a:1", "a b", "[::1", "1.2.3", "a:1:2", None]
)
def test_a_malformed_address_shows_the_forms(text):
    with pytest.raises(AddressError, match="HOST:PORT"):
        parse_address(text)


def test_any_free_port_is_for_listening():
    assert parse_address(":0", listening=True).port == 0


def test_channel_and_server_agree(monkeypatch):
    server = grpc.server(ThreadPoolExecutor(1), options=server_options())
    double = grpc.unary_unary_rpc_method_handler(lambda data, _: data[:8] * 2)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("T", {"Double": double})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    # The server is no proxy, so a channel that obeyed this would fail.
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("no_grpc_proxy", "")
    try:
        with open_channel(Address("127.0.0.1", port)) as channel:
            call = channel.unary_unary("/T/Double")
            assert len(call(bytes(MAX_MESSAGE_BYTES), timeout=30)) == 16
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                call(bytes(MAX_MESSAGE_BYTES + 1), timeout=30)
        second = grpc.server(ThreadPoolExecutor(1), options=server_options())
        with pytest.raises(RuntimeError):
            second.add_insecure_port(f"127.0.0.1:{port}")
    finally:
        server.stop(None).wait(30)
