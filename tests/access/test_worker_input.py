"""Whatever a worker sends is taken within bounds, or refused, and the server stays well."""

import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from stepgate_client import CommandError, ServerError
from stepgate_common.transport.address import Address
from stepgate_common.transport.bounds import MAX_FINDING_BYTES, cut_to
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer
from stepgate_server.core import directory
from stepgate_server.core.holds import Unattended
from stepgate_server.operations.background import BackgroundSettings
from stepgate_server.server import DebugServer, ServerSettings
from stepgate_server.services import admission, worker_service
from tests.support.processes import DEADLINE, Console, eventually
from tests.support.raw_worker import RawWorker, hello
from tests.support.toy import ToyJob

WORDS = ["", "w", "w:0", "non_finite", "exception", "not_updated", "stale_gradients", "update"]
WORDS += ["../../escaped", "\x1b[2J[red]<b>", "\0", "é" * 200, "x" * 5000]
FLOATS = [0.0, 0.5, -1.0, 1e38, float("inf"), float("nan")]
LOOKS = ["jobs", "workers", "findings", "wait --timeout 0", "plot loss", "breakpoints", "why"]


@pytest.fixture
def address(caplog, tmp_path):
    """A recording server, which must log no error and serve a real job afterwards."""
    background = BackgroundSettings(str(tmp_path / "deep" / "down" / "recording"))
    with DebugServer(
        ServerSettings(
            Address("127.0.0.1", 0), unattended=Unattended.NOTHING, background=background
        )
    ) as server:
        yield str(server.address)
        with Console(str(server.address)) as console:
            ToyJob(str(server.address), steps=3, name="sound").finish()
            assert "sound" in [row["job"] for row in console("jobs --all")["jobs"]]
    warnings = [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]
    assert all(record.getMessage().isprintable() for record in warnings)
    # A worker may rightly say that it got a signal, and the server then says that it lets go.
    errors = [record for record in warnings if record.module != "releases"]
    assert not errors, logging.Formatter().format(errors[0])
    assert not list(tmp_path.rglob("escaped*"))


def fill(message, rng):
    """Give random fields random values, leaning to those that mean something."""

    def value(field):
        if field.type == field.TYPE_STRING:
            return rng.choice(WORDS)
        if field.type == field.TYPE_BYTES:
            return rng.randbytes(rng.choice([0, 8]))
        if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
            return rng.choice(FLOATS)
        if field.type == field.TYPE_BOOL:
            return rng.random() < 0.2
        wide = field.cpp_type == field.CPPTYPE_UINT64
        edges = [2**62, 2**62, 2**64 - 1] if wide else [2**31 - 1]
        return rng.choice(edges) if rng.random() < 0.05 else rng.randrange(6)

    for field in message.DESCRIPTOR.fields:
        held = getattr(message, field.name)
        if rng.random() < 0.3 or field.name == "hello":
            continue
        if hasattr(held, "keys"):
            key, entry = field.message_type.fields
            if entry.message_type:
                fill(held[value(key)], rng)
            else:
                held[value(key)] = value(entry)
        elif hasattr(held, "extend"):
            for _ in range(rng.randrange(4)):
                fill(held.add(), rng) if field.message_type else held.append(value(field))
        elif field.message_type:
            fill(held, rng)
        else:
            setattr(message, field.name, value(field))
    return message


def random_news(rng):
    message = fill(pb.LinkRequest(), rng)
    summary = message.summary
    if rng.random() < 0.95:
        for column in (summary.seconds, summary.load_seconds, summary.losses):
            column[:] = rng.choices(FLOATS, k=len(summary.steps))
    data = bytearray(message.SerializeToString())
    if data and rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def attempt(console, line):
    try:
        assert "\x1b[2J" not in str(console.execute(line, timeout=5))
    except CommandError as error:
        assert "Stepgate failed" not in str(error), line


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))]
)
def test_fuzzed_links(address, lab, seed):
    rng, console = random.Random(seed), lab.own(Console(address))
    for case in range(25):
        name, workers = f"job{case}", []
        for rank in range(2):
            first = hello(job=name, rank=rank, world_size=2, host=rng.choice(WORDS[:-1]))
            fill(first.hello.directive, rng)
            news = [random_news(rng) for _ in range(rng.randrange(6))]
            workers.append(lab.own(RawWorker(address, first, *news)))
        attempt(console, f"focus {name}")
        attempt(console, "detach")
        for worker in workers:
            assert worker.leave()[0] in ("OK", "INVALID_ARGUMENT")
        for line in LOOKS:
            attempt(console, line)


def held_worker(lab, address, console):
    first = hello(directive=pb.Directive(seq=1, hold_at=0))
    worker = lab.own(RawWorker(address, first))
    stop = pb.Stop(number=1, place=pb.PLACE_GATE, reason=pb.REASON_GATE)
    worker.send(pb.LinkRequest(status=pb.Status(seq=2**40, stop=stop)))
    console("wait")

    def opening(kind):
        while not (query := worker.next("query")).HasField(kind):
            worker.send(pb.LinkRequest(answers=[Answer(id=query.id, error="no")]))
        return pb.UploadRequest(incarnation=first.hello.incarnation, query_id=query.id)

    return worker, opening


def test_fuzzed_uploads(address, lab):
    rng, console = random.Random(0), lab.own(Console(address))
    worker, opening = held_worker(lab, address, console)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(40):
            reading = pool.submit(console.tensor, "w")
            pieces = [fill(pb.UploadRequest(), rng) for _ in range(rng.randrange(4))]
            worker.upload([opening("read"), *pieces, rng.randbytes(rng.randrange(3))]).result()
            assert not isinstance(error := reading.exception(DEADLINE), ServerError)
            assert isinstance(error, CommandError | ValueError), error
        for _ in range(40):
            asking = pool.submit(attempt, console, "stacks")
            answer = Answer(stacks=fill(Answer().stacks, rng)).SerializeToString()
            piece = pb.UploadRequest(answer=answer[: rng.choice([None, None, 9])])
            worker.upload([opening("stacks"), piece]).result()
            asking.result(DEADLINE)


def test_a_query_has_one_upload_of_bounded_size_which_ends_with_the_query(
    address, lab, monkeypatch
):
    monkeypatch.setattr(worker_service, "MAX_ANSWER_BYTES", 1000)
    console, over = lab.own(Console(address)), threading.Event()
    worker, opening = held_worker(lab, address, console)

    def stalling(first):
        yield first
        over.wait(DEADLINE)

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(console.tensor, "w")
        worker.upload([opening("read"), pb.UploadRequest(answer=bytes(1001))]).result()
        assert "more than the server takes" in str(reading.exception(DEADLINE))

        pool.submit(console.tensor, "w")
        first = opening("read")
        calls = [worker.upload(stalling(first)) for _ in range(2)]
        (refused,) = eventually(lambda: [call for call in calls if call.done()])
        assert refused.code() == grpc.StatusCode.NOT_FOUND
        console.close()
        eventually(lambda: all(call.done() for call in calls), DEADLINE / 2)
    over.set()


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([b"\xff\xff"], "damaged"),
        ([pb.LinkRequest()], "must be a hello"),
        ([hello(job="x" * 257)], "256 characters"),
        ([hello(world_size=10_001)], "at most 10000"),
        ([hello(directive=pb.Directive(seq=2**64 - 1))], "a step or a count"),
        ([hello(directive=pb.Directive(watches=["x" * 2**20]))], "bytes in a hello"),
        ([hello(), bytes(admission.MAX_LINK_BYTES + 1)], "bytes in a message"),
        ([hello(), pb.LinkRequest(findings=[Finding()] * 101)], "100 findings"),
        ([hello(), pb.LinkRequest(summary=pb.Summary(steps=[1]))], "differ in length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused_by_name(address, messages, words):
    with closing(RawWorker(address, *messages)) as worker:
        code, details = worker.leave()
    assert code == "INVALID_ARGUMENT" and words in details


@pytest.mark.parametrize("limit", ["MAX_LIVE_JOBS", "MAX_WORKERS"])
def test_a_full_server_refuses_the_next_worker_until_there_is_room(
    address, lab, monkeypatch, limit
):
    monkeypatch.setattr(directory, limit, 2)
    seated = [lab.own(RawWorker(address, hello(job=name))) for name in "ab"]
    for worker in seated:
        worker.next("directive")
    assert "The server has 2" in lab.own(RawWorker(address, hello(job="c"))).leave()[1]
    for worker in seated:
        worker.leave()
    eventually(lambda: lab.own(RawWorker(address, hello(job="c"))).leave()[0] == "OK")


def test_long_texts_are_cut_and_the_rest_of_the_message_is_kept():
    long = "é" * 100_000
    message = pb.LinkRequest(findings=[Finding(step=7, message=long, path=["op"] * 100_000)])
    message.status.stop.detail = long
    message.summary.samples.add(step=3).weights.update({long: 1, "w": 2})
    message.summary.watched.add().stats.name = long

    kept = admission.parse_link_request(message.SerializeToString())

    assert kept.ByteSize() < 16_000
    assert (kept.findings[0].step, kept.findings[0].message) == (7, f"{long[:2000]}...")
    assert dict(kept.summary.samples[0].weights) == {"w": 2}
    unknown = Finding.FromString(b"\xfa\x3f\x01x" * 100_000)
    cut_to(unknown, MAX_FINDING_BYTES)
    assert unknown.ByteSize() == 0


def test_a_worker_that_takes_a_lost_seat_gives_the_job_no_orders(address, lab):
    first, second = (lab.own(RawWorker(address, hello(rank=n, world_size=2))) for n in range(2))
    first.next("directive"), second.next("directive"), second.leave()
    orders = pb.Directive(seq=99, hold_at=0, skip_step=5)

    stranger = lab.own(RawWorker(address, hello(rank=1, world_size=2, directive=orders)))

    directive = stranger.next("directive")
    assert not directive.HasField("hold_at") and not directive.HasField("skip_step")
