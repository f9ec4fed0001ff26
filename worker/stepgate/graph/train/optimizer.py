"""What all optimizers share: from a loss to gradients, and from gradients to one training op."""

from collections.abc import Iterable, Sequence
from typing import Any

from stepgate.graph.autodiff.gradients import gradients
from stepgate.graph.base import nest
from stepgate.graph.framework.constants import (
    convert_to_tensor,
    convert_to_tensor_or_indexed_slices,
)
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    control_dependencies,
    get_default_graph,
    init_scope,
    name_scope,
)
from stepgate.graph.framework.graph import IndexedSlices, Operation, Tensor
from stepgate.graph.ops.basic import group
from stepgate.graph.train.slots import create_filled_slot, create_slot
from stepgate.graph.variables.state_ops import assign, assign_add
from stepgate.graph.variables.variables import Variable, variable_of


class Optimizer:
    """The base class. A subclass gives `_apply_dense`, and slots through `_create_slots`.

    The underscored methods keep TensorFlow's names, because scripts override them.
    """

    GATE_NONE, GATE_OP, GATE_GRAPH = 0, 1, 2

    def __init__(self, use_locking: bool, name: str) -> None:
        if not name:
            raise ValueError("Must specify the optimizer name")
        self._use_locking = use_locking
        self._name = name
        self._slots: dict[str, dict[Variable, Variable]] = {}
        self._non_slots: dict[tuple[str, Any], Variable] = {}

    def get_name(self) -> str:
        return self._name

    def minimize(
        self,
        loss: Any,
        global_step: Any = None,
        var_list: Any = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        name: str | None = None,
        grad_loss: Any = None,
    ) -> Operation:
        """Return the op that takes one step down `loss`, and adds one to `global_step`."""
        pairs = self.compute_gradients(
            loss, var_list=var_list, gate_gradients=gate_gradients, grad_loss=grad_loss
        )
        return self.apply_gradients(pairs, global_step=global_step, name=name)

    def compute_gradients(
        self,
        loss: Any,
        var_list: Any = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        grad_loss: Any = None,
    ) -> list[tuple[Any, Any]]:
        """Return (gradient, variable) pairs. Updates run last, so every gating level holds."""
        if gate_gradients not in (self.GATE_NONE, self.GATE_OP, self.GATE_GRAPH):
            raise ValueError(
                f"gate_gradients must be GATE_NONE, GATE_OP or GATE_GRAPH, not {gate_gradients}."
            )
        loss = convert_to_tensor(loss() if callable(loss) else loss)
        if not loss.dtype.is_floating:
            raise ValueError(f"Invalid type {loss.dtype!r} for {loss.name}, expected a float.")
        if var_list is None:
            var_list = loss.graph.get_collection(GraphKeys.TRAINABLE_VARIABLES)
        variables = nest.flatten(var_list)
        if not variables:
            raise ValueError("No variables to optimize.")
        return list(zip(gradients(loss, variables, grad_ys=grad_loss), variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: Any = None,
        name: str | None = None,
    ) -> Operation:
        """Return the op that applies these gradients; a gradient of None is passed over."""
        given = [(grad, _variable(var)) for grad, var in grads_and_vars]
        if not given:
            raise ValueError("No variables provided.")
        variables = [var for grad, var in given if grad is not None]
        if not variables:
            raise ValueError(
                "No gradients provided for any variable, check your graph for ops that do not "
                f"support gradients, between the loss and {[var.name for _, var in given]}."
            )
        graph = variables[0].graph
        with graph.as_default():
            with init_scope():
                self._create_slots(variables)
            with name_scope(name, self._name) as scope:
                self._prepare()
                updates = [self._update(grad, var) for grad, var in given if grad is not None]
                if global_step is None:
                    train_op = self._finish(updates, scope)
                else:
                    with control_dependencies([self._finish(updates, "update")]):
                        train_op = assign_add(global_step, 1, name=scope).op
        graph.get_collection_ref(GraphKeys.TRAIN_OP).append(train_op)
        return train_op

    def _update(self, grad: Any, var: Variable) -> Any:
        with name_scope(f"update_{var.op.name}"):
            grad = convert_to_tensor_or_indexed_slices(grad)
            if grad.dtype is not var.dtype:
                raise TypeError(
                    f"The gradient {grad.name} has type {grad.dtype.name} that does not match "
                    f"type {var.dtype.name} of {var.name}."
                )
            if isinstance(grad, IndexedSlices):
                if var.constraint is not None:
                    raise RuntimeError("Cannot use a constraint function on a sparse variable.")
                return self._apply_sparse(grad, var)
            update = self._apply_dense(grad, var)
            if var.constraint is None:
                return update
            with control_dependencies([update]):
                return assign(var, var.constraint(var.read_value()))

    def get_slot(self, var: Any, name: str) -> Any:
        """Return one of the accumulators kept for `var`, or None."""
        return self._slots.get(name, {}).get(_variable(var))

    def get_slot_names(self) -> list[str]:
        return sorted(self._slots)

    def variables(self) -> list[Variable]:
        """Return the optimizer's own variables in the default graph, by name."""
        own = [slot for slots in self._slots.values() for slot in slots.values()]
        own += self._non_slots.values()
        return sorted((v for v in own if v.graph is get_default_graph()), key=lambda v: v.name)

    def _create_slots(self, var_list: Sequence[Variable]) -> None:
        """Make whatever variables the updates need."""

    def _prepare(self) -> None:
        """Build what all the updates share."""

    def _apply_dense(self, grad: Tensor, var: Variable) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _apply_dense(grad, var).")

    def _apply_sparse(self, grad: IndexedSlices, var: Variable) -> Any:
        return self._apply_dense(convert_to_tensor(grad), var)

    def _finish(self, update_ops: list[Any], name_scope: str) -> Operation:
        return group(update_ops, name=name_scope)

    def _filled_slot(self, var: Variable, fill: float, slot_name: str, op_name: str) -> Variable:
        slots = self._slots.setdefault(slot_name, {})
        if var not in slots:
            slots[var] = create_filled_slot(var, fill, op_name)
        return slots[var]

    def _zeros_slot(self, var: Variable, slot_name: str, op_name: str) -> Variable:
        return self._filled_slot(var, 0, slot_name, op_name)

    def _get_or_make_slot(self, var: Variable, val: Any, slot_name: str, op_name: str) -> Variable:
        slots = self._slots.setdefault(slot_name, {})
        if var not in slots:
            slots[var] = create_slot(var, val, op_name)
        return slots[var]

    def _create_non_slot_variable(
        self, initial_value: Any, name: str, colocate_with: Variable
    ) -> Variable:
        key = (name, colocate_with.graph)
        if key not in self._non_slots:
            self._non_slots[key] = Variable(initial_value, trainable=False, name=name)
        return self._non_slots[key]

    def _get_non_slot_variable(self, name: str, graph: Any = None) -> Any:
        return self._non_slots.get((name, graph or get_default_graph()))


def _variable(value: Any) -> Variable:
    variable = variable_of(value)
    if variable is None:
        raise TypeError(f"Only a tf.Variable can be optimized, but got {value!r}.")
    return variable
