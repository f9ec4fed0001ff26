"""Commands that set, list and delete breakpoints and watches."""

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
from stepgate_common.language.breakpoints import on_figure, on_ops, split_condition, target_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_server.commands.blocks import Block, Row, plural, record, some_of, table, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.table import ALL, PAGE, Option, command, positive, whole_number
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State

PENDING = Option("--pending", "Keep it even if it matches no op yet.")


async def _known_ops(call: Call) -> NodeIndex | None:
    """Return the ops to check a pattern against, or None if it cannot be judged now."""
    job = call.live_job()
    if not job.stopped or call.options.get("pending"):
        return None
    worker = call.worker(job)
    if worker.state is not State.HELD:
        return None
    index = await worker.index()
    return None if index.info.partial else index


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
    }


@command(
    "break b",
    "break",
    "OP_GLOB | FILE:LINE [if CONDITION] | step N | CHECK [THRESHOLD] | FIGURE > N",
    options=[PENDING],
    examples=[
        "break loss/Log",
        "break train.py:28",
        "break step 500",
        "break gradients/* if norm > 100 or nan",
        "break exploding_gradients",
        "break dead_activations 80%",
        "break grad_norm > 100",
    ],
    words=(1, None),
    completes="op",
    needs=[Capability.BREAK],
)
async def break_(call: Call) -> list[Block]:
    """Stop after an op runs, before a step, or when a health check fails.

    FILE:LINE means the ops that the line created, however deep in the calls that it made. It fires
    when they run, and not when the graph is built. A condition is tested at the worker: `nan`,
    `inf`, or one of `min`, `max`, `mean`, `std`, `norm`, `zeros`, `shape` and `change` compared
    with a value, joined by `and`, `or` and `not`. With no target, `break if ...` tests every op.

    A FIGURE is `loss`, `grad_norm`, `learning_rate` or `loss_scale`, with `>`, `<`, `>=` or `<=`.
    It is tested before each update, and costs nothing.
    """
    job = call.live_job()
    if (name := call.words[0].lower().replace("-", "_")) in CHECKS:
        return _break_on_check(job, name, call.words[1:])
    if (breakpoint := on_figure(call.words)) is not None:
        return _break_on_figure(job, breakpoint)
    target, condition = split_condition(call.words)
    if len(target) == 2 and name == "step":
        breakpoint = pb.Breakpoint(condition=condition)
        breakpoint.step = read_word("`break step`", target[1], whole_number)
        if breakpoint.condition:
            raise StepgateError("A condition tests an op's tensors. Try `break loss if ...`.")
        if job.stopped and breakpoint.step <= job.step:
            raise StepgateError(f"The job is already at step {job.step}. Choose a later one.")
        effect = "Every rank stops before that step."
    elif (breakpoint := on_ops(target, condition)).HasField("line"):
        effect = _matches(await _check_line(call, breakpoint.line.file, breakpoint.line.line))
    else:
        breakpoint.op, nodes = await check_glob(call, target[0])
        effect = _matches(nodes)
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
    title = "" if rows else "No breakpoints or watches."
    return [table("breakpoints", shown, ["id", "kind", "target", "condition"], title), *more]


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
