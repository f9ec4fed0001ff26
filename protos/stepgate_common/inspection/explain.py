"""Put the birth of a NaN or an Inf into a finding."""

from stepgate_common.frame import Attribute, Node, Role
from stepgate_common.inspection.advice import advise, never_initialised
from stepgate_common.inspection.nodes import NodeIndex, location_to_proto
from stepgate_common.inspection.trace import Origin, StatsOf
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_INPUTS = 4
MAX_PATH = 200
SUM_OVERFLOWED = "If no rank made it, the sum overflowed: scale the loss down."
EVERY_OP = "Run it under `stepgate check --every-op`, which looks at each op as it runs."
_PHASES = {
    Role.INPUT: "input",
    Role.VARIABLE: "update",
    Role.UPDATE: "update",
    Role.BACKWARD: "backward",
    Role.COLLECTIVE: "backward",
}


def explain(
    origin: Origin, index: NodeIndex, stats: StatsOf, step: int, *, is_new: bool
) -> Finding:
    """Describe an origin found during `step`, or at the gate before it.

    It `is_new` if a check has only now tripped on it, and not if a console asks after a tensor.
    """
    node, value = origin.node, stats(origin.path[0])
    inputs = [stats(name) for name in node.inputs[:MAX_INPUTS] if name in index.producer]
    finding = Finding(
        kind="non_finite",
        step=step,
        subject=value.name,
        path=[*origin.path[:-1][: MAX_PATH - 1], origin.path[-1]],
    )
    if node.role is not Role.VARIABLE:
        batch, count = index.info.micro_batch, index.info.micro_batches
        if batch is None and count > 1:  # Several are shown together, as a pipeline ran them.
            batch = int(node.attributes.get(Attribute.CALL, 0))
        finding.MergeFrom(Finding(micro_batch=batch, micro_batches=count))
    what, blamed = count_bad(value), node
    if origin.unknown:
        lacking = stats(origin.unknown[0])
        finding.message = (
            f"The trail ends at {node.name}, which has {what}. Its input {lacking.name} was not "
            f"seen ({lacking.unavailable}), so the value may have come with that."
        )
        finding.fix = "Stop where it is born: `break if nan or inf`, then run the job again."
        return finding
    finding.phase = node.attributes.get(Attribute.PHASE) or _PHASES.get(node.role, "forward")
    if node.role is Role.INPUT:
        finding.message = f"The input {value.name} arrived with {what}."
        finding.fix = "Find the bad rows in this rank's data, and drop or fill them when loading."
        inputs = [value]
    elif node.role is Role.VARIABLE:
        inputs, blamed = [value], _spoiled_variable(finding, node, what, index, is_new)
    elif node.role is Role.COLLECTIVE:
        _received(finding, node, what)
    elif origin.deliberate or node.role is Role.CONSTANT:
        finding.message = f"{node.name} writes {what}, and that reaches {origin.path[-1]}."
        finding.fix = "Keep masked entries out of the loss, or mask with a large finite number."
    else:
        reason, finding.fix = advise(node, value, index, stats)
        finding.message = f"{node.type} made {what}" + (f": {reason}." if reason else ".")
    finding.op = blamed.attributes.get(Attribute.PART_OF, blamed.name)
    finding.inputs.extend(inputs)
    if blamed.stack:
        finding.location.CopyFrom(location_to_proto(blamed.stack[0]))
    return finding


def count_bad(stats: TensorStats) -> str:
    """Say what is not finite, as in "2 NaN and 1 -Inf"."""
    counts = (("NaN", stats.nan), ("+Inf", stats.pos_inf), ("-Inf", stats.neg_inf))
    return " and ".join(f"{count} {name}" for name, count in counts if count)


def _spoiled_variable(
    finding: Finding, node: Node, what: str, index: NodeIndex, is_new: bool
) -> Node:
    """Return the op to blame."""
    name, step = finding.subject, finding.step
    if how := node.attributes.get(Attribute.UNINITIALISED):
        reason, finding.fix = never_initialised("It", how)
        finding.message = f"{name} holds {what}. {reason}."
    elif Attribute.REWRITTEN in node.attributes:
        finding.message = (
            f"{name} holds {what}. The script writes to it as well as the optimizer, so "
            "either may have put that there."
        )
        finding.fix = "Check the code that changes it outside the optimizer, such as by a norm."
    elif step and not is_new:
        finding.phase = ""
        finding.message = f"{name} holds {what}. When that got there was not seen."
        finding.fix = "Unless it is a mask, check its first value and what writes to it."
    elif step:
        finding.step = step - 1
        finding.message = f"The update of step {step - 1} left {what} in {name}."
        finding.fix = "Check the optimizer's learning rate and epsilon, and any manual update."
        return next((op for op in index.consumers[node.name] if op.role is Role.UPDATE), node)
    else:
        finding.message = f"{name} held {what} before the first update."
        finding.fix = "Check its initializer, or the checkpoint that it came from."
    return node


def _received(finding: Finding, node: Node, what: str) -> None:
    finding.secondary = True
    if sender := node.attributes.get(Attribute.SENDER):
        finding.via = "send"
        finding.message = f"{node.name} came from {sender} with {what}."
        finding.fix = (
            f"The trail goes on in {sender}, which did not report it. Look at what it sends."
        )
    else:
        finding.message = f"{node.name} returned {what}, though this rank's share was finite."
        finding.fix = SUM_OVERFLOWED
        if Attribute.PHASE in node.attributes:
            finding.via = node.type.replace("_", "-")
