"""Variables: tensors whose values last from run to run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.control.control_flow import cond
from stepgate.graph.framework.constants import as_bytes_array, convert_to_tensor, to_array
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    get_collection,
    graph_of,
    init_scope,
    name_scope,
)
from stepgate.graph.framework.defaults import session_for
from stepgate.graph.framework.flow import loop_of
from stepgate.graph.framework.graph import BaseVariable, Operand, Operation, Tensor
from stepgate.graph.ops.basic import group, identity, no_op
from stepgate.graph.registry import defop
from stepgate.graph.variables import state_ops


def _writing_method(write: Callable[..., Tensor]) -> Callable[..., Any]:
    def method(
        self: "Variable",
        value: Any = None,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
        delta: Any = None,
    ) -> Any:
        result = write(self, delta if value is None else value, name=name)
        return result if read_value else result.op

    return method


class Variable(BaseVariable):
    """A tensor that keeps its value in each session. Run its `initializer` first."""

    def __init__(
        self,
        initial_value: Any = None,
        trainable: bool | None = None,
        collections: Iterable[str] | None = None,
        validate_shape: bool = True,
        caching_device: Any = None,
        name: str | None = None,
        variable_def: Any = None,
        dtype: Any = None,
        expected_shape: Any = None,
        import_scope: str | None = None,
        constraint: Callable[[Tensor], Tensor] | None = None,
        use_resource: bool | None = None,
        shape: Any = None,
    ) -> None:
        unsupported("tf.Variable", variable_def=variable_def, import_scope=import_scope)
        if initial_value is None:
            raise ValueError("initial_value must be specified.")
        if isinstance(collections, str):
            raise ValueError(f"collections must be a list of names, such as [{collections!r}].")
        self.trainable = trainable is None or bool(trainable)
        self.constraint = constraint
        graph = graph_of([initial_value])
        with graph.as_default(), init_scope(), name_scope(name or "Variable") as scope:
            if callable(initial_value):
                with name_scope("Initializer"):
                    initial_value = initial_value()
            self.initial_value = convert_to_tensor(initial_value, dtype, "initial_value")
            if self.initial_value.op.flow is not None:
                raise ValueError(
                    f"Initializer for variable {scope} is from inside a loop or conditional. "
                    "Pass a function with no arguments as the initial value."
                )
            self.dtype = self.initial_value.dtype
            self.shape = self._shape(shape, validate_shape)
            self.shape.assert_is_compatible_with(expected_shape)
            self.ref = state_ops.VARIABLE(name=scope, dtype=self.dtype, shape=self.shape)
            self.op, self.name = self.ref.op, self.ref.name
            self.initializer = state_ops.assign(self.ref, self.initial_value, validate_shape).op
            self._snapshot = identity(self.ref, "read")
        graph.variables[self.op] = self
        keys = [GraphKeys.GLOBAL_VARIABLES] if collections is None else list(collections)
        graph.add_to_collections(keys + [GraphKeys.TRAINABLE_VARIABLES] * self.trainable, self)

    def _shape(self, shape: Any, validate: bool) -> TensorShape:
        if shape is not None or not validate:
            return TensorShape(shape)
        if not self.initial_value.shape.is_fully_defined():
            raise ValueError(f"initial_value must have a shape specified: {self.initial_value}")
        return self.initial_value.shape

    def value(self) -> Tensor:
        """Return the value as the run starts, or a fresh read where order has been asked for."""
        building = self.graph.building
        ordered = building.controls or loop_of(building.flow) is not None
        return state_ops.READ(self, name=self._read_name()) if ordered else self._snapshot

    def _read_name(self) -> str:
        # Under the variable's own name, so that the user's ops keep the names that they expect.
        with self.graph.name_scope(self.op.name + "/"):
            return self.graph.scope_for("read")

    def read_value(self) -> Tensor:
        return state_ops.READ(self, name="read")

    def initialized_value(self) -> Tensor:
        """Return the value, or the initial value while there is none."""
        with self.graph.as_default(), init_scope():
            ready = is_variable_initialized(self)
            value: Tensor = cond(ready, self.read_value, lambda: self.initial_value)
        return value

    def set_shape(self, shape: Any) -> None:
        self.ref.set_shape(shape)
        self._snapshot.set_shape(shape)
        self.shape = self.ref.shape

    def eval(self, session: Any = None) -> Any:
        return self.ref.eval(session=session)

    def load(self, value: Any, session: Any = None) -> None:
        """Set the value in a session, with no new op and no run."""
        array = to_array(np.asarray(value), self.dtype)
        if not self.shape.admits(array.shape):
            raise ValueError(
                f"Cannot load a value of shape {array.shape} into {self.name}, "
                f"which has shape {self.shape}."
            )
        session_for(self, session).state.cell(self.op).write(array)

    assign = _writing_method(state_ops.assign)
    assign_add = _writing_method(state_ops.assign_add)
    assign_sub = _writing_method(state_ops.assign_sub)

    def scatter_sub(
        self, sparse_delta: Any, use_locking: bool = False, name: str | None = None
    ) -> Tensor:
        return state_ops.scatter_sub(self, sparse_delta.indices, sparse_delta.values, name=name)

    def count_up_to(self, limit: int) -> Tensor:
        return state_ops.count_up_to(self, limit)

    def __repr__(self) -> str:
        return f"<tf.Variable '{self.name}' shape={self.shape} dtype={self.dtype.name}>"


def variable_of(tensor: Any) -> Variable | None:
    """Return the variable that `tensor` is, or is a read of."""
    if not isinstance(tensor, Operand):
        return None
    op = tensor.op
    if op.type in ("Identity", state_ops.READ.type):
        op = op.inputs[0].op
    variable = op.graph.variables.get(op)
    return variable if isinstance(variable, Variable) else None


def global_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.GLOBAL_VARIABLES, scope)


def local_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.LOCAL_VARIABLES, scope)


def trainable_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.TRAINABLE_VARIABLES, scope)


def model_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.MODEL_VARIABLES, scope)


def moving_average_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.MOVING_AVERAGE_VARIABLES, scope)


def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation:
    return group([variable.initializer for variable in var_list], name=name)


def global_variables_initializer() -> Operation:
    return variables_initializer(global_variables())


def local_variables_initializer() -> Operation:
    return variables_initializer(local_variables())


def tables_initializer(name: str = "init_all_tables") -> Operation:
    initializers = get_collection(GraphKeys.TABLE_INITIALIZERS)
    return group(initializers, name=name) if initializers else no_op(name)


def is_variable_initialized(variable: Variable) -> Tensor:
    return state_ops.IS_INITIALIZED(variable)


_UNINITIALIZED = defop(
    "UninitializedVariables",
    kernel=lambda *ready, names: as_bytes_array(
        [name for name, is_ready in zip(names, ready, strict=True) if not is_ready]
    ),
    infer=lambda *ready, names: (dtypes.string, [None]),
)


def report_uninitialized_variables(
    var_list: Sequence[Variable] | None = None, name: str = "report_uninitialized_variables"
) -> Tensor:
    """Return the names of the variables that have no value yet."""
    variables = global_variables() + local_variables() if var_list is None else var_list
    with name_scope(name, values=variables):
        names = tuple(variable.op.name for variable in variables)
        return _UNINITIALIZED(*map(is_variable_initialized, variables), names=names)
