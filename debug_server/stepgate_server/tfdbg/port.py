"""The hub's side of a stock worker: directives in, statuses out, and answers while it is held."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable

from stepgate_common.control.capabilities import Capability
from stepgate_common.control.gate import GateState
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Array
from stepgate_common.tensors.codec import encode
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.inspect_pb2 import Answer, Query
from stepgate_protos.v1.tensor_pb2 import TensorChunk
from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

_REFUSALS = {
    capability: f"Stock TensorFlow {why}"
    for capability, why in {
        Capability.SET: "ignores values sent by a debugger. Change it in the script instead.",
        Capability.SKIP: "cannot drop an update. Stop the worker to keep its last checkpoint.",
        Capability.REWIND: "keeps no states. Restart it from a checkpoint.",
        Capability.HISTORY: "sends only its loss. Try `break GLOB if norm > 1000`.",
        Capability.SAVE: "cannot replay a run. `pt NAME -w FILE` saves one tensor.",
        Capability.ABORT: "cannot be ended from here. End its process, or `detach`.",
        Capability.EPOCHS: "does not tell its epochs. Use `step N`.",
        Capability.HEALTH_CHECKS: "runs no health checks. Try `break GLOB if norm > 1000`.",
        Capability.STACKS: "does not send its Python stacks. `ps` shows the lines that made ops.",
        Capability.PYTHON: "does not show the script's Python. `ps` shows the lines that made ops.",
    }.items()
}
_log = logging.getLogger("stepgate.server")

Answering = Callable[[Query], Answer | Array]


class StockPort:
    """Implements `core.worker.Port`. Holding a stock worker is awaiting `hold` before a reply."""

    def __init__(self, hub: Hub, hello: pb.Hello, on_beat: Callable[[], None]) -> None:
        self.refusals = _REFUSALS
        self.hello = hello
        hello.offers[:] = (Capability.MOVE.value, Capability.BREAK.value)
        self.gate = GateState()
        self.position = pb.Position()
        self.moved_at = time.monotonic()
        self.job: Job | None = None
        """None while the hub does not count this worker."""
        self._hub = hub
        self._on_beat = on_beat
        self._worker: Worker | None = None
        self._directed = asyncio.Event()
        self._answering: Answering | None = None
        self._one_query = asyncio.Lock()

    def join(self) -> Job:
        """Enter the hub, or come back to it. Raises StepgateError if it refuses."""
        self.hello.directive.CopyFrom(self.gate.directive)
        message = pb.LinkRequest(hello=self.hello, status=self._status())
        self.job, self._worker = self._hub.join(message, self)
        return self.job

    def leave(self, *, done: bool) -> None:
        if self.job and self._worker:
            self.report(done=done)
            self._hub.leave(self.job, self._worker, self)
            self._hub.update(self.job)  # So that the job ends before its successor begins.
        self.job = None

    def report(self, message: pb.LinkRequest | None = None, *, done: bool = False) -> None:
        if self.job and self._worker and self._worker.port is self:
            message = message or pb.LinkRequest()
            message.status.CopyFrom(self._status())
            message.status.done = done
            self._hub.receive(self.job, self._worker, message)

    async def hold(self, stop: pb.Stop, answering: Answering) -> None:
        """Return when a directive releases this stop."""
        self.gate.enter(stop)
        self._answering = answering
        try:
            self.report()
            while not self.gate.try_leave():
                self._directed.clear()
                await self._directed.wait()
        finally:
            self._answering, self.moved_at = None, time.monotonic()
        self.report()

    def direct(self, directive: pb.Directive) -> None:
        self.gate.apply(directive)
        self._directed.set()
        asyncio.get_running_loop().call_soon(self.report)

    def beat(self, attended: bool) -> None:
        loop = asyncio.get_running_loop()
        loop.call_soon(self.report)
        loop.call_soon(self._on_beat)

    def close(self) -> None:
        self.direct(pb.Directive())
        self.job = None

    async def ask(self, query: Query) -> Answer:
        if query.HasField("stacks"):
            raise StepgateError(_REFUSALS[Capability.STACKS])
        answer = await self._answer(query)
        if not isinstance(answer, Answer):
            raise StepgateError("A tensor must be read, and not asked for.")
        return answer

    async def read(self, query: Query) -> AsyncGenerator[TensorChunk, None]:
        value = await self._answer(query)
        if isinstance(value, Answer):
            raise StepgateError(value.error)
        chunks = await asyncio.to_thread(encode, value)
        while chunk := await asyncio.to_thread(next, chunks, None):
            yield chunk

    async def _answer(self, query: Query) -> Answer | Array:
        async with self._one_query:
            answering, stop = self._answering, self.gate.stop
            if answering is None or stop is None or query.stop not in (0, stop.number):
                raise StepgateError(f"Rank {self.hello.rank} has moved on. Try `wait`, then again.")
            try:
                return await asyncio.to_thread(answering, query)
            except Exception as error:
                _log.exception("a query about a stock worker failed")
                raise StepgateError(f"The server could not answer: {error!r:.500}") from None

    def _status(self) -> pb.Status:
        status = self.gate.report()
        status.position.CopyFrom(self.position)
        status.position.step = self.gate.step
        if not status.HasField("stop"):
            status.idle_seconds = time.monotonic() - self.moved_at
        return status
