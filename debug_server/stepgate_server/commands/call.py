"""One call of a command: its arguments, and the job and rank that it is about."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stepgate_common.errors import StepgateError
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_protos.v1.console_pb2 import Context
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, text
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.sharded import Shards
from stepgate_server.commands.table import positive
from stepgate_server.core.hub import Hub
from stepgate_server.core.job import Job
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State, Worker

SETTINGS = {
    "graph_recursion_depth": (20, "How deep `li -r` and `lo -r` go."),
    "library_frames": (0, "1 to have `bt`, `up` and `next` take in the frames of libraries."),
    "page_size": (0, "Rows on a page; 0 fits the screen."),
}
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MARGIN, _SMALLEST_PAGE = 6, 5


def refuse_if_changing(job: Job) -> None:
    if job.changing:
        raise StepgateError(
            "A `set`, `skip`, `rewind` or `py` is on its way to the ranks. Try again shortly."
        )


async def indivisibly(job: Job, change: Callable[[], Awaitable[_Result]]) -> _Result:
    """Make a change that neither resuming the job nor the console's going away can cut short."""
    refuse_if_changing(job)
    job.change = task = asyncio.ensure_future(change())
    return await asyncio.shield(task)


@dataclass
class Call:
    hub: Hub
    context: Context
    """The console's state. What a command leaves in it goes back to the console."""
    name: str = ""
    words: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    rows: int = 40
    columns: int = 80

    def count(self) -> int:
        """Return the N of a command such as `step [N]`, which is 1 if it is left out."""
        return read_word(f"`{self.name}`", self.words[0], positive) if self.words else 1

    def find_job(self) -> Job | None:
        """Return the job in focus, moving the focus to a new job where the old one has ended."""
        jobs, context = self.hub.jobs, self.context
        job = jobs.get(context.job)
        if job is None and not context.pinned:
            job = max(
                reversed(jobs.values()),
                key=lambda each: not each.ended or isinstance(each, RecordedJob),
                default=None,
            )
        elif job is not None and job.ended_at is not None and not context.pinned:
            job = next((new for new in jobs.values() if new.started_at >= job.ended_at), job)
        if job is not None and job.name != context.job:
            self.turn_to(job)
        return job

    def turn_to(self, job: Job) -> None:
        if self.context.job:
            self.context.ClearField("rank")
        self.context.job, self.context.stop = job.name, 0

    def job(self) -> Job:
        if job := self.find_job():
            return job
        if self.context.pinned:
            raise StepgateError(f"The job {self.context.job} is gone. `jobs` lists the others.")
        raise StepgateError(
            "No job has joined yet. Point a worker at this server, then `wait` for it."
        )

    def live_job(self) -> Job:
        """Return the job, if it has not ended."""
        job = self.job()
        if isinstance(job, RecordedJob) and not job.stops:
            raise StepgateError(
                f"The recording has no stop of {job.name}, so no tensors. "
                "`findings` and `plot` show what it kept."
            )
        if job.ended:
            raise StepgateError(f"The job {job.name} has ended. `findings` shows what it left.")
        return job

    def stopped_job(self) -> Job:
        """Return the job, if it is at the stop that this console last saw."""
        job = self.live_job()
        if not job.stopped:
            raise StepgateError(f"The job {job.name} is running. `pause` it, or `wait` for a stop.")
        self.still_at(job, self.context.stop or job.stop_number)
        return job

    def still_at(self, job: Job, stop: int) -> None:
        """Refuse if the job has left a stop, as it may whenever a command waits."""
        if job.stop_number != stop:
            raise StepgateError(
                f"Another console has moved the job, to {views.where(self.worker(job))}. "
                "Nothing was done; repeat the command if you still mean it."
            )

    def worker(self, job: Job) -> Worker:
        """Return the rank that was asked for, else the one in focus, else the stop's cause."""
        rank = self.options.get("rank")
        if rank is None:
            rank = self.context.rank if self.context.HasField("rank") else job.focus
        if rank not in job.workers:
            raise StepgateError(f"The job {job.name} has no rank {rank}. `workers` lists them.")
        return job.workers[rank]

    def held_worker(self) -> Worker:
        job = self.stopped_job()
        worker = self.worker(job)
        if worker.state is not State.HELD:
            raise StepgateError(
                f"Only a held rank can answer, and rank {worker.rank} "
                f"{views.why_silent(job, worker)}. "
                "`stacks` shows where it is; `focus RANK` picks another."
            )
        return worker

    async def index(self) -> NodeIndex:
        return await self.held_worker().index()

    async def stats(self, tensors: Sequence[str], *, bins: int = 0) -> dict[str, TensorStats]:
        """Return summaries as the rank in focus has them, by the names given."""
        if not tensors:
            return {}
        return dict(zip(tensors, await self.shards().stats(tensors, bins), strict=True))

    def shards(self) -> Shards:
        return Shards(self.job(), self.held_worker())

    @property
    def frame(self) -> int:
        """The script's frame that was chosen at this stop, on the rank that is asked."""
        return self.context.frame if self.context.frame_of == self._place() else 0

    def choose_frame(self, number: int) -> None:
        self.context.frame, self.context.frame_of = number, self._place()

    def _place(self) -> str:
        job = self.job()
        return f"{job.name}/{job.stop_number}/{self.worker(job).rank}/{self.libraries:d}"

    @property
    def libraries(self) -> bool:
        return bool(self.setting("library_frames"))

    def setting(self, name: str) -> int:
        value = self.context.settings.get(name, "")
        return int(value) if value.isascii() and value.isdigit() else SETTINGS[name][0]

    @property
    def page_size(self) -> int:
        return self.setting("page_size") or max(_SMALLEST_PAGE, self.rows - _MARGIN)

    def page(self, items: Sequence[_Item], each: int = 1) -> tuple[Sequence[_Item], list[Block]]:
        """Return the page asked for, of items `each` lines high, and a pointer to the rest."""
        size = max(1, self.page_size // each)
        if self.options.get("all"):
            return items, []
        number, pages = self.options.get("page") or 1, max(1, -(-len(items) // size))
        if number > pages:
            raise StepgateError(f"There is no page {number}: the last is {pages}.")
        onward = f"`--page {number + 1}` shows the next, " * (number < pages)
        footer = text(f"Page {number} of {pages}: {onward}`--all` all {len(items):,}.", "more")
        return items[(number - 1) * size : number * size], [footer] * (pages > 1)
