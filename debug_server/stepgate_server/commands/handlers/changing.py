"""Commands that change or keep a stop: `set`, `skip` and `save`."""

import asyncio
import re
import secrets
from collections.abc import Callable
from functools import partial

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Role
from stepgate_common.inspection import display
from stepgate_common.language.expressions import tensor_names
from stepgate_common.wording import name_ranks
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.inspect_pb2 import Query, WriteQuery
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_server.commands.blocks import Block, download, record, text
from stepgate_server.commands.call import Call, indivisibly
from stepgate_server.commands.table import RANK, command
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State, Worker

CONFIRM_SECONDS = 10.0
"""How long the ranks have to say that they know of a `skip`."""


def _require_one_point(
    job: Job, workers: list[Worker], what: str, point: Callable[[Worker], object | None]
) -> None:
    """Refuse unless these ranks are at one step, and have one `point` in it that is not None."""
    places = {(worker.status.position.step, point(worker)) for worker in workers}
    if not job.complete or len(places) > 1 or places.pop()[1] is None:
        raise StepgateError(
            f"{what} must reach every rank at the same point, and they are not all held at one. "
            "Nothing was changed. `step` brings them to one gate."
        )


def _held_at(worker: Worker) -> tuple[int, bool, str] | None:
    """During an update the op matters too: past it, the variable has already changed."""
    stop = worker.status.stop
    op = stop.op if stop.updating else ""
    return (stop.place, stop.updating, op) if worker.state is State.HELD else None


def _cannot_move(worker: Worker) -> bool | None:
    """A rank that is blocked outside a collective may only be slow, and be updating by now."""
    waiting = worker.state is State.BLOCKED and worker.status.collective.inside
    return True if waiting or worker.state is State.HELD else None


def _spared(job: Job) -> list[Worker]:
    """Return the ranks that a NaN never reached, and that have updated weights of their own.

    A later stage of a pipeline is one, when the NaN was born in an earlier stage's backward pass.
    """
    step, workers = job.step, job.workers.values()
    behind = [worker for worker in workers if worker.status.position.step == step]
    groups = {worker.history.replica_group for worker in behind} - {""}
    # Who is a replica of whom is known only once a step has been sampled.
    if not step or not any(worker.status.stop.reason == pb.REASON_FAULT for worker in behind):
        return []
    return [w for w in workers if w not in behind and w.history.replica_group not in groups]


async def _try_write(workers: list[Worker], write: WriteQuery) -> None:
    trial = WriteQuery(tensor=write.tensor, expression=write.expression, dry_run=True)
    answers = await asyncio.gather(*(worker.ask(Query(write=trial)) for worker in workers))
    pairs = [answer.stats.tensors for answer in answers]
    if len({old.fingerprint for old, _ in pairs}) < len({new.fingerprint for _, new in pairs}):
        raise StepgateError(
            f"That gives {write.tensor} a different value on each rank, so the replicas would "
            "diverge. Nothing was changed. Use only variables and numbers in the expression."
        )


async def _write(workers: list[Worker], write: WriteQuery) -> list[TensorStats]:
    """Return the old and the new value's summaries. If only some ranks took it, say which."""
    asked = (worker.ask(Query(write=write)) for worker in workers)
    answers = await asyncio.gather(*asked, return_exceptions=True)
    changed, failures = {}, {}
    for worker, answer in zip(workers, answers, strict=True):
        if isinstance(answer, BaseException):
            failures[worker.rank] = answer
        else:
            changed[worker.rank] = list(answer.stats.tensors)
    if not failures:
        return changed[workers[0].rank]
    error = next(iter(failures.values()))
    if not changed:
        raise error
    raise StepgateError(
        f"{write.tensor} was changed on {name_ranks(changed)}, but perhaps not on "
        f"{name_ranks(failures)}. {error} Before going on, `diff {write.tensor}` shows whether "
        "they differ, and `set` with plain numbers makes them agree."
    )


@command(
    "set",
    "change",
    "TENSOR = EXPRESSION",
    options=[RANK],
    examples=["set learning_rate = 0.01", "set Softmax:0 = clip(`Softmax:0`, 1e-7, 1)"],
    words=(1, None),
    completes="tensor",
    needs=[Capability.SET],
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
        workers = list(job.workers.values())
        _require_one_point(job, workers, "A change to a variable", _held_at)
    write = WriteQuery(change_id=secrets.token_hex(8), tensor=tensor, expression=parts[2])
    stop = job.stop_number
    await _try_write(workers, write)
    call.still_at(job, stop)
    old, new = await indivisibly(job, partial(_write, workers, write))
    change = {
        "tensor": tensor,
        "on": name_ranks(worker.rank for worker in workers),
        "was": display.summary_line(old),
        "now": display.summary_line(new),
    }
    return [record("change", change)]


@command("skip", "change", examples=["skip"], needs=[Capability.SKIP])
async def skip(call: Call) -> list[Block]:
    """Drop this step's update on every rank. The step still counts.

    It takes effect when the job goes on. At a gate, it drops the update of the step that follows.
    """
    job = call.stopped_job()
    spared = _spared(job)
    workers = [worker for worker in job.workers.values() if worker not in spared]
    _require_one_point(job, workers, "A skip", _cannot_move)
    if any(worker.status.stop.updating for worker in workers):
        raise StepgateError("This step's update has begun. `step`, then `skip` drops the next.")
    if job.hung or any(worker.status.stop.place == pb.PLACE_ERROR for worker in workers):
        raise StepgateError("This step has failed, so there is no update to drop.")
    step = job.step

    async def tell_all() -> None:
        before = job.skip_step
        job.set_skip(step)
        seq = job.seq

        def unaware() -> list[int]:
            return [each.rank for each in workers if not each.live or each.status.seq < seq]

        if not await call.hub.until(lambda: not unaware(), CONFIRM_SECONDS):
            job.set_skip(before)
            raise StepgateError(
                f"In {CONFIRM_SECONDS:g} s, {name_ranks(unaware())} did not confirm the skip, so "
                "it was withdrawn from every rank. See `workers`, then try again."
            )
        job.skipped.append(step)

    await indivisibly(job, tell_all)
    ranks = name_ranks(worker.rank for worker in spared)
    but = f", except on {ranks}, where it was finite and has been applied" if spared else ""
    return [text(f"The update of step {step} will be dropped{but}. `step` or `continue` to go on.")]


@command(
    "save",
    "change",
    "FILE",
    options=[RANK],
    examples=["save nan.step"],
    words=(1, 1),
    needs=[Capability.SAVE],
)
async def save(call: Call) -> list[Block]:
    """Save this run's inputs, weights and random draws to a file on the console's machine.

    `stepgate replay FILE` then reproduces the run, with no job and no server.
    """
    return [download(call.words[0], None, call.held_worker().rank)]
