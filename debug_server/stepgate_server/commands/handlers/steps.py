"""Commands that look back at one step: `batch` and `layers`."""

import math
from collections.abc import Collection, Mapping

from stepgate_common.errors import StepgateError
from stepgate_common.history.layers import FIGURES, RankedLayer, distance, ranked_layers
from stepgate_common.history.rows import ids_of
from stepgate_common.inspection.display import change_row, tidy
from stepgate_common.language.patterns import compile_glob
from stepgate_protos.v1.history_pb2 import Batch
from stepgate_protos.v1.worker_pb2 import PLACE_OP
from stepgate_server.commands.blocks import Block, Row, plural, table, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import step_among
from stepgate_server.commands.table import ALL, PAGE, RANK, command
from stepgate_server.core.job import Job
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State, Worker

FAR = math.log(10)
"""A layer that is ten times from its past stands out."""
_NO_ROWS = (
    "No rows are known of this job. A DataLoader over a dataset with indices tells them; "
    "otherwise call stepgate.set_rows(ids) for each batch."
)


def _latest(worker: Worker, steps: Collection[int]) -> int | None:
    """On a recording's stop, that is the latest from before it."""
    limit = worker.status.position.step if worker.state is State.HELD else math.inf
    return max((step for step in steps if step <= limit), default=None)


def _not_kept(job: Job, step: int, steps: Collection[int], what: str) -> StepgateError:
    near = sorted(sorted(steps, key=lambda each: abs(each - step))[:2])
    more = (
        ""
        if isinstance(job, RecordedJob) or step >= job.step
        else " A recording (--dir) keeps more."
    )
    return StepgateError(
        f"{what} of step {step} is not kept. The nearest: {', '.join(map(str, near))}.{more}"
    )


@command(
    "batch",
    "inspection",
    "[step N]",
    options=[RANK, PAGE, ALL],
    examples=["batch", "batch step 200"],
    words=(0, 2),
)
async def batch(call: Call) -> list[Block]:
    """List a step's dataset rows on all ranks, worst first where their losses are known.

    With no step it is the latest, or at an op or a line the step or evaluation in progress. Rows
    that a finding or a warning blames are marked.
    """
    job, (step, rest) = call.job(), step_among(call.words)
    if rest:
        raise StepgateError("Usage: batch [step N]")
    workers = [call.worker(job)] if call.options["rank"] is not None else list(job.workers.values())
    focus = call.worker(job)
    if step is None and _in_progress(focus) is not None:
        return _batch_in_progress(call, focus, workers)
    kept = {each for worker in workers for each in worker.history.batches.by_step}
    if not kept:
        raise StepgateError(
            _NO_ROWS if job.steps_seen else "No step has finished yet. `step` first."
        )
    asked, step = step, _latest(focus, kept) if step is None else step
    step = min(kept) if step is None else step
    if step not in kept:
        raise _not_kept(job, step, kept, "The batch")
    rows = batch_rows(job, workers, step)
    shown, more = call.page(rows)
    at = focus.status.position.step
    if asked is None and step < at and (job.hung or focus.status.stop.place == PLACE_OP):
        more.append(text(f"These rows are of step {step}. Those of step {at} are unknown.", "note"))
    return [batch_table(shown, rows, f"Step {step}"), *more]


def _in_progress(worker: Worker) -> Batch | None:
    stop = worker.status.stop
    return stop.batch if worker.state is State.HELD and stop.batch.micro_batches else None


def _batch_in_progress(call: Call, focus: Worker, workers: Collection[Worker]) -> list[Block]:
    """A rank that stands elsewhere, or is blocked in a collective, has not told its rows."""
    at = focus.status.position
    batches = {
        worker.rank: found
        for worker in workers
        if (found := _in_progress(worker)) is not None
        and (found.step, worker.status.position.training) == (at.step, at.training)
    }
    rows = _listed(batches, at.step, ())
    shown, more = call.page(rows)
    if missing := len(workers) - len(batches):
        more.append(text(f"The rows of {plural(missing, 'other rank')} are unknown.", "note"))
    about = f"Step {at.step} so far" if at.training else f"Run {at.run} (trains nothing)"
    return [batch_table(shown, rows, about), *more]


def batch_rows(job: Job, workers: Collection[Worker], step: int) -> list[Row]:
    found = (
        each
        for each in (*job.findings, *job.warnings)
        if each.HasField("step") and each.step == step
    )
    batches = {worker.rank: worker.history.batch(step) or Batch() for worker in workers}
    blamed: set[tuple[int, int | str]] = set()
    for each in (each for each in found if not each.whole_batch):
        # Ranks may each number their own data. A later stage of a pipeline has no rows itself.
        named = job.workers.get(each.rank) if each.HasField("rank") else None
        own = (named and named.history.batch(step)) or Batch()
        has = {row for part in own.micro_batches for row in ids_of(part.rows)}
        for row in ids_of(each.rows):
            blamed.update((rank, row) for rank in ([each.rank] if row in has else batches))
    return _listed(batches, step, blamed)


def _listed(
    batches: Mapping[int, Batch], step: int, blamed: Collection[tuple[int, int | str]]
) -> list[Row]:
    rows = []
    for rank in sorted(batches):
        for number, part in enumerate(batches[rank].micro_batches):
            ids, place = ids_of(part.rows), {"step": step, "rank": rank, "micro_batch": number}
            shares = (
                list(map(tidy, part.shares)) if len(part.shares) == len(ids) else [None] * len(ids)
            )
            rows += [
                {"row": row, **place, "loss": share, "bad": (rank, row) in blamed}
                for row, share in zip(ids, shares, strict=True)
            ]
            if part.rows.omitted or not ids:
                words = f"and {part.rows.omitted:,} more" if ids else "unknown"
                rows.append({"row": None, **place, "loss": None, "bad": False, "note": words})
    return sorted(rows, key=_worst_first)


def _worst_first(row: Row) -> tuple[bool, float]:
    loss = -math.inf if row["loss"] is None else row["loss"]
    return not row["bad"], -math.inf if math.isnan(loss) else -loss


def batch_table(shown: Collection[Row], rows: list[Row], about: str) -> Block:
    known = any(row["loss"] is not None for row in rows)
    columns = ["row", "rank", "micro_batch", *["loss"] * known]
    columns += ["note"] * any("note" in row for row in rows)
    order = ", by their part of the loss" * known
    title = f"{about}: {plural(sum(row['row'] is not None for row in rows), 'row')}{order}"
    return table("rows", list(shown), columns, title)


@command(
    "layers",
    "inspection",
    "[step N] [GLOB]",
    options=[RANK, PAGE, ALL],
    examples=["layers", "layers step 200", "layers *.weight"],
    words=(0, 3),
)
async def layers(call: Call) -> list[Block]:
    """List each weight's norm, gradient norm and update ratio, furthest from its own past first.

    The gradient's norm is from before clipping. The update ratio is the size of the update over
    that of the weight. They are sampled every so often, at each spike, and before a stop at a gate.
    """
    job, (step, globs) = call.job(), step_among(call.words)
    if len(globs) > 1:
        raise StepgateError("Usage: layers [step N] [GLOB]")
    worker = _sampler(call, job, step)
    kept = worker.history.layers.by_step
    if not kept:
        raise StepgateError(f"No layers of rank {worker.rank} have been sampled yet. `step` first.")
    if step is not None and step > max(*kept, job.step, *worker.history.steps[-1:]):
        raise _not_kept(job, step, kept, "A sample")
    found = (
        _latest(worker, kept) if step is None else max((n for n in kept if n <= step), default=None)
    )
    found = min(kept) if found is None else found
    ranked = ranked_layers(worker.history, found)
    for glob in globs:
        tests = [compile_glob(each) for each in (glob, f"{glob}.*", f"{glob}/*", f"{glob}:*")]
        if not (ranked := [layer for layer in ranked if any(test(layer.name) for test in tests)]):
            raise StepgateError(f"{glob[:80]!r} matches no weight. `layers` alone lists them.")
    shown, more = call.page(ranked)
    missed = [text(f"Step {step} itself was not sampled.", "note")] * (step not in (None, found))
    return [layers_table(worker, found, shown), *missed, *more]


def _sampler(call: Call, job: Job, step: int | None) -> Worker:
    """Only the rank that had a spike samples for it, so it is asked unless another is named."""
    worker = call.worker(job)
    if step is None or call.options["rank"] is not None:
        return worker
    blamed = (
        f.rank for f in (*job.findings, *job.warnings) if f.step == step and f.HasField("rank")
    )
    candidates = (
        job.workers[rank] for rank in (*blamed, worker.rank, *job.workers) if rank in job.workers
    )
    return next((each for each in candidates if step in each.history.layers.by_step), worker)


def layers_table(worker: Worker, step: int, shown: Collection[RankedLayer]) -> Block:
    rows = []
    for name, figures, change in shown:
        numbers = {key: tidy(figures[key]) if key in figures else None for key in FIGURES}
        far = change is not None and distance(change) >= FAR
        moved = change_row(change) if change else None
        about = {"change": _in_short(moved), "furthest": moved, "bad": far}
        rows.append({"name": name, **numbers, **about, "step": step, "rank": worker.rank})
    shards = ", of its own shards" * worker.history.layer_sample(step).sharded
    return table(
        "layers", rows, ["name", *FIGURES, "change"], f"Step {step}, rank {worker.rank}{shards}"
    )


def _in_short(moved: Row | None) -> str | None:
    if moved is None:
        return None
    factor = moved["value"] / moved["usual"]
    change = f"x{factor:.3g}" if math.isfinite(factor) else f"is {factor:g}"
    return f"{moved['figure'].replace('_', ' ')} {change}"
