"""Commands that show the worker's source: `ls` and `ps`."""

from collections import defaultdict
from contextlib import suppress

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node, Role
from stepgate_common.inspection import display
from stepgate_common.inspection.nodes import NodeIndex, same_file
from stepgate_common.language.patterns import compile_regex
from stepgate_protos.v1.console_pb2 import BLOCK_KIND_SOURCE
from stepgate_protos.v1.finding_pb2 import Location
from stepgate_protos.v1.inspect_pb2 import Query, SourceQuery
from stepgate_server.commands.blocks import Block, Row, block, plural, some_of, table, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.handlers.frames import frames_of
from stepgate_server.commands.handlers.listing import node_filter
from stepgate_server.commands.handlers.profiling import DEVICE, TIME_UNIT, in_unit, timed_nodes
from stepgate_server.commands.table import ALL, PAGE, RANK, Option, command, positive

_LINES_BEFORE = 5
_NAMES = Option("-n --node_name_filter", "Only ops with these names.", "RE")


@command(
    "ls list_source",
    "inspection",
    options=[Option("-p --path_filter", "Only these files.", "RE"), _NAMES, PAGE, ALL, RANK],
    examples=["ls"],
)
async def ls(call: Call) -> list[Block]:
    """List the files that made ops."""
    index = await call.index()
    wanted = compile_regex(call.options["path_filter"] or ".")
    rows: dict[str, Row] = {}
    for node in filter(node_filter(call.options["node_name_filter"], None), index.nodes):
        for file in {at.file for at in node.stack}:
            row = rows.setdefault(file, {"file": file, "ops": 0, "tensors": 0, "ran": 0})
            row["ops"] += 1
            row["tensors"] += len(node.outputs)
            row["ran"] += not node.why_not
    shown, more = call.page([rows[file] for file in sorted(rows) if wanted(file)])
    return [table("files", shown, ["file", "ops", "tensors", "ran"]), *more]


@command(
    "ps print_source list l",
    "inspection",
    "[FILE[:LINE]]",
    options=[
        Option("-t --tensors", "Name every tensor of each line, and not only its last."),
        Option("-b --init_line --line_begin", "Start at this line.", "N", positive),
        Option("-m --max_elements_per_line", "With -t, name this many.", "N", positive, default=10),
        Option("--cost_type", "Show each line's time instead.", choices=["exec_time", "op_time"]),
        TIME_UNIT,
        _NAMES,
        Option("--op_type_filter", "Only ops of these types.", "RE"),
        DEVICE,
        ALL,
        RANK,
    ],
    examples=["ps", "ps train.py:28", "ps train.py -t -b 20", "ps --cost_type exec_time"],
    words=(0, 1),
    completes="file",
)
async def ps(call: Call) -> list[Block]:
    """Show source from the worker, each line with the ops that it made and their values.

    With no file it shows the place of the stop, or of the frame that `up` has chosen.
    """
    options, worker = call.options, call.held_worker()
    index, at, frames = await worker.index(), worker.status.stop.location, list[Location]()
    with suppress(StepgateError):
        frames += await frames_of(call)
        at = frames[call.frame] if 0 < call.frame < len(frames) else at
    file, centre = _choose_file(call, index, [at.file, *(each.file for each in frames)])
    marked = at.line if file == at.file else 0
    source = (await worker.ask(Query(source=SourceQuery(file=file)))).source.lines
    made: dict[int, list[Node]] = defaultdict(list)
    wanted = node_filter(options["node_name_filter"], options["op_type_filter"])
    for node in filter(wanted, index.nodes):
        for line in {frame.line for frame in node.stack if frame.file == file}:
            made[line].append(node)
    centre = centre or marked or min(made, default=1)
    first = options["line_begin"] or (1 if options["all"] else max(1, centre - _LINES_BEFORE))
    if first > len(source):
        raise StepgateError(f"{file} has only {plural(len(source), 'line')}.")
    notes_for = _cost_notes if options["cost_type"] or options["time_unit"] else _value_notes
    last = len(source) if options["all"] else min(len(source), first + call.page_size - 1)
    notes = await notes_for(call, {n: made[n] for n in range(first, last + 1) if n in made})
    lines: list[Row] = []
    room = call.page_size
    for number in range(first, last + 1):
        own = notes.get(number, [])
        room -= 1 + len(own)
        if room < 0 and lines and not options["all"]:
            break
        row = {"line": number, "text": source[number - 1], "notes": own, "marked": number == marked}
        lines.append({**row, "ops": len(made.get(number, ()))})
    blocks = [block(BLOCK_KIND_SOURCE, "source", {"file": file, "lines": lines})]
    if (following := first + len(lines)) <= len(source):
        blocks.append(text(f"`-b {following}` shows what follows, `--all` the whole file.", "more"))
    return blocks


def _choose_file(call: Call, index: NodeIndex, on_stack: list[str]) -> tuple[str, int]:
    made_ops = (at.file for node in index.nodes for at in node.stack)
    files = list(dict.fromkeys(filter(None, [*on_stack, *made_ops])))
    if not call.words and files:
        return files[0], 0
    typed = call.words[0] if call.words else ""
    name, _, line = typed.rpartition(":")
    if not (name and line.isascii() and line.isdigit() and len(line) < 10):
        name, line = typed, "0"
    found = [file for file in files if file == name] or [f for f in files if same_file(f, name)]
    if len(found) > 1:
        raise StepgateError(f"{name} could be {some_of(found)}. Give more of the path.")
    if not found:
        raise StepgateError(f"No op was made in {name or 'any file'}. `ls` lists the files.")
    return found[0], int(line)


async def _value_notes(call: Call, made: dict[int, list[Node]]) -> dict[int, list[str]]:
    most = call.options["max_elements_per_line"] if call.options["tensors"] else 1
    chosen: dict[int, list[str]] = {}
    for line, nodes in made.items():
        ran = [node for node in nodes if node.outputs and not node.why_not]
        telling = [node for node in ran if node.role in (Role.FORWARD, Role.INPUT)] or ran
        chosen[line] = [out.name for node in (ran if most > 1 else telling) for out in node.outputs]
    stats = await call.stats([name for names in chosen.values() for name in names[-most:]])
    notes = {}
    for line, names in chosen.items():
        count = plural(len(made[line]), "op")
        notes[line] = [f"{name} = {display.summary_line(stats[name])}" for name in names[-most:]]
        if not names:
            notes[line] = [
                f"{some_of([node.name for node in made[line]], 2)}: no value in this run"
            ]
        elif len(made[line]) > len(notes[line]):
            notes[line][-1] += f"  ({count})"
    return notes


async def _cost_notes(call: Call, made: dict[int, list[Node]]) -> dict[int, list[str]]:
    seconds = {node.name: cost for node, _, cost in await timed_nodes(call)}
    total, unit = sum(seconds.values()) or 1.0, call.options["time_unit"] or "us"
    notes = {}
    for line, nodes in made.items():
        if costs := [seconds[node.name] for node in nodes if node.name in seconds]:
            share = sum(costs) / total
            time = f"{in_unit(sum(costs), unit):g} {unit}"
            notes[line] = [
                f"{'#' * round(20 * share):20} {share:4.0%} {time}, {plural(len(costs), 'op')}"
            ]
    return notes
