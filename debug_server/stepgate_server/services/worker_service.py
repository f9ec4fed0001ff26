"""stepgate.v1.WorkerService."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stepgate_protos.errors import StepgateError
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.inspect_pb2 import Answer
from stepgate_server.core.hub import Hub
from stepgate_server.services.stream_port import StreamPort

HELLO_SECONDS = 10.0
GOODBYE_SECONDS = 1.0
MAX_ANSWER_BYTES = 2**28
Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._ports: dict[str, StreamPort] = {}
        # A late answer to an earlier server's query must not pass for an answer to ours.
        self._query_ids = itertools.count(secrets.randbits(48))

    async def Link(self, requests: AsyncIterator[pb.LinkRequest], context: Context) -> None:
        try:
            first = await asyncio.wait_for(anext(requests, pb.LinkRequest()), HELLO_SECONDS)
            await self._converse(first, requests, context)
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "No hello came.")
        except StepgateError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _converse(
        self, first: pb.LinkRequest, requests: AsyncIterator[pb.LinkRequest], context: Context
    ) -> None:
        port = StreamPort(first.hello.rank, self._query_ids)
        job, worker = self._hub.join(first, port)
        self._ports[first.hello.incarnation] = port

        async def listen() -> None:
            try:
                async for message in requests:
                    if worker.port is port:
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

    async def Upload(
        self, requests: AsyncIterator[pb.UploadRequest], context: Context
    ) -> pb.UploadResponse:
        try:
            opening = await asyncio.wait_for(anext(requests, pb.UploadRequest()), HELLO_SECONDS)
        except TimeoutError:
            opening = pb.UploadRequest()
        port, query_id = self._ports.get(opening.incarnation), opening.query_id
        if port is None or not port.expects(query_id):
            await context.abort(grpc.StatusCode.NOT_FOUND, "Nobody is waiting for that answer.")
        cut_short = Answer(id=query_id, error="The worker moved on before it had sent everything.")
        try:
            data = bytearray()
            async for request in requests:
                data += request.answer
                if request.HasField("chunk"):
                    await port.relay(query_id, request.chunk)
                if len(data) > MAX_ANSWER_BYTES or not port.expects(query_id):
                    return pb.UploadResponse()
            # After a whole tensor the reader has stopped, and never sees this error.
            await port.relay(query_id, Answer.FromString(bytes(data)) if data else cut_short)
        except (DecodeError, asyncio.CancelledError):
            port.deliver(cut_short)
        return pb.UploadResponse()
