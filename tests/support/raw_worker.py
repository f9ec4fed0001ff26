"""A worker that sends whatever messages a test gives it."""

import queue
import secrets

import grpc

from stepgate_common.control.capabilities import Capability
from stepgate_common.transport.address import parse_address
from stepgate_common.transport.channels import open_channel
from stepgate_protos.v1 import worker_pb2 as pb
from tests.support.processes import DEADLINE

_SERVICE = "/stepgate.v1.WorkerService"


def hello(**fields):
    usual = {"incarnation": secrets.token_hex(8), "job": "raw", "world_size": 1, "host": "here"}
    usual["offers"] = [each.value for each in Capability]
    return pb.LinkRequest(hello=pb.Hello(**usual | fields))


def _as_bytes(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


class RawWorker:
    def __init__(self, address, *messages):
        self._channel, self._waiting = open_channel(parse_address(address)), queue.Queue()
        link = self._channel.stream_stream(
            f"{_SERVICE}/Link", _as_bytes, pb.LinkResponse.FromString
        )
        self.responses = link(iter(self._waiting.get, None), timeout=DEADLINE)
        self.send(*messages)

    def send(self, *messages):
        for message in messages:
            self._waiting.put(message)

    def next(self, field):
        """The next "directive" or "query"."""
        return next(getattr(each, field) for each in self.responses if each.HasField(field))

    def upload(self, messages):
        """Returns the call's future."""
        call = self._channel.stream_unary(f"{_SERVICE}/Upload", _as_bytes)
        return call.future(iter(messages), timeout=DEADLINE)

    def leave(self):
        """Stop sending, and return the status that the stream ends with."""
        self.send(None)
        try:
            list(self.responses)
        except grpc.RpcError as error:
            return error.code().name, error.details()
        return "OK", ""

    def close(self):
        self.send(None)
        self._channel.close()
