"""Which tensors to ask a stock worker for: those that the directive in force needs, and no more."""

from collections.abc import Iterable

from stepgate_common.control.triggers import OpTriggers, Progress
from stepgate_common.frame import Node
from stepgate_protos.v1.worker_pb2 import Directive
from stepgate_server.tfdbg.partitions import op_of
from stepgate_server.tfdbg.program import StockProgram, is_float


def needs(
    program: StockProgram,
    step: int,
    directive: Directive,
    triggers: OpTriggers,
    progress: Progress | None,
) -> dict[str, bool]:
    """Return the tensors to ask for in a run, each with whether the worker must wait after it."""
    nodes = program.nodes.values()

    def safe(ops: Iterable[Node]) -> list[str]:
        return [name for node in ops for name in program.carriers(node) if program.is_safe(name)]

    wanted: set[str] = set()
    lockstep = False
    for node in nodes if triggers.wants_ops else ():
        conditions = triggers.conditions(node)
        if conditions or triggers.watches(node):
            named = all(condition is None for condition in conditions)
            wanted.update(program.carriers(node) if named else safe([node]))
        lockstep |= bool(conditions)
        if None in conditions:  # The stop is certain, and its inputs are the first thing to see.
            sources = (program.nodes.get(op_of(name)) for name in node.inputs)
            wanted.update(safe(filter(None, sources)))

    training = program.info.training
    at_gate = training and directive.HasField("hold_at") and step + 1 >= directive.hold_at
    hunting = progress is not None and progress.hunting
    everything = at_gate or (progress is not None and progress.may_end_next_run)
    if progress is not None and progress.wants_ops:
        lockstep = True
        everything |= bool(progress.goal.ops or progress.goal.until)
        seen = safe(filter(progress.looks_at, nodes))
        wanted.update(name for name in seen if is_float(program.outputs[name]))
    if everything:
        wanted.update(safe(nodes))
    elif hunting:  # Nothing can be replayed, so the cause must be at hand when a sentinel trips.
        wanted.update(name for name in safe(nodes) if is_float(program.outputs[name]))
    if directive.stop_on_fault and program.info.loss:
        wanted.add(program.info.loss)

    guarded = hunting or (everything and training and directive.stop_on_fault)
    sentinels = program.sentinels if guarded else ()
    return {name: lockstep or name in sentinels for name in wanted}
