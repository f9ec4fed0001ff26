"""Tell stock workers apart, seat them in jobs, and notice when they have gone.

Each run comes on a new connection, with only an IP address, a path and a count of the process's
runs. Workers that share the first two are told apart by their process if it is on this machine,
and are otherwise followed by the count, as far as that goes.
"""

import asyncio
import re
import secrets
import time
from collections import OrderedDict
from itertools import count
from typing import NamedTuple

from stepgate_common.errors import StepgateError
from stepgate_common.transport.address import Address
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.worker_pb2 import Hello
from stepgate_server.core.directory import MAX_NAME
from stepgate_server.core.hub import Hub
from stepgate_server.tfdbg.agent import StockAgent
from stepgate_server.tfdbg.code import Code, Deliveries
from stepgate_server.tfdbg.events import Metadata, Request
from stepgate_server.tfdbg.limits import MAX_CODE_BYTES, MAX_TENSORS_BYTES, Allowance
from stepgate_server.tfdbg.port import StockPort
from stepgate_server.tfdbg.process import LocalProcess, process_at
from stepgate_server.tfdbg.program import StockProgram

MAX_WORKERS = 256
MAX_DORMANT = 32
"""How many workers that seem to have ended are remembered, in case they come back."""
MAX_PROGRAMS = 256
QUIET_SECONDS = 15.0
"""A worker whose process cannot be seen has ended after this silence, plus thrice its longest."""
DEFAULT_JOB = "tensorflow"
ALIKE = "Several TensorFlow workers at {} cannot be told apart by their address."
NAME_THEM = (
    'Give each a path of its own, as in debug.GrpcDebugWrapperSession(sess, "HOST:PORT/w0"). The '
    "TensorBoard wrapper takes a path too, with send_traceback_and_source_code=False, but then "
    "sends no tensors."
)
_NUMBERED = re.compile(r".*?(\d{1,6})(?:[-_]of[-_](\d{1,6}))?", re.IGNORECASE)


class Label(NamedTuple):
    """What a path such as `/mnist/w1-of-4` says. All its parts are optional."""

    job: str
    rank: int | None
    world_size: int | None


def read_label(path: str) -> Label:
    job, _, name = path[-MAX_NAME:].strip("/").rpartition("/")
    numbers = _NUMBERED.fullmatch(name)
    rank, size = (
        (int(each) if each else None for each in numbers.groups()) if numbers else [None] * 2
    )
    if size is not None and not 0 < size <= MAX_WORKERS:
        size = None
    return Label(job or DEFAULT_JOB, rank, size)


class Seat:
    """One worker process, and what it has sent that outlasts a run."""

    def __init__(self, hub: Hub, host: str, path: str, process: LocalProcess | None) -> None:
        self.name = host + path.rstrip("/")
        self.label = read_label(path)
        self.process = process
        self.code = Code()
        self.programs: OrderedDict[Request, StockProgram] = OrderedDict()
        self.run_index = -1
        self.busy = False
        self.has_twin = False
        self.threaded = False
        """Whether it has been seen to make runs from several threads at once."""
        self.longest_gap = 0.0
        hello = Hello(
            incarnation=secrets.token_hex(16),
            job=self.label.job,
            launch="tfdbg",
            world_size=self.label.world_size or MAX_WORKERS,
            host=self.name[:MAX_NAME],
            pid=process.handle.pid if process else 0,
            framework="tensorflow",
            program=process.program[:MAX_NAME] if process else "",
        )
        self.port = StockPort(hub, hello, self._check_life)
        self.agent = StockAgent(self.port)

    def remember(self, request: Request, program: StockProgram) -> None:
        self.programs[request] = program
        self.programs.move_to_end(request)
        if len(self.programs) > MAX_PROGRAMS:
            self.programs.popitem(last=False)

    def _check_life(self) -> None:
        quiet = time.monotonic() - self.port.moved_at
        if self.process:
            ended = not self.process.alive
        else:
            ended = quiet > QUIET_SECONDS + 3 * self.longest_gap
        if ended and not self.busy:
            self.port.leave(done=True)


class Roster:
    """Every stock worker of one server."""

    def __init__(self, hub: Hub) -> None:
        self.tensor_room = Allowance(MAX_TENSORS_BYTES)
        self.code_room = Allowance(MAX_CODE_BYTES)
        self.deliveries = Deliveries(self.code_room)
        self._hub = hub
        self._seats: list[Seat] = []

    async def seat(self, peer: Address, metadata: Metadata, *, fresh: bool) -> Seat | None:
        """Return the worker that began a run, now busy; None if there is no room for another.

        A run is `fresh` if its graph came with it, as the first of every process does.
        """
        name, process = peer.host + metadata.path.rstrip("/"), None
        # The look-up is slow, so it is made only where it can change the answer.
        rivals = [seat for seat in self._named(name) if seat.process and seat.port.job]
        if fresh or len(rivals) > 1:
            process = await asyncio.to_thread(process_at, peer)
        seat = self._recognise(name, metadata.run_index, process, fresh)
        if seat is None:
            self._retire(name, process)
            seat = Seat(self._hub, peer.host, metadata.path, process)
            seat.port.hello.starting = fresh
        else:
            seat.longest_gap = max(seat.longest_gap, time.monotonic() - seat.port.moved_at)
        if seat.port.job is None and not self._admit(seat):
            return None
        seat.busy, seat.run_index = True, metadata.run_index
        return seat

    def drop(self, seat: Seat) -> None:
        """Forget a worker whose stream broke."""
        seat.port.leave(done=False)
        if seat in self._seats:
            self._seats.remove(seat)

    def program(self, seat: Seat, request: Request) -> StockProgram | None:
        """Return the graph of a run that came without one. A twin may have been sent it."""
        for holder in (seat, *(self._named(seat.name) if seat.has_twin else ())):
            if program := holder.programs.get(request):
                seat.remember(request, program)
                return program
        return None

    def _named(self, name: str) -> list[Seat]:
        return [seat for seat in self._seats if seat.name == name]

    def _recognise(
        self, name: str, run_index: int, process: LocalProcess | None, fresh: bool
    ) -> Seat | None:
        idle = [seat for seat in self._named(name) if not seat.busy]
        idle = [seat for seat in idle if not (process and seat.process and seat.process != process)]
        earlier = [seat for seat in idle if seat.run_index < run_index]
        # The runs of two threads can come out of order.
        fitting = earlier or ([] if fresh else idle)

        def fit(seat: Seat) -> tuple[bool, bool, int]:
            return seat.run_index + 1 == run_index, seat.port.job is not None, seat.run_index

        return max(fitting, key=fit, default=None)

    def _retire(self, name: str, successor: LocalProcess | None) -> None:
        """A new process has this name, so those that had it are over, unless seen to be alive."""
        for seat in self._named(name):
            other = seat.process is not None and seat.process != successor and seat.process.alive
            if not seat.busy and not other:
                seat.port.leave(done=True)
        dormant = [seat for seat in self._seats if seat.port.job is None and not seat.busy]
        for place, seat in enumerate(reversed(dormant)):
            if place >= MAX_DORMANT or (seat.process and not seat.process.alive):
                self._seats.remove(seat)

    def _admit(self, seat: Seat) -> bool:
        present = [other for other in self._seats if other.port.job is not None]
        if len(present) >= MAX_WORKERS:
            return False
        hello = seat.port.hello
        if seat not in self._seats:
            taken = {
                other.port.hello.rank for other in present if other.label[::2] == seat.label[::2]
            }
            hello.rank = _choose_rank(seat.label.rank, taken, hello.world_size)
        elif seat.process and not seat.process.alive:
            seat.process = None  # Its twin has been taken for it.
        try:
            job = seat.port.join()
        except StepgateError:
            return False
        if seat.label.world_size is None:  # Such a job is whoever has come so far.
            job.world_size = len(job.workers)
        if seat not in self._seats:
            self._seats.append(seat)
        twins = [other for other in present if other.name == seat.name]
        if twins and not all(each.process for each in (seat, *twins)):
            if not any(twin.has_twin for twin in twins):
                message = ALIKE.format(hello.host)
                finding = Finding(kind="workers_alike", message=message, fix=NAME_THEM)
                finding.subject, finding.evidence = hello.host, "observed"
                seat.agent.record(finding)
            for twin in (seat, *twins):
                twin.has_twin = True
        return True


def _choose_rank(wanted: int | None, taken: set[int], world_size: int) -> int:
    if wanted is not None and wanted < world_size and wanted not in taken:
        return wanted
    # In a full job this is a rank that is taken, for which the hub opens another job.
    return next(rank for rank in count() if rank not in taken) % world_size
