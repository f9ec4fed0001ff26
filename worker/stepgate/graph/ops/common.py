"""What many ops share: argument checks, axes, and the wording of errors."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.dtypes import DType
from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.base.shapes import Sizes
from stepgate.graph.framework.constants import constant_value, convert_to_tensor, partial_value
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.registry import Spec

HALVES = (dtypes.float16, dtypes.bfloat16)
FLOATS = (*HALVES, dtypes.float32, dtypes.float64)
INDICES = (dtypes.int32, dtypes.int64)
INTEGERS = (
    *(dtypes.int8, dtypes.int16, *INDICES),
    *(dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64),
)
REALS = (*FLOATS, *INTEGERS)
NUMBERS = (*REALS, dtypes.complex64, dtypes.complex128)
BOOLS = (dtypes.bool_,)

invalid = InvalidArgumentError.of


def require(tensor: Tensor, allowed: Sequence[DType], parameter: str = "x") -> DType:
    """Return the tensor's type, or refuse a type that the op does not take."""
    if not any(tensor.dtype is dtype for dtype in allowed):
        raise TypeError(
            f"Value passed to parameter '{parameter}' has DataType {tensor.dtype.name} not in list "
            f"of allowed values: {', '.join(dtype.name for dtype in allowed)}. Use tf.cast."
        )
    return tensor.dtype


def like_float(x: Tensor, *others: Tensor, **attrs: Any) -> Spec:
    """Infer one output like the first input, which must hold floats."""
    return require(x, FLOATS), x.shape


def either(new_name: str, new: Any, old_name: str, old: Any) -> Any:
    """Return an argument that was given under its new name or its old one."""
    if old is not None and new is not None:
        raise ValueError(f"Cannot specify both '{old_name}' and '{new_name}'.")
    return new if old is None else old


def given(function: str, **arguments: Any) -> None:
    """Refuse a missing argument that has a default only because it has two spellings."""
    for name, value in arguments.items():
        if value is None:
            raise ValueError(f"{function} needs its `{name}` argument.")


def ints(value: Any) -> Any:
    """Keep an empty list of sizes or axes from becoming a float tensor."""
    empty = isinstance(value, list | tuple | range) and not value
    return np.zeros(0, np.int32) if empty else value


def static(value: Any, parameter: str) -> Any:
    """Return, as Python values, an argument that must be known while the graph is built."""
    known = constant_value(convert_to_tensor(value) if _holds_objects(value) else value)
    if known is None:
        raise NotImplementedError(
            f"Stepgate's graph engine needs `{parameter}` while the graph is built; "
            "pass a Python value or a constant."
        )
    return known.tolist()


def _holds_objects(value: Any) -> bool:
    return not all(isinstance(item, int | float | np.number) for item in _items(value))


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple | range) else [value]


def static_ints(value: Any, parameter: str) -> tuple[int, ...]:
    """Return one integer or several, which must be known while the graph is built."""
    return tuple(map(operator.index, _items(static(value, parameter))))


def static_int(value: Any, parameter: str) -> int:
    found = static_ints(value, parameter)
    if len(found) != 1:
        raise ValueError(f"`{parameter}` must be one integer, but is {list(found)}.")
    return found[0]


def known_int(tensor: Tensor) -> int | None:
    """Return an integer scalar's value, if the graph settles it."""
    known = partial_value(tensor)
    return known[0] if known else None


def known_sizes(tensor: Tensor, function: str) -> Sizes:
    """Return the sizes of a tensor whose rank must be known."""
    if tensor.shape.sizes is None:
        raise ValueError(f"{function} needs the rank of {tensor.name}; give it with set_shape.")
    return tensor.shape.sizes


def axis_in(axis: int, rank: int) -> int:
    """Return `axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"Expected dimension in the range [{-rank}, {rank}), but got {axis}")
    return axis % rank


def replaced(sizes: Sizes | None, axis: int, *new: int | None) -> Sizes | None:
    """Return `sizes` with none, one or several in place of the one at `axis`."""
    if sizes is None:
        return None
    axis = axis_in(axis, len(sizes))
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def inserted(sizes: Sizes | None, axis: int, new: int | None) -> Sizes | None:
    """Return `sizes` with one more, which ends up at `axis`."""
    if sizes is None:
        return None
    axis = axis_in(axis, len(sizes) + 1)
    return (*sizes[:axis], new, *sizes[axis:])


def combine(how: Callable[[Any], Any], sizes: Iterable[int | None]) -> int | None:
    """Return the sum or the product of some sizes; None if any is unknown."""
    listed = list(sizes)
    return None if None in listed else int(how(listed))


def show(sizes: Iterable[Any]) -> str:
    """Spell a shape as TensorFlow's kernels do."""
    return f"[{','.join(map(str, sizes))}]"


def blank(sizes: Any, dtype: np.dtype[Any]) -> Any:
    """Return an array of zeros, or of empty strings."""
    return np.full(sizes, b"", object) if dtype.kind == "O" else np.zeros(sizes, dtype)


def check_indices(indices: Any, limit: int, parameter: str = "indices") -> None:
    """Refuse indices outside [0, limit); numpy would count negative ones from the end."""
    if indices.size and (indices.min() < 0 or indices.max() >= limit):
        where = np.argwhere(np.asarray((indices < 0) | (indices >= limit)))[0]
        place = show(where) if indices.ndim else ""
        raise invalid(f"{parameter}{place} = {indices[tuple(where)]} is not in [0, {limit})")


def widened(kernel: Callable[..., Any], dtype: DType) -> Callable[..., Any]:
    """Make a kernel work in float32 on 16-bit floats, whose own sums lose too much."""
    if dtype not in HALVES:
        return kernel

    def run(*values: Any) -> Any:
        result = kernel(*(v.astype(np.float32) if v.dtype == dtype.np else v for v in values))
        if isinstance(result, tuple):
            return tuple(part.astype(dtype.np) for part in result)
        return result.astype(dtype.np)

    return run


def precisely(kernel: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """Return a `bind` for a kernel without attrs that needs `widened`."""
    return lambda op: widened(kernel, op.outputs[0].dtype)


def channels_first(data_format: str | None) -> bool:
    """Tell NCHW and its kin from NHWC and its kin, which None stands for."""
    layout = (data_format or "NHWC").upper()
    if not (layout.startswith("NC") or (layout.startswith("N") and layout.endswith("C"))):
        raise ValueError(f"`data_format` must be like NHWC or NCHW, but is {data_format!r}.")
    return layout.startswith("NC")
