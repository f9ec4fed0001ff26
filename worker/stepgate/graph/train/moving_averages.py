"""Exponential moving averages of variables and tensors."""

from collections.abc import Iterable
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.default_graph import GraphKeys, add_to_collection, name_scope
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import group
from stepgate.graph.train.slots import create_filled_slot, create_slot
from stepgate.graph.variables.state_ops import assign_sub
from stepgate.graph.variables.variable_scope import get_variable_scope
from stepgate.graph.variables.variables import (
    Variable,
    global_variables,
    moving_average_variables,
    trainable_variables,
)


def assign_moving_average(variable: Variable, value: Any, decay: Any) -> Tensor:
    """Move `variable` towards `value`, keeping the share `decay` of it."""
    with name_scope("AssignMovingAvg", values=[variable]) as scope:
        change = (variable - value) * ops.cast(1.0 - decay, variable.dtype)
        return assign_sub(variable, change, name=scope)


class ExponentialMovingAverage:
    """Keeps a shadow variable for each variable or tensor given to `apply`."""

    def __init__(
        self,
        decay: Any,
        num_updates: Any = None,
        zero_debias: bool = False,
        name: str = "ExponentialMovingAverage",
    ) -> None:
        unsupported("tf.train.ExponentialMovingAverage", zero_debias=zero_debias or None)
        self._decay, self._num_updates, self.name = decay, num_updates, name
        self._averages: dict[Any, Variable] = {}

    def apply(self, var_list: Iterable[Any] | None = None) -> Operation:
        """Return the op that updates the averages. A tensor's average starts at zero."""
        values = trainable_variables() if var_list is None else list(var_list)
        for value in values:
            if not value.dtype.is_floating:
                raise TypeError(f"The variables must be half, float, or double: {value.name}")
            if value in self._averages:
                continue
            if isinstance(value, Variable):
                self._averages[value] = create_slot(value, value.initialized_value(), self.name)
                add_to_collection(GraphKeys.MOVING_AVERAGE_VARIABLES, value)
            else:
                self._averages[value] = create_filled_slot(value, 0, self.name)
        with name_scope(self.name, values=values) as scope:
            decay = ops.cast(self._decay, dtypes.float32)
            if self._num_updates is not None:
                count = ops.cast(self._num_updates, dtypes.float32)
                decay = ops.minimum(decay, (1.0 + count) / (10.0 + count))
            updates = [assign_moving_average(self._averages[v], v, decay) for v in values]
            return group(updates, name=scope)

    def average(self, var: Any) -> Variable | None:
        return self._averages.get(var)

    def average_name(self, var: Any) -> str:
        """Return the name under which a checkpoint holds the average of `var`."""
        if var in self._averages:
            return self._averages[var].op.name
        return "/".join(filter(None, [get_variable_scope().name, var.op.name, self.name]))

    def variables_to_restore(
        self, moving_avg_variables: Iterable[Variable] | None = None
    ) -> dict[str, Variable]:
        """Return a Saver's map that loads each average into the variable that it shadows."""
        if moving_avg_variables is None:
            moving_avg_variables = trainable_variables() + moving_average_variables()
        names = {self.average_name(variable): variable for variable in moving_avg_variables}
        averaged = set(names.values())
        others = {v.op.name: v for v in global_variables() if v not in averaged}
        return others | names
