"""Commands that change or keep a stop: `set`, `skip` and `save`."""

import asyncio
import re
import secrets

from stepgate_protos.errors import StepgateError
from stepgate_protos.expressions import tensor_names
from stepgate_protos.frame import Role
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.inspect_pb2 import Query, WriteQuery
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, download, record, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.table import RANK, command
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State, Worker
from stepgate_server.rules.reports import name_ranks


def _all_at_one_step(job: Job, what: str, states: tuple[State, ...]) -> list[Worker]:
    workers = list(job.workers.values())
    steps = {worker.status.position.step for worker in workers}
    if not job.complete or len(steps) > 1 or any(each.state not in states for each in workers):
        raise StepgateError(
            f"{what} must reach every rank at the same point, and they are not all held at one. "
            "Nothing was changed. `step` brings them to one gate."
        )
    return workers


@command(
    "set",
    "change",
    "TENSOR = EXPRESSION",
    options=[RANK],
    examples=["set learning_rate = 0.01", "set Softmax:0 = clip(`Softmax:0`, 1e-7, 1)"],
    words=(1, None),
    completes="tensor",
)
async def set_(call: Call) -> list[Block]:
    """Replace a variable, or a tensor of the run in progress, and go on with the new value.

    A variable changes on every rank or on none. Any other tensor changes on the rank in focus, for
    the ops that have yet to read it: stop just after it with `until` or `break`.
    """
    parts = re.fullmatch(r"([^=]+?) ?= ?([^=].*)", " ".join(call.words))
    if not parts:
        raise StepgateError("Usage: set TENSOR = EXPRESSION. For a setting, use `config set`.")
    tensor_names(parts[2])
    job, index = call.stopped_job(), await call.index()
    tensor = index.tensor(parts[1].strip("`")).name
    workers = [call.held_worker()]
    if index.producer[tensor].role is Role.VARIABLE and job.world_size > 1:
        workers = _all_at_one_step(job, "A change to a variable", (State.HELD,))
        if len({worker.status.stop.place for worker in workers}) > 1:
            workers = _all_at_one_step(job, "A change to a variable", ())
    write = WriteQuery(change_id=secrets.token_hex(8), tensor=tensor, expression=parts[2])

    async def on_all(dry_run: bool) -> list[list[TensorStats]]:
        write.dry_run = dry_run
        answers = await asyncio.gather(*(worker.ask(Query(write=write)) for worker in workers))
        return [list(answer.stats.tensors) for answer in answers]

    trial = await on_all(dry_run=True)
    if len({old.fingerprint for old, _ in trial}) < len({new.fingerprint for _, new in trial}):
        raise StepgateError(
            f"That gives {tensor} a different value on each rank, so the replicas would diverge. "
            "Nothing was changed. Use only variables and numbers in the expression."
        )
    call.stopped_job()
    # A console that goes away now must not leave the change half made.
    old, new = (await asyncio.shield(on_all(dry_run=False)))[0]
    change = {
        "tensor": tensor,
        "on": name_ranks(worker.rank for worker in workers),
        "was": views.summary_line(old),
        "now": views.summary_line(new),
    }
    return [record("change", change)]


@command("skip", "change", examples=["skip"])
async def skip(call: Call) -> list[Block]:
    """Drop this step's update on every rank. The step still counts.

    It takes effect when the job goes on. At a gate, it drops the update of the step that follows.
    """
    job = call.stopped_job()
    workers = _all_at_one_step(job, "A skip", (State.HELD, State.BLOCKED))
    if any(worker.status.stop.updating for worker in workers):
        raise StepgateError("This step's update has begun. `step`, then `skip` drops the next.")
    if job.hung or any(worker.status.stop.place == pb.PLACE_ERROR for worker in workers):
        raise StepgateError("This step has failed, so there is no update to drop.")
    job.plan.skip_step = job.step
    job.publish()
    return [text(f"The update of step {job.step} will be dropped. `step` or `continue` to go on.")]


@command("save", "change", "FILE", options=[RANK], examples=["save nan.step"], words=(1, 1))
async def save(call: Call) -> list[Block]:
    """Save this run's inputs, weights and random draws to a file on the console's machine.

    `stepgate replay FILE` then reproduces the run, with no job and no server.
    """
    call.live_job()
    return [download(call.words[0], None, call.held_worker().rank)]
