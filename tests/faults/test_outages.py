"""Single faults whose outcome is exact: slow readers, proxies, and jobs that come apart."""

import signal
import socket

import grpc
import pytest

from stepgate.agent import outbox
from stepgate_common.transport.address import Address
from stepgate_protos.v1 import console_pb2, console_pb2_grpc
from stepgate_server.core.holds import Unattended
from stepgate_server.server import DebugServer, ServerSettings
from stepgate_server.services import console_service
from tests.faults.proxy import Proxy
from tests.support.processes import DEADLINE, ROOT, Console, eventually
from tests.support.raw_worker import RawWorker, hello
from tests.support.toy import ToyJob


@pytest.fixture
def address():
    with DebugServer(
        ServerSettings(Address("127.0.0.1", 0), unattended=Unattended.NOTHING)
    ) as server:
        yield str(server.address)


def test_with_the_server_out_of_reach_a_job_trains_and_its_drops_are_shown(
    address, lab, monkeypatch
):
    monkeypatch.setattr(outbox, "MAX_STEPS", 50)
    proxy, console = lab.own(Proxy(address)), lab.own(Console(address))
    proxy.cut()
    (agent,) = lab.own(ToyJob(proxy.address)).agents
    eventually(lambda: agent.step > 200)
    assert len(agent._outbox._steps) == 50
    proxy.restore()
    eventually(lambda: console("jobs")["jobs"])
    shown = console("workers")
    assert shown["workers"][0]["dropped"] >= 150 and "dropped" in str(shown)


def test_a_frozen_server_holds_up_no_step(lab):
    server = lab.server("--no-hold")
    (agent,) = lab.own(ToyJob(server.address)).agents
    eventually(lambda: agent.step)
    server.popen.send_signal(signal.SIGSTOP)
    frozen_at = agent.step
    eventually(lambda: agent.step > frozen_at + 2000)
    assert agent.held_seconds == 0
    server.popen.send_signal(signal.SIGCONT)


def test_a_console_that_reads_nothing_is_told_how_much_it_missed(address, lab, monkeypatch):
    monkeypatch.setattr(console_service, "MAX_NOTICES", 4)
    # A small fixed window, so that gRPC's own buffers are soon full.
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    channel = lab.own(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *narrow]))
    request = console_pb2.SubscribeRequest()
    slow = console_pb2_grpc.ConsoleServiceStub(channel).Subscribe(request, timeout=DEADLINE)
    next(slow)
    for number in range(60):
        assert lab.own(RawWorker(address, hello(job=f"{number:200}"))).leave()[0] == "OK"
    assert any(notice.dropped for notice in slow)


def test_a_worker_and_a_console_with_proxy_variables_still_reach_the_server(address, lab):
    trap = lab.own(socket.create_server(("127.0.0.1", 0)))
    names = ["grpc_proxy", "https_proxy", "http_proxy", "all_proxy"]
    env = dict.fromkeys(
        names + [name.upper() for name in names], f"http://127.0.0.1:{trap.getsockname()[1]}"
    )
    env |= {"no_proxy": "", "NO_PROXY": "", "no_grpc_proxy": ""}
    lab.python(ROOT / "examples" / "linear.py", "--debugger", address, env=env).finish()
    assert "linear.py" in lab.start("stepgate", "attach", address, "-c", "jobs", env=env).finish()
    trap.setblocking(False)
    with pytest.raises(BlockingIOError):
        trap.accept()


def test_a_link_cut_while_a_job_gathers_does_not_split_the_job(address, lab):
    console, early = lab.own(Console(address)), hello(rank=0, world_size=2)
    lab.own(RawWorker(address, early)).leave()
    for first in (hello(rank=1, world_size=2), early):
        lab.own(RawWorker(address, first)).next("directive")
    assert [(row["job"], row["workers"]) for row in console("jobs")["jobs"]] == [("raw", 2)]
