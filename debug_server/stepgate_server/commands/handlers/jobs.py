"""Commands about many workers: `jobs`, `workers` and `focus`."""

import math
import statistics
from collections import defaultdict

from stepgate_common.errors import StepgateError
from stepgate_common.language.patterns import near_names
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, Row, table
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.table import ALL, PAGE, command, whole_number
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State, Worker
from stepgate_server.rules.reports import name_ranks, sentence

_RECENT_STEPS = 20
_MAX_UNSEEN = 8
_NOT_ATTACHED = (
    "did not attach. Each rank needs Stepgate installed, a route to the server, and the "
    "STEPGATE_* variables, which some launchers do not pass on to other machines"
)


@command("jobs", "many workers", options=[PAGE, ALL], examples=["jobs"])
async def jobs(call: Call) -> list[Block]:
    """List this server's jobs, newest first."""
    focused = call.find_job()
    shown, more = call.page(list(reversed(call.hub.jobs.values())))
    rows = [
        {
            "job": job.name,
            "state": views.job_state(job),
            "workers": len(job.workers),
            "world_size": job.world_size,
            "step": job.step,
            "steps": job.steps_seen,
            "attempts": job.attempt + 1,
            "unseen": _unseen(job),
            "findings": len(job.findings),
            "warnings": len(job.warnings),
            "framework": job.workers[job.focus].hello.framework,
            "program": job.workers[job.focus].hello.program,
            "focus": job is focused,
            "saving": job.saving > 0,
        }
        for job in shown
    ]
    columns = ["job", "state", "workers", "step", "findings", "framework", "program", "focus"]
    columns += ["attempts"] * any(job.attempt for job in shown)
    return [table("jobs", rows, columns, "" if rows else "No job has joined yet."), *more]


def _unseen(job: Job) -> list[str]:
    """Say what of a job could not be examined, a sentence each."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank in range(job.world_size):
        if (worker := job.workers.get(rank)) is None:
            ranks[_NOT_ATTACHED].append(rank)
        elif reason := worker.status.switched_off:
            step = worker.status.position.step
            ranks[f"went undebugged from step {step:,}: {reason}"].append(rank)
        elif worker.state is State.LOST and not worker.status.HasField("death"):
            ranks["went silent, so any later step is unseen"].append(rank)
        elif not worker.live and not worker.steps_done and job.steps_seen:
            ranks["made no step that was seen"].append(rank)
    return [sentence(f"{name_ranks(each)} {what}") for what, each in ranks.items()][:_MAX_UNSEEN]


@command("workers w", "many workers", options=[PAGE, ALL], examples=["workers"])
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


def _worker_row(job: Job, worker: Worker) -> Row:
    at, history = worker.status.position, worker.history
    recent = history.seconds[-_RECENT_STEPS:]
    known = any(not math.isnan(loss) for loss in reversed(history.losses))
    loss = history.losses[-1] if known else None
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
