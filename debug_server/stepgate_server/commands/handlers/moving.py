"""Commands that move a job, or wait for it."""

import math
from collections.abc import Collection

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_common.inspection import display
from stepgate_common.inspection.inspector import NON_FINITE
from stepgate_common.language.patterns import compile_regex
from stepgate_common.wording import name_ranks
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, text
from stepgate_server.commands.call import Call, refuse_if_changing
from stepgate_server.commands.handlers.breaking import check_glob
from stepgate_server.commands.handlers.profiling import profile_table
from stepgate_server.commands.table import Option, command, positive
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State

IDLE_RUNS = 100
SETTLE_SECONDS = 30.0
WAIT_SECONDS = 86_400.0
_PATTERNS = {
    "name_pattern": "node_name_filter",
    "exclude_pattern": "filter_exclude_node_names",
    "type_pattern": "op_type_filter",
    "dtype_pattern": "tensor_dtype_filter",
}
BACKGROUND = Option("-b --background", "Return at once, and leave the job running.")


def _seconds(word: str) -> float:
    try:
        seconds = float(word.lower().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= WAIT_SECONDS:
        raise ValueError(f"seconds, from 0 to {WAIT_SECONDS:,.0f}")
    return seconds


def report(call: Call, job: Job, known: Collection[tuple[str, int]] = ()) -> list[Block]:
    """Say where a job is. A fault or a breakpoint brings the focus to the rank that had it.

    A job that has ended shows its first finding that is not among the `known` kinds and steps.
    """
    cause, focused = job.workers[job.focus], call.worker(job)
    if job.stopped and (stop := cause.own_stop):
        elsewhere = stop.reason == pb.REASON_BREAKPOINT and not focused.own_stop
        if stop.reason == pb.REASON_FAULT or elsewhere:
            call.context.ClearField("rank")
    worker = call.worker(job)
    blocks = [views.stop_block(job, worker)]
    if job.stopped and (fault := views.fault_of(job, worker)):
        blocks.append(views.findings_block([fault]))
    elif job.ended and (news := [f for f in job.findings if (f.kind, f.step) not in known]):
        blocks.append(views.findings_block(news[:1]))
    return blocks + views.saved_note(job)


async def ready(call: Call) -> Job:
    """Return the stopped job, allowing for one that is on its way to a stop."""
    job = call.live_job()
    if job.target == 0:
        await call.hub.until(lambda: job.stopped or job.ended, SETTLE_SECONDS)
    return call.stopped_job()


async def move(
    call: Call, job: Job, *, steps: int | None = None, goal: pb.Goal | None = None
) -> list[Block]:
    refuse_if_changing(job)
    shown = views.fault_of(job, job.workers[job.focus])
    job.resume(steps=steps, goal=goal)
    call.hub.update(job)
    if not call.options.get("background"):
        await call.hub.until(lambda: job.stopped or job.ended)
    return report(call, job, [(shown.kind, shown.step)] if shown else [])


async def _running_or_ready(call: Call) -> Job:
    call.hub.update(call.job())  # A stop that has only just come in must not be released unseen.
    job = call.live_job()
    return job if not job.stopped and job.target != 0 else await ready(call)


@command(
    "run r",
    "execution",
    options=[
        Option("-t --times", "Do this many runs.", "N", positive),
        Option("-f --till_filter_pass", "Go on until a tensor passes this filter.", "FILTER"),
        Option("-fenn --filter_exclude_node_names", "Hide these ops from the filter.", "RE"),
        Option("--node_name_filter", "Show the filter only these ops.", "RE"),
        Option("--op_type_filter", "Show the filter only ops of these types.", "RE"),
        Option("--tensor_dtype_filter", "Show the filter only tensors of these dtypes.", "RE"),
        Option("-n --no_debug", "Pass over breakpoints on ops."),
        Option("-p --profile", "Show the run's slowest ops afterwards."),
        BACKGROUND,
    ],
    examples=["run", "run -t 10", "run -f has_inf_or_nan"],
    needs=[Capability.MOVE],
)
async def run(call: Call) -> list[Block]:
    """Do one run: one `Session.run`, or one call of the model. It may train nothing.

    `run -f has_inf_or_nan` goes on until a NaN or an Inf reaches the loss, a gradient or a fetched
    value, stops every rank before the update, and names the op that made it. Any other filter is
    one that the script registered with `add_tensor_filter`; it sees every tensor, at the worker.
    """
    options = call.options
    name = options["till_filter_pass"]
    job = await (_running_or_ready if name else ready)(call)
    goal = pb.Goal(runs=options["times"] or (0 if name else 1))
    goal.ignore_breakpoints = bool(options["no_debug"])
    for field, option in _PATTERNS.items():
        if options[option]:
            compile_regex(options[option])
            setattr(goal, field, options[option])
    if name:
        known = [each for worker in job.live() for each in worker.status.stop.filters]
        spellings = {each.lower(): each for each in [NON_FINITE, *known]}
        goal.filter = name if name in known else spellings.get(name.lower(), "")
        if not goal.filter:
            there = ", ".join(spellings.values())
            raise StepgateError(f"No tensor filter is named {name!r}. There are: {there}.")
    blocks = await move(call, job, goal=goal)
    if not name and any(options[option] for option in _PATTERNS.values()):
        blocks.append(text("With no -f, patterns limit nothing: every tensor is in `lt`.", "note"))
    if options["profile"] and job.stopped:
        call.context.stop = job.stop_number
        blocks += await profile_table(call)
    return blocks


@command(
    "step s",
    "execution",
    "[N]",
    options=[BACKGROUND],
    examples=["step", "step 100"],
    words=(0, 1),
    needs=[Capability.MOVE],
)
async def step(call: Call) -> list[Block]:
    """Do one update of the weights, or N, however many runs that takes.

    From a stop inside a step, finishing that step counts as one. It gives up after 100 runs in a
    row that update nothing.
    """
    steps = call.count()
    return await move(call, await ready(call), steps=steps, goal=pb.Goal(idle_runs=IDLE_RUNS))


@command(
    "epoch",
    "execution",
    "[N]",
    options=[BACKGROUND],
    examples=["epoch", "epoch 3"],
    words=(0, 1),
    needs=[Capability.MOVE, Capability.EPOCHS],
)
async def epoch(call: Call) -> list[Block]:
    """Finish this pass over the data, or N of them.

    Epochs are known when the input knows its size, or when the script calls `stepgate.set_epoch`.
    """
    count = call.count()
    job = await ready(call)
    at = call.worker(job).status.position
    unknown = (
        "Epochs are unknown here: the input does not tell its size. "
        "Call stepgate.set_epoch(n) in the script, or use `step N`."
    )
    if not at.HasField("epoch") and at.step:
        raise StepgateError(unknown)
    goal = pb.Goal(epoch=at.epoch + count)
    if not at.HasField("epoch"):  # An input may tell its size only when it is first read.
        blocks = await move(call, job, steps=1, goal=goal)
        worker = call.worker(job)
        if not job.stopped or any(each.own_stop for each in job.live()):
            return blocks
        if not worker.status.position.HasField("epoch"):
            return [*blocks, text(unknown, "note")]
        goal = pb.Goal(epoch=count)
    return await move(call, job, goal=goal)


@command(
    "stepi si",
    "execution",
    "[N]",
    examples=["stepi", "stepi 5"],
    words=(0, 1),
    needs=[Capability.MOVE],
)
async def stepi(call: Call) -> list[Block]:
    """Run one op, or N, and show what it made."""
    goal = pb.Goal(ops=call.count(), idle_runs=IDLE_RUNS)
    return await _to_op(call, await ready(call), goal)


@command(
    "until u",
    "execution",
    "OP",
    examples=["until loss/Log"],
    words=(1, 1),
    completes="op",
    needs=[Capability.MOVE],
)
async def until(call: Call) -> list[Block]:
    """Go on until an op has run, and show what it made. OP may be a glob."""
    job = await ready(call)
    stop = job.stop_number
    glob, _ = await check_glob(call, call.words[0])
    call.still_at(job, stop)
    return await _to_op(call, job, pb.Goal(until=glob))


async def _to_op(call: Call, job: Job, goal: pb.Goal) -> list[Block]:
    blocks = await move(call, job, goal=goal)
    worker = call.worker(job)
    if worker.state is State.HELD and worker.status.stop.place == pb.PLACE_OP:
        call.context.stop = job.stop_number
        op = worker.status.stop.op
        try:
            stats = (await call.stats([op]))[op]
        except StepgateError:  # The op makes no tensor.
            return blocks
        blocks.append(text(f"{stats.name} = {display.summary_line(stats)}", "value"))
    return blocks


@command(
    "continue c cont",
    "execution",
    options=[BACKGROUND],
    examples=["continue"],
    needs=[Capability.MOVE],
)
async def continue_(call: Call) -> list[Block]:
    """Go on until a breakpoint, a NaN or an Inf, an error, or the end of the job."""
    return await move(call, await _running_or_ready(call))


@command("pause interrupt", "execution", examples=["pause"], needs=[Capability.MOVE])
async def pause(call: Call) -> list[Block]:
    """Hold every rank at the first step that all of them can still reach."""
    job = call.live_job()
    job.pause()
    call.hub.update(job)
    if not await call.hub.until(lambda: job.stopped or job.ended, SETTLE_SECONDS):
        late = [worker.rank for worker in job.live() if worker.state is State.RUNNING]
        raise StepgateError(
            f"After {SETTLE_SECONDS:g} s, {name_ranks(late)} had not finished a step. The pause "
            "stays in force: `wait` for it, or see where they are with `stacks`."
        )
    return report(call, job)


@command(
    "wait",
    "execution",
    options=[
        Option(
            "--timeout",
            "Fail after this long (a day by default). With 0, just say where the job is.",
            "SECONDS",
            _seconds,
            default=WAIT_SECONDS,
        )
    ],
    examples=["wait", "wait --timeout 60"],
)
async def wait(call: Call) -> list[Block]:
    """Wait until a whole job has joined and is stopped, or has ended."""

    def settled() -> bool:
        job = call.find_job()
        return job is not None and (job.ended or (job.stopped and not job.joining))

    seconds = call.options["timeout"]
    if seconds and not await call.hub.until(settled, seconds):
        job = call.job()
        joined = f"{len(job.workers)} of {job.world_size} ranks have joined"
        state = "it is still running" if job.complete else joined
        raise StepgateError(f"The job did not stop in {seconds:g} s: {state}. See `workers`.")
    if call.find_job() is None:
        return [text("No job has joined yet.")]
    return report(call, call.job())


@command("detach", "execution", examples=["detach"])
async def detach(call: Call) -> list[Block]:
    """Clear every breakpoint and watch, and let the job run to its end.

    Faults are still recorded, but stop nothing until the next `pause` or `break`.
    """
    job = call.job()
    if job.ended:
        return [text(f"The job {job.name} has already ended.")]
    refuse_if_changing(call.live_job())
    job.detach()
    call.hub.update(job)
    return [text(f"Detached: {job.name} runs on. `pause` takes hold of it again.")]


@command("abort kill", "execution", examples=["abort"], needs=[Capability.ABORT])
async def abort(call: Call) -> list[Block]:
    """End the job: every worker exits with status 1."""
    if not call.context.pinned and sum(not job.ended for job in call.hub.jobs.values()) > 1:
        raise StepgateError("Several jobs are here. Name the one to end with `focus JOB` first.")
    meant, job = call.context.job, call.live_job()
    if meant and meant != job.name:
        raise StepgateError(
            f"The job {meant} has ended, and {job.name} has come since. Nothing was done; "
            "repeat `abort` to end that one."
        )
    job.abort()
    call.hub.update(job)
    await call.hub.until(lambda: job.ended, SETTLE_SECONDS)
    return report(call, job)
