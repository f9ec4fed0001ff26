"""`lt`: list a run's tensors, folded by scope so that they fit a screen."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Attribute, Node, Output, Role
from stepgate_common.inspection import display
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.inspection.trace import is_bad
from stepgate_common.language.patterns import compile_glob, compile_regex
from stepgate_protos.v1.inspect_pb2 import MatchQuery, Query
from stepgate_server.commands.blocks import Block, Row, plural, record, table, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.table import ALL, PAGE, RANK, Option, command

Entry = tuple[Node, Output]
_SCOPE = re.compile(r"[^/.]+[/.]")
_STEM = re.compile(r"[^/.:\d]+")
_WIDE = 110
"""On a screen narrower than this, the op's type gives way to the value."""
_LEADING_INPUTS = 6
_BITS = re.compile(r"\d+")


def node_filter(names: str | None, types: str | None) -> Callable[[Node], bool]:
    """Return a test from the usual pair of patterns, either of which may be missing."""
    name_fits, type_fits = (compile_regex(each) if each else None for each in (names, types))
    return lambda node: (
        (name_fits is None or name_fits(node.name)) and (type_fits is None or type_fits(node.type))
    )


def _size(output: Output) -> int:
    bits = _BITS.search(output.dtype)
    return math.prod(length or 0 for length in output.shape or ()) * (int(bits[0]) if bits else 8)


_ORDERS: dict[str, Callable[[Entry], str | int]] = {
    "timestamp": lambda entry: 0,
    "dump_size": lambda entry: _size(entry[1]),
    "op_type": lambda entry: entry[0].type,
    "tensor_name": lambda entry: entry[1].name,
}


@command(
    "lt list_tensors",
    "inspection",
    "[SCOPE | GLOB]",
    options=[
        Option("-f --tensor_filter", "Only tensors that pass this filter.", "FILTER"),
        Option("-fenn --filter_exclude_node_names", "Leave out these ops.", "RE"),
        Option("-n --node_name_filter", "Only ops with these names.", "RE"),
        Option("-t --op_type_filter", "Only ops of these types.", "RE"),
        Option(
            "-s --sort_by",
            "The order; by default the batch, the loss, and then the run's.",
            choices=list(_ORDERS),
        ),
        Option("-r --reverse", "Reverse the order."),
        PAGE,
        ALL,
        RANK,
    ],
    examples=["lt", "lt loss/", "lt -f has_inf_or_nan", "lt -t MatMul -s dump_size -r"],
    words=(0, 1),
    completes="op",
)
async def lt(call: Call) -> list[Block]:
    """List the batch, the loss, the variables and the other tensors of the run.

    When they do not fit a page they are folded by scope; name a scope to open it. A PyTorch
    optimizer's state is listed only when asked for, as by `lt *.exp_avg`.
    """
    options, worker = call.options, call.held_worker()
    index = await worker.index()
    entries, prefix = await _select(call, index)
    if not options["tensor_filter"]:
        entries = [e for e in entries if Attribute.UNLISTED not in e[0].attributes] or entries
    leading: list[Entry] = []
    if options["sort_by"]:
        entries.sort(key=_ORDERS[options["sort_by"]])
    elif not (options["tensor_filter"] or call.words):
        leading = _batch_and_loss(entries, index)
        names = {output.name for _, output in leading}
        entries = leading + [entry for entry in entries if entry[1].name not in names]
    if options["reverse"]:
        entries.reverse()
    groups: Sequence[tuple[str, list[Entry]]] = [("", [entry]) for entry in entries]
    if not any(options[name] for name in ("all", "sort_by", "tensor_filter")):
        apart = 0 if options["reverse"] or 2 * len(leading) > call.page_size else len(leading)
        if folded := _fold(entries[apart:], prefix, call.page_size - apart):
            groups = [*groups[:apart], *folded]
    shown, more = call.page(groups)
    stats = await call.stats([members[0][1].name for _, members in shown if len(members) == 1])
    rows: list[Row] = []
    for scope, members in shown:
        node, output = members[0]
        row: Row = {"name": scope, "type": None, "dtype": None, "shape": None, "bad": False}
        row.update(value=plural(len(members), "tensor"), count=len(members), stats=None)
        if len(members) == 1:
            value = stats[output.name]
            row.update(name=output.name, type=node.type, value=display.value_and_place(value))
            row.update(dtype=value.dtype or output.dtype, stats=display.stats_row(value))
            row.update(shape=output.shape if value.unavailable else list(value.shape))
            row.update(bad=is_bad(value))
        rows.append(row)
    run = worker.status.position.run
    typed = call.columns >= _WIDE or options["sort_by"] == "op_type"
    title = f"{plural(len(entries), 'tensor')} of run {run} on rank {worker.rank}"
    if index.info.micro_batches > 1 and index.info.micro_batch is not None:
        title = title.replace(f"run {run}", f"micro-batch {index.info.micro_batch}")
    if len(groups) < len(entries):
        title += "; `lt NAME` opens a scope"
    return [
        table("tensors", rows, ["name", *["type"] * typed, "dtype", "shape", "value"], title),
        record("listing", {"run": run, "total": len(entries)}, hidden=["run", "total"]),
        *more,
        *([text("\n".join(index.notes), "note")] if index.notes else []),
    ]


async def _select(call: Call, index: NodeIndex) -> tuple[list[Entry], str]:
    """Return the tensors asked for, and the start of their names that the user spelled out."""
    options = call.options
    wanted = node_filter(options["node_name_filter"], options["op_type_filter"])
    nodes = [node for node in index.nodes if node.has_value and wanted(node)]
    if options["filter_exclude_node_names"]:
        excluded = compile_regex(options["filter_exclude_node_names"])
        nodes = [node for node in nodes if not excluded(node.name)]
    entries = [(node, output) for node in nodes for output in node.outputs]
    if options["tensor_filter"]:
        query = Query(match=MatchQuery(filter=options["tensor_filter"]))
        passed = set((await call.held_worker().ask(query)).matches.names)
        entries = [entry for entry in entries if entry[1].name in passed]
    if not call.words:
        return entries, ""
    word = call.words[0]
    globs = [compile_glob(glob) for glob in (word, f"{word}/*", f"{word}.*")]
    if word.endswith(("/", ".")):
        globs = [compile_glob(f"{word}*")]

    def fits(node: Node, output: Output) -> bool:
        return any(glob(output.name) or glob(node.name) for glob in globs)

    entries = [entry for entry in entries if fits(*entry)]
    if not entries and not any(fits(node, out) for node in index.nodes for out in node.outputs):
        raise StepgateError(f"No scope or tensor matches {word!r}. {index.suggest(word)}")
    return entries, re.split(r"[*?]", word)[0]


def _batch_and_loss(entries: list[Entry], index: NodeIndex) -> list[Entry]:
    batch = [entry for entry in entries if entry[0].role is Role.INPUT][:_LEADING_INPUTS]
    return batch + [entry for entry in entries if entry[1].name == index.info.loss]


def _fold(entries: list[Entry], prefix: str, room: int) -> list[tuple[str, list[Entry]]] | None:
    """Group by the next scope; if that is still too long, by the name without its number."""
    if len(entries) <= room:
        return None
    groups: dict[str, list[Entry]] = {}
    for pattern, mark in ((_SCOPE, ""), (_STEM, "*")):
        folded: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            name = entry[1].name
            start = len(prefix) + (name[len(prefix) : len(prefix) + 1] in ("/", "."))
            part = pattern.match(name, start)
            head = name[: part.end()] if part else name
            folded[head.rstrip("_") + mark if part and mark else head].append(entry)
        if len(folded) > 1 or not groups:
            groups = folded
        if len(groups) <= room:
            break
    if len(groups) == 1:
        (scope,) = groups
        return _fold(entries, scope, room) if len(scope) > len(prefix) else None
    return list(groups.items())
