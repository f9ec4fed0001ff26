"""Saves one run of a graph session."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from stepgate.adapters.bundle import write_bundle
from stepgate.adapters.graph.packing import Packer
from stepgate.graph.base import dtypes
from stepgate.graph.framework.graph import Operation
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.variables import state_ops
from stepgate_common.frame import Location


def _without_handles(op: Operation, result: Any) -> Any:
    if not op.outputs:
        return None
    pairs = zip(op.outputs, result if op.returns_sequence else [result], strict=True)
    values = [None if tensor.dtype is dtypes.variant else value for tensor, value in pairs]
    return values if op.returns_sequence else values[0]


def save(
    run: PlanRun,
    recorded: Iterable[tuple[Operation, Any]],
    error: Exception | None,
    step: int,
    lines: Sequence[Location],
) -> bytes:
    """Return the run's ops, its feeds, what its stateful ops gave, and the source at `lines`."""
    packer = Packer()
    schedule = run.plan.schedule
    ops = [*schedule.early, *schedule.late, *(feed.op for feed in schedule.feeds)]
    graph = packer.graph(ops)
    variables = [op for op in ops if op.op_def is state_ops.VARIABLE]
    state = {
        "schedule": {field.name: list(getattr(schedule, field.name)) for field in fields(schedule)},
        "feeds": run.values[run.plan.given],
        "recorded": [[op, _without_handles(op, result)] for op, result in recorded],
        "variables": {op: run.state.cell(op).value for op in variables},
        "overrides": run.overrides,
        "reached": run.reached,
        "failed": run.failed,
        "error": getattr(error, "message", None),
    }
    content = {"graph": graph, "run": {name: packer.value(value) for name, value in state.items()}}
    return write_bundle("graph", step, content, packer.arrays, lines)
