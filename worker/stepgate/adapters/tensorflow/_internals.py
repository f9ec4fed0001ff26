"""The private names of TensorFlow that the adapter uses, each behind a name of our own.

Where one is missing the import fails, and the step then trains undebugged, with one warning.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps_utils, op_callbacks, op_def_registry
from tensorflow.python.util import nest

add_op_callback, remove_op_callback = op_callbacks.add_op_callback, op_callbacks.remove_op_callback
unrecorded = record.stop_recording
op_count = tf.Graph.num_operations
_Function = atomic_function.AtomicFunction
call_function = _Function.call_flat
_differentiate = backprop._gradient_function


def intercept_calls(hook: Callable[..., Any]) -> None:
    """Have `hook(function, *tensors)` make every call of a traced function."""
    _Function.call_flat = hook


def intercept_gradients(hook: Callable[..., Any]) -> None:
    """Have a tape call `hook(differentiate, op's type, its inputs, its outputs)` for each op."""

    def differentiate(kind: str, attrs: Any, count: int, ins: Any, outs: Any, *rest: Any) -> Any:
        return hook(lambda: _differentiate(kind, attrs, count, ins, outs, *rest), kind, ins, outs)

    pywrap_tfe.TFE_Py_RegisterGradientFunction(differentiate)


def is_eager() -> bool:
    return bool(context.executing_eagerly())


def key_of(tensor: Any) -> int:
    """No other eager tensor ever has the same."""
    return int(tensor._id)


@cache
def is_stateful(kind: str) -> bool:
    return bool(getattr(op_def_registry.get(kind), "is_stateful", True))


def run_op(kind: str, inputs: Sequence[Any], attrs: Sequence[Any], outputs: int) -> list[Any]:
    ctx = context.context()
    return list(execute.quick_execute(kind, outputs, list(inputs), tuple(attrs), ctx) or ())


def variable_form(handle: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Return the dtype and shape behind a handle; None if it is no variable's."""
    described: Any = getattr(getattr(handle, "_handle_data", None), "shape_and_type", ())
    if len(described) != 1 or described[0].dtype in (tf.variant, tf.resource):
        return None
    return tf.as_dtype(described[0].dtype), tuple(each.size for each in described[0].shape.dim)


def new_handle(dtype: Any, shape: Any) -> Any:
    """Return that of a variable that no strategy, tape or checkpoint knows of."""
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=context.anonymous_name())


def graph_named(op: Any, name: str) -> Any:
    return op.graph._get_function(name).graph


def read_only_inputs(graph: Any) -> set[int]:
    return set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))


def with_paths(structure: Any) -> list[tuple[str, Any]]:
    return list(nest.flatten_with_joined_string_paths(structure, expand_composites=True))
