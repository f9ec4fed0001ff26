"""The link: one stream to the server, dialled again whenever it breaks, on threads of its own."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import grpc

from stepgate.agent.log import warn
from stepgate_protos.address import Address
from stepgate_protos.channels import open_channel
from stepgate_protos.errors import StepgateError
from stepgate_protos.v1.worker_pb2 import LinkRequest, LinkResponse, UploadRequest
from stepgate_protos.v1.worker_pb2_grpc import WorkerServiceStub

CONNECT_SECONDS = 10.0
FLUSH_SECONDS = 2.0
UPLOAD_SECONDS = 3600.0
MAX_UPLOADS = 8
_FIRST_REDIAL_SECONDS, _LAST_REDIAL_SECONDS = 0.1, 2.0
_NO_SERVER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Speaker(Protocol):
    """The worker's side of the conversation. The link calls it from its own threads."""

    def greeting(self) -> LinkRequest: ...
    def news(self) -> LinkRequest: ...
    def patience(self) -> float: ...
    def hear(self, response: LinkResponse) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Link:
    """Keeps a Speaker connected to the first of some addresses that answers."""

    def __init__(
        self,
        addresses: Sequence[Address],
        speaker: Speaker,
        dial: Callable[[Address], grpc.Channel] = open_channel,
    ) -> None:
        self.address = addresses[0]
        self._addresses = addresses
        self._speaker = speaker
        self._dial = dial
        self._stub: Any = None
        self._trouble = f"no debug server answers at {' or '.join(map(str, addresses))}"
        self._wake = threading.Event()
        self._tried = threading.Event()
        self._closing = threading.Event()
        self._answered = False
        self._uploads = threading.BoundedSemaphore(MAX_UPLOADS)
        self._thread = threading.Thread(target=self._run, name="stepgate-link", daemon=True)

    def open(self) -> None:
        """Start dialling, and wait for the first directive. With no server, warn and return."""
        self._thread.start()
        self._tried.wait(CONNECT_SECONDS)
        if not self._answered:
            warn(
                f"{self._trouble}. Training goes on, and joins when `stepgate serve` is reachable."
            )

    def close(self) -> None:
        """Send the last news, waiting for that only briefly."""
        self._closing.set()
        self._wake.set()
        if self._stub is not None and threading.current_thread() is not self._thread:
            self._thread.join(FLUSH_SECONDS)

    def wake(self) -> None:
        """Send the news now, and not at the end of the batch."""
        self._wake.set()

    def upload(self, pieces: Iterable[UploadRequest]) -> None:
        """Send a large answer on a call of its own, without waiting for it."""
        stub = self._stub
        if stub is None or not self._uploads.acquire(blocking=False):
            raise StepgateError("This worker is busy sending other tensors. Try again shortly.")
        call = stub.Upload.future(iter(pieces), timeout=UPLOAD_SECONDS)
        # gRPC cancels a call that nobody refers to, so the callback holds on to it.
        call.add_done_callback(lambda _, keep=call: self._uploads.release())

    def _run(self) -> None:
        try:
            channels = [(address, self._dial(address)) for address in self._addresses]
            delay = _FIRST_REDIAL_SECONDS
            while not self._closing.is_set():
                if any(self._converse(*each) for each in channels):
                    delay = _FIRST_REDIAL_SECONDS
                self._tried.set()
                self._closing.wait(delay)
                delay = min(2 * delay, _LAST_REDIAL_SECONDS)
            for _, channel in channels:
                channel.close()
        except Exception as error:
            self._speaker.fail(error)
            self._answered = True  # The failure was the one warning.
            self._tried.set()

    def _converse(self, address: Address, channel: grpc.Channel) -> bool:
        """Hold one stream until it ends. Return whether the server said anything on it."""
        stub = WorkerServiceStub(channel)
        accepted, ended = threading.Event(), threading.Event()
        wake = self._wake = threading.Event()
        call = stub.Link(self._requests(wake, accepted, ended))
        try:
            for response in call:
                self.address, self._stub, self._answered = address, stub, True
                accepted.set()
                self._speaker.hear(response)
                self._tried.set()
        except grpc.RpcError as error:
            if error.code() not in _NO_SERVER:
                self._trouble = f"the server at {address} refused this worker ({error.details()})"
        finally:
            self._stub = None
            ended.set()
            wake.set()
            call.cancel()
        return accepted.is_set()

    def _requests(
        self, wake: threading.Event, accepted: threading.Event, ended: threading.Event
    ) -> Iterator[LinkRequest]:
        try:
            yield self._speaker.greeting()
            while True:
                if not self._closing.is_set():
                    wake.wait(self._speaker.patience())
                wake.clear()
                last = self._closing.is_set()
                if ended.is_set():
                    return
                # News is drained only into a stream that a server is known to be reading.
                if accepted.is_set():
                    yield self._speaker.news()
                if last:
                    return
        except Exception as error:
            self._speaker.fail(error)
