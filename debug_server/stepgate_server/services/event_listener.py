"""tensorflow.EventListener: the service that TensorFlow's own debug wrappers and hooks call."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import grpc

from stepgate_common.transport.address import Address
from stepgate_server.core.hub import Hub
from stepgate_server.tfdbg.code import Code, read_sources
from stepgate_server.tfdbg.conversation import Conversation
from stepgate_server.tfdbg.messages import ProtocolError
from stepgate_server.tfdbg.process import process_at
from stepgate_server.tfdbg.roster import Roster

MAX_STREAMS = 1024
MAX_UNREAD_REPLIES = 4096
FIRST_EVENT_SECONDS = 60.0
DRAIN_SECONDS = 5.0
"""How long a shutdown waits for runs in progress: a watched run fails if its stream ends early."""
Context = grpc.aio.ServicerContext[Any, Any]


class EventListener:
    """Messages pass as bytes, so that large ones are parsed off the event loop."""

    def __init__(self, hub: Hub) -> None:
        self._roster = Roster(hub)
        self._streams = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def add_to(self, server: grpc.aio.Server) -> None:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(self.SendEvents),
            "SendTracebacks": grpc.unary_unary_rpc_method_handler(self.SendTracebacks),
            "SendSourceFiles": grpc.unary_unary_rpc_method_handler(self.SendSourceFiles),
        }
        handler = grpc.method_handlers_generic_handler("tensorflow.EventListener", methods)
        server.add_generic_rpc_handlers([handler])

    async def drain(self) -> None:
        """Wait for the runs in progress, once the hub has released their workers."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._idle.wait(), DRAIN_SECONDS)

    async def SendTracebacks(self, request: bytes, context: Context) -> bytes:
        try:
            code = await asyncio.to_thread(Code, request)
        except ProtocolError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        peer = _peer(context)
        process = await asyncio.to_thread(process_at, peer)
        self._roster.deliveries.add(peer.host, process, code, len(request))
        return b""

    async def SendSourceFiles(self, request: bytes, context: Context) -> bytes:
        try:
            files = await asyncio.to_thread(read_sources, request)
        except ProtocolError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        self._roster.deliveries.add_sources(_peer(context).host, files)
        return b""

    async def SendEvents(self, requests: AsyncIterator[bytes], context: Context) -> None:
        if self._streams >= MAX_STREAMS:
            message = f"The server has {MAX_STREAMS} TensorFlow runs open. Start another one."
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._streams += 1
        self._idle.clear()
        try:
            await self._converse(requests, context)
        except asyncio.TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "No event came.")
        except ProtocolError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        finally:
            self._streams -= 1
            if not self._streams:
                self._idle.set()

    async def _converse(self, requests: AsyncIterator[bytes], context: Context) -> None:
        # A worker reads only while it waits, so a write must never keep us from reading.
        replies: asyncio.Queue[bytes | None] = asyncio.Queue()

        def send(reply: bytes) -> None:
            if reply or replies.qsize() < MAX_UNREAD_REPLIES:
                replies.put_nowait(reply)

        async def speak() -> None:
            with suppress(grpc.aio.BaseError):
                while (reply := await replies.get()) is not None:
                    await context.write(reply)

        # Sent now, so that a refusal does not race with the first reply to send it.
        await context.send_initial_metadata(())
        conversation = Conversation(self._roster, _peer(context), send)
        speaking = asyncio.create_task(speak())
        try:
            event = await asyncio.wait_for(anext(requests, None), FIRST_EVENT_SECONDS)
            while event is not None:
                if replies.qsize() > 2 * MAX_UNREAD_REPLIES:
                    raise ProtocolError("The worker does not read its replies.")
                await conversation.hear(event)
                event = await anext(requests, None)
            await conversation.end()
            replies.put_nowait(None)
            await speaking
        finally:
            conversation.close()
            speaking.cancel()


def _peer(context: Context) -> Address:
    """Read a peer such as `ipv6:%5B::1%5D:5000`."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    address = Address(host.strip("[]"), int(port) if port.isdigit() else 0)
    # One worker may resolve `localhost` to ::1 for its tracebacks, and to 127.0.0.1 for its runs.
    return Address("127.0.0.1", address.port) if address.host == "::1" else address
