"""`memory`: what each rank uses, and whether that grows."""

import math
from itertools import pairwise

import numpy as np

from stepgate_common.errors import StepgateError
from stepgate_common.history.curve import Curve
from stepgate_common.wording import name_ranks
from stepgate_server.commands.blocks import Block, Row, table, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import step_among
from stepgate_server.commands.table import ALL, PAGE, RANK, command
from stepgate_server.core.worker import Worker

PARTS = 4
"""The later three quarters of a run are cut into this many, whose lowest points must each rise."""
FEWEST_POINTS = 16
LEAST_GROWTH = 0.01
_KINDS = {"host": "host_memory", "device": "device_memory"}


@command(
    "memory",
    "inspection",
    "[step N]",
    options=[RANK, PAGE, ALL],
    examples=["memory", "memory step 200"],
    words=(0, 2),
)
async def memory(call: Call) -> list[Block]:
    """Show each rank's host and device memory in MiB, its peak, and what is growing.

    Growth is in MiB for each 1,000 steps, and leaves out the first quarter of the run. If there is
    none, the last quarter is judged alone. `plot host_memory` and `plot device_memory` draw it.
    """
    job, (step, rest) = call.job(), step_among(call.words)
    if rest:
        raise StepgateError("Usage: memory [step N]")
    workers = [call.worker(job)] if call.options["rank"] is not None else list(job.workers.values())
    last = math.inf if step is None else step
    rows = [row for worker in workers for kind in _KINDS if (row := _row(worker, kind, last))]
    if not rows:
        raise StepgateError("No memory has been recorded by then. It is read as steps finish.")
    rows.sort(key=lambda row: (not row["bad"], row["rank"]))
    shown, more = call.page(rows)
    columns = ["rank", "memory", "step", "used", "peak", "peak_step", "growth"]
    return [table("memory", shown, columns, "In MiB"), *more, text(_verdict(rows), "growing")]


def _row(worker: Worker, kind: str, last: float) -> Row | None:
    whole = worker.history.curve(_KINDS[kind])
    if whole is None or not (curve := whole.between(0, last, whole.limit)).steps:
        return None
    # The allocator's own peak includes what a step frees again.
    highest = worker.history.curve("peak_device_memory") if kind == "device" else None
    peak = (highest.between(0, last, highest.limit).peak() if highest else None) or curve.peak()
    late = curve.steps[-1] - (curve.steps[-1] - curve.steps[0]) // 4
    growth = _growth(curve)
    if growth == 0:  # A leak may have begun lately.
        growth = _growth(whole.between(late, last, whole.limit)) or 0.0
    return {
        "rank": worker.rank,
        "memory": kind,
        "step": curve.steps[-1],
        "used": round(curve.values[-1], 1),
        "peak": peak and round(peak[1], 1),
        "peak_step": peak and peak[0],
        "growth": None if growth is None else float(f"{growth:.3g}"),
        "bad": bool(growth),
    }


def _growth(curve: Curve) -> float | None:
    """Return MiB for each 1,000 steps; 0 unless it is steady; None with too few points."""
    steps, values = np.array(curve.steps, np.float64), np.array(curve.values)
    edges = np.linspace(steps[0] + (steps[-1] - steps[0]) / 4, steps[-1], PARTS + 1)
    parts = [values[(steps >= start) & (steps <= end)] for start, end in pairwise(edges)]
    if len(steps) < FEWEST_POINTS or not all(map(len, parts)):
        return None
    floors = [float(part.min()) for part in parts]
    least = LEAST_GROWTH * floors[0] / (PARTS - 1)
    if not all(later - earlier > least for earlier, later in pairwise(floors)):
        return 0.0
    return 1000 * (floors[-1] - floors[0]) / float(edges[-2] - edges[0])


def _verdict(rows: list[Row]) -> str:
    growing = {
        kind: [r["rank"] for r in rows if r["bad"] and r["memory"] == kind] for kind in _KINDS
    }
    words = [
        f"The {kind} memory of {name_ranks(ranks)} grows."
        for kind, ranks in growing.items()
        if ranks
    ]
    if words:
        return " ".join(words)
    judged = all(row["growth"] is not None for row in rows)
    return "Nothing grows steadily." if judged else "There are too few readings to tell what grows."
