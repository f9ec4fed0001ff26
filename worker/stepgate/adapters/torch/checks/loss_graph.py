"""The part of autograd's graph that only adds a loss up, for checks of what goes into one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

MAX_NODES = 512
ELEMENTWISE = frozenset({
    "Mean", "Sum", "Mul", "Div", "Add", "Sub", "Rsub", "Neg", "Pow", "Abs", "Sqrt", "Log", "Log1P",
    "Exp", "Where", "Clamp", "ClampMin", "ClampMax", "Relu", "Softplus", "Maximum", "Minimum",
    "Cosh", "Sigmoid", "LogSigmoid", "ToCopy", "Clone", "View", "UnsafeView", "Squeeze", "Expand",
    "Stack", "Alias", "MseLoss", "SmoothL1Loss", "HuberLoss", "LinalgVectorNorm", "_DDPSink",
})  # fmt: skip


def kind_of_node(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def reached_from(roots: Sequence[Tensor], through: frozenset[str]) -> set[Any]:
    """Return the nodes that lead to a loss by way of those kinds alone."""
    found, pending = set[Any](), [root.grad_fn for root in roots]
    while pending and len(found) < MAX_NODES:
        if (node := pending.pop(0)) is not None and node not in found:
            found.add(node)
            if kind_of_node(node) in through:
                pending += [after for after, _ in node.next_functions]
    return found
