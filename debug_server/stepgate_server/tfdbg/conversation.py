"""One `SendEvents` stream, which is one `Session.run`: what each event means, and when to reply."""

import asyncio
from collections.abc import Callable

from stepgate_common.transport.address import Address
from stepgate_server.tfdbg.code import Code
from stepgate_server.tfdbg.events import Arrival, GraphChunks, Metadata, TensorChunks, read_metadata
from stepgate_server.tfdbg.limits import weighing
from stepgate_server.tfdbg.messages import ProtocolError, parse
from stepgate_server.tfdbg.partitions import Partitions, read_partitions
from stepgate_server.tfdbg.program import StockProgram
from stepgate_server.tfdbg.roster import ALIKE, NAME_THEM, Roster, Seat
from stepgate_server.tfdbg.run import StockRun
from stepgate_server.tfdbg.switches import Switches

RESCUE_SECONDS = 2.0
"""A worker that is silent for this long after a tensor that nobody asked for is released."""
MAX_RESCUE_REPLIES = 256
# TensorFlow files the states under the address without its path, and looks them up with it.
_PATH = (
    "TensorFlow's TensorBoard wrapper and hook send no tensors to an address with a path. "
    "Drop the path, or use debug.GrpcDebugWrapperSession."
)
# Threads share a stream, and the first run to end closes it under the others.
_THREADS = (
    "This worker makes runs from several threads at once, and TensorFlow can crash if it is then "
    'asked for tensors. Pass thread_name_filter="MainThread" to its wrapper.'
)


class Conversation:
    """A worker that cannot be seated is answered at once, and so trains on undebugged."""

    def __init__(self, roster: Roster, peer: Address, send: Callable[[bytes], None]) -> None:
        self._roster = roster
        self._peer = peer
        self._switches = Switches(send)
        self._graphs = GraphChunks(roster.code_room)
        self._tensors = TensorChunks(roster.tensor_room)
        self._seat: Seat | None = None
        self._run: StockRun | None = None
        self._steps = 0
        self._rescue: asyncio.TimerHandle | None = None

    async def hear(self, data: bytes) -> None:
        """Act on one event. This returns only when the worker may go on."""
        self._call_off_rescue()
        event = await weighing(len(data), lambda: parse("Event", data))
        if event.HasField("graph_def"):
            if await weighing(len(data), lambda: self._graphs.add(event.graph_def)):
                self._switches.reply()
        elif event.HasField("log_message"):
            await self._begin(read_metadata(event.log_message.message))
        elif event.HasField("summary"):
            if arrival := await weighing(len(data), lambda: self._tensors.add(event)):
                await self._take(arrival)
        else:
            raise ProtocolError("An event holds no graph, no metadata and no tensor.")
        if self._switches.may_be_stuck:
            self._rescue = asyncio.get_running_loop().call_later(
                RESCUE_SECONDS * self._switches.exact, self._switches.rescue, MAX_RESCUE_REPLIES
            )

    async def end(self) -> None:
        """The worker has finished the run, and waits for the stream to end."""
        self._call_off_rescue()
        self._switches.close()
        if self._seat and self._run:
            self._run.program.run_count += 1
            await self._seat.agent.end(self._run, self._steps)
            self._seat.busy, self._seat = False, None

    def close(self) -> None:
        """Let go of everything. Unless the run had ended, its worker is lost."""
        self._call_off_rescue()
        self._switches.close()
        if self._seat:
            self._roster.drop(self._seat)
        self._seat = self._run = None

    def _call_off_rescue(self) -> None:
        if self._rescue:
            self._rescue.cancel()

    async def _begin(self, metadata: Metadata) -> None:
        graphs, self._graphs = self._graphs, GraphChunks(self._roster.code_room)
        fresh, partitions = bool(graphs.whole) or graphs.too_large, None
        if graphs.whole:
            feeds = metadata.request.feeds
            partitions = await asyncio.to_thread(read_partitions, graphs.whole, feeds)
        seat = self._seat = self._seat or await self._roster.seat(self._peer, metadata, fresh=fresh)
        if seat is None:
            self._switches.reply()
            return
        known = None if fresh else self._roster.program(seat, metadata.request)
        program = known or await self._learn(seat, metadata, partitions or Partitions())
        run = StockRun(program, seat.code, seat.port.gate.step, self._roster.tensor_room)
        first = self._run is None
        seat.threaded |= not first
        run.obstacle = _THREADS if seat.threaded else _PATH if metadata.path else ""
        if seat.has_twin:
            run.remarks = [f"{ALIKE.format(seat.name)} {NAME_THEM}"]
        # Tensors name no run, so of several at once, one that trains is the one to follow.
        if self._run is None or program.info.training or not self._run.info.training:
            self._run = run
        self._run.obstacle = run.obstacle
        self._steps += program.info.training
        await seat.agent.begin(self._run)
        await self._release(seat, self._run, ask=True, first=first)

    async def _learn(self, seat: Seat, metadata: Metadata, partitions: Partitions) -> StockProgram:
        request, roster = metadata.request, self._roster
        if partitions.nodes and not metadata.path:  # An address with a path carries no tracebacks.
            sent = roster.deliveries.claim(self._peer.host, seat.process, [*partitions.nodes])
            seat.code = sent or seat.code
        program = await asyncio.to_thread(StockProgram, request, partitions, seat.code)
        names = sum(len(name) + 64 for names in request for name in names)
        if not roster.code_room.take(program, program.size + names):
            seat.programs.pop(request, None)
            return StockProgram(request, Partitions(), Code())
        seat.remember(request, program)
        return program

    async def _take(self, arrival: Arrival) -> None:
        seat, run, switches = self._seat, self._run, self._switches
        tensor = run.program.tensor_of.get(arrival.watch) if run else None
        waits, held = switches.waits(arrival.watch), False
        ungated = run is not None and tensor is not None and not run.program.watches[tensor].gated
        if not ungated and not switches.knows(arrival.watch):
            switches.note_stray(arrival.watch)
        if seat and run and tensor and tensor in run.program.carried:
            waiting = waits and switches.exact
            held = await seat.agent.saw(run, tensor, arrival.value, waiting=waiting)
        if waits and seat and run:
            await self._release(seat, run, ask=held)

    async def _release(self, seat: Seat, run: StockRun, *, ask: bool, first: bool = False) -> None:
        """Send the one reply that the worker is waiting for."""
        wanted = await seat.agent.needs(run) if ask and self._switches.exact else {}
        if seat.agent.free:
            self._switches.reply_all_off()
            return
        run.ask_for(wanted)
        watches = run.program.watches
        states = {
            watches[name].name: waits for name, waits in wanted.items() if watches[name].gated
        }
        # An ungated op sends anyway, so it can safely be told to wait only before the run. Under
        # an address with a path, TensorFlow would not obey.
        if first and not run.obstacle and any(wanted.values()):
            carried = (watches[name] for name in run.program.carried)
            states.update({watch.name: True for watch in carried if not watch.gated})
        self._switches.reply(None if seat.threaded else states)
