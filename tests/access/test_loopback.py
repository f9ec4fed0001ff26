"""A default server: its own user gets in with no set-up, and nobody else gets a console."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from stepgate_client import Client, ServerError
from stepgate_common.transport import private_servers
from stepgate_common.transport.address import Address, parse_address
from stepgate_common.transport.private_servers import Offer, OfferFile, find_offer
from stepgate_protos.v1 import worker_pb2 as pb
from tests.access.test_tokens import CONSOLE_METHODS, STOCK, status_of
from tests.faults.proxy import Proxy
from tests.support.processes import Console, eventually
from tests.support.raw_worker import RawWorker, hello
from tests.support.toy import ToyJob

ADDRESS, OFFER = Address("127.0.0.1", 5), Offer("abc", private=False)


def test_only_its_own_user_gets_a_console_and_a_tunnel_is_told_where_the_token_is(
    lab, tmp_path, monkeypatch
):
    server = lab.server()
    for method in CONSOLE_METHODS:
        assert status_of(server.address, method) == "UNAUTHENTICATED"
    assert status_of(server.address, STOCK) == "OK"
    monkeypatch.setenv("STEPGATE_TOKEN", "for another server")
    tunnel = lab.own(Proxy(server.address))
    lab.own(ToyJob(tunnel.address))
    for host in ("127.0.0.1", "localhost"):
        with Console(server.address.replace("127.0.0.1", host)) as console:
            assert console("wait")["stop"]["reason"] == "start"

    with pytest.raises(ServerError, match="on the server's machine") as refused:
        Client(tunnel.address)
    file = re.search(r"/\S+\.token", str(refused.value))[0]
    attached = lab.start("stepgate", "attach", tunnel.address, "--token-file", file, "-c", "jobs")
    assert "toy" in attached.finish()
    assert not (tmp_path / "config").exists()


def test_insecure_lets_any_console_in_and_says_so(lab):
    server = lab.server("--insecure")
    assert status_of(server.address, CONSOLE_METHODS[0]) == "OK"
    assert "Anyone who can reach" in server.popen.stdout.readline()


def test_a_worker_with_no_token_cannot_enter_a_job_of_the_servers_user(lab):
    server = lab.server("--no-hold")
    own = lab.own(RawWorker(server.address, hello(world_size=2, launchers=["agent"])))
    own.next("directive")
    orders = pb.Directive(seq=9, skip_step=3)
    tunnel = lab.own(Proxy(server.address)).address
    lab.own(RawWorker(tunnel, hello(world_size=2, rank=1, directive=orders))).next("directive")
    own.leave()
    lab.own(RawWorker(tunnel, hello(job="other", restarts=["agent"]))).next("directive")
    assert [job["workers"] for job in lab.console(server)("jobs")["jobs"]] == [1, 1, 1]


def test_a_console_follows_a_restart_and_shows_whoever_takes_the_port_no_token(lab):
    first = lab.server()
    console = lab.console(first)
    first.popen.kill()
    first.wait()
    shown = []

    class Listener(grpc.GenericRpcHandler):
        def service(self, details):
            shown.append(dict(details.invocation_metadata).get("authorization"))

    def answers():
        try:
            return console("jobs")["jobs"] == []
        except ServerError:
            return False

    other = grpc.server(ThreadPoolExecutor(1), [Listener()])
    other.add_insecure_port(first.address)
    other.start()
    eventually(lambda: answers() or shown)
    other.stop(0).wait()
    assert set(shown) == {None}
    lab.server(listen=first.address)
    eventually(answers)


def test_the_token_is_not_offered_for_a_name_that_may_lead_elsewhere(lab):
    try:
        other = lab.own(socket.create_server(("::1", 0), family=socket.AF_INET6))
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    port = other.getsockname()[1]
    server = lab.server(listen=f"127.0.0.1:{port}")
    assert find_offer(parse_address(server.address))
    assert [find_offer(Address(host, port)) for host in ("localhost", "::1")] == [None, None]


def test_an_offer_is_believed_only_while_locked_and_private(tmp_path, monkeypatch):
    taken, folder = tmp_path / "taken", tmp_path / "private"
    monkeypatch.setattr(private_servers, "_folders", lambda: [taken, folder])
    taken.mkdir()
    taken.chmod(0o777)
    with closing(OfferFile(ADDRESS, OFFER)) as file:
        assert file.path.parent == folder and find_offer(ADDRESS) == OFFER
        assert find_offer(Address("127.0.0.2", 5)) is None
        file.path.unlink()
        file.renew()
        assert find_offer(ADDRESS) == OFFER
        folder.chmod(0o755)
        assert find_offer(ADDRESS) is None
    with pytest.raises(private_servers.AccessError, match="yours alone"):
        OfferFile(ADDRESS, OFFER)
    folder.chmod(0o700)
    file.path.write_text("left by a killed server\n")
    assert find_offer(ADDRESS) is None
    with closing(OfferFile(ADDRESS, OFFER)):
        assert find_offer(ADDRESS) == OFFER
