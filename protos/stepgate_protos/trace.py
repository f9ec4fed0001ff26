"""Trace a NaN or an Inf back to the op in which it was born.

A NaN is followed to the op that made one from inputs with none. If that op was handed an Inf that
arose by accident, as from log(0), the op that made the Inf is the cause. An Inf that the program
put there itself, as in an attention mask, never is.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from stepgate_protos.frame import Node, Role
from stepgate_protos.nodes import NodeIndex
from stepgate_protos.v1.tensor_pb2 import TensorStats

StatsOf = Callable[[str], TensorStats]
_SOURCES = (Role.INPUT, Role.VARIABLE, Role.CONSTANT)


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value was born."""

    node: Node
    path: Sequence[str]
    """The tensors that it passed through, from the op's own to the one that was noticed."""
    deliberate: bool = False
    """True if it is only an Inf that the program put there itself."""


def has_nan(stats: TensorStats) -> bool:
    return stats.nan > 0


def has_inf(stats: TensorStats) -> bool:
    return stats.pos_inf + stats.neg_inf > 0


def is_bad(stats: TensorStats) -> bool:
    return has_nan(stats) or has_inf(stats)


def find_origin(index: NodeIndex, stats: StatsOf, noticed: Iterable[str]) -> Origin | None:
    """Return the first cause of what is wrong with `noticed`, or None if nothing is."""
    known = [name for name in noticed if name in index.producer]
    origin = _first_cause(index, stats, known)
    loss = index.info.loss
    if origin and loss in known and origin.path[-1] != loss:
        # The way to a gradient may be shorter, but the way to the loss is the one in the source.
        to_loss = _first_cause(index, stats, [loss])
        if to_loss and (to_loss.node.name, to_loss.deliberate) == (origin.node.name, False):
            return to_loss
    return origin


def _first_cause(index: NodeIndex, stats: StatsOf, known: Sequence[str]) -> Origin | None:
    with_nan = [[name] for name in known if has_nan(stats(name))]
    with_inf = [[name] for name in known if has_inf(stats(name))]
    nan_births = _births(index, with_nan, lambda name: has_nan(stats(name)))
    for birth in nan_births:
        with_inf += [
            [name, *birth.path]
            for name in _inputs(index, birth.node)
            if has_inf(stats(name)) and name not in known
        ]
    inf_births = _births(index, with_inf, lambda name: has_inf(stats(name)))
    accidents = [birth for birth in inf_births if not _deliberate(birth, stats)]
    if causes := nan_births + accidents:
        # What came through a collective was born on another rank; any local cause comes first.
        return min(causes, key=lambda b: (b.node.role is Role.COLLECTIVE, index.order[b.node.name]))
    if inf_births:
        return Origin(inf_births[0].node, inf_births[0].path, deliberate=True)
    return None


def _inputs(index: NodeIndex, node: Node) -> list[str]:
    """The tensors that an op's value depends on. A fed or stored value depends on none."""
    if node.role in _SOURCES:
        return []
    return [name for name in node.inputs if name in index.producer]


def _births(
    index: NodeIndex, paths: Sequence[list[str]], tainted: Callable[[str], bool]
) -> list[Origin]:
    """Walk back from each path's head through tainted tensors, to the ops with none as input."""
    tails = {path[0]: path for path in reversed(paths)}
    reader: dict[str, str] = {}
    queue = deque(dict.fromkeys(path[0] for path in paths))
    births = []
    while queue:
        tensor = queue.popleft()
        node = index.producer[tensor]
        sources = [name for name in _inputs(index, node) if tainted(name)]
        for name in sources:
            if name not in reader and name not in tails:
                reader[name] = tensor
                queue.append(name)
        if not sources:
            path = []
            while tensor in reader:
                path.append(tensor)
                tensor = reader[tensor]
            births.append(Origin(node, path + tails[tensor]))
    return births


def _deliberate(birth: Origin, stats: StatsOf) -> bool:
    if birth.node.fills or birth.node.role is Role.CONSTANT:
        return True
    # A mask that was fed or stored: -Inf, beside one finite value.
    value = stats(birth.path[0])
    return birth.node.role in _SOURCES and not value.pos_inf and value.min == value.max
