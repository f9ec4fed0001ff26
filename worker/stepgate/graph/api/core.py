"""Graphs, sessions, variables, control flow and gradients."""

import builtins as _builtins

from stepgate.graph.autodiff.gradients import gradients
from stepgate.graph.base import dtypes as _dtypes
from stepgate.graph.base import errors as _errors
from stepgate.graph.base import nest as _nest
from stepgate.graph.base.dtypes import (
    DType,
    as_dtype,
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    string,
    uint8,
    uint16,
    uint32,
    uint64,
)
from stepgate.graph.base.dtypes import bool_ as bool
from stepgate.graph.base.errors import OpError
from stepgate.graph.base.namespace import Namespace
from stepgate.graph.base.shapes import Dimension, TensorShape
from stepgate.graph.control.control_flow import case, cond, while_loop
from stepgate.graph.control.functional import foldl, foldr, map_fn, scan
from stepgate.graph.control.tensor_array import TensorArray
from stepgate.graph.distributed import mpi as _mpi
from stepgate.graph.framework.constants import (
    constant,
    convert_to_tensor,
    convert_to_tensor_or_indexed_slices,
)
from stepgate.graph.framework.constants import constant_value as get_static_value
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    add_to_collection,
    add_to_collections,
    colocate_with,
    control_dependencies,
    device,
    get_collection,
    get_collection_ref,
    get_default_graph,
    get_default_session,
    get_seed,
    init_scope,
    name_scope,
    reset_default_graph,
    set_random_seed,
)
from stepgate.graph.framework.graph import Graph, IndexedSlices, Operation, Tensor, is_tensor
from stepgate.graph.ops.basic import (
    Assert,
    Print,
    add_n,
    group,
    identity,
    no_op,
    ones_like,
    placeholder,
    placeholder_with_default,
    py_func,
    stop_gradient,
    zeros_like,
)
from stepgate.graph.ops.basic import tuple_ as tuple
from stepgate.graph.ops.casts import cast
from stepgate.graph.runtime.config import ConfigProto, GPUOptions, RunMetadata, RunOptions
from stepgate.graph.runtime.session import InteractiveSession, Session
from stepgate.graph.variables.state_ops import (
    assign,
    assign_add,
    assign_sub,
    count_up_to,
    scatter_add,
    scatter_sub,
    scatter_update,
)
from stepgate.graph.variables.variable_scope import (
    AUTO_REUSE,
    VariableScope,
    get_local_variable,
    get_variable,
    get_variable_scope,
    make_template,
    variable_scope,
)
from stepgate.graph.variables.variables import (
    Variable,
    global_variables,
    global_variables_initializer,
    is_variable_initialized,
    local_variables,
    local_variables_initializer,
    model_variables,
    moving_average_variables,
    report_uninitialized_variables,
    tables_initializer,
    trainable_variables,
    variables_initializer,
)

half, double = float16, float64
all_variables = global_variables
initialize_all_variables = global_variables_initializer
initialize_all_tables = tables_initializer
initialize_local_variables = local_variables_initializer
initialize_variables = variables_initializer

AggregationMethod = Namespace(
    "tf.AggregationMethod", ADD_N=0, DEFAULT=0, EXPERIMENTAL_TREE=1, EXPERIMENTAL_ACCUMULATE_N=2
)
UnconnectedGradients = Namespace("tf.UnconnectedGradients", NONE="none", ZERO="zero")
dtypes = Namespace(
    "tf.dtypes",
    DType=DType,
    as_dtype=as_dtype,
    cast=cast,
    **{value.name: value for value in vars(_dtypes).values() if isinstance(value, DType)},
)
errors = Namespace(
    "tf.errors", **{name: value for name, value in vars(_errors).items() if name.endswith("Error")}
)
mpi = Namespace(
    "tf.mpi",
    all_reduce=_mpi.all_reduce,
    broadcast=_mpi.broadcast,
    broadcast_global_variables=_mpi.broadcast_global_variables,
    rank=_mpi.rank,
    size=_mpi.size,
)
nest = Namespace(
    "tf.nest",
    flatten=_nest.flatten,
    map_structure=_nest.map_together,
    pack_sequence_as=_nest.pack_exactly,
)


def disable_v2_behavior() -> None:
    """Ask for graph mode, which is the only mode there is."""


disable_eager_execution = disable_v2_behavior


def executing_eagerly() -> _builtins.bool:
    return False


__all__ = [
    "AUTO_REUSE",
    "AggregationMethod",
    "Assert",
    "ConfigProto",
    "DType",
    "Dimension",
    "GPUOptions",
    "Graph",
    "GraphKeys",
    "IndexedSlices",
    "InteractiveSession",
    "OpError",
    "Operation",
    "Print",
    "RunMetadata",
    "RunOptions",
    "Session",
    "Tensor",
    "TensorArray",
    "TensorShape",
    "UnconnectedGradients",
    "Variable",
    "VariableScope",
    "add_n",
    "add_to_collection",
    "add_to_collections",
    "all_variables",
    "as_dtype",
    "assign",
    "assign_add",
    "assign_sub",
    "bfloat16",
    "bool",
    "case",
    "colocate_with",
    "complex64",
    "complex128",
    "cond",
    "constant",
    "control_dependencies",
    "convert_to_tensor",
    "convert_to_tensor_or_indexed_slices",
    "count_up_to",
    "device",
    "disable_eager_execution",
    "disable_v2_behavior",
    "double",
    "dtypes",
    "errors",
    "executing_eagerly",
    "float16",
    "float32",
    "float64",
    "foldl",
    "foldr",
    "get_collection",
    "get_collection_ref",
    "get_default_graph",
    "get_default_session",
    "get_local_variable",
    "get_seed",
    "get_static_value",
    "get_variable",
    "get_variable_scope",
    "global_variables",
    "global_variables_initializer",
    "gradients",
    "group",
    "half",
    "identity",
    "init_scope",
    "initialize_all_tables",
    "initialize_all_variables",
    "initialize_local_variables",
    "initialize_variables",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_tensor",
    "is_variable_initialized",
    "local_variables",
    "local_variables_initializer",
    "make_template",
    "map_fn",
    "model_variables",
    "moving_average_variables",
    "mpi",
    "name_scope",
    "nest",
    "no_op",
    "ones_like",
    "placeholder",
    "placeholder_with_default",
    "py_func",
    "report_uninitialized_variables",
    "reset_default_graph",
    "scan",
    "scatter_add",
    "scatter_sub",
    "scatter_update",
    "set_random_seed",
    "stop_gradient",
    "string",
    "tables_initializer",
    "trainable_variables",
    "tuple",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variable_scope",
    "variables_initializer",
    "while_loop",
    "zeros_like",
]
