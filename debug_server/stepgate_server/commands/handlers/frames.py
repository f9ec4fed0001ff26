"""Commands on the script's own frames: `bt`, `up`, `down`, `frame` and `locals`."""

from collections.abc import Sequence

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_protos.v1.finding_pb2 import FrameVariables, Location
from stepgate_protos.v1.inspect_pb2 import Query, ScriptAnswer, ScriptQuery
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, plural, record, table, text, tree
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.table import RANK, command, whole_number
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State, Worker

_MAX_FRAME = 1000
KEPT = "The job is gone. These are the numbers and tensors that were kept of its error."


def frame_number(word: str) -> int:
    if (number := whole_number(word)) > _MAX_FRAME:
        raise ValueError("a frame's number, as `bt` shows it")
    return number


def kept_frames(call: Call) -> Sequence[FrameVariables] | None:
    """Return what an error left of a rank's frames; None if the rank can still be asked."""
    job = call.job()
    worker = call.worker(job)
    if worker.live and not isinstance(job, RecordedJob):
        job.require(Capability.PYTHON)
        return None
    errors = [each for each in job.findings if each.frames]
    chosen = call.options.get("rank") is not None or call.context.HasField("rank")
    own = [each for each in errors if each.rank == worker.rank]
    at_stop = [each for each in own if each.id == worker.status.stop.finding]
    if fitting := at_stop or own or errors * (not chosen):
        return fitting[0].frames
    raise StepgateError(
        f"Rank {worker.rank} is gone, and its frames are kept only at an uncaught error. "
        "`findings` shows what the job left."
    )


async def frames_of(call: Call) -> Sequence[Location]:
    if (kept := kept_frames(call)) is not None:
        return [each.location for each in kept]
    return (await call.worker(call.job()).stacks(libraries=call.libraries)).training


async def ask_script(call: Call, worker: Worker, query: ScriptQuery) -> ScriptAnswer:
    query.libraries, query.stuck = call.libraries, worker.state is State.BLOCKED
    ask = worker.ask if worker.state is State.HELD else worker.ask_at_once
    return (await ask(Query(script=query))).script


def kept_frame(kept: Sequence[FrameVariables], number: int) -> FrameVariables:
    if number >= len(kept):
        raise StepgateError(f"Only {plural(len(kept), 'frame')} were kept. `bt` lists them.")
    return kept[number]


async def locals_table(call: Call, number: int) -> Block:
    if (kept := kept_frames(call)) is not None:
        values, title = kept_frame(kept, number).variables, KEPT
    else:
        worker = call.worker(call.job())
        values = (await ask_script(call, worker, ScriptQuery(frame=number))).values
        title = f"Frame {number} has {plural(len(values), 'variable')}"
    rows = [{"name": v.name, "value": v.value} | ({"bad": True} if v.bad else {}) for v in values]
    return table("locals", rows, ["name", "value"], title)


@command("bt backtrace", "python", options=[RANK], examples=["bt", "bt --rank 2"])
async def bt(call: Call) -> list[Block]:
    """List the script's frames on the rank in focus, innermost first. `>` marks the chosen one.

    It works on a rank that is held, blocked, hung or running. At an error it shows the frames
    that failed. `config set library_frames 1` takes in those of libraries too.
    """
    worker, frames = call.worker(call.job()), await frames_of(call)
    head = {"depth": 0, "name": f"rank {worker.rank}", "detail": worker.state.value, "bad": False}
    rows = views.frame_rows(frames)
    for number, row in enumerate(rows):
        row["chosen"] = number == call.frame
        row["name"] = f"{'>' if row['chosen'] else ' '} {row['name']}"
    none = [text("No frame is in your own code. Try `config set library_frames 1`.")]
    return [tree("stacks", [{**head, "ranks": [worker.rank]}, *rows]), *none * (not rows)]


async def _go_to(call: Call, number: int, *, clamp: bool) -> list[Block]:
    frames = await frames_of(call)
    nearest = min(max(number, 0), len(frames) - 1)
    if not frames or (nearest != number and (not clamp or nearest == call.frame)):
        raise StepgateError(f"There is no frame {number}. `bt` lists the {len(frames)} there are.")
    call.choose_frame(nearest)
    at = frames[nearest]
    row = {"frame": nearest, "file": at.file, "line": at.line, "function": at.function}
    place = f"Frame {nearest}: {at.function}, {views.short_place(at.file, at.line)}"
    return [text(f"{place}\n  {at.line} │ {at.text}"), record("frame", row, hidden=list(row))]


@command("up", "python", "[N]", examples=["up", "up 2"], words=(0, 1))
async def up(call: Call) -> list[Block]:
    """Choose the frame that called this one, for `locals`, `p`, `py`, `ps`, `next` and `finish`."""
    return await _go_to(call, call.frame + call.count(), clamp=True)


@command("down", "python", "[N]", examples=["down"], words=(0, 1))
async def down(call: Call) -> list[Block]:
    """Choose the frame that this one called."""
    return await _go_to(call, call.frame - call.count(), clamp=True)


@command("frame", "python", "[N]", examples=["frame 2"], words=(0, 1))
async def frame(call: Call) -> list[Block]:
    """Choose a frame by its number in `bt`, or show the chosen one. Each stop begins at frame 0."""
    number = read_word("`frame`", call.words[0], frame_number) if call.words else call.frame
    return await _go_to(call, number, clamp=False)


@command("locals", "python", options=[RANK], examples=["locals", "locals --rank 2"])
async def locals_(call: Call) -> list[Block]:
    """List the chosen frame's variables, with a summary of each tensor.

    After an uncaught error has ended the job, it lists the numbers and tensors that were kept.
    """
    return [await locals_table(call, call.frame)]
