"""Why an op made a NaN or an Inf, as far as its values show, and the likely fix."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from stepgate_common.frame import Attribute, Node, Role
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.inspection.trace import StatsOf, has_inf, is_bad
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_LOOKED_BACK = 24
"""How many of the ops before a division are searched for what made it 0/0."""
_HUGE = 1e9
_LINEAR = re.compile(r"(add|b|badd|badb)?mm|matmul|dot(_general)?|linear|conv.*|add|sub|sum|mean")
_CASTS = ("to", "to_copy", "half", "cast", "convert_element_type", "type", "type_as", "copy")
_LOSSES = ("cross_entropy", "nll_loss", "nll_loss2d")
_SMALLER_STEPS = "Lower the learning rate or clip the gradients, and check the inputs' scale."


class Advice(NamedTuple):
    reason: str
    fix: str


def advise(node: Node, made: TensorStats, index: NodeIndex, stats: StatsOf) -> Advice:
    known = [stats(name) for name in node.inputs if name in index.producer]
    inputs = [each for each in known if not each.unavailable and each.count]
    kind = kind_of(node)
    if "empty" in kind:
        return Advice(
            "no op was seen to write all of that memory", "Fill it before use, or use zeros."
        )
    if kind == "gradient":
        return Advice(
            "", "Check what the script does to gradients, such as dividing by their norm."
        )
    if not inputs:
        return Advice("it had no values to work on", "Check for an empty batch or selection.")
    return (
        _uninitialised(inputs, index)
        or _nothing_counted(node, kind, inputs, index, stats)
        or _infinite_input(kind, inputs)
        or _outside_domain(node, kind, made, inputs)
        or _overflow(kind, made, inputs)
        or Advice("", "Check the range of the op's inputs.")
    )


def never_initialised(name: str, how: str) -> Advice:
    return Advice(
        f"{name} was never initialised after {how}, which leaves memory as it finds it",
        f"After {how}, load a checkpoint or call reset_parameters() on every module, and fill "
        "the buffers again too.",
    )


def kind_of(node: Node) -> str:
    name = re.split(r"::|\.", node.type.lower().removesuffix(".default"))[-1]
    return re.sub(r"_?(backward\d*|forward|grad|v2)?_?$", "", name).lstrip("_")


def _share(count: int, stats: TensorStats, noun: str, what: str) -> str:
    return f"{count} of {stats.count} {noun} {'is' if count == 1 else 'are'} {what}"


def _largest(inputs: Sequence[TensorStats]) -> float:
    return max(max(abs(each.min), abs(each.max)) for each in inputs)


def _uninitialised(inputs: Sequence[TensorStats], index: NodeIndex) -> Advice | None:
    for each in inputs:
        how = index.producer[each.name].attributes.get(Attribute.UNINITIALISED)
        if how and (is_bad(each) or each.zeros == each.count or _largest([each]) > _HUGE):
            return never_initialised(each.name, how)
    return None


def _nothing_counted(
    node: Node, kind: str, inputs: Sequence[TensorStats], index: NodeIndex, stats: StatsOf
) -> Advice | None:
    """A mean over no elements is 0/0, whether a built-in loss takes it or the script does."""
    by_zero = "div" in kind and all(each.zeros == each.count == 1 for each in inputs)
    if node.role is Role.BACKWARD or not (by_zero or kind in _LOSSES):
        return None
    for loss in islice(_upstream(node, index), MAX_LOOKED_BACK if by_zero else 1):
        if kind_of(loss) in _LOSSES and (ignored := loss.attributes.get("ignore_index")):
            for labels in map(stats, loss.inputs):
                if "int" in labels.dtype and labels.min == labels.max == int(ignored):
                    return Advice(
                        f"all {labels.count} labels are ignored (they are {ignored}), so the mean "
                        "is 0/0",
                        "Drop the rows that have no label left, as after truncation, or divide a "
                        "summed loss by a count that is at least 1.",
                    )
    count = index.producer[inputs[-1].name]
    if by_zero and len(inputs) > 1 and kind_of(count) == "sum" and count.inputs:
        return Advice(
            f"it is 0/0, since the divisor sums {count.inputs[0]} to 0",
            "Drop the batches in which nothing is counted, or clamp the count at 1.",
        )
    return None


def _upstream(node: Node, index: NodeIndex) -> Iterator[Node]:
    """Yield an op and those that feed it, the nearest first."""
    queue, seen = [node], {node.name}
    for each in queue:
        yield each
        queue += [source for source in index.sources(each) if source.name not in seen]
        seen.update(source.name for source in index.sources(each))


def _infinite_input(kind: str, inputs: Sequence[TensorStats]) -> Advice | None:
    if (infinite := next(filter(has_inf, inputs), None)) is None:
        return None
    reason = _share(infinite.pos_inf + infinite.neg_inf, infinite, "inputs", "infinite")
    if ("softmax" in kind or "attention" in kind) and not infinite.pos_inf:
        return Advice(
            f"{reason}, and a whole row is masked",
            "Leave one entry of each row unmasked. Padding on the left under a causal mask, or a "
            "row that is all padding, masks them all.",
        )
    return Advice(reason, "Keep masked entries out of this op: 0 × Inf and Inf - Inf are NaN.")


def _outside_domain(
    node: Node, kind: str, made: TensorStats, inputs: Sequence[TensorStats]
) -> Advice | None:
    first, last = inputs[0], inputs[-1]
    with_zero = next((each for each in reversed(inputs) if each.zeros), None)
    if node.role is Role.BACKWARD and with_zero and not _only_scales(kind):
        return Advice(
            _share(with_zero.zeros, with_zero, "inputs", "0, where the gradient is not finite"),
            "Add a small epsilon inside the op, as in sqrt(x + 1e-12).",
        )
    if "backward" in node.type.lower():
        return None  # Its inputs are not those of the function that it is named for.
    if kind in ("log", "log2", "log10", "rsqrt", "reciprocal") and first.zeros:
        fix = "Clip the input away from 0"
        if kind == "log":
            fix += ", or compute the loss from the logits with a built-in cross-entropy"
        return Advice(_share(first.zeros, first, "inputs", "0"), fix + ".")
    # A negative input makes a NaN and never an Inf, but for log1p(-1).
    by_sign = first.negatives and (made.nan or kind == "log1p")
    if kind in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow") and by_sign:
        return Advice(
            _share(first.negatives, first, "inputs", "negative"), "Clip the input at 0 or above."
        )
    divisor = node.attributes.get("other")
    if "div" in kind and (float(divisor) == 0 if divisor else last.zeros):
        reason = "the divisor is 0" if divisor else _share(last.zeros, last, "divisors", "0")
        return Advice(reason, "Add a small epsilon to the divisor.")
    if kind in ("asin", "acos", "atanh"):
        reason = f"inputs run from {first.min:.6g} to {first.max:.6g}"
        return Advice(reason, "Clip them inside (-1, 1).")
    return None


def _only_scales(kind: str) -> bool:
    """Whether an op's gradient is finite everywhere, so that it can only have overflowed."""
    return kind in ("mul", "tocopy", *_CASTS) or bool(_LINEAR.fullmatch(kind))


def _overflow(kind: str, made: TensorStats, inputs: Sequence[TensorStats]) -> Advice | None:
    largest = _largest(inputs)
    if kind in ("exp", "expm1", "exp2", "sinh", "cosh"):
        reason = f"an input of {largest:.4g} overflows {made.dtype}"
        return Advice(reason, "Subtract the maximum first, or clip.")
    if made.dtype == "float16" and has_inf(made):
        return Advice(
            f"with inputs as large as {largest:.4g}, the result passes float16's limit of 65,504",
            "Compute this op in float32, or train in bfloat16, which has float32's range.",
        )
    if largest > (100 if inputs[0].dtype == "float16" else _HUGE):
        return Advice(f"inputs as large as {largest:.4g} overflow", _SMALLER_STEPS)
    return None
