"""Commands that set, list and delete breakpoints and watches."""

from contextlib import suppress

from stepgate_common.control.capabilities import Capability
from stepgate_common.control.checks import CHECKS, read_threshold
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node
from stepgate_common.inspection.nodes import (
    CANNOT_STOP,
    NodeIndex,
    are_compiled,
    glob_test,
    made_at,
    same_file,
)
from stepgate_common.language.breakpoints import (
    on_figure,
    on_line,
    on_ops,
    split_condition,
    target_of,
)
from stepgate_common.language.command_line import as_typed
from stepgate_common.language.conditions import parse_condition
from stepgate_common.language.python import parse_python
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Location
from stepgate_protos.v1.inspect_pb2 import Query
from stepgate_server.commands.blocks import Block, Row, plural, record, some_of, table, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.table import ALL, PAGE, Option, command, positive, whole_number
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State

PENDING = Option("--pending", "Keep it even if it matches no op or file yet.")


async def _index_if_held(call: Call) -> NodeIndex | None:
    job = call.live_job()
    if not job.stopped or call.options.get("pending"):
        return None
    worker = call.worker(job)
    return await worker.index() if worker.state is State.HELD else None


async def _known_ops(call: Call) -> NodeIndex | None:
    """Return the ops to check a pattern against, or None if it cannot be judged now."""
    index = await _index_if_held(call)
    return None if index is None or index.info.partial else index


async def check_glob(call: Call, glob: str) -> tuple[str, list[Node] | None]:
    """Return a glob that matches some op, and those ops if they are known."""
    if (index := await _known_ops(call)) is None:
        return glob, None
    if matched := list(filter(glob_test(glob), index.nodes)):
        return glob, _stoppable(repr(glob), matched)
    try:
        node = index.node(glob)
    except StepgateError:
        hint = index.suggest(glob.strip("*?"))
        raise StepgateError(f"{glob!r} matches no op. {hint}") from None
    return node.name, _stoppable(node.name, [node])


def _stoppable(target: str, matched: list[Node]) -> list[Node]:
    if are_compiled(matched):
        raise StepgateError(f"{target} {CANNOT_STOP}.")
    return [node for node in matched if not are_compiled([node])]


async def _check_line(call: Call, file: str, line: int) -> list[Node] | None:
    if (index := await _known_ops(call)) is None:
        return None
    if matched := [node for node in index.nodes if made_at(node, file, line)]:
        return _stoppable(f"Line {line} of {file}", matched)
    lines = {at.line for node in index.nodes for at in node.stack if same_file(at.file, file)}
    if not lines:
        raise StepgateError(f"No op was made in {file}. `ls` lists the files that made some.")
    near = sorted(sorted(lines, key=lambda other: abs(other - line))[:3])
    raise StepgateError(
        f"Line {line} of {file} made no op, so it could never fire. "
        f"The nearest lines that did: {', '.join(map(str, near))}."
    )


def _is_on_tensors(condition: str) -> bool:
    with suppress(StepgateError):
        return bool(parse_condition(condition))
    return False


async def _on_line(call: Call, breakpoint: pb.Breakpoint, words: list[str]) -> str:
    """Decide between the line's ops and Python's own line. Return what it will do, in words."""
    job, at, rank = call.live_job(), breakpoint.line, call.options["rank"]
    if words and (words[0].lower() != "if" or not words[1:]):
        raise StepgateError("After FILE:LINE, give `if` and a condition, or nothing.")
    plain, typed = " ".join(words[1:]), as_typed(words[1:])
    before = call.options["before"] or rank is not None
    has_python = all(Capability.PYTHON in worker.offers for worker in job.live())
    if not before and (_is_on_tensors(plain) or not has_python):
        breakpoint.condition = split_condition(["*", *words])[1]
        return _matches(await _check_line(call, at.file, at.line))
    job.require(Capability.PYTHON)
    breakpoint.firing, breakpoint.condition = pb.FIRING_BEFORE_LINE, typed
    if typed:
        parse_python(typed)
    elif not before:
        index = await _index_if_held(call)
        if (
            matched := [node for node in index.nodes if made_at(node, at.file, at.line)]
            if index
            else []
        ):
            breakpoint.firing = pb.FIRING_UNSPECIFIED
            ops = _stoppable(f"Line {at.line} of {at.file}", matched)
            return f"{_matches(ops)} With --before it would stop before the line."
        if index is None or index.info.partial:
            breakpoint.firing = pb.FIRING_EITHER
    breakpoint.in_library = await _is_in_library(call, at)
    if rank is not None:
        breakpoint.rank = rank
    if breakpoint.firing == pb.FIRING_EITHER:
        return "It stops after each op that the line makes or, if it makes none, before the line."
    return f"{'It' if rank is None else f'Rank {rank}'} stops before the line runs."


async def _is_in_library(call: Call, at: Location) -> bool:
    """Refuse a line that could never be reached."""
    worker = call.worker(call.live_job())
    found = (await worker.ask_at_once(Query(line=at))).line
    if not found.files:
        if call.options["pending"] or not call.job().stopped:
            return "/" in at.file
        raise StepgateError(
            f"Rank {worker.rank} has loaded no file named {at.file}. If it is imported later, "
            "add --pending."
        )
    if found.is_over and await _check_line(call, at.file, at.line) is None and call.job().stopped:
        raise StepgateError(f"Line {at.line} of {at.file} has run, and will not run again.")
    if at.line not in found.lines:
        near = f" The nearest lines that have: {', '.join(map(str, found.lines))}." * bool(
            found.lines
        )
        raise StepgateError(
            f"Line {at.line} of {at.file} has no code, so it could never fire.{near}"
        )
    return found.in_library


def _matches(nodes: list[Node] | None) -> str:
    if nodes is None:
        return "The ops are not all known yet, so it is matched as they run."
    return f"It matches {plural(len(nodes), 'op')}: {some_of([node.name for node in nodes], 4)}."


def _row(breakpoint: pb.Breakpoint) -> Row:
    return {
        "id": breakpoint.id,
        "kind": breakpoint.WhichOneof("target"),
        "target": target_of(breakpoint),
        "condition": breakpoint.condition or None,
        "rank": breakpoint.rank if breakpoint.HasField("rank") else None,
    }


@command(
    "break b",
    "break",
    "OP_GLOB | FILE:LINE [if CONDITION] | step N | CHECK [THRESHOLD] | FIGURE > N",
    options=[
        PENDING,
        Option("--before", "Stop before the line, even if it makes ops."),
        Option("--rank", "Stop before the line, on this rank alone.", "N", whole_number),
    ],
    examples=[
        "break loss/Log",
        "break train.py:28",
        "break train.py:31 if step > 100 and len(batch) < 8",
        "break step 500",
        "break gradients/* if norm > 100 or nan",
        "break exploding_gradients",
        "break dead_activations 80%",
        "break grad_norm > 100",
    ],
    words=(1, None),
    completes="op",
    needs=[Capability.BREAK],
    reads_python=True,
)
async def break_(call: Call) -> list[Block]:
    """Stop after an op runs, on a line, before a step, or when a health check fails.

    A condition on an op is tested at the worker: `nan`, `inf`, or one of `min`, `max`, `mean`,
    `std`, `norm`, `zeros`, `shape` and `change` compared with a value, joined by `and`, `or` and
    `not`. With no target, `break if ...` tests every op.

    A FILE:LINE that makes ops, however deep in its calls, stops after each of them: when they run,
    and not when the graph is built. Any other line stops before Python runs it. So does one with
    `--before`, or with a condition on the script's variables, which is read as `p` reads it.

    A FIGURE is `loss`, `grad_norm`, `learning_rate` or `loss_scale`, with `>`, `<`, `>=` or `<=`.
    It is tested before each update, and costs nothing.
    """
    job = call.live_job()
    if (name := call.words[0].lower().replace("-", "_")) in CHECKS:
        return _break_on_check(job, name, call.words[1:])
    if (breakpoint := on_figure(call.words)) is not None:
        return _break_on_figure(job, breakpoint)
    if (breakpoint := on_line(call.words[0])) is not None:
        effect = await _on_line(call, breakpoint, call.words[1:])
    elif call.options["before"] or call.options["rank"] is not None:
        raise StepgateError("--before and --rank go with a line, as in: break train.py:28 --rank 1")
    else:
        breakpoint, effect = await _on_step_or_ops(call)
    job.add_breakpoint(breakpoint)
    row = _row(breakpoint)
    condition = f" if {breakpoint.condition}" * bool(breakpoint.condition)
    return [
        text(f"Breakpoint {breakpoint.id} at {row['target']}{condition}. {effect}"),
        record("breakpoint", row, hidden=list(row)),
    ]


break_.__doc__ = "\n\n".join(
    [
        break_.__doc__ or "",
        "A health check is tested at each step, and is never a finding. A number after its name "
        "replaces the threshold. Those on gradients and activations replay each step, so are slow.",
        *(f"- `{name}`: {check.describe(check.default)}." for name, check in CHECKS.items()),
    ]
)


async def _on_step_or_ops(call: Call) -> tuple[pb.Breakpoint, str]:
    job, (target, condition) = call.live_job(), split_condition(call.words)
    if len(target) != 2 or target[0].lower() != "step":
        breakpoint = on_ops(target, condition)
        breakpoint.op, nodes = await check_glob(call, target[0])
        return breakpoint, _matches(nodes)
    step = read_word("`break step`", target[1], whole_number)
    if condition:
        raise StepgateError("A condition tests an op's tensors. Try `break loss if ...`.")
    if job.stopped and step <= job.step:
        raise StepgateError(f"The job is already at step {job.step}. Choose a later one.")
    return pb.Breakpoint(step=step), "Every rank stops before that step."


def _break_on_figure(job: Job, breakpoint: pb.Breakpoint) -> list[Block]:
    job.require(Capability.HISTORY)
    job.add_breakpoint(breakpoint)
    row = _row(breakpoint)
    return [
        text(f"Breakpoint {breakpoint.id} on {breakpoint.figure} {breakpoint.condition}."),
        record("breakpoint", row, hidden=list(row)),
    ]


def _break_on_check(job: Job, name: str, words: list[str]) -> list[Block]:
    job.require(Capability.HEALTH_CHECKS)
    threshold = read_threshold(name, " ".join(words))
    breakpoint = pb.Breakpoint(check=name, condition=f"{threshold:.15g}")
    job.add_breakpoint(breakpoint)
    row = _row(breakpoint)
    return [
        text(f"Breakpoint {breakpoint.id} on {name}: when {CHECKS[name].describe(threshold)}."),
        record("breakpoint", row, hidden=list(row)),
    ]


@command("breakpoints bl", "break", options=[PAGE, ALL], examples=["breakpoints"])
async def breakpoints(call: Call) -> list[Block]:
    """List the job's breakpoints and watches."""
    job = call.job()
    rows = [_row(breakpoint) for breakpoint in job.breakpoints.values()]
    for number, glob in job.watches.items():
        rows.append({"id": number, "kind": "watch", "target": glob, "condition": None})
    shown, more = call.page(sorted(rows, key=lambda row: row["id"]))
    ranks = ["rank"] * any(row.get("rank") is not None for row in rows)
    title = "" if rows else "No breakpoints or watches."
    return [
        table("breakpoints", shown, ["id", "kind", "target", "condition", *ranks], title),
        *more,
    ]


@command(
    "delete d",
    "break",
    "[N]...",
    examples=["delete 2", "delete"],
    words=(0, 100),
    needs=[Capability.BREAK],
)
async def delete(call: Call) -> list[Block]:
    """Delete breakpoints and watches by number, or all of them."""
    job = call.live_job()
    present = [*job.breakpoints, *job.watches]
    numbers = {read_word("`delete`", word, positive) for word in call.words} or set(present)
    if missing := numbers.difference(present):
        raise StepgateError(f"There is no breakpoint {min(missing)}. `breakpoints` lists them.")
    job.delete(numbers)
    return [text(f"Deleted {some_of([str(n) for n in sorted(numbers)]) or 'nothing'}.")]


@command(
    "watch",
    "break",
    "GLOB",
    options=[PENDING],
    examples=["watch dense/kernel", "watch */Relu"],
    words=(1, 1),
    completes="op",
    needs=[Capability.BREAK],
)
async def watch(call: Call) -> list[Block]:
    """Record a summary of these ops' tensors at each step, for `plot`. It stops nothing.

    The first 100 ops that match are watched. The loss is always recorded.
    """
    job = call.live_job()
    glob, nodes = await check_glob(call, call.words[0])
    number = job.add_watch(glob)
    return [text(f"Watch {number} on {glob}. {_matches(nodes)}")]
