"""What some tensors are made from."""

from collections.abc import Iterable
from typing import Any

from stepgate.graph.framework.flow import needed_ops
from stepgate.graph.framework.graph import Operation


def ancestors(elements: Iterable[Any]) -> list[Operation]:
    """Return the ops that a run of these tensors and ops needs."""
    return needed_ops(item if isinstance(item, Operation) else item.op for item in elements)
