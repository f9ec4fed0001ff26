"""Commands that give causes: `why` and `findings`."""

from collections import deque

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Attribute, Node, Role
from stepgate_common.history.layers import ranked_layers
from stepgate_common.inspection import display
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.inspection.trace import is_bad
from stepgate_protos.v1.console_pb2 import BLOCK_KIND_SERIES
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Query, TraceQuery
from stepgate_protos.v1.worker_pb2 import PLACE_OP
from stepgate_server.commands import views
from stepgate_server.commands.blocks import Block, Row, block, plural, record, some_of, text, tree
from stepgate_server.commands.call import Call
from stepgate_server.commands.curves import Steps, curves_of, series_row
from stepgate_server.commands.handlers.graph import walk
from stepgate_server.commands.handlers.steps import batch_rows, batch_table, layers_table
from stepgate_server.commands.parsing import step_among
from stepgate_server.commands.table import ALL, PAGE, RANK, command
from stepgate_server.core.job import Job
from stepgate_server.core.overview import job_info
from stepgate_server.core.recorded import RecordedJob
from stepgate_server.core.worker import State

PATH_ROWS = 8
TREE_ROWS = 15
_FINDING_LINES = 10
_STEPS_AROUND, _WORST = 30, 5


@command(
    "why",
    "explain",
    "[TENSOR | OP | step N]",
    options=[RANK],
    examples=["why", "why loss", "why init", "why step 200"],
    words=(0, 2),
    completes="op",
)
async def why(call: Call) -> list[Block]:
    """Explain the present fault, or a tensor's value, or why an op did not run.

    Alone, it traces the fault from the loss back to the first bad op. For a tensor it shows what
    feeds it, or where its NaN was born. For an op that did not run, it says what would run it.
    For a spike of the loss it shows the rows and the layers behind it.
    """
    if not call.words:
        return await _why_stopped(call)
    if len(call.words) > 1:
        if (step := step_among(call.words)[0]) is None:
            raise StepgateError("Usage: why [TENSOR | OP | step N]")
        return _why_at(call.job(), step)
    index = await call.index()
    node = index.node(call.words[0])
    if node.why_not:
        about = {"op": node.name, "made_at": views.made_where(node.stack), "reason": node.why_not}
        return [record("not_run", about, f"{node.name} has no value in this run")]
    if node.outputs:
        tensor = index.tensor(call.words[0]).name
        if Attribute.PLACEMENT in node.attributes and call.options["rank"] is None:
            call.options["rank"] = await call.shards().rank_with_bad_part(tensor)
        if fault := await _traced(call, tensor):
            return await _fault(call, fault)
    return await _what_feeds(call, index, node)


async def _traced(call: Call, tensor: str) -> Finding | None:
    """Ask where a tensor's NaN or Inf was born, if it has one."""
    worker = call.held_worker()
    found = (await worker.ask(Query(trace=TraceQuery(tensor=tensor)))).trace
    found.rank = worker.rank
    if not found.kind:
        return None
    for known in call.job().findings:  # It knows which update spoiled a variable.
        if not found.phase and (known.phase, known.subject) == ("update", found.subject):
            found.step, found.phase, found.op = known.step, known.phase, known.op
            found.message, found.fix = known.message, known.fix
            found.location.CopyFrom(known.location)
    return found


async def _nan_at_op(call: Call, op: str) -> Finding | None:
    """An Inf may be meant, as in a mask, so only a NaN is taken for a fault."""
    node = (await call.index()).by_name.get(op)
    stats = await call.stats([each.name for each in node.outputs]) if node else {}
    bad = next((name for name, each in stats.items() if each.nan), None)
    return None if bad is None else await _traced(call, bad)


async def _why_stopped(call: Call) -> list[Block]:
    job = call.job()
    worker = call.worker(job)
    if job.stopped and (fault := views.fault_of(job, worker) or _fault_of_cause(call)):
        return _spike(job, fault) if fault.kind == "loss_spike" else await _fault(call, fault)
    at_op = worker.state is State.HELD and worker.status.stop.place == PLACE_OP
    if at_op and (fault := await _nan_at_op(call, worker.status.stop.op)):
        return await _fault(call, fault)
    if job.findings:
        return [views.findings_block(job.findings[:1])]
    if spikes := [each for each in job.warnings if each.kind == "loss_spike"]:
        return _spike(job, min(spikes, key=lambda each: abs(each.step - job.step) * job.stopped))
    if job.warnings:
        warning = views.findings_block(job.warnings[:1], key="warnings")
        return [views.findings_block([]), warning, *_examined(job)]
    advice = f"{_no_findings(job)}. `why loss` shows what feeds the loss."
    return [views.stop_block(job, worker), views.findings_block([]), text(advice), *_examined(job)]


def _no_findings(job: Job) -> str:
    """Say so only of what was seen. A recording does not count the steps of earlier attempts."""
    if not job.steps_seen:
        return "No findings, and no training step was seen"
    last = " of the last attempt" * (isinstance(job, RecordedJob) and job.attempt > 0)
    scope = f"{plural(job.steps_seen, 'step')}{last} on {plural(len(job.workers), 'rank')}"
    return f"No findings in {scope}"


def _examined(job: Job) -> list[Block]:
    """Say what could not be seen, in the words of `stepgate check`."""
    info = job_info(job)
    data = {"ranks": info.workers, "steps": info.steps, "unseen": list(info.unseen)}
    note = [text("\n".join(info.unseen), "note")] * bool(info.unseen)
    return [record("examined", data, hidden=list(data)), *note]


def _why_at(job: Job, step: int) -> list[Block]:
    found = [
        each
        for each in (*job.findings, *job.warnings)
        if each.HasField("step") and each.step == step
    ]
    if not found:
        raise StepgateError(
            f"Nothing was found at step {step}. Try `batch step {step}` or `layers step {step}`."
        )
    spike = next((each for each in found if each.kind == "loss_spike"), None)
    warnings = [each for each in found if each.warning]
    return [
        views.findings_block([each for each in found if not each.warning]),
        views.findings_block(warnings, key="warnings"),
        *(_spike_details(job, spike) if spike else ()),
    ]


def _spike(job: Job, spike: Finding) -> list[Block]:
    warning = views.findings_block([spike], key="warnings")
    return [views.findings_block([]), warning, *_spike_details(job, spike)]


def _spike_details(job: Job, spike: Finding) -> list[Block]:
    """Show the loss around it, its worst rows, and the layers that moved most."""
    blocks: list[Block] = []
    if (worker := job.workers.get(spike.rank)) is None:
        return blocks
    around = Steps(spike.step - _STEPS_AROUND, spike.step + _STEPS_AROUND)
    for name, curve in curves_of(job, worker, "loss", "").items():
        if row := series_row(name, curve, around, ()):
            blocks.append(block(BLOCK_KIND_SERIES, "series", [{**row, "rank": worker.rank}]))
    if rows := batch_rows(job, job.workers.values(), spike.step):
        blocks.append(batch_table(rows[:_WORST], rows, f"Step {spike.step}"))
    if spike.step in worker.history.layers.by_step:
        blocks.append(
            layers_table(worker, spike.step, ranked_layers(worker.history, spike.step)[:_WORST])
        )
    return blocks


def _fault_of_cause(call: Call) -> Finding | None:
    job = call.job()
    return views.fault_of(job, job.workers[job.focus])


async def _fault(call: Call, finding: Finding) -> list[Block]:
    """Show a finding under the path that it took, with values while its rank still has them."""
    blocks = [views.findings_block([finding])]
    culprit = call.job().workers.get(finding.rank) if finding.HasField("rank") else None
    if not finding.path or culprit is None or culprit.state is not State.HELD:
        return blocks
    if culprit.status.position.step != finding.step + (finding.phase == "update"):
        return blocks
    call.options["rank"] = culprit.rank
    index = await call.index()
    path = [name for name in reversed(finding.path) if name in index.producer]
    left_out = max(0, len(path) - PATH_ROWS)
    shown = path[:3] + path[3 + left_out :]
    stats = await call.stats(shown)
    rows = [
        _row(depth, name, index.producer[name], display.summary_line(stats[name]), bad=True)
        for depth, name in enumerate(shown)
    ]
    if left_out:
        rows[3]["name"] = f"({plural(left_out, 'op')} on) {rows[3]['name']}"
    return [tree("path", rows, "From where it was noticed, back to where it was born:"), *blocks]


def _row(depth: int, name: str, node: Node, value: str, *, bad: bool) -> Row:
    detail = "  ".join(filter(None, (value, views.made_where(node.stack))))
    return {"depth": depth, "name": name, "detail": detail, "bad": bad}


async def _what_feeds(call: Call, index: NodeIndex, root: Node) -> list[Block]:
    """Show the nearest ops as a tree, and sum up the rest by the inputs and variables they use."""
    children: dict[str, list[Node]] = {}
    feeders = {root.name: root}
    queue, room = deque([root]), min(TREE_ROWS, call.page_size) - 1
    while queue:
        node = queue.popleft()
        for source in () if node.role is Role.INPUT else index.sources(node):
            if source.name not in feeders and not source.why_not:
                feeders[source.name] = source
                queue.append(source)
                if room and source.role is not Role.CONSTANT:
                    children.setdefault(node.name, []).append(source)
                    room -= 1
    shown = list(walk(root, lambda node: children.get(node.name, ()), TREE_ROWS))
    stats = await call.stats([node.outputs[0].name for _, node, _ in shown if node.outputs])
    rows = []
    for depth, node, _ in shown:
        value = stats[node.outputs[0].name] if node.outputs else None
        words = display.summary_line(value) if value else node.type
        rows.append(_row(depth, node.name, node, words, bad=bool(value and is_bad(value))))

    def named(role: Role) -> list[str]:
        return [node.name for node in feeders.values() if node.role is role]

    ran = sum(not node.why_not for node in index.nodes)
    fed_by = {
        "ops": f"{len(feeders) - 1:,} of the {ran:,} in this run",
        "inputs": some_of(named(Role.INPUT)),
        "variables": some_of(named(Role.VARIABLE)),
    }
    return [tree("tree", rows), record("fed_by", fed_by, f"{root.name} depends on")]


@command("findings", "explain", options=[PAGE, ALL], examples=["findings"], attends=False)
async def findings(call: Call) -> list[Block]:
    """List what has gone wrong in the job, root cause first, and then any warnings.

    It also says what could not be examined, such as a rank that never attached.
    """
    job = call.job()
    shown, more = call.page(job.findings, _FINDING_LINES)
    none = _no_findings(job) + (", but there are warnings." if job.warnings else ".")
    return [
        views.findings_block(shown, "" if job.findings else none),
        views.findings_block(job.warnings, key="warnings"),
        *more,
        *_examined(job),
        *views.saved_note(job),
    ]
