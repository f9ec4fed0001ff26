"""Commands that describe ops and runs: `ni`, `li`, `lo` and `ri`."""

from collections.abc import Callable, Iterator, Sequence

from stepgate_common.frame import Node
from stepgate_common.inspection import display
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.inspection.trace import is_bad
from stepgate_protos.v1.inspect_pb2 import Query, SourceQuery
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, Row, plural, record, some_of, table, tree
from stepgate_server.commands.call import Call
from stepgate_server.commands.table import ALL, PAGE, RANK, Option, command, positive

MAX_LISTED = 8
Neighbours = Callable[[Node], Sequence[Node]]


def walk(root: Node, neighbours: Neighbours, depth: int) -> Iterator[tuple[int, Node, bool]]:
    """Yield (depth, op, whether it was met before), parents first. Each op is opened once."""
    opened: set[str] = set()
    pending = [(0, root)]
    while pending:
        level, node = pending.pop()
        repeated = node.name in opened
        yield level, node, repeated
        if not repeated and level < depth:
            opened.add(node.name)
            pending.extend((level + 1, other) for other in reversed(neighbours(node)))


def _controls(index: NodeIndex, node: Node) -> list[Node]:
    return [index.by_name[name] for name in node.control_inputs if name in index.by_name]


@command(
    "ni node_info",
    "inspection",
    "OP",
    options=[
        Option("-a --attributes", "Add the op's settings."),
        Option("-d --dumps", "Add the tensors that it made."),
        Option("-t --traceback", "Add the stack that created it."),
        RANK,
    ],
    examples=["ni loss/Log", "ni -t dense/MatMul"],
    words=(1, 1),
    completes="op",
)
async def ni(call: Call) -> list[Block]:
    """Describe an op: its type, its source line, its inputs and their values, its readers."""
    index = await call.index()
    node = index.node(call.words[0])
    at = node.stack[0] if node.stack else None
    about: Row = {
        "name": node.name,
        "type": node.type,
        "role": node.role.value,
        "made_at": f"{at.file}:{at.line}" if at else None,
        "source": await _line_text(call, at.file, at.line) if at else None,
        "not_run": node.why_not or None,
        "after": some_of(node.control_inputs),
        "read_by": some_of([other.name for other in index.consumers[node.name]]),
        "file": at and at.file,
        "line": at and at.line,
    }
    blocks = [record("op", about, hidden=["file", "line"])]
    blocks.append(await _tensors(call, index, "inputs", node.inputs))
    if call.options["dumps"]:
        blocks.append(await _tensors(call, index, "outputs", [out.name for out in node.outputs]))
    if call.options["attributes"]:
        blocks.append(record("attributes", dict(sorted(node.attributes.items())), "attributes"))
    if call.options["traceback"]:
        frames = [
            {**frame._asdict(), "source": await _line_text(call, frame.file, frame.line)}
            for frame in reversed(node.stack)
        ]
        columns = ["file", "line", "function", "source"]
        blocks.append(table("traceback", frames, columns, "made by, outermost call first"))
    return blocks


async def _line_text(call: Call, file: str, line: int) -> str | None:
    worker = call.held_worker()
    query = Query(stop=worker.status.stop.number, source=SourceQuery(file=file))
    lines = (await worker.reach().ask(query)).source.lines  # A missing file is no error here.
    return lines[line - 1].strip() if 0 < line <= len(lines) else None


async def _tensors(call: Call, index: NodeIndex, key: str, names: Sequence[str]) -> Block:
    shown = [name for name in names if name in index.producer][:MAX_LISTED]
    stats = await call.stats(shown)
    rows = [{**display.stats_row(stats[name]), "bad": is_bad(stats[name])} for name in shown]
    title = plural(len(names), key.removesuffix("s")) + ", the first:" * (len(shown) < len(names))
    return table(key, rows, ["name", "summary"], title)


_TREE = [
    Option("-r --recursive", "Go on past the first level."),
    Option("-d --depth", "Go this deep.", "N", positive),
    Option("-c --control", "Follow control dependencies too."),
    Option("-t --op_type", "Show each op's type."),
    PAGE,
    ALL,
    RANK,
]


def _tree(call: Call, key: str, root: Node, neighbours: Neighbours) -> list[Block]:
    options = call.options
    depth = options["depth"] or (
        call.setting("graph_recursion_depth") if options["recursive"] else 1
    )
    shown, more = call.page(list(walk(root, neighbours, depth)))
    rows = []
    for level, node, repeated in shown:
        words = [node.type] * bool(options["op_type"]) + ["(above)"] * repeated
        words += ["(did not run)"] * bool(node.why_not)
        rows.append({"depth": level, "name": node.name, "detail": " ".join(words), "bad": False})
    return [tree(key, rows), *more]


@command(
    "li list_inputs",
    "inspection",
    "OP",
    options=_TREE,
    examples=["li loss", "li -r -d 3 -t loss"],
    words=(1, 1),
    completes="op",
)
async def li(call: Call) -> list[Block]:
    """Draw the tree of ops that feed an op."""
    index = await call.index()

    def feeders(node: Node) -> list[Node]:
        return index.sources(node) + (_controls(index, node) if call.options["control"] else [])

    return _tree(call, "inputs", index.node(call.words[0]), feeders)


@command(
    "lo list_outputs",
    "inspection",
    "OP",
    options=_TREE,
    examples=["lo x", "lo -r dense/kernel"],
    words=(1, 1),
    completes="op",
)
async def lo(call: Call) -> list[Block]:
    """Draw the tree of ops that read an op."""
    index = await call.index()
    waiting: dict[str, list[Node]] = {}
    if call.options["control"]:
        for node in index.nodes:
            for name in node.control_inputs:
                waiting.setdefault(name, []).append(node)

    def readers(node: Node) -> list[Node]:
        return index.consumers[node.name] + waiting.get(node.name, [])

    return _tree(call, "outputs", index.node(call.words[0]), readers)


@command("ri run_info", "inspection", options=[RANK], examples=["ri"])
async def ri(call: Call) -> list[Block]:
    """Say what this run is, in steps and epochs, and which of the graph's ops it ran.

    Building a graph computes nothing. An op runs only when a run needs it: each step, or once,
    as an initializer does, or never.
    """
    worker = call.held_worker()
    index, at = await worker.index(), worker.status.position
    info, nodes = index.info, index.nodes
    per_epoch = info.steps_per_epoch or None
    about: Row = {
        "run": at.run,
        "step": at.step,
        "epoch": at.epoch if at.HasField("epoch") else None,
        "training": info.training,
        "fetches": list(info.fetches),
        "feeds": list(info.feeds),
        "runs_per_step": at.step_runs or None,
        "steps_per_epoch": per_epoch,
        "runs_per_epoch": (per_epoch and at.step_runs * per_epoch) or None,
    }
    pace = [f"the last step took {plural(at.step_runs, 'run')}"] * bool(at.step_runs)
    if per_epoch:
        runs = f" ({about['runs_per_epoch']:g} runs)" if at.step_runs else ""
        pace.append(f"one epoch is {per_epoch:g} steps{runs}")
    elif not at.HasField("epoch"):
        pace.append("epochs are unknown")
    words = {
        "position": views.where(worker),
        "this_run": "updates the weights" if info.training else "trains nothing",
        "fetches": some_of(info.fetches),
        "feeds": some_of(info.feeds),
        "pace": "; ".join(pace),
    }
    idle = [node for node in nodes if node.why_not]
    kinds = {
        "in this run": [node for node in nodes if not node.why_not],
        "only once": [node for node in idle if node.run_count == 1],
        "in other runs": [node for node in idle if node.run_count > 1],
        "not so far": [node for node in idle if not node.run_count],
    }
    rows = [
        {"ran": when, "ops": len(ops), "such_as": ", ".join(op.name for op in ops[-3:])}
        for when, ops in kinds.items()
    ]
    return [
        record("run", about, hidden=list(about)),
        record("description", words),
        table("ops", rows, ["ran", "ops", "such_as"], f"{plural(len(nodes), 'op')} built"),
    ]
