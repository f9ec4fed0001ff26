"""One console's calls to a server, and the Context that they carry."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

import grpc

from stepgate_client.api.blocks import Block
from stepgate_client.api.errors import CommandError, ServerError, UnsupportedCommandError
from stepgate_client.api.files import replacing
from stepgate_client.api.jobs import Jobs
from stepgate_client.api.lines import names_path
from stepgate_client.api.results import Notice, Result
from stepgate_common.errors import StepgateError
from stepgate_common.language.command_line import MAX_LINE
from stepgate_common.transport.address import parse_address
from stepgate_common.transport.channels import UNSUPPORTED, open_channel
from stepgate_common.transport.refusals import explain_refusal
from stepgate_protos.v1 import console_pb2, console_pb2_grpc
from stepgate_protos.v1.inspect_pb2 import ReadQuery

if TYPE_CHECKING:
    from numpy.typing import NDArray

    PendingCommand = grpc.Future[console_pb2.ExecuteResponse]

CONNECT_SECONDS = 5.0
COMPLETE_SECONDS = 2.0


class Connection:
    """What `Client` and the consoles share. Any thread may call it."""

    def __init__(self, address: str) -> None:
        self.address = parse_address(address)
        self._channel = open_channel(self.address)
        self._stub = console_pb2_grpc.ConsoleServiceStub(self._channel)
        self._lock = threading.Lock()
        self._context = console_pb2.Context()
        self._closed = self._reached = False
        try:
            self.complete("", CONNECT_SECONDS)
            self._reached = True
        except StepgateError:
            self.close()
            raise

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    @cached_property
    def jobs(self) -> Jobs:
        return Jobs(self._channel, self._calling)

    @property
    def context(self) -> console_pb2.Context:
        """A copy of the console's present state."""
        copy = console_pb2.Context()
        with self._lock:
            copy.CopyFrom(self._context)
        return copy

    def start(
        self,
        line: str,
        *,
        rows: int = 0,
        columns: int = 0,
        timeout: float | None = None,
        any_stop: bool = False,
    ) -> PendingCommand:
        """Sends a command. With `any_stop` it is meant for the job wherever that now is."""
        _check_line(line)
        request = console_pb2.ExecuteRequest(
            line=line, context=self.context, rows=rows, columns=columns
        )
        if any_stop:
            request.context.stop = 0
        with self._calling():
            pending: PendingCommand = self._stub.Execute.future(request, timeout=timeout)
        return pending

    def ask_status(self) -> PendingCommand:
        """Asks for the status line alone. It leaves the console's state as it is."""
        return self.start("", timeout=COMPLETE_SECONDS)

    def finish(self, line: str, pending: PendingCommand) -> Result:
        """Waits for a command, and writes the files that it asks for. It may have failed."""
        try:
            with self._calling():
                response = pending.result()
        finally:
            pending.cancel()
        if response.HasField("context"):
            with self._lock:
                self._context = response.context
        blocks, error, unsupported = [], response.error, response.unsupported
        for block in map(Block.from_proto, response.blocks):
            try:
                if block.kind == "download":
                    self._download(line, block.data)
                blocks.append(block)
            except CommandError as failure:
                error, unsupported = str(failure), isinstance(failure, UnsupportedCommandError)
                break
        return Result(
            response.command,
            blocks,
            error=error,
            status=response.status,
            unsupported=unsupported,
        )

    def complete(self, line: str, timeout: float = COMPLETE_SECONDS) -> tuple[int, list[str]]:
        """How many characters at the end of `line` to replace, and with what."""
        _check_line(line)
        request = console_pb2.CompleteRequest(line=line, context=self.context)
        with self._calling(silence_means_absent=True):
            response = self._stub.Complete(request, timeout=timeout)
        return min(response.replace, len(line)), list(response.candidates)

    def read(self, query: ReadQuery, rank: int | None = None) -> NDArray[Any]:
        # Only commands that fetch values pay for numpy.
        from stepgate_common.tensors.codec import decode

        request = console_pb2.ReadTensorRequest(read=query, context=self.context)
        if rank is not None:
            request.context.rank = rank
        with self._calling():
            stream = self._stub.ReadTensor(request)
            try:
                return decode(response.chunk for response in stream)
            finally:
                stream.cancel()

    def subscribe(self, timeout: float | None = None) -> Subscription:
        """Returns once the server counts this console as attached."""
        with self._calling():
            stream = self._stub.Subscribe(console_pb2.SubscribeRequest(), timeout=timeout)
            next(stream, None)
        return Subscription(self, stream)

    def saw(self, notice: Notice) -> None:
        """Records that the user has seen a notice, so the next command starts from its stop."""
        with self._lock:
            if notice.job == self._context.job:
                self._context.stop = max(self._context.stop, notice.stop)

    def _download(self, line: str, wanted: Any) -> None:
        from stepgate_common.tensors.codec import save_npy

        path = wanted.get("path") if isinstance(wanted, dict) else None
        if not isinstance(path, str) or not names_path(line, path):
            raise CommandError(
                f"The server asked to write {path!r}, which you did not type. Nothing was written."
            )
        expression, rank = wanted.get("expression"), wanted.get("rank")
        if expression is None:
            content = self.read(ReadQuery(reproduction=True), rank).tobytes()
            with self._open_for_writing(path) as file:
                file.write(content)
        else:
            array = self.read(ReadQuery(expression=str(expression)), rank)
            with self._open_for_writing(path) as file:
                save_npy(file, array)

    def _open_for_writing(self, path: str) -> AbstractContextManager[BinaryIO]:
        return replacing(path)

    @contextmanager
    def _calling(self, *, silence_means_absent: bool = False) -> Iterator[None]:
        """Turns what gRPC raises into words for the user."""
        if self._closed:
            raise ServerError("This client is closed. Make a new one.")
        try:
            yield
        except grpc.FutureCancelledError:
            raise ServerError("The call was cancelled.") from None
        except grpc.RpcError as error:
            code = error.code()
            marks: Any = error.trailing_metadata() or ()
            if UNSUPPORTED in marks:
                raise UnsupportedCommandError(error.details() or "") from None
            if code == grpc.StatusCode.DEADLINE_EXCEEDED and silence_means_absent:
                code = grpc.StatusCode.UNAVAILABLE
            raise self.failure(code, error.details() or "") from None

    def failure(self, code: grpc.StatusCode, details: str) -> StepgateError:
        """The error to raise for a call that ended with this status."""
        if self._closed:
            return ServerError("The connection was closed before the answer came.")
        if reason := explain_refusal(self.address, code, details, reached=self._reached):
            return ServerError(f"Cannot use the server at {self.address}. {reason}")
        match code:
            case (
                grpc.StatusCode.FAILED_PRECONDITION
                | grpc.StatusCode.INVALID_ARGUMENT
                | grpc.StatusCode.NOT_FOUND
            ):
                return CommandError(details)
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
                # A restarted server numbers its stops afresh.
                with self._lock:
                    self._context.stop = 0
                return ServerError(
                    f"No Stepgate server answers at {self.address}. "
                    "Check the address, or start one with `stepgate serve`."
                )
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return ServerError(
                    f"No answer from {self.address} in time. A job that was moving goes on: "
                    "use `wait` or `pause`."
                )
            case grpc.StatusCode.UNIMPLEMENTED if self._reached:
                return ServerError(f"The server at {self.address} is too old for this. Upgrade it.")
            case grpc.StatusCode.UNIMPLEMENTED:
                return ServerError(f"{self.address} is not a Stepgate server. Check the port.")
        return ServerError(f"The server at {self.address} refused ({code.name}): {details}")


class Subscription(Iterator[Notice]):
    """Notices as they come. It ends when closed or at its timeout; a lost server raises."""

    def __init__(self, connection: Connection, stream: Any) -> None:
        self._connection = connection
        self._stream = stream
        self._closed = False

    def __next__(self) -> Notice:
        try:
            message = next(self._stream)
        except grpc.RpcError as error:
            if self._closed or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise StopIteration from None
            raise self._connection.failure(error.code(), error.details() or "") from None
        except StopIteration:
            raise self._connection.failure(grpc.StatusCode.UNAVAILABLE, "") from None
        return Notice(
            message.job,
            message.event,
            map(Block.from_proto, message.blocks),
            stop=message.stop,
            status=message.status,
            dropped=message.dropped,
        )

    def close(self) -> None:
        self._closed = True
        self._stream.cancel()


def _check_line(line: str) -> None:
    if len(line) > MAX_LINE:
        raise CommandError(f"A command may have at most {MAX_LINE:,} characters.")
    try:
        line.encode()
    except UnicodeEncodeError:
        raise CommandError("That command is not valid UTF-8. Type it again.") from None
