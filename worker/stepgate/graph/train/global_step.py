"""The variable that counts training steps."""

from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.framework.constants import constant
from stepgate.graph.framework.default_graph import GraphKeys, get_default_graph
from stepgate.graph.framework.graph import Graph
from stepgate.graph.variables.variable_scope import get_variable
from stepgate.graph.variables.variables import variable_of


def get_global_step(graph: Graph | None = None) -> Any:
    """Return the graph's global step, from its collection or by its name, or None."""
    graph = graph or get_default_graph()
    found = graph.get_collection(GraphKeys.GLOBAL_STEP)
    if len(found) > 1:
        raise ValueError("The global_step collection holds several tensors; it must hold one.")
    if not found:
        try:
            tensor = graph.get_tensor_by_name("global_step:0")
        except KeyError:
            return None
        found = [variable_of(tensor) or tensor]
    assert_global_step(found[0])
    return found[0]


def assert_global_step(global_step_tensor: Any) -> None:
    if not global_step_tensor.dtype.is_integer or global_step_tensor.shape.rank not in (0, None):
        raise TypeError(f'Existing "global_step" is not an integer scalar: {global_step_tensor!r}')


def create_global_step(graph: Graph | None = None) -> Any:
    graph = graph or get_default_graph()
    if get_global_step(graph) is not None:
        raise ValueError('"global_step" already exists.')
    with graph.as_default(), graph.name_scope(None):
        return get_variable(
            GraphKeys.GLOBAL_STEP,
            shape=[],
            dtype=dtypes.int64,
            initializer=lambda shape, dtype: constant(0, dtype),
            trainable=False,
            collections=[GraphKeys.GLOBAL_VARIABLES, GraphKeys.GLOBAL_STEP],
        )


def get_or_create_global_step(graph: Graph | None = None) -> Any:
    step = get_global_step(graph)
    return create_global_step(graph) if step is None else step


def global_step(sess: Any, global_step_tensor: Any) -> int:
    """Return the step's value. A variable is read with no run, so a debugger counts none."""
    element = sess.graph.as_graph_element(global_step_tensor)
    variable = variable_of(element)
    return int(sess.run(element) if variable is None else sess.state.cell(variable.op).read())
