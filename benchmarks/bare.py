"""The floors: gRPC with raw bytes and none of Stepgate, on the same kinds of server and client."""

import asyncio
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from queue import SimpleQueue
from typing import Any

import grpc

from benchmarks.trainer import next_line
from stepgate_common.transport.address import parse_address
from stepgate_common.transport.channels import open_channel, server_options
from tests.support.processes import ROOT, Lab

CHUNK_BYTES = 2**20


class BareServer:
    def __init__(self) -> None:
        self._streams: list[asyncio.Queue[bytes]] = []
        self._awaited = 0
        self._answered = asyncio.Event()

    async def link(self, requests: AsyncIterator[bytes], context: Any) -> None:
        self._streams.append(outgoing := asyncio.Queue[bytes]())
        while True:
            await context.write(await outgoing.get())
            await anext(requests)
            self._awaited -= 1
            if not self._awaited:
                self._answered.set()

    async def broadcast(self, request: bytes, context: Any) -> bytes:
        """Wait for so many streams, then time one message to each and every answer."""
        while len(self._streams) < int(request):
            await asyncio.sleep(0.1)
        self._awaited, began = len(self._streams), time.perf_counter()
        self._answered.clear()
        for outgoing in self._streams:
            outgoing.put_nowait(b"pause")
        await self._answered.wait()
        return str(time.perf_counter() - began).encode()

    async def download(self, request: bytes, context: Any) -> AsyncIterator[bytes]:
        chunk = bytes(CHUNK_BYTES)
        for _ in range(int(request) // CHUNK_BYTES):
            yield chunk


def start(lab: Lab) -> str:
    process = lab.python("-m", __name__, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    return next_line(process)


def echo(address: str) -> None:
    """Answer broadcasts for ever, on a channel of its own, as a worker does."""
    heard: SimpleQueue[bytes] = SimpleQueue()
    answers: Iterator[bytes] = iter(heard.get, None)
    for message in open_channel(parse_address(address)).stream_stream("/bare/link")(answers):
        heard.put(message)


def broadcast(channel: grpc.Channel, streams: int) -> float:
    return float(channel.unary_unary("/bare/broadcast")(str(streams).encode(), timeout=300))


def download(channel: grpc.Channel, size: int) -> bytearray:
    whole = bytearray()
    for chunk in channel.unary_stream("/bare/download")(str(size).encode(), timeout=300):
        whole += chunk
    return whole


async def _serve() -> None:
    bare, server = BareServer(), grpc.aio.server(options=server_options())
    methods = {
        "link": grpc.stream_stream_rpc_method_handler(bare.link),
        "broadcast": grpc.unary_unary_rpc_method_handler(bare.broadcast),
        "download": grpc.unary_stream_rpc_method_handler(bare.download),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve())
