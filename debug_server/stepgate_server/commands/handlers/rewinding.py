"""`rewind`: go back to weights that `--keep-weights` has kept."""

import asyncio

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_common.wording import name_ranks
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.inspect_pb2 import Query, RewindQuery
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, record, text
from stepgate_server.commands.call import Call, indivisibly, refuse_if_changing
from stepgate_server.commands.parsing import step_among
from stepgate_server.commands.table import command
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State

GATE_SECONDS = 600.0
"""How long the step in progress has to end."""


@command(
    "rewind",
    "change",
    "[step N]",
    examples=["rewind", "rewind step 100"],
    words=(0, 2),
    needs=[Capability.REWIND],
)
async def rewind(call: Call) -> list[Block]:
    """Put back, on all ranks, the weights and the optimizer's state from before step N.

    Alone, it lists the steps that `--keep-weights` has kept. Training goes on with the next
    batches, and steps count on. A step in progress is first ended, with its update dropped.
    """
    job, (step, rest) = call.live_job(), step_among(call.words)
    if rest:
        raise StepgateError("Usage: rewind [step N]")
    if job.orders is None or not job.orders.keep_every:
        raise StepgateError(
            "No weights are kept. Start `run` or `serve` with a flag such as --keep-weights 500."
        )
    if step is None:
        return [record("kept", {"steps": _kept(job)}, hidden=["steps"]), text(_listing(job))]
    job = call.stopped_job()
    _require_kept(job, step)
    if not _at_one_gate(job):
        await _to_gate(call, job)
        _require_kept(job, step)
    await indivisibly(job, lambda: _restore(job, step))
    words = (
        f"The weights and the optimizer's state from before step {step} are back on "
        f"{name_ranks(job.workers)}. The next batch will be step {job.step}."
    )
    rewound = {"to": step, "at": job.step}
    return [
        views.stop_block(job, call.worker(job)),
        text(words),
        record("rewound", rewound, hidden=list(rewound)),
    ]


def _kept(job: Job) -> list[int]:
    return sorted(set.intersection(*(set(w.status.kept_steps) for w in job.workers.values())))


def _listing(job: Job) -> str:
    steps = ", ".join(map(str, _kept(job)))
    troubled = next((each for each in job.workers.values() if each.status.keep_trouble), None)
    trouble = f" On rank {troubled.rank}, {troubled.status.keep_trouble}" if troubled else ""
    return (
        f"Kept on every rank: step {steps}." if steps else "No step is kept on every rank."
    ) + trouble


def _require_kept(job: Job, step: int) -> None:
    if not job.complete or len(job.live()) < job.world_size or job.hung:
        raise StepgateError("A rewind must reach every rank, and not all are there. See `workers`.")
    if step not in _kept(job):
        raise StepgateError(f"Step {step} is not kept. {_listing(job)}")


def _at_one_gate(job: Job) -> bool:
    workers = job.workers.values()
    held = all(w.state is State.HELD and w.status.stop.place == pb.PLACE_GATE for w in workers)
    return held and len({worker.status.position.step for worker in workers}) == 1


async def _to_gate(call: Call, job: Job) -> None:
    """A rank that misses the skip applies an update, which the rewind then undoes."""
    refuse_if_changing(job)
    if any(worker.status.stop.place == pb.PLACE_ERROR for worker in job.workers.values()):
        raise StepgateError(
            "The script is about to get an error, so it has no next step to rewind for."
        )
    job.set_skip(job.step)
    job.skipped.append(job.step)
    job.resume(steps=1, goal=pb.Goal(ignore_breakpoints=True))
    call.hub.update(job)
    await call.hub.until(lambda: job.stopped or job.ended, GATE_SECONDS)
    if not (job.stopped and _at_one_gate(job)):
        raise StepgateError(
            "The ranks did not all come to the end of the step, so nothing was put back. "
            "`workers` shows where they are; `step`, then `rewind` again."
        )


async def _restore(job: Job, step: int) -> None:
    workers = list(job.workers.values())
    asked = (worker.ask(Query(rewind=RewindQuery(step=step))) for worker in workers)
    answers = await asyncio.gather(*asked, return_exceptions=True)
    failed = {
        w.rank: a for w, a in zip(workers, answers, strict=True) if isinstance(a, BaseException)
    }
    for worker in workers:
        worker.forget_index()
    if failed:
        raise StepgateError(
            f"{name_ranks(failed)} may not have gone back. {next(iter(failed.values()))} "
            "Repeat `rewind` before going on, or the ranks will differ."
        )
