"""Damaged input gets INVALID_ARGUMENT, and leaves the server as it was."""

import gc
import logging
import random

import grpc
import numpy as np
import pytest

from stepgate_common.transport.address import Address
from stepgate_server.core.holds import Unattended
from stepgate_server.server import DebugServer, ServerSettings
from stepgate_server.tfdbg.limits import Allowance
from stepgate_server.tfdbg.messages import make
from tests.support.processes import DEADLINE, Console
from tests.tfdbg import fake

GRAPH = next(fake.graph_events(fake.graph_def(gated=False)))
START = [GRAPH, fake.metadata_event(0)]
CHUNKS = list(fake.tensor_events("h", np.ones(8, np.float32), size=16))
LOSS = next(fake.tensor_events("loss", np.float32("nan")))
CYCLE = [("a", "Neg", ["b"], "float32", 0), ("b", "Neg", ["a"], "float32", 0)]


@pytest.fixture
def send(caplog):
    """Sends events to a server that holds nothing, and returns the call's status."""
    with DebugServer(
        ServerSettings(listen=Address("127.0.0.1", 0), unattended=Unattended.NOTHING)
    ) as server:
        with grpc.insecure_channel(str(server.address), [("grpc.enable_http_proxy", 0)]) as channel:

            def send(events, method="SendEvents"):
                call = channel.stream_stream(f"/tensorflow.EventListener/{method}")
                replies = call(iter(events), timeout=DEADLINE)
                try:
                    list(replies)
                except grpc.RpcError as error:
                    return error.code()
                return grpc.StatusCode.OK

            yield send
            assert send([*START, *CHUNKS]) == grpc.StatusCode.OK
        with Console(str(server.address)) as console:
            assert console("jobs --all")["jobs"]
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def log(text):
    return make("Event", log_message={"message": text}).SerializeToString()


def test_each_kind_of_damage_is_refused(send):
    cases = {
        "no event": [b"\xff\xff"],
        "empty event": [b""],
        "no header": [make("Event", graph_def=b"junk").SerializeToString()],
        "no graph": [*fake.graph_events(b"\xff\xff"), START[1]],
        "cycle": [*fake.graph_events(fake.graph_def(CYCLE)), START[1]],
        "graph out of order": list(fake.graph_events(b"abcd", size=1))[1:],
        "no JSON": [log("{")],
        "deep JSON": [log("[" * 100_000)],
        "no index": [log("{}")],
        "not text": [log('{"session_run_index": 1, "grpc_path": "\\ud800"}')],
        "tensor out of order": [*START, CHUNKS[1]],
        "tensor cut short": [*START, CHUNKS[0].replace(b'"numChunks": 2', b'"numChunks": 1')],
    }
    codes = {name: send(events) for name, events in cases.items()}
    assert codes == dict.fromkeys(cases, grpc.StatusCode.INVALID_ARGUMENT)


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.randrange(len(data))
        data[place] = rng.choice([rng.randrange(256), rng.randrange(32, 127), data[place] ^ 1])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def test_fuzzed_messages_are_taken_or_refused(send):
    rng, codes = random.Random(6064), set()
    for _ in range(300):
        events = [*START, *CHUNKS, LOSS]
        place = rng.randrange(len(events))
        events[place] = mutated(rng, events[place])
        if rng.random() < 0.2:
            events.insert(rng.randrange(len(events)), rng.choice(events))
        codes.add(send(events))
    for _ in range(50):
        codes.add(send([mutated(rng, fake.tracebacks())], "SendTracebacks"))
        codes.add(send([mutated(rng, fake.sources())], "SendSourceFiles"))
    assert codes == {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT}


def test_an_allowance_comes_back_when_its_owner_is_freed():
    allowance, first, second = Allowance(10), {1}, {2}
    assert allowance.take(first, 8)
    assert not allowance.take(second, 8)
    del first
    gc.collect()
    assert allowance.take(second, 8)
