"""The link: one stream to the server, dialled again whenever it breaks, on threads of its own."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import grpc

from stepgate.agent.log import warn
from stepgate_common.errors import StepgateError
from stepgate_common.job_clock import JOB_CLOCK
from stepgate_common.transport.access import AccessError
from stepgate_common.transport.address import Address
from stepgate_common.transport.channels import open_channel, start_grpc_quietly
from stepgate_common.transport.refusals import explain_refusal
from stepgate_protos.v1.worker_pb2 import LinkRequest, LinkResponse, UploadRequest
from stepgate_protos.v1.worker_pb2_grpc import WorkerServiceStub

CONNECT_SECONDS = 10.0
FLUSH_SECONDS = 2.0
UPLOAD_SECONDS = 3600.0
MAX_UPLOADS = 8
_FIRST_REDIAL_SECONDS, _LAST_REDIAL_SECONDS = 0.1, 2.0
_MAX_REASON = 500
_NO_SERVER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def dial_as_worker(address: Address) -> grpc.Channel:
    return open_channel(address, as_worker=True)


class LinkProtocol(Protocol):
    """The worker's side of the conversation. The link calls it from its own threads."""

    def greeting(self) -> LinkRequest: ...
    def news(self) -> LinkRequest: ...
    def report_seconds(self) -> float: ...
    def hear(self, response: LinkResponse) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Link:
    """Keeps a LinkProtocol connected to the first of some addresses that answers."""

    def __init__(
        self,
        addresses: Sequence[Address],
        protocol: LinkProtocol,
        dial: Callable[[Address], grpc.Channel] = dial_as_worker,
    ) -> None:
        self.address = addresses[0]
        self._addresses = addresses
        self._protocol = protocol
        self._dial = dial
        self._stub: Any = None
        self._channels: dict[Address, grpc.Channel] = {}
        self._refusal = ""
        """Why a server that is there would not take this worker, in this round of dialling."""
        self._warned = threading.Event()
        self._wake = threading.Event()
        self._tried = threading.Event()
        self._closing = threading.Event()
        self._answered = False
        self._uploads = threading.BoundedSemaphore(MAX_UPLOADS)
        self._thread = threading.Thread(target=self._run, name="stepgate-link", daemon=True)

    def start(self) -> None:
        """Start dialling, if that has not begun."""
        if self._thread.ident is None:
            start_grpc_quietly()  # It touches the environment, so not beside the script's code.
            self._thread.start()

    def open(self) -> None:
        """Wait for the first directive. With no server, warn and return."""
        if self._closing.is_set():
            return
        with JOB_CLOCK.stopped():
            self.start()
            self._tried.wait(CONNECT_SECONDS)
        if not self._answered and not self._warned.is_set():
            warn(
                f"no debug server answers at {' or '.join(map(str, self._addresses))}. "
                "Training goes on, and joins when `stepgate serve` is reachable."
            )

    def close(self, seconds: float = FLUSH_SECONDS) -> None:
        """Send the last news, waiting for that only briefly."""
        self._closing.set()
        self._wake.set()
        if self._stub is not None and threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    @property
    def is_up(self) -> bool:
        return self._stub is not None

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
            delay = _FIRST_REDIAL_SECONDS
            while not self._closing.is_set():
                self._refusal = ""
                if any(map(self._try, self._addresses)) and not self._refusal:
                    delay = _FIRST_REDIAL_SECONDS
                    self._warned.clear()
                elif self._refusal and not self._warned.is_set():
                    self._warned.set()
                    warn(f"{self._refusal} Training goes on, and keeps trying to join.")
                self._tried.set()
                self._closing.wait(delay)
                delay = min(2 * delay, _LAST_REDIAL_SECONDS)
            for channel in self._channels.values():
                channel.close()
        except Exception as error:
            self._protocol.fail(error)
            self._answered = True  # The failure was the one warning.
            self._tried.set()

    def _try(self, address: Address) -> bool:
        """Dial one address. After a refusal the token and certificates are read afresh."""
        try:
            if address not in self._channels:
                self._channels[address] = self._dial(address)
        except AccessError as error:
            self._refusal = f"cannot join the debug server at {address}. {error}"
            return False
        return self._converse(address, self._channels[address])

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
                self._refusal = ""
                self._protocol.hear(response)
                self._tried.set()
        except grpc.RpcError as error:
            self._note_refusal(address, error.code(), error.details() or "")
        finally:
            self._stub = None
            ended.set()
            wake.set()
            call.cancel()
        return accepted.is_set()

    def _note_refusal(self, address: Address, code: grpc.StatusCode, details: str) -> None:
        reason = explain_refusal(address, code, details, reached=self._answered)
        if reason is not None:
            self._channels.pop(address).close()
        elif code not in _NO_SERVER:
            reason = details or code.name
        if reason:
            shown = "".join(filter(str.isprintable, reason[:_MAX_REASON])).rstrip(".")
            self._refusal = f"cannot join the debug server at {address}. {shown}."

    def _requests(
        self, wake: threading.Event, accepted: threading.Event, ended: threading.Event
    ) -> Iterator[LinkRequest]:
        try:
            yield self._protocol.greeting()
            while True:
                if not self._closing.is_set():
                    wake.wait(self._protocol.report_seconds())
                wake.clear()
                last = self._closing.is_set()
                if ended.is_set():
                    return
                # News is drained only into a stream that a server is known to be reading.
                if accepted.is_set():
                    yield self._protocol.news()
                if last:
                    return
        except Exception as error:
            self._protocol.fail(error)
