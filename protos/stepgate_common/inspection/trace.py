"""Trace a NaN or an Inf back to the op in which it was born.

A NaN is followed to the op that made one from inputs with none. If that op was handed an Inf that
arose by accident, as from log(0), the op that made the Inf is the cause. An Inf that the program
put there itself, as in an attention mask, never is.

A value is clean, bad or unknown. An op with an unknown input is only where the trail ends.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from stepgate_common.frame import Attribute, Node, Role
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_protos.v1.tensor_pb2 import TensorStats

StatsOf = Callable[[str], TensorStats]
_SOURCES = (Role.INPUT, Role.VARIABLE, Role.CONSTANT)


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value was born, or the furthest back that it can be followed."""

    node: Node
    path: Sequence[str]
    """The tensors that it passed through, from the op's own to the one that was noticed."""
    deliberate: bool = False
    """True if it is only an Inf that the program put there itself."""
    unknown: Sequence[str] = ()
    """The op's inputs that were not seen. With any, the op is not to be blamed."""


def has_nan(stats: TensorStats) -> bool:
    return stats.nan > 0


def has_inf(stats: TensorStats) -> bool:
    return stats.pos_inf + stats.neg_inf > 0


def is_bad(stats: TensorStats) -> bool:
    return has_nan(stats) or has_inf(stats)


def find_origin(index: NodeIndex, stats: StatsOf, noticed: Iterable[str]) -> Origin | None:
    """Return the first cause of what is wrong with `noticed`, or None if nothing is seen to be."""
    known = [name for name in noticed if name in index.producer]
    origin = _first_cause(index, stats, known)
    loss = index.info.loss
    if origin and loss in known and origin.path[-1] != loss:
        # The way to a gradient may be shorter, but the way to the loss is the one in the source.
        to_loss = _first_cause(index, stats, [loss])
        if to_loss and (to_loss.node.name, to_loss.deliberate) == (origin.node.name, False):
            return to_loss
    return origin


class _Trail:
    """A walk back through tensors with one taint. It finds the ops that have none as input."""

    def __init__(self, index: NodeIndex, tainted: Callable[[str], bool], starts: list[str]) -> None:
        self.births: list[str] = []
        self._reader: dict[str, str | None] = dict.fromkeys(starts)
        queue = deque(self._reader)
        while queue:
            tensor = queue.popleft()
            sources = [name for name in _inputs(index, index.producer[tensor]) if tainted(name)]
            for name in sources:
                if name not in self._reader:
                    self._reader[name] = tensor
                    queue.append(name)
            if not sources:
                self.births.append(tensor)

    def path(self, birth: str) -> list[str]:
        path = [birth]
        while (reader := self._reader[path[-1]]) is not None:
            path.append(reader)
        return path


def _first_cause(index: NodeIndex, stats: StatsOf, known: Sequence[str]) -> Origin | None:
    def trail(test: Callable[[TensorStats], bool], names: Iterable[str]) -> _Trail:
        return _Trail(index, lambda name: test(stats(name)), [n for n in names if test(stats(n))])

    nans = trail(has_nan, known)
    turned = {
        name: birth for birth in nans.births for name in _inputs(index, index.producer[birth])
    }
    infs = trail(has_inf, [*known, *turned])
    causes = [(birth, nans) for birth in nans.births]
    causes += [(b, infs) for b in infs.births if not _deliberate(index.producer[b], stats(b))]
    if not causes and not infs.births:
        return None
    birth, found_by = min(
        causes or [(infs.births[0], infs)],
        key=lambda cause: index.order[index.producer[cause[0]].name],
    )
    path, node = found_by.path(birth), index.producer[birth]
    if path[-1] not in known:
        path += nans.path(turned[path[-1]])
    unknown = [name for name in _inputs(index, node) if _is_unknown(index, name, stats(name))]
    return Origin(node, path, not causes, unknown if causes else ())


def _inputs(index: NodeIndex, node: Node) -> list[str]:
    """The tensors that an op's value depends on. A fed or stored value depends on none."""
    if node.role in _SOURCES:
        return []
    return [name for name in node.inputs if name in index.producer]


def _is_unknown(index: NodeIndex, name: str, stats: TensorStats) -> bool:
    """Only floating-point values can be bad, and one that was never computed gave nothing."""
    node = index.producer[name]
    if not stats.unavailable or (node.why_not and Attribute.UNSEEN not in node.attributes):
        return False
    dtype = index.tensor(name).dtype
    return not dtype or "float" in dtype or "complex" in dtype


def _deliberate(node: Node, value: TensorStats) -> bool:
    if node.fills or node.role is Role.CONSTANT:
        return True
    # A mask that was fed, stored or received: -Inf, beside one finite value.
    given = node.role in _SOURCES or (node.role is Role.COLLECTIVE and value.HasField("min"))
    return given and not value.pos_inf and value.min == value.max
