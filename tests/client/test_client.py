"""The Python client, against grpcio-testing's channel."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc_testing
import numpy as np
import pytest

from stepgate_client import Client, CommandError, ServerError
from stepgate_client.api import connection
from stepgate_common.tensors.codec import encode
from stepgate_protos.v1 import console_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["ConsoleService"]
OK = grpc.StatusCode.OK


class Wire:
    """A client whose calls run on a thread, while the test plays the server."""

    def __init__(self, channel, pool):
        self.channel, self.call = channel, pool.submit
        connecting = self.call(Client, "example.invalid:1")
        self.answer("Complete", pb.CompleteResponse())
        self.client = connecting.result()

    def answer(self, method, response, code=OK):
        _, request, rpc = self.channel.take_unary_unary(SERVICE.methods_by_name[method])
        rpc.send_initial_metadata(())
        rpc.terminate(response, (), code, "")
        return request

    def stream(self, method, responses, code=OK, details=""):
        _, request, rpc = self.channel.take_unary_stream(SERVICE.methods_by_name[method])
        rpc.send_initial_metadata(())
        for response in responses:
            rpc.send_response(response)
        rpc.terminate((), code, details)
        return request

    def execute(self, line, *blocks, code=OK, **fields):
        """Returns the request that the client sent, and the future of its result."""
        result = self.call(self.client.execute, line)
        return self.answer("Execute", pb.ExecuteResponse(blocks=blocks, **fields), code), result


@pytest.fixture
def wire(monkeypatch):
    channel = grpc_testing.channel([SERVICE], grpc_testing.strict_real_time())
    monkeypatch.setattr(connection, "open_channel", lambda address: channel)
    with ThreadPoolExecutor(1) as pool:
        yield Wire(channel, pool)


def block(key, kind, data):
    return pb.Block(key=key, kind=f"BLOCK_KIND_{kind}", json=json.dumps(data))


def pieces(array):
    return [pb.ReadTensorResponse(chunk=chunk) for chunk in encode(array, 8)]


def test_a_result_is_data_and_text(wire):
    _, result = wire.execute("jobs", block("jobs", "TABLE", [{"job": "a"}]), command="jobs")
    assert dict(result.result()) == {"jobs": [{"job": "a"}]}
    assert str(result.result()) == "job\na"
    assert result.result().as_json() == {"command": "jobs", "ok": True, "jobs": [{"job": "a"}]}


def test_the_context_is_sent_back_even_after_a_failure(wire):
    context = pb.Context(job="a", rank=0, stop=7, settings={"x": "1"})
    _, result = wire.execute("step", error="The job has moved.", context=context)
    with pytest.raises(CommandError, match="has moved"):
        result.result()
    assert wire.execute("step")[0].context == context


def test_a_lost_server_is_named_and_its_stop_forgotten(wire):
    wire.execute("wait", context=pb.Context(job="a", stop=7))
    _, result = wire.execute("step", code=grpc.StatusCode.UNAVAILABLE)
    with pytest.raises(ServerError, match=r"example\.invalid:1"):
        result.result()
    assert wire.execute("step")[0].context == pb.Context(job="a")


def test_a_tensor_comes_from_the_rank_asked_for_and_the_focus_stays(wire):
    array = np.arange(6.0).reshape(2, 3)
    fetched = wire.call(wire.client.tensor, "w", rank=0)
    request = wire.stream("ReadTensor", pieces(array))
    np.testing.assert_array_equal(fetched.result(), array)
    assert request.read.expression == "w" and request.context.HasField("rank")
    assert not wire.execute("lt")[0].context.HasField("rank")


def test_completion_gives_whole_lines(wire):
    lines = wire.call(wire.client.complete, "pt lo")
    wire.answer("Complete", pb.CompleteResponse(replace=2, candidates=["loss", "logits"]))
    assert lines.result() == ["pt loss", "pt logits"]


def test_a_notice_of_the_job_in_focus_moves_the_stop(wire):
    wire.execute("wait", context=pb.Context(job="a", stop=1))
    subscribing = wire.call(wire.client.notices)
    _, _, rpc = wire.channel.take_unary_stream(SERVICE.methods_by_name["Subscribe"])
    rpc.send_response(pb.SubscribeResponse())
    notices = subscribing.result()
    for job, stop in [("a", 2), ("b", 9)]:
        rpc.send_response(pb.SubscribeResponse(job=job, event="stopped", stop=stop))
        assert next(notices).job == job
    rpc.terminate((), grpc.StatusCode.DEADLINE_EXCEEDED, "")
    assert list(notices) == []
    assert wire.execute("step")[0].context.stop == 2


def download(wire, line, path, expression="w"):
    wanted = block("file", "DOWNLOAD", {"path": str(path), "expression": expression})
    return wire.execute(line, wanted)[1]


def test_a_value_is_saved_as_npy_and_a_reproduction_as_it_is(wire, tmp_path):
    path = tmp_path / "a file"
    result = download(wire, f"pt w -w '{path}'", path)
    wire.stream("ReadTensor", pieces(np.arange(5)))
    assert str(result.result()) == f"Wrote {path}"
    assert np.load(path).tolist() == [0, 1, 2, 3, 4]

    result = download(wire, f"save '{path}'", path, None)
    assert wire.stream("ReadTensor", pieces(np.frombuffer(b"step", np.uint8))).read.reproduction
    result.result()
    assert path.read_bytes() == b"step"
    assert list(tmp_path.iterdir()) == [path]


def test_a_path_that_the_user_did_not_type_is_never_written(wire, tmp_path):
    with pytest.raises(CommandError, match="did not type"):
        download(wire, f"pt w -w {tmp_path}/w.npy", tmp_path / "w").result()
    assert not list(tmp_path.iterdir())


def test_a_broken_download_keeps_the_old_file(wire, tmp_path):
    path = tmp_path / "w.npy"
    path.write_text("old")
    result = download(wire, f"pt w -w {path}", path)
    failed = grpc.StatusCode.FAILED_PRECONDITION
    wire.stream("ReadTensor", pieces(np.arange(5))[:2], failed, "The worker was lost.")
    with pytest.raises(CommandError, match="worker was lost"):
        result.result()
    assert path.read_text() == "old"


def test_misuse_is_refused_without_a_call(wire):
    with pytest.raises(CommandError, match="at most"):
        wire.client.execute("x" * 100_000)
    with pytest.raises(CommandError, match="no rank -1"):
        wire.client.tensor("w", rank=-1)
    wire.client.close()
    with pytest.raises(ServerError, match="closed"):
        wire.client.execute("jobs")
