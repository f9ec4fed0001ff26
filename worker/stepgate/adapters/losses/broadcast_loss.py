"""Predictions and targets that broadcast against each other, so that every pair meets."""

from collections.abc import Sequence
from itertools import zip_longest

from stepgate.adapters.losses.graph_view import LossGraph, kind, line_of
from stepgate.agent.interface import Observation
from stepgate_common.frame import Location

_PAIRING = frozenset({"sub", "add", "mul", "div", "realdiv", "squareddifference"})
_ADDING_UP = _PAIRING | {
    "mean", "sum", "reducesum", "square", "integerpow", "pow", "abs", "neg", "sqrt", "log", "log1p",
    "exp", "maximum", "minimum", "select", "selectn", "cast", "convertelementtype",
    "identity", "reshape", "addn", "divnonan", "l2loss", "relu",
}  # fmt: skip
_EXPLICIT = ("expanddims", "broadcastindim")

Shape = Sequence[int | None]


def crossed(one: Shape, other: Shape) -> bool:
    """Whether two shapes differ only by axes of length 1, and each is stretched to the other."""
    pairs = list(zip_longest(reversed(one), reversed(other), fillvalue=1))
    alike = [n for n in one if n != 1] == [n for n in other if n != 1]
    stretched = any(a == 1 != b for a, b in pairs) and any(b == 1 != a for a, b in pairs)
    return len(one) != len(other) and alike and stretched


def observation(op: str, made: Shape, wanted: Shape, at: Location | None) -> Observation:
    pairs = zip_longest(reversed(made), reversed(wanted), fillvalue=1)
    both = [b if a == 1 else a for a, b in pairs][::-1]
    message = (
        f"{op} broadcasts predictions {_words(made)} against targets {_words(wanted)} to "
        f"{_words(both)}, so every example is compared with every target, and not only its own."
    )
    fix = "Give both one shape: squeeze the axis of length 1, or add it to the other."
    return Observation("broadcast_loss", op, message, fix, "forward", location=at)


def _words(shape: Shape) -> str:
    return f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def in_graph(graph: LossGraph) -> Observation | None:
    """An axis that the script adds on that very line is meant."""
    for node in graph.towards_loss(lambda each: kind(each) in _ADDING_UP):
        if kind(node) not in _PAIRING or len(node.inputs) != 2:
            continue
        makers = [graph.makers.get(name) for name in node.inputs]
        names = [
            maker.inputs[0] if maker and maker.name in graph.implicit and maker.inputs else name
            for name, maker in zip(node.inputs, makers, strict=True)
        ]
        names.sort(key=lambda name: name not in graph.trained)
        made, wanted = map(graph.shapes.get, names)
        meant = any(
            maker and kind(maker) in _EXPLICIT and line_of(maker) == line_of(node)
            for maker in map(graph.makers.get, names)
        )
        one_trained = sum(name in graph.trained for name in names) == 1
        if one_trained and made and wanted and not meant and crossed(made, wanted):
            return observation(node.name, made, wanted, line_of(node))
    return None
