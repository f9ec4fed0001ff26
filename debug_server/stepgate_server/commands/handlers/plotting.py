"""`plot`: curves over a job's steps."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable

from stepgate_common.errors import StepgateError
from stepgate_common.history.curve import Curve
from stepgate_common.history.run import STATISTICS
from stepgate_common.language.patterns import near_names
from stepgate_protos.v1.console_pb2 import BLOCK_KIND_SERIES
from stepgate_server.commands import curves
from stepgate_server.commands.blocks import Block, Row, block, record, some_of, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.curves import MAX_POINTS, MAX_SERIES, Steps, curves_of, series_row
from stepgate_server.commands.table import RANK, Option, command, positive, whole_number
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

_SPREAD: dict[str, Callable[[list[float]], float]] = {
    "lowest": min,
    "median": statistics.median,
    "highest": max,
}


def _step_range(word: str) -> Steps:
    ends = re.fullmatch(r"([\d,_]*)(?::|-|\.\.)([\d,_]*)", word.replace(" ", ""))
    if ends is None:
        raise ValueError("a range such as 100:200, 100: or :200")
    steps = Steps(whole_number(ends[1] or "0"), whole_number(ends[2]) if ends[2] else math.inf)
    if steps.first > steps.last:
        raise ValueError("the earlier step first")
    return steps


@command(
    "plot",
    "inspection",
    "[NAME]...",
    options=[
        Option(
            "-s --stat", "Which statistic of a watched tensor.", choices=STATISTICS, default="mean"
        ),
        Option(
            "--steps", "Only these steps, both ends included.", "A:B", _step_range, default=Steps()
        ),
        Option("--ranks", "Draw a line for each rank: the one in focus and the first others."),
        Option("--spread", "Add the lowest, the median and the highest of all ranks."),
        Option("--jobs", "Add the same curves of these jobs, or of `all`.", "JOB,JOB"),
        Option(
            "--points",
            f"Thin each line to this many, and not {MAX_POINTS:,}.",
            "N",
            positive,
            default=MAX_POINTS,
        ),
        RANK,
    ],
    examples=[
        "plot",
        "plot loss grad_norm --steps 150:250",
        "plot --ranks",
        "plot --jobs all",
        "plot fc1.weight.grad",
        "plot dense/kernel -s norm",
    ],
    words=(0, MAX_SERIES),
    completes="op",
)
async def plot(call: Call) -> list[Block]:
    """Draw curves over the whole run, 8 lines at most, and name the step of each one's peak.

    A NAME is `loss` (the default), `grad_norm`, `learning_rate`, `loss_scale`, `step_time`,
    `load_time`, `host_memory`, `device_memory`, one given to `stepgate.log`, or a glob of watched
    tensors. A weight's name draws its norm; add `.grad`, `.update_ratio`, or a part of the
    optimizer's state such as `.exp_avg`. Each of several names is drawn to its own scale.

    It works while the job runs, after it has ended, and on a recording.
    """
    job, names, steps = call.job(), call.words or ["loss"], call.options["steps"]
    focused, jobs = call.worker(job), _other_jobs(call, job)
    others = [job.workers[rank] for rank in sorted(job.workers) if rank != focused.rank]
    lines = [
        (job, worker)
        for worker in [focused, *others[: MAX_SERIES - 1] * bool(call.options["ranks"])]
    ]
    several_ranks = len(lines) > 1
    lines += [(each, each.workers.get(focused.rank) or each.workers[each.focus]) for each in jobs]
    series = []
    for name in names:
        found = [
            (owner, worker, label, curve)
            for owner, worker in lines
            for label, curve in curves_of(owner, worker, name, call.options["stat"]).items()
        ]
        if not found:
            raise _unrecorded(focused, name)
        for owner, worker, label, curve in found[:MAX_SERIES]:
            label += f", {owner.name}" * bool(jobs) + f", rank {worker.rank}" * several_ranks
            if row := series_row(label, curve, steps, owner.marks, call.options["points"]):
                series.append({**row, "rank": worker.rank, "job": owner.name, "scale": name})
    if not series:
        raise StepgateError("None of those steps is recorded. `plot` alone shows which are.")
    spread = _spread(call, job, names) if call.options["spread"] else []
    history = focused.history
    recorded = {"names": curves.figure_names(history), "watched": curves.watched_names(history)}
    recorded["names"] += recorded["watched"]
    of_shards = any("grad" in row["name"] for row in series) and curves.is_sharded(history)
    return [
        block(BLOCK_KIND_SERIES, "series", series[: MAX_SERIES - len(spread)] + spread),
        record("recorded", recorded, hidden=list(recorded)),
        *[text("A gradient's norm covers that rank's own shards.", "note")] * of_shards,
    ]


def _other_jobs(call: Call, job: Job) -> list[Job]:
    wanted, jobs = call.options["jobs"], call.hub.jobs
    if wanted is None:
        return []
    names = list(jobs)[-MAX_SERIES:] if wanted.lower() == "all" else wanted.split(",")
    if missing := [name for name in map(str.strip, names) if name not in jobs]:
        raise StepgateError(f"There is no job {missing[0][:80]!r}. `jobs` lists them.")
    return [jobs[name.strip()] for name in names if jobs[name.strip()] is not job]


def _unrecorded(worker: Worker, name: str) -> StepgateError:
    history = worker.history
    known = curves.figure_names(history) + curves.watched_names(history)
    if not known:
        return StepgateError(f"No {name[:80]} has been recorded yet. `step` a few times first.")
    near = near_names(name, known, 1)
    hint = f"Did you mean {near[0]}?" if near else f"`watch {name[:80]}`, then `step`."
    return StepgateError(
        f"Nothing is recorded for {name[:80]!r}. {hint} Recorded: {some_of(known, 12)}."
    )


def _spread(call: Call, job: Job, names: list[str]) -> list[Row]:
    """Sum up the finite values that the ranks had at each step.

    Ranks keep different steps of a thinned stretch, so there only the extremes are drawn.
    """
    by_step: dict[int, list[float]] = defaultdict(list)
    whole_from, steps = 0, call.options["steps"]
    for worker in job.workers.values():
        found = list(curves_of(job, worker, names[0], call.options["stat"]).values())
        if len(found) > 1 or len(names) > 1:
            raise StepgateError(
                f"--spread draws one curve, and that is {max(len(found), len(names))}."
            )
        for curve in found:
            whole_from = max(whole_from, curve.thinned_before)
            for step, value in zip(curve.steps, curve.values, strict=True):
                if math.isfinite(value) and steps.first <= step <= steps.last:
                    by_step[step].append(value)
    rows = []
    for word, pick in _SPREAD.items():
        points: dict[int, list[float]] = defaultdict(list)
        stretch = max(1, whole_from // 128)
        for step in sorted(by_step):
            if step >= whole_from or word != "median":
                points[step if step >= whole_from else step - step % stretch] += by_step[step]
        curve = Curve(len(points) + MAX_POINTS)
        if points:
            curve.extend(list(points), map(pick, points.values()), ())
        if row := series_row(word, curve, Steps(), job.marks, call.options["points"]):
            rows.append({**row, "rank": None, "job": job.name, "scale": names[0]})
    return rows
