"""Explain a NaN or an Inf from the tensors that came, claiming no more than they show."""

from stepgate_common.inspection.inspector import Inspector
from stepgate_common.inspection.trace import Origin
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.tfdbg.program import forward_op, is_float
from stepgate_server.tfdbg.run import StockRun


def non_finite(run: StockRun, inspector: Inspector) -> Finding | None:
    """Explain the run's tripped sentinels. A mask that is merely fetched is no fault."""
    origin = inspector.origin(run.bad)
    matters = run.program.gradients | {run.info.loss}
    if origin is None or (origin.deliberate and matters.isdisjoint(run.bad)):
        return None
    # A gradient can trip before the loss does. If its forward op went wrong too, that is the cause.
    forward = inspector.origin([f"{forward_op(origin.node.name)}:0"])
    if forward and not forward.deliberate:
        origin = Origin(forward.node, [*forward.path, *origin.path])
    finding = inspector.finding(origin)
    qualify(finding, run)
    return finding


def qualify(finding: Finding, run: StockRun) -> None:
    """Amend a finding that rests on tensors which the worker has not sent."""
    program = run.program
    node = program.nodes.get(finding.op)
    if node is None or finding.phase in ("input", "update"):
        return
    inputs = [program.outputs[name] for name in node.inputs if name in program.outputs]
    floats = [output.name for output in inputs if is_float(output)]
    # Only one of a Merge's inputs has a value.
    known = any if node.type.endswith("Merge") else all
    if floats and not known(map(run.has, floats)):
        finding.message = (
            f"{finding.subject} holds a NaN or an Inf. The tensors before it were not fetched, "
            "so it may have been born earlier."
        )
        finding.fix = "Start the job again and use `run -f has_inf_or_nan`, which fetches them."
        finding.phase = ""
        del finding.inputs[:]
    elif forward := forward_op(node.name):
        finding.message += f" It is part of the gradient of {forward}."
        if not run.has(f"{forward}:0"):  # A gradient can overtake its op, or run without it.
            finding.op = forward
