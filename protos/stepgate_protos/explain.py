"""Put the birth of a NaN or an Inf into words: the reason, and the likely fix."""

import re
from collections.abc import Sequence

from stepgate_protos.frame import Node, Role
from stepgate_protos.nodes import NodeIndex, location_to_proto
from stepgate_protos.trace import Origin, StatsOf, has_inf
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_INPUTS = 4
MAX_PATH = 200
_PHASES = {
    Role.INPUT: "input",
    Role.VARIABLE: "update",
    Role.UPDATE: "update",
    Role.BACKWARD: "backward",
    Role.COLLECTIVE: "backward",
}
_SMALLER_STEPS = "Lower the learning rate or clip the gradients, and check the inputs' scale."


def explain(origin: Origin, index: NodeIndex, stats: StatsOf, step: int) -> Finding:
    """Describe an origin found during `step`, or at the gate before it."""
    node, value = origin.node, stats(origin.path[0])
    inputs = [stats(name) for name in node.inputs[:MAX_INPUTS] if name in index.producer]
    finding = Finding(
        kind="non_finite",
        step=step,
        phase=_PHASES.get(node.role, "forward"),
        subject=value.name,
        op=node.name,
        path=[*origin.path[:-1][: MAX_PATH - 1], origin.path[-1]],
    )
    what, blamed = count_bad(value), node
    if node.role is Role.INPUT:
        finding.message = f"The input {value.name} arrived with {what}."
        finding.fix = "Find the bad rows in this rank's data, and drop or fill them when loading."
        inputs = [value]
    elif node.role is Role.VARIABLE:
        inputs = [value]
        if step:
            finding.step = step - 1
            finding.message = f"The update of step {step - 1} left {what} in {value.name}."
            finding.fix = "Check the optimizer's learning rate and epsilon, and any manual update."
            updates = (op for op in index.consumers[node.name] if op.role is Role.UPDATE)
            blamed = next(updates, node)
        else:
            finding.message = f"{value.name} held {what} before the first update."
            finding.fix = "Check its initializer, or the checkpoint that it came from."
    elif node.role is Role.COLLECTIVE:
        finding.secondary = True
        finding.message = f"{node.name} returned {what}, though this rank's share was finite."
        finding.fix = "If no rank made it, the sum overflowed: scale the loss down."
    elif origin.deliberate or node.role is Role.CONSTANT:
        finding.message = f"{node.name} writes {what}, and that reaches {origin.path[-1]}."
        finding.fix = "Keep masked entries out of the loss, or mask with a large finite number."
    else:
        reason, finding.fix = _reason(node, inputs)
        finding.message = f"{node.type} made {what}" + (f": {reason}." if reason else ".")
    finding.op = blamed.name
    finding.inputs.extend(inputs)
    if blamed.stack:
        finding.location.CopyFrom(location_to_proto(blamed.stack[0]))
    return finding


def count_bad(stats: TensorStats) -> str:
    """Say what is not finite, as in "2 NaN and 1 -Inf"."""
    counts = (("NaN", stats.nan), ("+Inf", stats.pos_inf), ("-Inf", stats.neg_inf))
    return " and ".join(f"{count} {name}" for name, count in counts if count)


def _share(count: int, stats: TensorStats, noun: str, what: str) -> str:
    return f"{count} of {stats.count} {noun} {'is' if count == 1 else 'are'} {what}"


def _reason(node: Node, inputs: Sequence[TensorStats]) -> tuple[str, str]:
    """Return why an op made a non-finite value from these inputs, and what to do about it."""
    inputs = [stats for stats in inputs if not stats.unavailable and stats.count]
    if not inputs:
        return "it had no values to work on", "Check for an empty batch or selection."
    name = re.split(r"::|\.", node.type.lower().removesuffix(".default"))[-1]
    kind = re.sub(r"_?(backward\d*|grad|v2)?_?$", "", name)
    first, last = inputs[0], inputs[-1]
    with_zero = next((stats for stats in reversed(inputs) if stats.zeros), None)
    with_inf = next((stats for stats in inputs if has_inf(stats)), None)
    if with_inf:
        reason = _share(with_inf.pos_inf + with_inf.neg_inf, with_inf, "inputs", "infinite")
        if "softmax" in kind or "attention" in kind:
            return f"{reason}, and a whole row is masked", "Leave one entry of each row unmasked."
        return reason, "Keep masked entries out of this op: 0 × Inf and Inf - Inf are NaN."
    if node.role is Role.BACKWARD and with_zero:
        return (
            _share(with_zero.zeros, with_zero, "inputs", "0, where the gradient is not finite"),
            "Add a small epsilon inside the op, as in sqrt(x + 1e-12).",
        )
    if kind in ("log", "log2", "log10", "rsqrt", "reciprocal") and first.zeros:
        fix = "Clip the input away from 0"
        if kind == "log":
            fix += ", or compute the loss from the logits with a built-in cross-entropy"
        return _share(first.zeros, first, "inputs", "0"), fix + "."
    if kind in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow") and first.negatives:
        return _share(first.negatives, first, "inputs", "negative"), "Clip the input at 0 or above."
    if "div" in kind and last.zeros:
        return _share(last.zeros, last, "divisors", "0"), "Add a small epsilon to the divisor."
    if kind in ("asin", "acos", "atanh"):
        return f"inputs run from {first.min:.6g} to {first.max:.6g}", "Clip them inside (-1, 1)."
    largest = max(max(abs(stats.min), abs(stats.max)) for stats in inputs)
    if kind in ("exp", "expm1", "exp2", "sinh", "cosh"):
        return f"an input of {largest:.4g} overflows", "Subtract the maximum first, or clip."
    if largest > (100 if first.dtype == "float16" else 1e9):
        return f"inputs as large as {largest:.4g} overflow", _SMALLER_STEPS
    return "", "Check the range of the op's inputs."
