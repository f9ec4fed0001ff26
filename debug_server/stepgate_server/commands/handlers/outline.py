"""`graph`: a run's ops as a tree of scopes, each with its health."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Attribute, Node, Role
from stepgate_common.inspection import display
from stepgate_common.inspection.inspector import NON_FINITE
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.inspection.trace import is_bad
from stepgate_protos.v1.inspect_pb2 import MatchQuery, Query, TraceQuery
from stepgate_protos.v1.tensor_pb2 import TensorStats
from stepgate_server.commands.blocks import Block, Row, plural, record, tree
from stepgate_server.commands.call import Call
from stepgate_server.commands.table import ALL, PAGE, RANK, command

MAX_OPEN = 200
MAX_DEPTH = 32
MAX_CHILDREN = 100
"""An open scope lists this many members, and those on the fault's path. One row holds the rest."""
MAX_SUMMARISED = 2000
"""A run with more tensors is searched for NaN and Inf, which is cheaper than summing each up."""
_SEPARATOR = re.compile(r"[/.]")
Scope = tuple[str, ...]


@dataclass
class _OutlineRow:
    """One row: an op, a scope, or the rest of a long scope."""

    kind: str
    depth: int
    name: str
    nodes: list[Node]
    open: bool = False


def _parts(name: str) -> Scope:
    return tuple(filter(None, _SEPARATOR.split(name, MAX_DEPTH)))


def _spelled(name: str, scope: Scope) -> str:
    """Return the start of a name that is this scope, with the name's own dots and slashes."""
    end = 0
    for part in scope:
        end = name.index(part, end) + len(part)
    return name[:end] + "/"


def _with_parents(scope: Scope) -> set[Scope]:
    return {scope[:length] for length in range(1, len(scope) + 1)}


@command(
    "graph",
    "inspection",
    "[SCOPE]...",
    options=[PAGE, ALL, RANK],
    examples=["graph", "graph loss gradients/loss", "graph /"],
    words=(0, MAX_OPEN),
    completes="op",
)
async def graph(call: Call) -> list[Block]:
    """Show the ops folded by scope or module, and mark those that hold a NaN or an Inf.

    The scopes that you name are opened, and `/` opens none. By default those around the stop's op,
    or the first bad op, are open.
    """
    worker, index = call.held_worker(), await call.index()
    bad, stats = await _judge(call, index)
    path = await _fault_path(call, index, bad)
    opened = _opened(call.words, index, path[0] if path else worker.status.stop.op)
    entries = list(_fold(index, index.nodes, (), opened, set(path)))
    shown, more = call.page(entries)
    alone = (_tensor_of(entry.nodes[0], bad) for entry in shown if entry.kind == "op")
    stats |= await call.stats([name for name in alone if name and name not in stats])
    holder = {node.name: entry.name for entry in entries for node in entry.nodes}
    rows = []
    for entry in shown:
        feeders = (holder[source.name] for node in entry.nodes for source in index.sources(node))
        inputs = [name for name in dict.fromkeys(feeders) if name != entry.name and not entry.open]
        rows.append({**_row(entry, bad, stats, path), "inputs": inputs})
    title = f"{plural(len(index.nodes), 'op')} of run {worker.status.position.run}"
    fault = {"path": list(dict.fromkeys(holder[name] for name in path))}
    return [
        tree("graph", rows, f"{title} on rank {worker.rank}"),
        record("fault", fault, hidden=list(fault)),
        *more,
    ]


async def _judge(call: Call, index: NodeIndex) -> tuple[set[str], dict[str, TensorStats]]:
    """Return the tensors that hold a NaN or an Inf, and the summaries fetched on the way."""
    names = [output.name for node in index.nodes if node.has_value for output in node.outputs]
    bad = set[str]()
    if len(names) > MAX_SUMMARISED:  # The rank judges its own values, but cannot others' shards.
        answer = await call.held_worker().ask(Query(match=MatchQuery(filter=NON_FINITE)))
        bad.update(answer.matches.names)
        names = [n for n in names if Attribute.PLACEMENT in index.producer[n].attributes]
    stats: dict[str, TensorStats] = {}
    for start in range(0, len(names), MAX_SUMMARISED):
        stats |= await call.stats(names[start : start + MAX_SUMMARISED])
    return bad | {name for name in names if is_bad(stats[name])}, stats


async def _fault_path(call: Call, index: NodeIndex, bad: set[str]) -> list[str]:
    """Return the ops from the first bad one to the loss, or to where the fault was noticed."""
    worker = call.held_worker()
    finding = worker.reports.get(worker.status.stop.finding)
    if index.info.loss in bad:
        finding = (await worker.ask(Query(trace=TraceQuery(tensor=index.info.loss)))).trace
    tensors = finding.path if finding else ()
    return [index.producer[name].name for name in tensors if name in index.producer]


def _opened(words: Sequence[str], index: NodeIndex, op: str) -> set[Scope]:
    if not words:
        return _with_parents(_parts(op)[:-1])
    known = {scope for node in index.nodes for scope in _with_parents(_parts(node.name))}
    for word in words:
        if _parts(word) and _parts(word) not in known:
            raise StepgateError(f"No scope is named {word!r}. `graph` lists the scopes.")
    return {scope for word in words for scope in _with_parents(_parts(word))}


def _fold(
    index: NodeIndex, nodes: Sequence[Node], scope: Scope, opened: set[Scope], path: set[str]
) -> Iterator[_OutlineRow]:
    depth = len(scope)
    members: dict[Scope | str, list[Node]] = defaultdict(list)
    for node in nodes:
        parts = _parts(node.name)
        members[parts[: depth + 1] if len(parts) > depth else node.name].append(node)

    def place(key: Scope | str) -> int:
        # Weights and constants exist from the start, so a scope stands where it first computes.
        working = (n for n in members[key] if n.role not in (Role.VARIABLE, Role.CONSTANT))
        return index.order[next(working, members[key][0]).name]

    rest: list[Node] = []
    for count, key in enumerate(sorted(members, key=place)):
        group = members[key]
        if count >= MAX_CHILDREN and path.isdisjoint(node.name for node in group):
            rest += group
        elif isinstance(key, str) or _is_one_op(group, key):
            group.sort(key=lambda node: len(node.name))
            yield _OutlineRow("op", depth, group[0].name, group)
        else:
            yield _OutlineRow("scope", depth, _spelled(group[0].name, key), group, key in opened)
            if key in opened:
                yield from _fold(index, group, key, opened, path)
    if rest:
        yield _OutlineRow("rest", depth, "/".join((*scope, "...")), rest)


def _is_one_op(group: Sequence[Node], scope: Scope) -> bool:
    """Whether a scope holds just one op, or one of its own name and that op's constants."""
    working = [_parts(node.name) for node in group if node.role is not Role.CONSTANT]
    return len(group) == 1 or working == [scope]


def _tensor_of(node: Node, bad: set[str]) -> str | None:
    """Return the tensor that speaks for an op: a bad one, else its first."""
    names = [output.name for output in node.outputs if node.has_value]
    return next((name for name in names if name in bad), names[0] if names else None)


def _row(entry: _OutlineRow, bad: set[str], stats: dict[str, TensorStats], path: list[str]) -> Row:
    nodes = entry.nodes
    sick = sum(_tensor_of(node, bad) in bad for node in nodes)
    ran = any(node.has_value for node in nodes)
    tensor = _tensor_of(nodes[0], bad) if entry.kind == "op" else None
    if entry.kind != "op":
        detail = plural(len(nodes), "op") + f", {sick:,} not finite" * bool(sick)
    elif tensor:
        detail = display.summary_line(stats[tensor])
    else:
        detail = nodes[0].type if ran else "not run"
    first_bad = bool(path) and any(node.name == path[0] for node in nodes)
    return {
        "depth": entry.depth,
        "name": entry.name,
        "detail": detail,
        "bad": bool(sick),
        "kind": entry.kind,
        "open": entry.open,
        "ops": len(nodes),
        "ran": ran,
        "first_bad": first_bad,
        "tensor": tensor,
    }
