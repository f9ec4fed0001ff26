"""stepgate.v1.ConsoleService."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc

from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_common.transport.channels import UNSUPPORTED
from stepgate_protos.v1 import console_pb2 as pb
from stepgate_protos.v1.inspect_pb2 import Query
from stepgate_server.commands import execute
from stepgate_server.commands.call import Call
from stepgate_server.commands.completion import complete
from stepgate_server.commands.notices import notice
from stepgate_server.core.events import JobEvent
from stepgate_server.core.hub import Hub

MAX_NOTICES = 256
MAX_SUBSCRIBERS = 256
Context = grpc.aio.ServicerContext[Any, Any]


class ConsoleService:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._subscribers = 0

    async def Execute(self, request: pb.ExecuteRequest, context: Context) -> pb.ExecuteResponse:
        return await execute(self._hub, request)

    def _shown(self, name: str, stop: int) -> None:
        if stop and (job := self._hub.jobs.get(name)):
            job.shown_stop = stop

    async def Complete(self, request: pb.CompleteRequest, context: Context) -> pb.CompleteResponse:
        return await complete(self._hub, request)

    async def Subscribe(
        self, request: pb.SubscribeRequest, context: Context
    ) -> AsyncIterator[pb.SubscribeResponse]:
        if self._subscribers >= MAX_SUBSCRIBERS:
            message = f"The server has {MAX_SUBSCRIBERS} consoles. Close one first."
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        waiting: deque[pb.SubscribeResponse] = deque(maxlen=MAX_NOTICES)
        ready, dropped = asyncio.Event(), 0

        def listen(event: JobEvent) -> None:
            nonlocal dropped
            dropped += len(waiting) == MAX_NOTICES
            waiting.append(notice(event))
            ready.set()

        self._subscribers += 1
        self._hub.listeners.append(listen)
        try:
            with self._hub.console():
                yield pb.SubscribeResponse()
                while await ready.wait():
                    response = waiting.popleft()
                    response.dropped, dropped = dropped, 0
                    if not waiting:
                        ready.clear()
                    self._shown(response.job, response.stop)
                    yield response
        finally:
            self._subscribers -= 1
            self._hub.listeners.remove(listen)

    async def ReadTensor(
        self, request: pb.ReadTensorRequest, context: Context
    ) -> AsyncIterator[pb.ReadTensorResponse]:
        try:
            call = Call(self._hub, request.context)
            worker, shards, wanted = call.held_worker(), call.shards(), request.read.expression
            query = Query(stop=worker.status.stop.number, read=request.read)
            sharded = wanted and await shards.are_in(wanted)
            source = shards.read(wanted) if sharded else worker.reach().read(query)
            async with aclosing(source) as chunks:
                async for chunk in chunks:
                    yield pb.ReadTensorResponse(chunk=chunk)
        except StepgateError as error:
            marks = (UNSUPPORTED,) if isinstance(error, UnsupportedError) else ()
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:2000], marks)
