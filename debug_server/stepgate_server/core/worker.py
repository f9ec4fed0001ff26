"""One worker, as the server knows it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from typing import NamedTuple, Protocol

from async_timeout import timeout

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_common.findings import least_needed
from stepgate_common.frame import Word
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer, GraphQuery, Query, Stacks, StacksQuery
from stepgate_protos.v1.tensor_pb2 import TensorChunk
from stepgate_server.core.history import History

MAX_REPORTS = 100
STACKS_SECONDS = 5.0


class State(Word):
    RUNNING = "running"
    HELD = "held"
    BLOCKED = "blocked"
    LOST = "lost"
    DONE = "done"


class Port(Protocol):
    """The way to a worker: its stream, or something that stands in for one."""

    @property
    def refusals(self) -> Mapping[Capability, str]:
        """For what this kind of worker does not offer, why not and what to do instead."""

    def direct(self, directive: pb.Directive) -> None:
        """Send a directive, replacing any that is not yet sent. Never waits."""

    def beat(self, attended: bool) -> None:
        """Renew the worker's lease."""

    async def ask(self, query: Query) -> Answer:
        """Return the answer, or raise StepgateError if none comes in time."""

    def read(self, query: Query) -> AsyncGenerator[TensorChunk, None]:
        """Yield the value that a ReadQuery asks for, or raise StepgateError."""

    def close(self) -> None:
        """End the connection."""


class StackAnswer(NamedTuple):
    at: float
    stacks: Stacks | None
    """None if the worker did not answer."""


class Worker:
    """One incarnation of a rank."""

    def __init__(self, hello: pb.Hello) -> None:
        # A part of a message keeps the whole of it alive, so only a bare copy is kept.
        bare = copy_of(hello)
        bare.ClearField("directive")
        bare.ClearField("offers")
        bare.DiscardUnknownFields()
        self.hello = copy_of(bare)
        self.rank = hello.rank
        self.offers = frozenset(each for each in Capability if each.value in hello.offers)
        self.port: Port | None = None
        self.status = pb.Status()
        self.state = State.RUNNING
        self.history = History(hello.world_size)
        self.reports: dict[int, Finding] = {}
        """What the worker itself found. The rules turn these into the job's findings."""
        self.released = 0
        self.replay_answered = 0
        """The number of its last request for a joint replay that has had its roster."""
        self.heard_at = time.monotonic()
        self.left_at = 0.0
        """When its last connection ended."""
        self.joined_at = self.stopped_at = self.heard_at
        self.signals_seen = 0
        self.stack_answer: StackAnswer | None = None
        """The outcome of the last `request_stacks`; None until there is one."""
        self._stack_request: asyncio.Task[None] | None = None
        self._index: tuple[int, asyncio.Task[NodeIndex]] | None = None

    @property
    def live(self) -> bool:
        return self.port is not None and not self.status.done

    @property
    def lost(self) -> bool:
        return self.port is None and not self.status.done

    @property
    def steps_done(self) -> int:
        """How many updates this process has made."""
        return max(0, self.status.position.step - self.status.position.first_step)

    @property
    def stop(self) -> pb.Stop | None:
        return self.status.stop if self.status.HasField("stop") else None

    @property
    def own_stop(self) -> pb.Stop | None:
        """The stop, if this worker caused it, and was not merely kept at the gate."""
        stop = self.stop
        if stop is None or stop.reason == pb.REASON_GATE or stop.number <= self.released:
            return None
        return stop

    def receive(self, message: pb.LinkRequest) -> None:
        self.heard_at = time.monotonic()
        if message.HasField("status"):
            if message.status.stop.number != self.status.stop.number:
                self.stopped_at = self.heard_at
            self.status = copy_of(message.status)
        if message.HasField("summary"):
            self.history.add(message.summary)
        for finding in message.findings:
            if finding.id not in self.reports and len(self.reports) >= MAX_REPORTS:
                del self.reports[least_needed(self.reports)]
            report = self.reports[finding.id] = copy_of(finding)
            report.rank = self.rank

    def refusal(self, capability: Capability) -> str:
        return self.reach().refusals.get(capability) or (
            f"Rank {self.rank} does not offer that ({capability}). "
            "Upgrade Stepgate where the job runs."
        )

    def reach(self) -> Port:
        if self.port is None or self.status.done:
            gone = "has finished" if self.status.done else "is lost"
            raise StepgateError(f"Rank {self.rank} {gone}. `workers` shows the other ranks.")
        return self.port

    async def ask(self, query: Query) -> Answer:
        """Ask about the present stop. An answer that is an error is raised."""
        query.stop = self.status.stop.number
        answer = await self.reach().ask(query)
        if answer.HasField("error"):
            raise (UnsupportedError if answer.unsupported else StepgateError)(answer.error)
        return answer

    async def stacks(self, *, work: bool = False, libraries: bool = False) -> Stacks:
        """Ask where the training thread is."""
        query = Query(stacks=StacksQuery(work=work, libraries=libraries))
        return (await self.ask_at_once(query)).stacks

    async def ask_at_once(self, query: Query) -> Answer:
        """For what needs no held thread. Only a frozen process fails to answer that at once."""
        try:
            async with timeout(STACKS_SECONDS):
                return await self.ask(query)
        except asyncio.TimeoutError:
            raise StepgateError(
                f"No answer in {STACKS_SECONDS:g} s: the process is frozen, or in a call that "
                "holds Python's lock."
            ) from None

    def request_stacks(self) -> None:
        """Ask for the stacks and the signs of work, and do not wait."""

        async def fetch() -> None:
            try:
                stacks = await self.stacks(work=True)
            except StepgateError:
                stacks = None
            self.stack_answer = StackAnswer(time.monotonic(), stacks)

        if self._stack_request:
            self._stack_request.cancel()
        self.stack_answer, self._stack_request = None, asyncio.create_task(fetch())

    async def index(self) -> NodeIndex:
        """Return the ops of the run that this worker shows, fetched once for each stop."""
        number = self.status.stop.number
        if self._index is None or self._index[0] != number:
            self._index = number, asyncio.create_task(self._fetch_index())
        try:
            return await asyncio.shield(self._index[1])
        except StepgateError:
            self._index = None
            raise

    def forget_index(self) -> None:
        self._index = None

    async def _fetch_index(self) -> NodeIndex:
        return NodeIndex.from_proto((await self.ask(Query(graph=GraphQuery()))).graph)
