"""`lp`: where a run's time goes."""

import re
from collections.abc import Callable
from itertools import accumulate

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node
from stepgate_common.language.patterns import compile_regex
from stepgate_protos.v1.inspect_pb2 import ProfileQuery, Query
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, Row, plural, table
from stepgate_server.commands.call import Call
from stepgate_server.commands.handlers.listing import node_filter
from stepgate_server.commands.table import ALL, PAGE, RANK, Option, command, whole_number

_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
_TIME = r"\s*(\d{1,12}(?:\.\d{0,12})?)\s*(us|ms|s)?\s*"
_ORDERS: dict[str, Callable[[Row], str | float]] = {
    "node": lambda row: row["name"],
    "op_type": lambda row: row["type"],
    "start_time": lambda row: row["start"],
    "op_time": lambda row: -row["time"],
    "exec_time": lambda row: -row["time"],
    "line": lambda row: f"{row['file']}:{row['line'] or 0:09}",
}
TIME_UNIT = Option("--time_unit", "The unit of times; us by default.", choices=list(_UNITS))
DEVICE = Option("-d --device_name_filter", "Accepted for tfdbg's sake: a rank is one device.", "RE")


def _interval(word: str) -> tuple[float, float]:
    def seconds(number: str, unit: str | None) -> float:
        return float(number) * _UNITS[unit or "us"]

    if bound := re.fullmatch(rf"([<>])=?{_TIME}", word.lower()):
        limit = seconds(bound[2], bound[3])
        return (limit, float("inf")) if bound[1] == ">" else (0.0, limit)
    if both := re.fullmatch(rf"\[{_TIME},{_TIME}\]", word.lower()):
        return seconds(both[1], both[2]), seconds(both[3], both[4])
    raise ValueError("a range of time such as >100us, <2ms or [1ms,2s]")


def in_unit(seconds: float, unit: str) -> float:
    return float(f"{seconds / _UNITS[unit]:.4g}")


async def timed_nodes(call: Call) -> list[tuple[Node, float, float]]:
    """Return each op that ran, with when it began and how long it took, in seconds."""
    worker = call.held_worker()
    seconds = dict((await worker.ask(Query(profile=ProfileQuery()))).profile.seconds)
    nodes = [node for node in (await worker.index()).nodes if node.name in seconds]
    if not nodes:
        raise StepgateError("No op can be timed at this stop. `step` stops after a whole run.")
    costs = [seconds[node.name] for node in nodes]
    return list(zip(nodes, accumulate(costs, initial=0.0), costs, strict=False))


@command(
    "lp list_profile",
    "inspection",
    options=[
        Option("-l --by_line", "Add up the ops of each source line."),
        Option("-n --node_name_filter", "Only ops with these names.", "RE"),
        Option("-t --op_type_filter", "Only ops of these types.", "RE"),
        Option("-f --file_path_filter", "Only ops made in these files.", "RE"),
        Option("--min_lineno", "Only ops made at or after this line.", "N", whole_number),
        Option("--max_lineno", "Only ops made before this line.", "N", whole_number),
        Option("-e -o --op_time --execution_time", "Only ops this slow.", ">100us", _interval),
        Option("-s --sort_by", "The order; slowest first by default.", choices=list(_ORDERS)),
        Option("-r --reverse", "Reverse the order."),
        TIME_UNIT,
        DEVICE,
        PAGE,
        ALL,
        RANK,
    ],
    examples=["lp", "lp --by_line", "lp -t MatMul -e >100us"],
)
async def profile_table(call: Call) -> list[Block]:
    """Show the time that each op of the run takes, or each line. The run is replayed to time it."""
    option = call.options.get
    timed = await timed_nodes(call)
    wanted = node_filter(option("node_name_filter"), option("op_type_filter"))
    in_file = compile_regex(option("file_path_filter") or "^")
    least, most = option("execution_time") or (0.0, float("inf"))
    lines = range(option("min_lineno") or 0, option("max_lineno") or 2**31)
    rows: dict[object, Row] = {}
    for node, start, cost in timed:
        file, line, _ = node.stack[0] if node.stack else ("", 0, "")
        if wanted(node) and least <= cost <= most and line in lines and in_file(file):
            row: Row = {"name": node.name, "type": node.type, "start": start, "time": 0.0, "ops": 0}
            row.update(file=file or None, line=line or None, made_at=views.made_where(node.stack))
            row = rows.setdefault((file, line) if option("by_line") else node.name, row)
            row["time"] += cost
            row["ops"] += 1
    order = _ORDERS[option("sort_by") or "exec_time"]
    shown, more = call.page(sorted(rows.values(), key=order, reverse=bool(option("reverse"))))
    total, unit = sum(cost for _, _, cost in timed), option("time_unit") or "us"
    for row in shown:
        row["share"] = f"{row['time'] / (total or 1):.0%}"
        row["time"], row["start"] = in_unit(row["time"], unit), in_unit(row["start"], unit)
    columns = ["made_at", "ops"] if option("by_line") else ["name", "type", "made_at"]
    title = f"{plural(len(timed), 'op')} took {in_unit(total, unit):g} {unit}; times are in {unit}"
    return [table("profile", shown, [*columns, "time", "share"], title), *more]
