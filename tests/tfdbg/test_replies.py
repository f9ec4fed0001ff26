"""Replies are counted, not addressed: there must be exactly one for each wait."""

import grpc
import pytest

from stepgate_common.transport.address import Address
from stepgate_server.server import DebugServer, ServerSettings
from stepgate_server.tfdbg import conversation
from stepgate_server.tfdbg.messages import parse
from stepgate_server.tfdbg.switches import READ_ONLY, READ_WRITE
from tests.support.processes import DEADLINE, Console, eventually
from tests.tfdbg.fake import FakeWorker, graph_def, graph_events, metadata_event


def test_no_spare_reply_releases_a_breakpoint(fake, console):
    """Tensors that need no reply come before one that does, and the worker stays at that one."""
    worker = fake([1, 1, 0, 1])
    console("watch h")
    console("step")
    console("run -f has_inf_or_nan")
    assert worker.states["h"] == READ_ONLY
    assert worker.states["loss"] == READ_WRITE
    console("lt")
    assert (worker.ran[-1], worker.updates) == ("loss", 2)
    console("break h")
    assert console("continue")["stop"]["op"] == "h"
    console("lt")
    assert (worker.ran[-1], worker.updates, worker.spare) == ("h", 3, 0)


def test_a_tensor_that_nobody_asked_for_gets_no_reply(fake, console, monkeypatch):
    monkeypatch.setattr(conversation, "RESCUE_SECONDS", 100.0)
    worker = fake([1], states={"_arg_x_0_0": READ_ONLY})
    console("break h if max > 0")
    assert console("continue")["stop"]["op"] == "h"
    console("lt")
    assert worker.ran[-1] == "h"
    console("step")
    eventually(lambda: not worker.states)
    assert worker.spare == 0


def test_a_breakpoint_left_by_an_earlier_server_is_released(fake, monkeypatch):
    monkeypatch.setattr(conversation, "RESCUE_SECONDS", 0.05)
    worker = fake([1, 1], graph=False, states={"h": READ_WRITE, "loss": READ_WRITE})
    worker.finish()
    assert (worker.states, worker.sent[1]) == ({}, [])


@pytest.mark.parametrize("move", ["wait", "until h", "step"])
def test_detach_switches_every_watch_off(fake, console, move):
    worker = fake([1] * 4)
    console("break loss if max > 100")
    console(move)
    console("detach")
    worker.finish()
    assert (worker.updates, worker.states, worker.sent[1:]) == (4, {}, [[]] * 3)
    assert "loss" not in worker.sent[0] or move == "step"


@pytest.mark.parametrize("move", ["wait", "until h", "step"])
def test_a_clean_shutdown_switches_every_watch_off(lab, move):
    with DebugServer(ServerSettings(listen=Address("127.0.0.1", 0))) as server:
        worker = lab.own(FakeWorker(str(server.address), [1]))
        with Console(str(server.address)) as console:
            console("wait")
            console(move)
    worker.finish()
    assert (worker.updates, worker.states) == (1, {})


def test_runs_that_share_a_stream_each_get_a_reply_and_end_the_asking(address, console):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/tensorflow.EventListener/SendEvents")
        events = [*graph_events(graph_def()), metadata_event(0), metadata_event(1)]
        replies = call(iter(events), timeout=DEADLINE)
        console("wait")
        assert console("step")["stop"]["step"] == 2
        console("step -b")
        # The graph, the two runs, and the watches of the first switched off.
        assert [bool(reply) for reply in replies] == [False, True, False, True]
        replies = call(iter([metadata_event(2)]), timeout=DEADLINE)
        assert not parse("Reply", next(replies)).changes
        console("wait")
        assert "thread_name_filter" in repr(console("lt"))


def test_a_server_that_wants_a_token_does_not_speak_the_protocol(lab):
    server = lab.server(env={"STEPGATE_TOKEN": "a-token-for-this-test"})
    worker = lab.own(FakeWorker(server.address, [1]))
    assert eventually(lambda: worker.errors)[0].code() == grpc.StatusCode.UNIMPLEMENTED
