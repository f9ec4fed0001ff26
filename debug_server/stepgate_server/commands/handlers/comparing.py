"""Commands that put one question to every rank, and group the answers: `diff` and `stacks`."""

from collections.abc import Hashable, Mapping

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_common.inspection import display
from stepgate_common.inspection.trace import is_bad
from stepgate_common.wording import agree, name_ranks, sentence
from stepgate_protos.v1.inspect_pb2 import Query, Stacks, StatsQuery
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, Row, plural, record, table, tree
from stepgate_server.commands.call import Call
from stepgate_server.commands.handlers.frames import frame_number, locals_table
from stepgate_server.commands.handlers.revisiting import recorded_stacks
from stepgate_server.commands.ranks import ask_all, grouped, left_out
from stepgate_server.commands.sharded import part_key
from stepgate_server.commands.table import ALL, PAGE, Option, command, whole_number
from stepgate_server.core.job import Job
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State, Worker

MAX_DIFF_ROWS = 12
SHOWN_FRAMES = 6


@command(
    "diff",
    "many workers",
    "TENSOR",
    options=[PAGE, ALL],
    examples=["diff dense/kernel", "diff fc.weight.grad"],
    words=(1, 1),
    completes="tensor",
)
async def diff(call: Call) -> list[Block]:
    """Compare a tensor across the ranks, bit for bit, and name the odd one out.

    Each rank sends a fingerprint and a summary, not the tensor. Replicas should agree on weights
    and on averaged gradients; inputs and activations rightly differ. Of a sharded tensor, only the
    copies of each shard are compared.
    """
    job = call.stopped_job()
    held = [worker for worker in job.live() if worker.state is State.HELD]
    focused = call.worker(job)
    index = await (focused if focused in held else held[0] if held else call.held_worker()).index()
    tensor = index.tensor(call.words[0].strip("`")).name

    async def ask(worker: Worker) -> TensorStats:
        answer = await worker.ask(Query(stats=StatsQuery(tensors=[tensor], fingerprint=True)))
        stats = answer.stats.tensors[0]
        if not stats.fingerprint:
            raise StepgateError(stats.unavailable or "its value has no bits to compare")
        return stats

    stats, reasons = await ask_all(held, ask)
    if not stats:
        raise StepgateError(f"No rank has a value of {tensor} to compare: {reasons[min(reasons)]}")
    for worker in job.workers.values():
        if worker.state is not State.HELD:
            reasons[worker.rank] = f"it {views.why_silent(job, worker)}"
    if any(each.HasField("shard") for each in stats.values()):
        return [*_diff_shards(call, tensor, stats), *left_out(reasons)]
    groups = grouped({rank: each.fingerprint for rank, each in stats.items()})
    majority = len(groups) > 1 and 2 * len(groups[-1]) > len(stats)
    odd = sorted(rank for ranks in groups[:-1] for rank in ranks) if majority else []
    if not majority:  # Where every copy differs, those with a NaN are the ones to see.
        groups.sort(key=lambda ranks: not is_bad(stats[ranks[0]]))
    shown, more = call.page(groups, -(-call.page_size // MAX_DIFF_ROWS))
    rows = [_copy_row(ranks, stats[ranks[0]], bad=ranks[0] in odd) for ranks in shown]
    verdict = {"tensor": tensor, "same": len(groups) == 1, "odd_ranks": odd}
    title = _verdict(job, tensor, groups, odd)
    return [
        table("groups", rows, ["on", "value", "norm", "fingerprint"], title),
        record("diff", verdict, hidden=list(verdict)),
        *left_out(reasons),
        *more,
    ]


def _diff_shards(call: Call, tensor: str, stats: Mapping[int, TensorStats]) -> list[Block]:
    rows, odd, split = list[Row](), list[int](), list[int]()
    parts = grouped({rank: part_key(each.shard) for rank, each in stats.items()})
    for holders in parts:
        copies = grouped({rank: stats[rank].fingerprint for rank in holders})
        if len(copies) > 1:
            split += holders
            if 2 * len(copies[-1]) > len(holders):
                odd += [rank for ranks in copies[:-1] for rank in ranks]
        rows += [_copy_row(ranks, stats[ranks[0]], bad=len(copies) > 1) for ranks in copies]
    placement = next(each.shard.placement for each in stats.values() if each.HasField("shard"))
    title = f"{tensor} is sharded ({placement}), so its {len(parts):,} parts rightly differ. "
    if split:
        title += f"But copies of one part differ, on {name_ranks(split)}."
    elif len(parts) < len(stats):
        title += "The copies of each are the same."
    else:
        title += "No two ranks hold the same one."
    rows.sort(key=lambda row: not row["bad"])
    shown, more = call.page(rows, -(-call.page_size // MAX_DIFF_ROWS))
    verdict = {"tensor": tensor, "same": not split, "odd_ranks": sorted(odd), "sharded": True}
    return [
        table("groups", shown, ["on", "value", "norm", "fingerprint"], title),
        record("diff", verdict, hidden=list(verdict)),
        *more,
    ]


def _copy_row(ranks: list[int], stats: TensorStats, *, bad: bool) -> Row:
    return {
        "ranks": ranks,
        "on": name_ranks(ranks),
        "value": display.summary_line(stats),
        "norm": stats.norm if stats.HasField("norm") else None,
        "fingerprint": stats.fingerprint[:8],
        "bad": bad,
    }


def _verdict(job: Job, tensor: str, groups: list[list[int]], odd: list[int]) -> str:
    ranks = [rank for group in groups for rank in group]
    if len(ranks) == 1:
        return f"Only rank {ranks[0]} gave {tensor}, so there is nothing to compare it with."
    if len(groups) == 1:
        return f"{tensor} is the same on {name_ranks(ranks)}."
    if odd:
        who = agree(odd, "is the odd one out", "are the odd ones out")
        words = sentence(f"{who}: {tensor} is the same on the other {len(groups[-1]):,}")
    else:
        words = f"{tensor} has {len(groups):,} values on {len(ranks):,} ranks, with no majority."
    apart = len({job.workers[rank].status.position.step for rank in ranks}) > 1
    return words + " The ranks are not all at one step." * apart


@command(
    "stacks where",
    "many workers",
    options=[
        Option("--locals", "List this frame's variables. 0 is innermost.", "FRAME", frame_number),
        Option("--rank", "Show this rank alone, with all its frames.", "N", whole_number),
        PAGE,
        ALL,
    ],
    examples=["stacks", "stacks --rank 2", "stacks --rank 2 --locals 0"],
    needs=[Capability.STACKS],
)
async def stacks(call: Call) -> list[Block]:
    """Show the line of your code that each rank is on, and the collective that it last entered.

    Ranks with the same stack are shown once, the smallest group first. It works whether the job is
    running, held or hung. `--locals` asks the rank in focus, unless `--rank` names another.
    """
    frame = call.options["locals"]
    if isinstance(recorded := call.job(), RecordedJob):
        return (
            recorded_stacks(call, recorded) if frame is None else [await locals_table(call, frame)]
        )
    job = call.live_job()
    alone = frame is not None or call.options["rank"] is not None
    if alone:
        worker = call.worker(job)
        answers: dict[int, Stacks] = {worker.rank: await worker.stacks(libraries=call.libraries)}
        reasons: dict[int, str] = {}
    else:
        answers, reasons = await ask_all(list(job.workers.values()), Worker.stacks)
    groups = grouped({r: _likeness(job.workers[r], each) for r, each in answers.items()})
    depth = None if alone or call.options["all"] else SHOWN_FRAMES
    deepest = max((len(each.training[:depth]) for each in answers.values()), default=0)
    shown, more = call.page(groups, deepest + 2)
    rows = [row for ranks in shown for row in _stack_rows(job, ranks, answers[ranks[0]], depth)]
    blocks = [tree("stacks", rows)]
    if frame is not None:
        blocks.append(await locals_table(call, frame))
    return [*blocks, *left_out(reasons), *more]


def _likeness(worker: Worker, stack: Stacks) -> Hashable:
    collective = worker.status.collective
    frames = tuple((at.file, at.line) for at in stack.training)
    # Running ranks report their collectives at different moments.
    moving = worker.state is State.RUNNING and worker.status.idle_seconds < 1
    entered = None if moving else (collective.name, collective.inside, collective.count)
    return frames, stack.calling, stack.loader.process, worker.state, entered


def _stack_rows(job: Job, ranks: list[int], stack: Stacks, depth: int | None) -> list[Row]:
    worker = job.workers[ranks[0]]
    collective = worker.status.collective
    facts = [worker.state.value, f"step {worker.status.position.step}"]
    if collective.name:
        where = "in" if collective.inside else "last collective:"
        facts.append(f"{where} {collective.name} (number {collective.count:,})")
    if stack.calling:
        facts.append(f"calling {stack.calling}")
    hangs = (f for f in job.findings if f.kind == "hang" and f.attempt == job.attempt)
    blamed = job.hung and any(f.HasField("rank") and f.rank in ranks for f in hangs)
    head = {"depth": 0, "name": name_ranks(ranks), "detail": " · ".join(facts), "bad": blamed}
    rows: list[Row] = [
        {**head, "ranks": ranks, "collective": collective.name or None, "inside": collective.inside}
    ]
    rows += views.frame_rows(stack.training[:depth])
    if hidden := len(stack.training) - len(rows) + 1:
        detail = f"`stacks --rank {ranks[0]}` shows them"
        rows.append(
            {"depth": 1, "name": plural(hidden, "more frame"), "detail": detail, "bad": False}
        )
    if (loader := stack.loader).process:
        rows.append(
            {"depth": 1, "name": f"waits for {loader.process}", "detail": "", "bad": blamed}
        )
        rows += [{**row, "depth": 2} for row in views.frame_rows(loader.frames[:depth])]
    return rows
