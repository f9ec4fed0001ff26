"""Run the checks of a loss on a static graph, once."""

from collections.abc import Collection, Sequence

from stepgate.adapters.losses import broadcast_loss, double_softmax
from stepgate.adapters.losses.graph_view import LossGraph
from stepgate.agent.interface import Observation
from stepgate_common.frame import Node


def faults_of_loss(
    nodes: Sequence[Node], loss: str, implicit: Collection[str] = ()
) -> list[Observation]:
    """`nodes` are in an order in which they can run."""
    graph = LossGraph(nodes, loss, implicit)
    return list(filter(None, (broadcast_loss.in_graph(graph), double_softmax.in_graph(graph))))
