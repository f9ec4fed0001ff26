"""Probabilities that go to a loss which wants logits."""

from stepgate.adapters.losses.graph_view import LossGraph, kind, line_of
from stepgate.agent.interface import Observation
from stepgate_common.frame import Location, Node

_SAME_VALUES = (
    "identity",
    "reshape",
    "squeeze",
    "cast",
    "convertelementtype",
    "transpose",
    "broadcastindim",
)
_LAYERS = ("matmul", "batchmatmul", "dotgeneral", "conv2d", "convgeneraldilated", "einsum")
_WANT_LOGITS = (
    "softmaxcrossentropywithlogits",
    "sparsesoftmaxcrossentropywithlogits",
    "logsoftmax",
)
_SIGMOID_LOSSES = ("logistic_loss", "log_sigmoid")


def observation(
    loss: str, evidence: str, at: Location | None, *, wants: str = "logits"
) -> Observation:
    effect = (
        "They are squashed a second time" if wants == "logits" else "Their logarithm is never taken"
    )
    message = (
        f"{loss} wants {wants}, and is given probabilities: {evidence}. {effect}, which flattens "
        "the gradients."
    )
    fix = f"Hand the loss the {wants}. Make probabilities only where they are needed."
    return Observation("double_softmax", loss, message, fix, "forward", location=at)


def in_graph(graph: LossGraph) -> Observation | None:
    for node in graph.towards_loss(lambda each: kind(each) not in _LAYERS):
        for tensor in filter(graph.trained.__contains__, _logits_of(graph, node)):
            maker = graph.behind(tensor, _SAME_VALUES)
            if maker is not None and _makes_probabilities(graph, maker) and not _is_part(maker):
                where = f" on line {maker.stack[0].line}" if maker.stack else ""
                return observation(node.name, f"they come from {maker.name}{where}", line_of(node))
    return None


def _is_part(node: Node) -> bool:
    return any(word in node.name for word in _SIGMOID_LOSSES)


def _logits_of(graph: LossGraph, node: Node) -> list[str]:
    """JAX spells a softmax out: the exponential of the logits less their largest."""
    if kind(node) in _WANT_LOGITS:
        return list(node.inputs[:1])
    if _is_part(node):
        return list(node.inputs) if kind(node) in ("neg", "select") else []
    shifted = graph.makers.get(node.inputs[0]) if kind(node) == "exp" and node.inputs else None
    if shifted is None or kind(shifted) != "sub" or len(shifted.inputs) != 2:
        return []
    return [] if shifted.inputs[1] in graph.trained else list(shifted.inputs[:1])


def _makes_probabilities(graph: LossGraph, node: Node) -> bool:
    if kind(node) in ("softmax", "sigmoid", "logistic"):
        return True
    if kind(node) not in ("div", "realdiv") or len(node.inputs) != 2:
        return False
    total = graph.behind(node.inputs[1], _SAME_VALUES)
    powers = graph.makers.get(node.inputs[0])
    summed = (
        total is not None and kind(total) in ("sum", "reducesum") and node.inputs[0] in total.inputs
    )
    return summed and powers is not None and kind(powers) == "exp"
