"""The agent's side of the conversation, against grpcio-testing's channel."""

import logging
import threading

import grpc
import grpc_testing
import numpy as np
import pytest

from stepgate.agent.agent import Agent
from stepgate.agent.identity import Identity
from stepgate.agent.interface import Observation, Sentinels, Verdict
from stepgate.agent.outbox import MAX_FINDINGS, MAX_STEPS, Outbox
from stepgate_common.transport.address import Address
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Query, SourceQuery, StatsQuery
from tests.support.processes import DEADLINE, eventually
from tests.support.toy import ToyFrame

SERVICE = pb.DESCRIPTOR.services_by_name["WorkerService"]


class FakeServer:
    """An agent that trains `steps` steps on a thread, and the far end of its channel."""

    def __init__(self, steps=3, **options):
        self.channel = grpc_testing.channel([SERVICE], grpc_testing.strict_real_time())
        self.channel.close = lambda: None
        who = Identity("job", "launch", 1, 2, "train.py")
        self.agent = Agent([Address("h", 1)], who, "toy", dial=lambda _: self.channel, **options)
        self.frame = ToyFrame({"w": np.ones(2)}, {})
        self.verdicts = []
        self.thread = threading.Thread(target=self._train, args=[steps], daemon=True)
        self.thread.start()

    def _train(self, steps):
        for _ in range(steps):
            self.agent.run(self.frame)
            self.verdicts.append(self.agent.before_update(self.frame, Sentinels(0.5)))
            self.agent.step_done(self.frame)

    def accept(self):
        _, self.rpc = self.channel.take_stream_stream(SERVICE.methods_by_name["Link"])
        return self.rpc.take_request()

    def direct(self, **fields):
        self.rpc.send_response(pb.LinkResponse(directive=pb.Directive(**fields)))

    def until(self, test):
        while not test(message := self.rpc.take_request()):
            pass
        return message

    def held(self, seq):
        return self.until(lambda m: m.status.seq == seq and m.status.HasField("stop")).status

    def ask(self, **kind):
        self.rpc.send_response(pb.LinkResponse(query=Query(id=7, **kind)))
        return self.until(lambda message: message.answers).answers[0]

    def drop(self, code=grpc.StatusCode.UNAVAILABLE, details=""):
        self.rpc.terminate((), code, details)

    def finish(self):
        self.thread.join(DEADLINE)
        assert not self.thread.is_alive()

    def end(self):
        self.agent._protocol.disarm()
        self.agent.close()


@pytest.fixture
def start(lab, monkeypatch):
    monkeypatch.setattr("stepgate.agent.protocol.FLUSH_SECONDS", 0)
    return lambda **options: lab.own(FakeServer(**options))


def test_it_says_hello_and_waits_at_the_gate_that_the_directive_names(start):
    server = start()
    hello = server.accept().hello
    assert (hello.job, hello.rank, hello.world_size, hello.starting) == ("job", 1, 2, True)
    server.direct(seq=1, hold_at=0)
    assert server.held(1).next_gate == 0
    server.direct(seq=2, hold_at=2)
    server.direct(seq=2, hold_at=2)
    assert server.held(2).position.step == 2
    assert len(server.verdicts) == 2


def test_a_held_worker_answers_queries_and_serves_only_its_own_source(start):
    server = start()
    server.accept()
    server.direct(seq=1, hold_at=0)
    stop = server.held(1).stop.number
    assert server.ask(stats=StatsQuery(tensors=["w"])).stats.tensors[0].mean == 1
    assert "made no op" in server.ask(source=SourceQuery(file=pytest.__file__)).error
    assert "moved on" in server.ask(stop=stop + 1, stats=StatsQuery(tensors=["w"])).error


def test_a_new_stream_gets_the_directive_the_stop_and_the_findings_again(start):
    server = start()
    server.accept()
    server.direct(seq=5, hold_at=1)
    server.held(5)
    server.agent.report(server.frame, Observation("not_updated", "w", "never changes", "add it"))
    server.until(lambda message: message.findings)
    server.drop()
    again = server.accept()
    assert (again.hello.directive.seq, again.hello.starting) == (5, False)
    assert again.status.HasField("stop")
    server.direct(seq=6, hold_at=1)
    assert server.until(lambda message: message.findings).findings[0].subject == "w"


def test_a_silent_server_loses_its_hold_but_not_a_skip(start, caplog):
    server = start(lease_seconds=0.3)
    server.accept()
    server.direct(seq=1, hold_at=1, skip_step=1)
    server.finish()
    assert server.verdicts == [Verdict.APPLY, Verdict.SKIP, Verdict.APPLY]
    eventually(lambda: "nothing heard" in caplog.text)
    assert caplog.text.count("nothing heard") == 1


def test_a_refusal_is_one_warning_with_the_reason_and_the_job_trains(start, caplog):
    caplog.set_level(logging.WARNING)
    server = start()
    server.accept()
    server.drop(grpc.StatusCode.INVALID_ARGUMENT, "too many workers")
    server.finish()
    assert [("too many workers" in record.getMessage()) for record in caplog.records] == [True]


def test_a_directive_that_makes_no_sense_switches_the_agent_off(start, caplog):
    server = start()
    server.accept()
    server.direct(seq=1, hold_at=0, breakpoints=[pb.Breakpoint(op="*", condition="(((")])
    server.finish()
    assert server.verdicts == [Verdict.APPLY] * 3
    assert "switched off" in caplog.text


def test_an_outbox_that_nobody_drains_stays_bounded_and_counts_its_drops():
    outbox, message = Outbox(), pb.LinkRequest()
    for step in range(MAX_STEPS + 10):
        outbox.add_step(step, 0.1, 0.0, 1.0, {})
    for step in range(MAX_FINDINGS + 10):
        outbox.add_finding(Finding(step=step))
    outbox.drain(message)
    assert (outbox.dropped, len(message.summary.steps)) == (10, MAX_STEPS)
    assert [f.step for f in message.findings] == [*range(MAX_FINDINGS - 1), MAX_FINDINGS + 9]
