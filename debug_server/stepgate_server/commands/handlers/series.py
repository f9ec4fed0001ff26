"""Commands that draw: `plot` and `hist`."""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable

from stepgate_common.errors import StepgateError
from stepgate_common.inspection import display
from stepgate_common.inspection.explain import count_bad
from stepgate_common.inspection.trace import is_bad
from stepgate_common.language.patterns import compile_glob
from stepgate_protos.v1.console_pb2 import BLOCK_KIND_HISTOGRAM, BLOCK_KIND_SERIES
from stepgate_server.commands.blocks import Block, Row, block, record, some_of, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.table import RANK, Option, command, positive
from stepgate_server.core.history import STATISTICS, History
from stepgate_server.core.job import Job
from stepgate_server.core.worker import Worker

MAX_SERIES = 8
MAX_BINS = 200
_DEFAULT_BINS = 15
_SPREAD: dict[str, Callable[[list[float]], float]] = {
    "lowest": min,
    "median": statistics.median,
    "highest": max,
}


@command(
    "plot",
    "look",
    "[loss | step_time | GLOB]",
    options=[
        Option("-s --stat", "Which statistic of a tensor.", choices=STATISTICS, default="mean"),
        Option("--ranks", "Draw a line for each rank: the one in focus and the first others."),
        Option("--spread", "Add the lowest, the median and the highest of all ranks."),
        RANK,
    ],
    examples=["plot", "plot --ranks", "plot --spread", "plot dense/kernel -s norm"],
    words=(0, 1),
    completes="op",
)
async def plot(call: Call) -> list[Block]:
    """Draw the loss, the step time or watched tensors over the recent steps, 8 lines at most.

    It works while the job runs, and after it has ended.
    """
    job, name = call.job(), call.words[0] if call.words else "loss"
    focused = call.worker(job)
    others = [job.workers[rank] for rank in sorted(job.workers) if rank != focused.rank]
    workers = [focused, *others[: MAX_SERIES - 1]] if call.options["ranks"] else [focused]
    series = []
    for worker in workers:
        for row in _across_attempts(job, worker, name, call.options["stat"]):
            suffix = f", rank {worker.rank}" * (len(workers) > 1)
            series.append({**row, "name": row["name"] + suffix, "rank": worker.rank})
    recorded = {"names": ["loss", "step_time", *focused.history.watched]}
    if not series:
        if name.lower() in ("loss", "step_time"):
            raise StepgateError(f"No {name} has been recorded yet. `step` a few times first.")
        watched = some_of(recorded["names"])
        raise StepgateError(
            f"Nothing is recorded for {name!r}: `watch {name}`, then `step`. Recorded: {watched}."
        )
    spread = (
        _spread(job.workers.values(), name, call.options["stat"]) if call.options["spread"] else []
    )
    return [
        block(BLOCK_KIND_SERIES, "series", series[: MAX_SERIES - len(spread)] + spread),
        record("recorded", recorded, hidden=list(recorded)),
    ]


def _spread(workers: Iterable[Worker], name: str, statistic: str) -> list[Row]:
    """Sum up the finite values that the ranks had at each step."""
    by_step: dict[int, list[float]] = defaultdict(list)
    for worker in workers:
        rows = _series(worker.history, name, statistic, tidy=False)
        if len(rows) > 1:
            raise StepgateError(f"--spread draws one tensor, and {name!r} matches {len(rows)}.")
        for row in rows:
            for step, value in zip(row["steps"], row["values"], strict=True):
                if math.isfinite(value):
                    by_step[step].append(value)
    steps = sorted(by_step)
    return [
        {"name": word, "steps": steps, "values": [pick(by_step[n]) for n in steps], "rank": None}
        for word, pick in _SPREAD.items()
    ]


def _across_attempts(job: Job, worker: Worker, name: str, statistic: str) -> list[Row]:
    """Put before each line the steps of earlier attempts that a restart did not make again."""
    rows = {row["name"]: row for row in _series(worker.history, name, statistic)}
    for histories in reversed(job.earlier):
        for old in (
            _series(histories[worker.rank], name, statistic) if worker.rank in histories else ()
        ):
            row = rows.setdefault(old["name"], {**old, "steps": [], "values": []})
            kept = bisect_left(old["steps"], row["steps"][0] if row["steps"] else math.inf)
            for key in ("steps", "values"):
                row[key] = [*old[key][:kept], *row[key]]
    return list(rows.values())


def _series(history: History, name: str, statistic: str, *, tidy: bool = True) -> list[Row]:
    """`tidy` drops the digits that float32 never had, which is too slow to do for every rank."""
    own = {"loss": history.losses, "step_time": history.seconds}.get(name.lower(), ())
    if not all(map(math.isnan, own)):
        values = [float(f"{value:.7g}") for value in own] if tidy else own
        return [{"name": name.lower(), "steps": list(history.steps), "values": values}]
    globs = [compile_glob(glob) for glob in (name, f"{name}:*", f"*/{name}:*")]
    return [
        {
            "name": f"{tensor} {statistic}",
            "steps": [point.step for point in points],
            "values": [getattr(point, statistic) for point in points],
        }
        for tensor, points in history.watched.items()
        if any(glob(tensor) for glob in globs)
    ]


@command(
    "hist",
    "look",
    "TENSOR",
    options=[Option("-b --bins", f"How many bins, up to {MAX_BINS}.", "N", positive), RANK],
    examples=["hist dense/kernel", "hist logits -b 30"],
    words=(1, 1),
    completes="tensor",
)
async def hist(call: Call) -> list[Block]:
    """Draw how a tensor's values are spread. The worker does the counting."""
    name, bins = call.words[0], call.options["bins"] or min(_DEFAULT_BINS, call.page_size)
    if bins > MAX_BINS:
        raise StepgateError(f"A histogram may have {MAX_BINS} bins. Ask for fewer.")
    stats = (await call.stats([name], bins=bins))[name]
    if not (counts := list(stats.histogram)):
        return [text(f"{stats.name} has no finite numbers to count: {display.summary_line(stats)}")]
    shares = [place / len(counts) for place in range(len(counts) + 1)]
    edges = [stats.min * (1 - share) + stats.max * share for share in shares]
    data = {"name": stats.name, "edges": edges, "counts": counts}
    left_out = [text(f"Not counted: {count_bad(stats)}.", "note")] * is_bad(stats)
    return [block(BLOCK_KIND_HISTOGRAM, "histogram", data), *left_out]
