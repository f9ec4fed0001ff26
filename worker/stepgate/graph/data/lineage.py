"""What some tensors are made from."""

from collections.abc import Iterable
from typing import Any

from stepgate.graph.flow import needed_ops
from stepgate.graph.tensor import Operation


def ancestors(elements: Iterable[Any]) -> list[Operation]:
    """Return the ops that a run of these tensors and ops needs."""
    return needed_ops(item if isinstance(item, Operation) else item.op for item in elements)
