"""Commands about many workers: `jobs`, `workers` and `focus`."""

import math
import statistics
from bisect import bisect_right

from stepgate_common.errors import StepgateError
from stepgate_common.language.patterns import near_names
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, Row, table
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.table import ALL, PAGE, command, whole_number
from stepgate_server.core.job import Job
from stepgate_server.core.overview import job_info
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State, Worker

_RECENT_STEPS = 20
_AS_THEY_ARE = "workers world_size step steps attempts findings warnings framework program saving"


@command("jobs", "many workers", options=[PAGE, ALL], examples=["jobs"], attends=False)
async def jobs(call: Call) -> list[Block]:
    """List this server's jobs, newest first."""
    focused = call.find_job()
    shown, more = call.page(list(reversed(call.hub.jobs.values())))
    rows = [_job_row(job, job is focused) for job in shown]
    columns = ["job", "state", "workers", "step", "findings", "framework", "program", "focus"]
    columns += ["attempts"] * any(job.attempt for job in shown)
    return [table("jobs", rows, columns, "" if rows else "No job has joined yet."), *more]


def _job_row(job: Job, focused: bool) -> Row:
    info = job_info(job)
    row = {field: getattr(info, field) for field in _AS_THEY_ARE.split()}
    own = {"job": job.name, "state": views.job_state(job), "unseen": list(info.unseen)}
    return {**own, **row, "focus": focused}


@command("workers w", "many workers", options=[PAGE, ALL], examples=["workers"], attends=False)
async def workers(call: Call) -> list[Block]:
    """List the job's workers, with each one's state, step time and last loss.

    When they do not fit a page, those that are to blame, lost or out of step come first.
    """
    job = call.job()
    states = job.states()
    usual = max(states, key=states.__getitem__)
    blamed = {finding.rank for finding in job.findings if finding.HasField("rank")}
    ordered = [job.workers[rank] for rank in sorted(job.workers)]
    if len(ordered) > call.page_size and not call.options["all"]:
        ordered.sort(key=lambda worker: (worker.rank not in blamed, worker.state == usual))
    shown, more = call.page(ordered)
    rows = [{**_worker_row(job, worker), "bad": worker.rank in blamed} for worker in shown]
    columns = ["rank", "state", "step", "loss", "step_ms", "host", "pid"]
    columns += [name for name in ("dropped", "note") if any(row[name] for row in rows)]
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    missing = f", {job.world_size - len(job.workers)} not joined" * (not job.complete)
    return [table("workers", rows, columns, f"{job.name}: {counts}{missing}"), *more]


def _latest_step(worker: Worker) -> float:
    """Return the last step that a rank has begun. A recording's history goes on past its stop."""
    if worker.state is not State.HELD:
        return math.inf
    return worker.status.position.step - (worker.status.stop.place == pb.PLACE_GATE)


def _worker_row(job: Job, worker: Worker) -> Row:
    at, history, latest = worker.status.position, worker.history, _latest_step(worker)
    recent = history.seconds[-_RECENT_STEPS:]
    if isinstance(job, RecordedJob) and (times := history.curve("step_time")):
        recent = times.values[: bisect_right(times.steps, latest)][-_RECENT_STEPS:]
    curve = history.curve("loss")
    last = curve and curve.last_by(latest)
    loss = last[1] if last else None
    if worker.status.stop.HasField("loss"):
        loss = worker.status.stop.loss
    note = views.why_silent(job, worker) if worker.state is State.BLOCKED else None
    if worker.state is State.HELD and (stop := worker.own_stop):
        if (report := worker.reports.get(stop.finding)) and report.secondary:
            note = "infected"
        elif stop.op:
            note = f"at {stop.op}"
    return {
        "rank": worker.rank,
        "state": worker.state.value,
        "epoch": at.epoch if at.HasField("epoch") else None,
        "step": at.step,
        "run": at.run,
        "loss": None if loss is None else float(f"{loss:.6g}"),
        "step_ms": float(f"{statistics.median(recent) * 1000:.3g}") if recent else None,
        "host": worker.hello.host,
        "pid": worker.hello.pid,
        "dropped": worker.status.dropped,
        "note": note,
    }


@command(
    "focus",
    "many workers",
    "[JOB] [RANK]",
    examples=["focus 2", "focus train-4f1c", "focus train-4f1c 0"],
    words=(0, 4),
    completes="job",
    attends=False,
)
async def focus(call: Call) -> list[Block]:
    """Choose the job and the rank that this console's commands are about.

    A fault or a breakpoint moves the focus to the rank that had it. Other consoles keep their own.
    """
    words, names = list(call.words), call.hub.jobs
    rank = None
    is_job = (len(words) == 1 and words[0] in names) or [w.lower() for w in words[:-1]] == ["job"]
    if words and not is_job and words[-1].lstrip("-").isdigit():
        rank = read_word("`focus`", words.pop(), whole_number)
    words = [word for word in words if word.lower() not in ("job", "rank") or word in names]
    job = _find_job(call, " ".join(words)) if words else call.job()
    if rank is not None and rank not in job.workers:
        raise StepgateError(f"The job {job.name} has no rank {rank}. `workers` lists them.")
    if words:
        call.turn_to(job)
        call.context.pinned = True
    if rank is not None:
        call.context.rank = rank
    return [views.stop_block(job, call.worker(job))]


def _find_job(call: Call, name: str) -> Job:
    jobs = call.hub.jobs
    found = [job for other, job in jobs.items() if other.lower().startswith(name.lower())]
    if name in jobs or len(found) == 1:
        return jobs.get(name) or found[0]
    near = near_names(name, list(jobs))
    hint = f"Did you mean {', '.join(near)}?" if near else "`jobs` lists them."
    raise StepgateError(f"No one job is named {name!r}. {hint}")
