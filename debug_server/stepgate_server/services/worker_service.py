"""stepgate.v1.WorkerService."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc

from stepgate_common.errors import StepgateError
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.inspect_pb2 import Answer
from stepgate_server.core.hub import Hub
from stepgate_server.security.interceptor import TokenInterceptor
from stepgate_server.services.admission import (
    parse,
    parse_death_report,
    parse_link_request,
    parse_upload_request,
)
from stepgate_server.services.stream_port import StreamPort

HELLO_SECONDS = 10.0
GOODBYE_SECONDS = 1.0
MAX_ANSWER_BYTES = 2**28
MAX_BUFFERED_BYTES = 2**30
"""For all the large answers that are arriving at one time."""
_CUT_SHORT = "The worker moved on before it had sent everything."
Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService:
    def __init__(self, hub: Hub, guard: TokenInterceptor | None = None) -> None:
        self._hub = hub
        self._guard = guard
        self._ports: dict[str, StreamPort] = {}
        self._buffered = 0
        # A late answer to an earlier server's query must not pass for an answer to ours.
        self._query_ids = itertools.count(secrets.randbits(48))

    def add_to(self, server: grpc.aio.Server) -> None:
        """Messages arrive as bytes, so that their size is judged before they are parsed."""
        methods: dict[str, Any] = {
            "Link": grpc.stream_stream_rpc_method_handler(
                self.Link, response_serializer=pb.LinkResponse.SerializeToString
            ),
            "Upload": grpc.stream_unary_rpc_method_handler(self.Upload),
            "ReportDeath": grpc.unary_unary_rpc_method_handler(self.ReportDeath),
        }
        name = pb.DESCRIPTOR.services_by_name["WorkerService"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])

    async def Link(self, requests: AsyncIterator[bytes], context: Context) -> None:
        try:
            first = await asyncio.wait_for(anext(requests, b""), HELLO_SECONDS)
            await self._converse(parse_link_request(first), requests, context)
        except asyncio.TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "No hello came.")
        except StepgateError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _converse(
        self, first: pb.LinkRequest, requests: AsyncIterator[bytes], context: Context
    ) -> None:
        if self._guard and not self._guard.knows(context.invocation_metadata()):
            _set_apart(first.hello)
        port = StreamPort(first.hello.rank, self._query_ids)
        job, worker = self._hub.join(first, port)
        self._ports[first.hello.incarnation] = port

        async def listen() -> None:
            try:
                async for data in requests:
                    if worker.port is port:
                        message = parse_link_request(data)
                        self._hub.receive(job, worker, message)
                        for answer in message.answers:
                            port.deliver(answer)
            finally:
                port.close()

        async def speak() -> None:
            with suppress(grpc.aio.BaseError):
                async for response in port.responses():
                    await context.write(response)

        listening, speaking = asyncio.create_task(listen()), asyncio.create_task(speak())
        try:
            await port.closed.wait()
            await asyncio.wait([speaking], timeout=GOODBYE_SECONDS)
            if listening.done() and not listening.cancelled():
                with suppress(grpc.aio.BaseError):
                    listening.result()
        finally:
            port.close()
            listening.cancel()
            speaking.cancel()
            self._hub.leave(job, worker, port)
            if self._ports.get(first.hello.incarnation) is port:
                del self._ports[first.hello.incarnation]

    async def ReportDeath(self, data: bytes, context: Context) -> bytes:
        try:
            report = parse_death_report(data)
        except StepgateError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        self._hub.hear_of_death(report.incarnation, report.death)
        return pb.ReportDeathResponse().SerializeToString()

    async def Upload(self, requests: AsyncIterator[bytes], context: Context) -> bytes:
        try:
            first = await asyncio.wait_for(anext(requests, b""), HELLO_SECONDS)
            opening = parse_upload_request(first)
        except (asyncio.TimeoutError, StepgateError):
            opening = pb.UploadRequest()
        port, query_id = self._ports.get(opening.incarnation), opening.query_id
        unwanted = asyncio.Event()
        if port is None or not port.claim(query_id, unwanted.set):
            await context.abort(grpc.StatusCode.NOT_FOUND, "Nobody is waiting for that answer.")
        # A worker that stalls in mid-upload must not keep its bytes here once the asker has gone.
        tasks = [
            asyncio.create_task(self._take_upload(requests, port, query_id)),
            asyncio.create_task(unwanted.wait()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            port.deliver(Answer(id=query_id, error=_CUT_SHORT))
            raise
        finally:
            for task in tasks:
                task.cancel()
        return pb.UploadResponse().SerializeToString()

    async def _take_upload(
        self, requests: AsyncIterator[bytes], port: StreamPort, query_id: int
    ) -> None:
        data = bytearray()
        try:
            async for piece in requests:
                request = parse_upload_request(piece)
                data += request.answer
                self._buffered += len(request.answer)
                if len(data) > MAX_ANSWER_BYTES or self._buffered > MAX_BUFFERED_BYTES:
                    raise StepgateError("The answer is more than the server takes. Ask for less.")
                if request.HasField("chunk"):
                    await port.relay(query_id, request.chunk)
            # After a whole tensor the reader has stopped, and never sees this error.
            answer = parse(Answer, bytes(data)) if data else Answer(error=_CUT_SHORT)
            await port.relay(query_id, answer)
        except StepgateError as error:
            port.deliver(Answer(id=query_id, error=str(error)))
        except grpc.aio.BaseError:
            port.deliver(Answer(id=query_id, error=_CUT_SHORT))
        finally:
            self._buffered -= len(data)


def _set_apart(hello: pb.Hello) -> None:
    """A worker can pause its job and hand it orders, so one with no token joins only its like."""
    hello.launch = f"no token:{hello.launch}"
    for names in (hello.launchers, hello.restarts):
        names[:] = [f"no token:{name}" for name in names]
