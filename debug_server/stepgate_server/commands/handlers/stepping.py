"""Commands that move by lines of the script's Python: `next` and `finish`."""

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.commands.blocks import Block
from stepgate_server.commands.call import Call
from stepgate_server.commands.handlers.frames import frames_of
from stepgate_server.commands.handlers.moving import move, ready
from stepgate_server.commands.table import command

_NEEDS = [Capability.MOVE, Capability.PYTHON]


async def _by_lines(call: Call, *, finish: bool) -> list[Block]:
    job = await ready(call)
    stop, worker, frame = job.stop_number, call.held_worker(), call.frame
    if len(await frames_of(call)) <= frame + finish:
        raise StepgateError(
            "No frame of your code lies outside this one. `next` goes on by a line; `continue` to "
            "the end."
            if finish
            else "This rank is in none of your code. `config set library_frames 1` takes in more."
        )
    call.still_at(job, stop)
    start = worker.status.stop.location
    wanted = pb.LineMove(start=start, frame=frame, libraries=call.libraries, finish=finish)
    return await move(call, job, goal=pb.Goal(line_move=wanted))


@command("next n", "execution", examples=["next"], needs=_NEEDS)
async def next_(call: Call) -> list[Block]:
    """Run to the next statement of the chosen frame, or of the one that it returns to.

    The ranks that are held on the same line move with it. The others go on until they wait for it.
    """
    return await _by_lines(call, finish=False)


@command("finish fin", "execution", examples=["finish"], needs=_NEEDS)
async def finish(call: Call) -> list[Block]:
    """Run until the chosen frame has returned, and show what it returned."""
    return await _by_lines(call, finish=True)
