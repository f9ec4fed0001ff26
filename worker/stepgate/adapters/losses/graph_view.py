"""A training graph, as the checks of its loss see it."""

import re
from collections.abc import Callable, Collection, Sequence

from stepgate_common.frame import Location, Node, Role

Shape = tuple[int | None, ...]


def kind(node: Node) -> str:
    """Return a type as the graph engine and JAX both spell it."""
    return re.sub(r"v2$", "", re.sub(r"[^a-z0-9]", "", node.type.lower()))


def line_of(node: Node) -> Location | None:
    return node.stack[0] if node.stack else None


class LossGraph:
    """`implicit` names the ops that only pad a shape for a broadcast that nobody spelled out."""

    def __init__(self, nodes: Sequence[Node], loss: str, implicit: Collection[str] = ()) -> None:
        self.implicit = implicit
        self.makers = {output.name: node for node in nodes for output in node.outputs}
        self.shapes = {output.name: output.shape for node in nodes for output in node.outputs}
        self.trained: set[str] = set()
        """The tensors that a weight's gradient can come from."""
        self._loss = loss
        for node in nodes:
            passes = kind(node) != "stopgradient" and not self.trained.isdisjoint(node.inputs)
            if passes or node.role is Role.VARIABLE:
                self.trained.update(output.name for output in node.outputs)

    def towards_loss(self, passes: Callable[[Node], bool]) -> list[Node]:
        """Return the ops that reach the loss by way of only such ops, nearest first."""
        found: dict[str, Node] = {}
        pending = [self._loss]
        for tensor in pending:
            if (node := self.makers.get(tensor)) is not None and node.name not in found:
                found[node.name] = node
                pending += filter(self.trained.__contains__, node.inputs) if passes(node) else ()
        return list(found.values())

    def behind(self, tensor: str, kinds: Collection[str]) -> Node | None:
        """Return the op that made a tensor, looking through ops of those kinds."""
        node = self.makers.get(tensor)
        while node is not None and kind(node) in kinds and node.inputs:
            node = self.makers.get(node.inputs[0])
        return node
