"""Commands on the script's own values: `p` and `py`."""

from collections.abc import Sequence
from contextlib import suppress

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import ExpressionError, StepgateError
from stepgate_common.language.command_line import as_typed
from stepgate_common.language.python import ScriptTensor, parse_python
from stepgate_common.wording import name_ranks
from stepgate_protos.v1.finding_pb2 import ShownValue
from stepgate_protos.v1.inspect_pb2 import Query, ScriptAnswer, ScriptQuery
from stepgate_server.commands.blocks import Block, Row, text, tree
from stepgate_server.commands.call import Call, indivisibly
from stepgate_server.commands.handlers import values
from stepgate_server.commands.handlers.frames import (
    KEPT,
    ask_script,
    frames_of,
    kept_frame,
    kept_frames,
)
from stepgate_server.commands.ranks import ask_all, grouped, left_out
from stepgate_server.commands.table import RANK, Option, command, whole_number
from stepgate_server.core.worker import State, Worker

DEPTH, MAX_DEPTH = 3, 10
MAX_GROUPS = 16


def _depth(word: str) -> int:
    if (depth := whole_number(word)) > MAX_DEPTH:
        raise ValueError(f"a number from 0 to {MAX_DEPTH}")
    return depth


def _rows(shown: Sequence[ShownValue], indent: int = 0) -> list[Row]:
    return [
        {"depth": each.depth + indent, "name": each.name, "detail": each.value, "bad": each.bad}
        for each in shown
    ]


@command(
    "p print",
    "python",
    "EXPRESSION",
    options=[
        Option("--all", "Ask every rank, and group the ranks by value."),
        Option(
            "--depth", f"Show this many levels; {DEPTH} by default.", "N", _depth, default=DEPTH
        ),
        Option("-a", "Of a tensor, show every element."),
        *values.PRINTING[1:],
    ],
    examples=[
        "p cfg.optimizer",
        "p batch['labels'][0, :8]",
        "p len(loader.dataset.rows)",
        "p --all step",
    ],
    words=(1, None),
    completes="variable",
    reads_python=True,
)
async def p(call: Call) -> list[Block]:
    """Print one of the script's values. It never runs the script's code, such as a property.

    It reads names, attributes, items and slices, and does arithmetic and comparisons. It can call
    `len`, `type`, `abs`, `isnan` and `isinf`; `.keys()`; and a tensor's `.item()`, `.sum()`,
    `.mean()`, `.min()`, `.max()`, `.any()` and `.all()`. It works on a blocked or hung rank too.

    A tensor is printed as `pt` prints it. So is a name that is no variable, but an op's.
    """
    expression, options = as_typed(call.words), call.options
    every_rank, options["all"] = options["all"], options["a"] or options["all"]
    try:
        parse_python(expression)
        kept = kept_frames(call)
    except StepgateError as error:
        return await _as_op(call, error)
    if kept is not None:
        found = [each for each in kept_frame(kept, call.frame).variables if each.name == expression]
        missing = StepgateError(f"{KEPT} {expression} is not among them: see `locals`.")
        return [tree("value", _rows(found))] if found else await _as_op(call, missing)
    query = ScriptQuery(frame=call.frame, expression=expression, depth=options["depth"])
    worker = call.worker(call.job())
    if every_rank:
        return await _on_every_rank(call, query)
    answer = await ask_script(call, worker, query)
    if answer.unknown:
        return await _as_op(call, StepgateError(answer.unknown))
    if answer.is_tensor and worker.state is State.HELD:
        with suppress(StepgateError):
            if name := answer.graph_tensor:
                return await values.print_tensor(call, (await call.index()).tensor(name).name, "")
        if not answer.graph_tensor:
            return await values.show_variable(
                call, ScriptTensor(call.frame, call.libraries, expression)
            )
    return [tree("value", _rows(answer.values))]


async def _as_op(call: Call, otherwise: StepgateError) -> list[Block]:
    try:
        name, subscript = values.name_and_slice(await call.index(), [*filter(None, call.words)])
    except StepgateError as error:
        is_op_like = "/" in call.words[0] and not isinstance(otherwise, ExpressionError)
        raise (error if is_op_like and call.job().stopped else otherwise) from None
    return await values.print_tensor(call, name, subscript)


async def _in_the_same_function(call: Call, query: ScriptQuery) -> None:
    """Other ranks may be deeper in the stack than the one in focus."""
    query.within.SetInParent()
    for at in (await frames_of(call))[query.frame : query.frame + 1]:
        query.within.CopyFrom(at)


async def _on_every_rank(call: Call, query: ScriptQuery) -> list[Block]:
    async def ask(worker: Worker) -> ScriptAnswer:
        if (answer := await ask_script(call, worker, ScriptQuery.FromString(asked))).unknown:
            raise StepgateError(answer.unknown)
        return answer

    await _in_the_same_function(call, query)
    asked = query.SerializeToString()
    answers, reasons = await ask_all(list(call.job().workers.values()), ask)
    if not answers:
        return await _as_op(call, StepgateError(reasons[min(reasons)]))
    groups = grouped({rank: each.SerializeToString() for rank, each in answers.items()})
    rows: list[Row] = []
    for ranks in groups[:MAX_GROUPS]:
        first, *rest = _rows(answers[ranks[0]].values)
        rows += [{**first, "name": name_ranks(ranks), "ranks": ranks}, *rest]
    return [tree("values", rows), *_more(groups), *left_out(reasons)]


def _more(groups: Sequence[Sequence[int]]) -> list[Block]:
    rest = [rank for ranks in groups[MAX_GROUPS:] for rank in ranks]
    return [text(f"On {name_ranks(rest)} it is something else again.", "more")] if rest else []


@command(
    "py",
    "python",
    "STATEMENT",
    options=[Option("--all", "Run it on every held rank at once, as a collective needs."), RANK],
    examples=["py tokenizer.decode(batch['input_ids'][0])", "py threshold = 0.5"],
    words=(1, None),
    completes="variable",
    needs=[Capability.PYTHON],
    reads_python=True,
)
async def py(call: Call) -> list[Block]:
    """Run real Python in the chosen frame of a held rank, and show what it prints or gives.

    It can change the job in any way. The worker must have been started with
    STEPGATE_ALLOW_PYTHON=1, or by `stepgate run` with no --debugger, and the server must require a
    token. A statement is stopped after 60 s.
    """
    if not call.hub.requires_token:
        raise StepgateError(
            "This server lets in consoles with no token, so it runs no Python in a worker. "
            "Start it without --insecure. `p` reads values without that."
        )
    job, own = call.stopped_job(), call.held_worker()
    query = ScriptQuery(frame=call.frame, libraries=call.libraries, statement=as_typed(call.words))

    async def run(worker: Worker) -> str:
        worker.forget_index()
        return (await worker.ask(Query(script=query))).script.output

    if not call.options["all"]:
        return [text(await indivisibly(job, lambda: run(own)), "output")]
    await _in_the_same_function(call, query)
    held = [worker for worker in job.live() if worker.state is State.HELD]
    outputs, reasons = await indivisibly(job, lambda: ask_all(held, run))
    reasons |= {rank: "it is not held" for rank in job.workers if job.workers[rank] not in held}
    groups = grouped(outputs)
    lines = [f"{name_ranks(ranks)}: {outputs[ranks[0]] or 'done'}" for ranks in groups[:MAX_GROUPS]]
    return [text("\n".join(lines), "output"), *_more(groups), *left_out(reasons)]
