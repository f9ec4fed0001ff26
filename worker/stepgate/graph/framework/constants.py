"""From Python values to tensors, and back where a value is known as the graph is built."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.base.shapes import Dimension, Sizes, TensorShape
from stepgate.graph.framework.building import NO_GRADIENT, OP_DEFS, build, declare
from stepgate.graph.framework.default_graph import graph_of, name_scope
from stepgate.graph.framework.graph import IndexedSlices, Operand, Operation, OpKind, Tensor

_CONST = declare(
    OpKind(
        "Const",
        kernel=lambda *, value: value,
        infer=lambda *, value: (as_dtype(value.dtype), value.shape),
        grad=NO_GRADIENT,
    )
)


def _sum_rows(values: Any, indices: Any, shape: Any) -> Any:
    dense = np.zeros(tuple(shape), values.dtype)
    np.add.at(dense, indices, values)
    return dense


_DENSIFY = declare(
    OpKind(
        "SlicesToDense",
        kernel=_sum_rows,
        infer=lambda values, indices, shape: (values.dtype, constant_shape(shape)),
        grad=lambda op, grad: [build(_TAKE_ROWS, grad, op.inputs[1]), None, None],
    )
)
_TAKE_ROWS: OpKind = declare(
    OpKind(
        "DenseToSlices",
        kernel=lambda dense, indices: dense[indices],
        infer=lambda dense, indices: (dense.dtype, indices.shape.concatenate(dense.shape[1:])),
        grad=lambda op, grad: [IndexedSlices(grad, op.inputs[1], shape_of(op.inputs[0])), None],
    )
)
_SHAPE: OpKind = declare(
    OpKind(
        "DenseShape",
        kernel=lambda x: np.array(np.shape(x), np.int32),
        infer=lambda x: (dtypes.int32, [x.shape.rank]),
        grad=NO_GRADIENT,
        partial=lambda op: op.inputs[0].shape.sizes,
    )
)


def shape_of(tensor: Tensor) -> Tensor:
    """Return a tensor's shape as a run finds it."""
    return build(_SHAPE, tensor)


def as_bytes_array(value: Any) -> NDArray[Any]:
    """Return strings as the engine holds them: an object array of bytes."""
    source = np.asarray(value, dtype=object)
    result = np.empty(source.shape, object)
    for index, item in np.ndenumerate(source):
        if not isinstance(item, str | bytes):
            raise TypeError(f"Expected a string, but got {item!r} of type '{type(item).__name__}'.")
        result[index] = item.encode() if isinstance(item, str) else bytes(item)
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, TensorShape):
        if not value.is_fully_defined():
            raise ValueError(f"Cannot convert a partially known TensorShape {value} to a Tensor.")
        return np.array(value.as_list(), np.int32)
    if isinstance(value, Dimension):
        return int(value)
    if value is None:
        raise ValueError("None values not supported.")
    return value


def _natural_dtype(array: NDArray[Any]) -> DType:
    """Return the type that Python numbers get: 32 bits, unless an integer needs more."""
    if array.dtype == np.float64:
        return dtypes.float32
    if array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
        return dtypes.int32
    return as_dtype(array.dtype)


def _kind(dtype: DType) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating else 1 if dtype.is_integer else 0


def to_array(value: Any, dtype: Any = None) -> NDArray[Any]:
    """Return a new array for a Python or numpy value, by TensorFlow's rules for types."""
    wanted = None if dtype is None else as_dtype(dtype)
    value = _plain(value)
    typed = hasattr(value, "__array__")
    try:
        array = np.asarray(value)
    except NotImplementedError:
        raise TypeError(f"Expected a value that is known now, but got {value!r}.") from None
    if array.dtype.kind == "O" and array.size and not isinstance(array.flat[0], str | bytes):
        array = np.array([_plain(item) for item in array.flat]).reshape(array.shape)
        if array.dtype.kind == "O":
            raise TypeError(f"Failed to convert a {type(value).__name__} to a Tensor.")
    found = as_dtype(array.dtype)
    if wanted is dtypes.string or (found is dtypes.string and wanted is None):
        return as_bytes_array(value)
    if wanted is None:
        wanted = found if typed else _natural_dtype(array)
    elif array.size and (
        found is dtypes.string
        or (not typed and (_kind(found) > _kind(wanted) or found.is_bool != wanted.is_bool))
    ):
        item = array.flat[0]
        item = item.item() if isinstance(item, np.generic) else item
        raise TypeError(
            f"Expected {wanted.name}, but got {item!r} of type '{type(item).__name__}'."
        )
    with np.errstate(all="ignore"):
        return array.astype(wanted.np)


def constant(
    value: Any,
    dtype: Any = None,
    shape: Any = None,
    name: str | None = "Const",
    verify_shape: bool = False,
) -> Tensor:
    """Return a tensor with a fixed value. A short value is padded with its last element."""
    array = to_array(value, dtype)
    if shape is not None:
        sizes = tuple(TensorShape(shape).as_list())
        count = int(np.prod(sizes))
        if verify_shape and array.shape != sizes:
            raise TypeError(f"Expected Tensor's shape: {sizes}, got {array.shape}.")
        if array.size > count:
            raise ValueError(
                f"Too many elements provided. Takes at most {count}, got {array.size}."
            )
        padded = np.full(count, array.flat[-1] if array.size else 0, array.dtype)
        padded[: array.size] = array.ravel()
        array = padded.reshape(sizes)
    array.flags.writeable = False
    return build(_CONST, name=name or "Const", value=array)


def _first_operand(value: Any) -> Any:
    """Return the first tensor or variable in a nested list, if there is one."""
    if isinstance(value, Operand | IndexedSlices):
        return value
    if isinstance(value, list | tuple):
        for item in value:
            if type(item) not in (int, float) and (found := _first_operand(item)) is not None:
                return found
    return None


def convert_to_tensor(
    value: Any,
    dtype: Any = None,
    name: str | None = None,
    preferred_dtype: Any = None,
    dtype_hint: Any = None,
) -> Tensor:
    """Return `value` as a tensor: itself, a variable's value, a packed list or a constant."""
    operand = _first_operand(value)
    if operand is None:
        if isinstance(value, Operation):
            raise TypeError(f"Can't convert Operation '{value.name}' to Tensor.")
        hint = preferred_dtype or dtype_hint
        if dtype is None and hint is not None:
            try:
                value = to_array(value, hint)
            except TypeError:
                value = to_array(value)
        return constant(value, dtype, name=name)
    if dtype is not None and operand.dtype is not as_dtype(dtype):
        raise ValueError(
            f"Tensor conversion requested dtype {as_dtype(dtype).name} for Tensor with dtype "
            f"{operand.dtype.name}: {operand!r}"
        )
    if isinstance(value, Tensor):
        return value
    if isinstance(value, IndexedSlices):
        if value.dense_shape is None:
            raise ValueError(f"Cannot make a dense tensor of {value}: it has no dense_shape.")
        return build(_DENSIFY, value.values, value.indices, value.dense_shape, name=name)
    if value is operand:
        read: Tensor = value.value()
        return read
    with name_scope(name, "packed", [operand]) as scope:
        parts = convert_alike(value, [str(index) for index in range(len(value))])
        return build(OP_DEFS["Pack"], *parts, name=scope, axis=0)


def convert_to_tensor_or_indexed_slices(
    value: Any, dtype: Any = None, name: str | None = None
) -> Tensor | IndexedSlices:
    return value if isinstance(value, IndexedSlices) else convert_to_tensor(value, dtype, name)


def convert_alike(values: Sequence[Any], names: Sequence[str | None] = ()) -> list[Tensor]:
    """Convert values to one type: that of the first tensor among them, or of the first value."""
    operand = _first_operand(list(values))
    dtype = None if operand is None else operand.dtype
    tensors = []
    for index, value in enumerate(values):
        found = _first_operand(value)
        if found is not None and found.dtype is not dtype:
            raise TypeError(
                f"'{found.name}' has type {found.dtype.name} that does not match type "
                f"{operand.dtype.name} of '{operand.name}'. Use tf.cast."
            )
        with graph_of([operand]).as_default():
            tensors.append(
                convert_to_tensor(value, dtype, names[index] if index < len(names) else None)
            )
        dtype = tensors[0].dtype
    return tensors


def constant_value(tensor: Any) -> Any:
    """Return a tensor's value as an array if building the graph settles it, or else None."""
    if not isinstance(tensor, Operand):
        return np.asarray(tensor)
    if not isinstance(tensor, Tensor) or tensor.constant is None:
        return None
    return np.asarray(tensor.constant, tensor.dtype.np)


def partial_value(tensor: Tensor) -> list[int | None] | None:
    """Return the elements of an integer scalar or vector, with None for each unknown one."""
    if not tensor.dtype.is_integer or tensor.shape.rank not in (0, 1):
        return None
    if tensor.constant is not None:
        return [int(item) for item in np.ravel(tensor.constant)]
    if tensor.partial is not None:
        return list(tensor.partial)
    count = tensor.shape.num_elements()
    return None if count is None else [None] * count


def constant_shape(tensor: Tensor) -> TensorShape:
    """Return what is known of the shape that a vector of sizes describes; -1 is unknown."""
    sizes = partial_value(tensor)
    if sizes is None:
        return TensorShape(None)
    return TensorShape([None if size is None or size < 0 else size for size in sizes])


def ranked(tensor: Tensor, rank: int) -> Sizes:
    """Return the sizes of a tensor that must have this rank."""
    if tensor.shape.rank not in (None, rank):
        raise ValueError(f"Shape must be rank {rank} but is rank {tensor.shape.rank}")
    return tensor.shape.sizes or (None,) * rank
