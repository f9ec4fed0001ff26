"""Tokens: where they come from, and what each one opens."""

import json
import stat
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from stepgate_client import Client, ServerError
from stepgate_client.api.embedded import embedded_server
from stepgate_common.errors import StepgateError
from stepgate_common.transport.access import (
    AccessError,
    Credentials,
    find_token,
    new_token,
    worker_token,
)
from stepgate_common.transport.address import Address, parse_address
from stepgate_common.transport.private_servers import find_offer
from stepgate_protos.v1 import console_pb2, worker_pb2
from stepgate_server.security.policy import AccessPolicy
from stepgate_server.security.tokens import make_token_files
from stepgate_server.server import DebugServer, ServerSettings
from tests.support.processes import DEADLINE, ROOT, Console, eventually
from tests.support.toy import ToyJob

TOKEN = new_token()
LINEAR = ROOT / "examples" / "linear.py"
CONSOLE_METHODS = [
    f"/stepgate.v1.ConsoleService/{method.name}"
    for method in console_pb2.DESCRIPTOR.services_by_name["ConsoleService"].methods
]
WORKER_METHODS = [
    f"/stepgate.v1.WorkerService/{method.name}"
    for method in worker_pb2.DESCRIPTOR.services_by_name["WorkerService"].methods
]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
STOCK = "/tensorflow.EventListener/SendSourceFiles"


def guarded(token=TOKEN, **settings):
    return DebugServer(
        ServerSettings(Address("127.0.0.1", 0), credentials=Credentials(token), **settings)
    )


def status_of(address, method, header=None):
    """Call a method with one empty message, as any gRPC client could."""
    metadata = [("authorization", header)] if header else []
    with grpc.insecure_channel(str(address), [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream(method)(iter([b""]), timeout=DEADLINE, metadata=metadata)
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"


def test_each_token_opens_its_own_services_and_probes_need_none():
    with guarded() as server:
        for method in CONSOLE_METHODS + WORKER_METHODS:
            for header in (None, "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}"):
                assert status_of(server.address, method, header) == "UNAUTHENTICATED"
        as_worker = f"Bearer {worker_token(TOKEN)}"
        for method in CONSOLE_METHODS:
            assert status_of(server.address, method, as_worker) == "PERMISSION_DENIED"
        assert status_of(server.address, WORKER_METHODS[0], as_worker) == "INVALID_ARGUMENT"
        assert status_of(server.address, CONSOLE_METHODS[0], f"bearer {TOKEN}") == "OK"
        assert status_of(server.address, REFLECTION) == "UNAUTHENTICATED"
        assert status_of(server.address, REFLECTION, as_worker) == "OK"
        with grpc.insecure_channel(str(server.address)) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
        assert health.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("token", "insecure", "status"),
    [(TOKEN, False, "UNIMPLEMENTED"), (TOKEN, True, "OK"), (None, False, "OK")],
    ids=["token", "token and insecure", "open"],
)
def test_stock_tensorflow_is_served_only_where_no_token_is_wanted_of_it(token, insecure, status):
    with guarded(token, insecure=insecure) as server:
        assert status_of(server.address, STOCK) == status


def test_a_session_with_generated_tokens_shows_neither_of_them(lab, tmp_path, monkeypatch):
    server = lab.server("--require-token")
    files = sorted((tmp_path / "config" / "stepgate").iterdir())
    assert [file.name for file in files] == ["console.token", "worker.token"]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    job = lab.python(LINEAR, "--debugger", server.address, env={"STEPGATE_TOKEN_FILE": files[1]})
    with pytest.raises(ServerError, match=r"needs a token.*STEPGATE_TOKEN"):
        Client(server.address)
    monkeypatch.setenv("STEPGATE_TOKEN_FILE", str(files[1]))
    with pytest.raises(ServerError, match="worker's token cannot"):
        Client(server.address)

    commands = [
        "-c",
        "wait",
        "-c",
        "step 2",
        "-c",
        f"pt weights -w {tmp_path}/w.npy",
        "-c",
        "detach",
    ]
    lab.start("stepgate", "attach", server.address, "--token-file", files[0], *commands).finish()

    assert "Learned" in job.finish() and (tmp_path / "w.npy").exists()
    server.popen.terminate()
    said = server.popen.stdout.read() + server.stderr + job.stderr
    assert str(files[0]) in said and str(files[1]) in said
    assert not any(file.read_text().strip() in said for file in files)
    assert "refused" in [json.loads(line)["event"] for line in server.stderr.splitlines()]


def test_a_refused_worker_warns_once_trains_on_and_joins_once_its_file_is_right(
    lab, tmp_path, monkeypatch, caplog
):
    file = tmp_path / "token"
    monkeypatch.setenv("STEPGATE_TOKEN_FILE", str(file))
    with guarded() as server:
        job = lab.own(ToyJob(str(server.address)))
        eventually(lambda: job.agents[0].step > 5)
        file.write_text("not the token")
        eventually(lambda: "wrong" in job.agents[0]._protocol.link._refusal)
        assert [("Cannot read the token file" in line) for line in caplog.messages] == [True]
        file.write_text(TOKEN)
        console = lab.own(Console(str(server.address)))
        assert eventually(lambda: console("jobs")["jobs"])[0]["state"] == "running"


def test_beyond_loopback_a_token_is_generated_and_kept_or_the_server_does_not_start():
    everywhere = Address("0.0.0.0", 0)
    with pytest.raises(StepgateError, match="--insecure"), DebugServer(ServerSettings(everywhere)):
        pass
    first, second = (AccessPolicy.choose(None, (None,) * 3, needs_token=True) for _ in range(2))
    assert first.credentials.token == second.credentials.token is not None
    assert "not encrypted" in first.advice(everywhere)[-1]
    assert first.credentials.token not in repr(first)


def test_the_workers_token_is_made_from_a_token_of_ones_own(lab, tmp_path):
    (tmp_path / "console.token").write_text("my own token\n")
    assert "worker.token" in lab.start("stepgate", "token", tmp_path).finish()
    # Tokens that are in use must outlast an upgrade, so the derivation is fixed.
    by_openssl = "3b85cdfee70a25859c232ff393e052532d1f42d2d4435160c0fede7779356e44"
    assert (tmp_path / "worker.token").read_text() == f"sgworker_{by_openssl}\n"
    with pytest.raises(AccessError, match="worker's token"):
        AccessPolicy.choose(str(tmp_path / "worker.token"), (None,) * 3, needs_token=False)
    with pytest.raises(AccessError, match="Cannot keep tokens"):
        make_token_files(str(tmp_path / "console.token" / "folder"))


@pytest.mark.parametrize("content", [b"abc", b"abc\r\n", b"\xef\xbb\xbf abc \n\n"])
def test_a_token_file_may_come_from_any_editor(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert find_token(str(tmp_path / "token")) == "abc"


@pytest.mark.parametrize(
    "content",
    [b"", b"secret\nsecret", b"secret\xff", b"secret" * 200, b"secret" * 200_000],
    ids=["empty", "two lines", "binary", "long", "huge"],
)
def test_a_bad_token_file_is_an_error_that_does_not_quote_it(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(AccessError, match="token file") as error:
        find_token(str(tmp_path / "token"))
    assert "secret" not in str(error.value)


def test_a_token_given_as_a_file_name_is_not_echoed():
    with pytest.raises(AccessError) as error:
        find_token(TOKEN)
    assert TOKEN not in str(error.value)


def test_an_embedded_server_is_its_users_alone_whatever_the_environment_says(lab, monkeypatch):
    foreign = {"STEPGATE_TOKEN": "for another server", "STEPGATE_TLS_CERT": "/no/such.pem"}
    for name, value in foreign.items():
        monkeypatch.setenv(name, value)
    with embedded_server() as address:
        assert status_of(address, CONSOLE_METHODS[0]) == "UNAUTHENTICATED"
        with Client(address) as client:
            assert client.execute("jobs")["jobs"] == []
    assert find_offer(parse_address(address)) is None
    checked = lab.start("stepgate", "check", "--", sys.executable, LINEAR, env=foreign)
    assert "Learned" in checked.finish()
    assert "no worker attached" not in checked.stderr and "cannot join" not in checked.stderr
