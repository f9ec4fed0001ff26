"""What the TensorFlow 2 adapter and Keras's TensorFlow backend both do with graphs."""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

RANDOM_OPS = re.compile(r"Random|(Parameterized)?TruncatedNormal|Multinomial|\w+CandidateSampler")
"""Those that keep their state in their kernel, outside any variable."""


def compiled(function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    """One call of a graph costs less than an eager op for each variable."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)  # type: ignore[no-any-return]


def op_types(function: Any) -> set[str]:
    """Return the types of the ops in the functions that a traced function calls."""
    library = function.graph.as_graph_def().library
    return {op.op for each in library.function for op in each.node_def}
