"""Variables that shadow another tensor: an optimizer's accumulators, a moving average."""

from typing import Any

from stepgate.graph.framework.constants import constant
from stepgate.graph.framework.default_graph import init_scope, name_scope
from stepgate.graph.variables.variable_scope import get_variable_scope
from stepgate.graph.variables.variables import Variable


def create_slot(primary: Any, initial_value: Any, name: str) -> Variable:
    """Make an untrained variable named after `primary`, whatever the current name scope."""
    with primary.graph.as_default(), init_scope(), name_scope(None):
        path = "/".join(filter(None, [get_variable_scope().name, primary.op.name, name]))
        return Variable(initial_value, trainable=False, name=path)


def create_filled_slot(primary: Any, fill: float, name: str) -> Variable:
    if not primary.shape.is_fully_defined():
        raise ValueError(f"{primary.name} needs a known shape to have a slot; use set_shape.")
    return create_slot(primary, lambda: constant(fill, primary.dtype, primary.shape), name)
