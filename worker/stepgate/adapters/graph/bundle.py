"""Saves one run of a graph session, and opens it again with no session."""

from dataclasses import fields
from typing import Any

from stepgate.adapters.bundle import Bundle, write_bundle
from stepgate.adapters.graph.frame import GraphFrame
from stepgate.adapters.graph.history import RunKind
from stepgate.adapters.graph.packing import Packer, Unpacker
from stepgate.graph import dtypes, state_ops
from stepgate.graph.executor import Run
from stepgate.graph.flow import loop_of
from stepgate.graph.plan import Plan
from stepgate.graph.schedule import Schedule
from stepgate.graph.state import SessionState
from stepgate.graph.tensor import Operation
from stepgate_common.errors import UnsupportedError


def _without_handles(op: Operation, result: Any) -> Any:
    if not op.outputs:
        return None
    pairs = zip(op.outputs, result if op.returns_sequence else [result], strict=True)
    values = [None if tensor.dtype is dtypes.variant else value for tensor, value in pairs]
    return values if op.returns_sequence else values[0]


def save(frame: GraphFrame) -> bytes:
    """Return the run's ops, its feeds, and what its stateful ops gave."""
    run, packer = frame.run, Packer()
    if not run.reached and run.failed is None:
        raise UnsupportedError("Nothing has run yet. Save at a later stop, as after `step`.")
    schedule = run.plan.schedule
    ops = [*schedule.early, *schedule.late, *(feed.op for feed in schedule.feeds)]
    graph = packer.graph(ops)
    variables = [op for op in ops if op.op_def is state_ops.VARIABLE]
    state = {
        "schedule": {field.name: list(getattr(schedule, field.name)) for field in fields(schedule)},
        "feeds": run.values[run.plan.given],
        "recorded": [[op, _without_handles(op, result)] for op, result in frame.replay().recorded],
        "variables": {op: run.state.cell(op).value for op in variables},
        "overrides": run.overrides,
        "reached": run.reached,
        "failed": run.failed,
        "error": getattr(frame.error, "message", None),
    }
    content = {"graph": graph, "run": {name: packer.value(value) for name, value in state.items()}}
    lines = (at for node in frame.nodes() if not node.why_not for at in node.stack)
    failing = frame.node(run.failed).stack if run.failed else ()
    return write_bundle("graph", frame.step(), content, packer.arrays, [*lines, *failing])


def load(bundle: Bundle) -> GraphFrame:
    """Return a frame that computes the saved run again. If an op fails, `error` says how."""
    from stepgate import tf

    unpacker = Unpacker(bundle.content["graph"], bundle.arrays)
    saved = {name: unpacker.value(value) for name, value in bundle.content["run"].items()}
    state = SessionState(unpacker.graph)
    plan = Plan(state, Schedule(**saved["schedule"]))
    run = Run(plan, state, saved["feeds"])
    run.reached, run.failed, run.overrides = saved["reached"], saved["failed"], saved["overrides"]
    run.loop_records = []
    for op, result in saved["recorded"]:
        if loop_of(op.flow) is None:
            run.values[plan.steps[plan.position[op]].out] = result
        else:
            run.loop_records.append((op, result))
    for op, value in saved["variables"].items():
        state.cell(op).write(value)
    frame = GraphFrame(run, RunKind(plan), lambda: bundle.step)
    frame.error = frame.replay().error
    if run.failed is not None and run.failed.op_def.stateful:
        frame.error = tf.errors.OpError(None, run.failed, f"(as saved) {saved['error']}")
    return frame
