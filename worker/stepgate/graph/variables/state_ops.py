"""The ops that read and write variables."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.errors import InvalidArgumentError, OutOfRangeError
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.default_graph import control_dependencies, graph_of
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.framework.state import Cell, OpContext
from stepgate.graph.ops.basic import pass_gradient
from stepgate.graph.registry import OpDef, Spec, defop, like_input

VARIABLE = defop(
    "VariableV2",
    kernel=lambda ctx, **attrs: ctx.state.cell(ctx.op).read(),
    infer=lambda *, dtype, shape: (dtype, shape),
    grad=NO_GRADIENT,
    stateful=True,
)
READ = defop(
    "ReadVariableOp",
    kernel=lambda ctx, cell: cell.read(),
    infer=like_input,
    grad=pass_gradient,
    sparse_grad=True,
    refs=1,
)
IS_INITIALIZED = defop(
    "IsVariableInitialized",
    kernel=lambda ctx, cell: np.bool_(cell.value is not None),
    infer=lambda ref: (dtypes.bool_, ()),
    grad=NO_GRADIENT,
    refs=1,
)


def _assign(ctx: OpContext, cell: Cell, value: Any, *, validate_shape: bool) -> Any:
    # The value may be the caller's own feed buffer, so the variable takes a copy.
    array = np.array(value, cell.op.outputs[0].dtype.np)
    shape = cell.op.outputs[0].shape
    if validate_shape and not shape.admits(array.shape):
        raise InvalidArgumentError.of(
            "Assign requires shapes of both tensors to match. "
            f"lhs shape= {shape.as_list()} rhs shape= {list(array.shape)}"
        )
    return cell.write(array)


def _infer_assign(ref: Tensor, value: Tensor, *, validate_shape: bool = True) -> Spec:
    return ref.dtype, ref.shape.merge_with(value.shape) if validate_shape else value.shape


def _writer(type: str, kernel: Callable[..., Any], **fields: Any) -> OpDef:
    fields = {"infer": _infer_assign, "args": ("ref", "value"), "same_dtype": True, **fields}
    return defop(type, kernel=kernel, grad=NO_GRADIENT, refs=1, **fields)


def _accumulator(type: str, combine: np.ufunc) -> OpDef:
    def kernel(ctx: OpContext, cell: Cell, value: Any) -> Any:
        current = cell.read()
        if current.shape != value.shape:
            raise InvalidArgumentError.of(
                "Parameters and update must be the same size, "
                f"but are {list(current.shape)} and {list(value.shape)}"
            )
        return cell.write(combine(current, value))

    return _writer(type, kernel)


def _scatterer(type: str, combine: np.ufunc | None) -> OpDef:
    def kernel(ctx: OpContext, cell: Cell, indices: Any, updates: Any) -> Any:
        current, flat = cell.read(), np.ravel(indices)
        outside = np.flatnonzero((flat < 0) | (flat >= len(current)))
        if outside.size:
            at = outside[0]
            raise InvalidArgumentError.of(
                f"indices[{at}] = {flat[at]} is not in [0, {len(current)})"
            )
        if np.ndim(updates):
            if updates.shape != np.shape(indices) + current.shape[1:]:
                raise InvalidArgumentError.of(
                    "Must have updates.shape = indices.shape + params.shape[1:] or "
                    f"updates.shape = [], got updates.shape {list(updates.shape)}"
                )
            updates = updates.reshape(flat.shape + current.shape[1:])
        if combine is None:
            return cell.write_rows(flat, updates)
        touched, positions = np.unique(flat, return_inverse=True)
        rows = current[touched]
        combine.at(rows, positions, updates)
        return cell.write_rows(touched, rows)

    args = ("ref", "indices", "updates")
    return _writer(type, kernel, infer=like_input, args=args, same_dtype=(0, 2))


def _count_up(ctx: OpContext, cell: Cell, *, limit: int) -> Any:
    count = cell.read()
    if count >= limit:
        raise OutOfRangeError.of(f"Reached limit of {limit}")
    cell.write(count + np.ones_like(count))
    return count


_ASSIGN = _writer("Assign", _assign)
_ASSIGN_ADD = _accumulator("AssignAdd", np.add)
_ASSIGN_SUB = _accumulator("AssignSub", np.subtract)
_SCATTER_UPDATE = _scatterer("ScatterUpdate", None)
_SCATTER_ADD = _scatterer("ScatterAdd", np.add)
_SCATTER_SUB = _scatterer("ScatterSub", np.subtract)
_COUNT_UP_TO = _writer("CountUpTo", _count_up, infer=like_input)
_OVERWRITES = (_ASSIGN, _SCATTER_UPDATE)
_WRITES = (*_OVERWRITES, _ASSIGN_ADD, _ASSIGN_SUB, _SCATTER_ADD, _SCATTER_SUB)


def _write(op_def: OpDef, ref: Any, *values: Any, name: str | None, **attrs: Any) -> Tensor:
    """Build a write, and mark it as an update if it is hand-written training."""
    earlier = []
    if isinstance(ref, Tensor) and ref.op.op_def in _WRITES:
        earlier, ref = [ref], ref.op.inputs[0]
    graph = graph_of([ref])
    with graph.as_default(), control_dependencies(earlier):
        result = op_def(ref, *values, name=name, **attrs)
    target, value = result.op.inputs[0], result.op.inputs[-1]
    variable = graph.variables.get(target.op)
    # Overwriting a weight with no gradient in sight is an initializer or a restore.
    nudges = op_def not in _OVERWRITES and value.constant is None
    result.op.is_update = (
        variable is not None
        and target.dtype.is_floating
        and (value.op.from_gradient or (nudges and variable.trainable))
    )
    return result


def assign(
    ref: Any,
    value: Any,
    validate_shape: bool | None = None,
    use_locking: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """Give a variable a new value, and return that value."""
    if isinstance(ref, Tensor) and "assign" in vars(ref):  # A slice of a variable.
        return cast(Tensor, vars(ref)["assign"](value, name))
    return _write(_ASSIGN, ref, value, name=name, validate_shape=validate_shape is not False)


def assign_add(
    ref: Any, value: Any, use_locking: bool | None = None, name: str | None = None
) -> Tensor:
    return _write(_ASSIGN_ADD, ref, value, name=name)


def assign_sub(
    ref: Any, value: Any, use_locking: bool | None = None, name: str | None = None
) -> Tensor:
    return _write(_ASSIGN_SUB, ref, value, name=name)


def scatter_update(
    ref: Any, indices: Any, updates: Any, use_locking: bool = True, name: str | None = None
) -> Tensor:
    return _write(_SCATTER_UPDATE, ref, indices, updates, name=name)


def scatter_add(
    ref: Any, indices: Any, updates: Any, use_locking: bool = False, name: str | None = None
) -> Tensor:
    return _write(_SCATTER_ADD, ref, indices, updates, name=name)


def scatter_sub(
    ref: Any, indices: Any, updates: Any, use_locking: bool = False, name: str | None = None
) -> Tensor:
    return _write(_SCATTER_SUB, ref, indices, updates, name=name)


def count_up_to(ref: Any, limit: int, name: str | None = None) -> Tensor:
    """Add one to a counter and return its old value; at `limit`, raise OutOfRangeError."""
    return _COUNT_UP_TO(ref, name=name, limit=limit)
