"""The ops that the engine itself is built on: placeholders, identities, groups and sums."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes, nest
from stepgate.graph.base.dtypes import DType, as_dtype
from stepgate.graph.base.errors import InvalidArgumentError, OutOfRangeError
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import as_bytes_array, constant, convert_to_tensor
from stepgate.graph.framework.default_graph import (
    control_dependencies,
    graph_of,
    init_scope,
    name_scope,
)
from stepgate.graph.framework.graph import IndexedSlices, Operation, Tensor
from stepgate.graph.framework.state import OpContext
from stepgate.graph.registry import Spec, defop, like_input


def same(value: Any) -> Any:
    """The kernel of an op that passes its input on."""
    return value


def pass_gradient(op: Operation, grad: Any) -> list[Any]:
    """The gradient of such an op."""
    return [grad] + [None] * (len(op.inputs) - 1)


def _unfed(op: Operation) -> Callable[[], None]:
    def fail() -> None:
        dtype, sizes = op.outputs[0].dtype.name, op.outputs[0].shape.sizes
        dtype = {"float32": "float", "float64": "double"}.get(dtype, dtype)
        shape = ",".join("?" if size is None else str(size) for size in sizes or ())
        raise InvalidArgumentError.of(
            f"You must feed a value for placeholder tensor '{op.name}' with dtype {dtype}"
            + (f" and shape [{shape}]" if shape else "")
        )

    return fail


def _infer_sum(*terms: Tensor) -> Spec:
    shape = terms[0].shape
    for term in terms[1:]:
        shape = shape.merge_with(term.shape)
    return terms[0].dtype, shape


def _sum(total: Any, *terms: Any) -> Any:
    for term in terms:
        if term.shape != total.shape:
            raise InvalidArgumentError.of(
                "Inputs to AddN must have the same size and shape, "
                f"but got {list(total.shape)} and {list(term.shape)}."
            )
        total = total + term
    return total


def _filled_like(type: str, number: int) -> Callable[..., Tensor]:
    def bind(op: Operation) -> Callable[[Any], Any]:
        dtype = op.attrs["dtype"]
        fill = b"" if dtype is dtypes.string else number
        return lambda x: np.full(np.shape(x), fill, dtype.np)

    return defop(type, bind=bind, infer=lambda x, *, dtype: (dtype, x.shape), grad=NO_GRADIENT)


def _call_python(
    ctx: OpContext, *values: Any, func: Callable[..., Any], types: Sequence[DType]
) -> list[Any]:
    try:
        result = func(*(np.array(value)[()] for value in values))
    except StopIteration as error:
        raise OutOfRangeError.of(f"StopIteration: {error}") from error
    if not types:
        return []
    results = list(result) if isinstance(result, list | tuple) else [result]
    if len(types) == 1 and len(results) != 1:
        results = [result]
    if len(results) != len(types):
        raise InvalidArgumentError.of(
            f"{ctx.op.name} returns {len(results)} values, but expects to see {len(types)} values."
        )
    arrays = [np.array(item) for item in results]
    for index, (array, dtype) in enumerate(zip(arrays, types, strict=True)):
        if as_dtype(array.dtype) is not dtype:
            raise InvalidArgumentError.of(
                f"{index}-th value returned by {ctx.op.name} is {array.dtype}, "
                f"but expects {dtype.name}"
            )
    return [as_bytes_array(a) if a.dtype.kind in "OSU" else a for a in arrays]


def _summary(value: Any, count: int) -> str:
    flat = np.ravel(value)
    items = flat if count < 0 else flat[:count]
    words = [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items
    ]
    return f"[{' '.join(words)}{'...' if len(items) < len(flat) else ''}]"


def _print(ctx: OpContext, value: Any, *data: Any, message: str, first_n: int, count: int) -> Any:
    printed = ctx.state.resource(ctx.op, lambda: [0])
    if first_n < 0 or printed[0] < first_n:
        printed[0] += 1
        print(message + "".join(_summary(item, count) for item in data), file=sys.stderr)
    return value


def _check(condition: Any, *data: Any, count: int) -> None:
    if not condition:
        raise InvalidArgumentError.of(
            "assertion failed: " + " ".join(_summary(item, count) for item in data)
        )


_PLACEHOLDER = defop(
    "Placeholder", bind=_unfed, infer=lambda *, dtype, shape: (dtype, shape), foldable=False
)
_WITH_DEFAULT = defop(
    "PlaceholderWithDefault",
    bind=lambda op: same,
    infer=lambda x, *, shape: (x.dtype, shape),
    grad=pass_gradient,
    args=("input",),
    foldable=False,
)
_IDENTITY = defop(
    "Identity",
    kernel=same,
    infer=like_input,
    grad=pass_gradient,
    partial=lambda op: op.inputs[0].partial,
    args=("input",),
    sparse_grad=True,
)
_STOP_GRADIENT = defop(
    "StopGradient", kernel=same, infer=like_input, grad=NO_GRADIENT, args=("input",)
)
_NO_OP = defop("NoOp", kernel=lambda: (), infer=lambda: [])
_ADD_N = defop(
    "AddN",
    kernel=_sum,
    infer=_infer_sum,
    grad=lambda op, grad: [grad] * len(op.inputs),
    same_dtype=True,
)
_ZEROS_LIKE = _filled_like("ZerosLike", 0)
_ONES_LIKE = _filled_like("OnesLike", 1)
_PY_FUNC = defop(
    "PyFunc",
    kernel=_call_python,
    infer=lambda *inputs, func, types: [(dtype, None) for dtype in types],
    grad=NO_GRADIENT,
    stateful=True,
)
_PRINT = defop("Print", kernel=_print, infer=like_input, grad=pass_gradient, stateful=True)
_ASSERT = defop("Assert", kernel=_check, infer=lambda *inputs, count: [], grad=NO_GRADIENT)


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """Return a tensor that each run must feed."""
    with init_scope():  # A feed comes from outside every branch and loop.
        return _PLACEHOLDER(name=name, dtype=as_dtype(dtype), shape=TensorShape(shape))


def placeholder_with_default(input: Any, shape: Any, name: str | None = None) -> Tensor:
    """Return a tensor that is `input` unless it is fed."""
    result = _WITH_DEFAULT(input, name=name, shape=TensorShape(shape))
    result.shape.assert_is_compatible_with(result.op.inputs[0].shape)
    return result


def identity(input: Any, name: str | None = None) -> Tensor:
    return _IDENTITY(input, name=name)


def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    return _STOP_GRADIENT(input, name=name)


def no_op(name: str | None = None) -> Operation:
    return _NO_OP.op(name=name)


def group(*inputs: Any, name: str | None = None) -> Operation:
    """Return an op that runs all of these."""
    members = nest.flatten(inputs)
    with graph_of(members).as_default(), control_dependencies(members):
        return no_op(name or "group_deps")


def tuple_(
    tensors: Sequence[Any], name: str | None = None, control_inputs: Iterable[Any] | None = None
) -> list[Any]:
    """Return the same values, none of them ready until all are."""
    with name_scope(name, "tuple", tensors):
        gate = group([item for item in tensors if item is not None], list(control_inputs or ()))
        with control_dependencies([gate]):
            return [
                None if item is None else pass_on(item, "control_dependency") for item in tensors
            ]


def pass_on(value: Any, name: str | None = None) -> Any:
    """Return a new tensor, op or sparse value that stands for `value` in the current scopes."""
    if isinstance(value, Operation):
        return group(value, name=name)
    if isinstance(value, IndexedSlices):
        return IndexedSlices(identity(value.values, name), value.indices, value.dense_shape)
    return identity(value, name)


def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """Return the sum of tensors that have one shape."""
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ValueError("`inputs` must be a list of at least one Tensor.")
    if len(inputs) == 1:
        return identity(inputs[0], name) if name else convert_to_tensor(inputs[0])
    return _ADD_N(*inputs, name=name)


def _like(
    make: Callable[..., Tensor], number: int, value: Any, dtype: Any, name: str, optimize: bool
) -> Tensor:
    with name_scope(name, values=[value]) as scope:
        tensor = convert_to_tensor(value, name="tensor")
        dtype = tensor.dtype if dtype is None else as_dtype(dtype)
        if optimize and tensor.shape.is_fully_defined() and dtype is not dtypes.string:
            return constant(np.full(tensor.shape.as_list(), number, dtype.np), name=scope)
        return make(tensor, name=scope, dtype=dtype)


def zeros_like(
    tensor: Any, dtype: Any = None, name: str | None = None, optimize: bool = True
) -> Tensor:
    return _like(_ZEROS_LIKE, 0, tensor, dtype, name or "zeros_like", optimize)


def ones_like(
    tensor: Any, dtype: Any = None, name: str | None = None, optimize: bool = True
) -> Tensor:
    return _like(_ONES_LIKE, 1, tensor, dtype, name or "ones_like", optimize)


def py_func(
    func: Callable[..., Any],
    inp: Sequence[Any],
    Tout: Any,
    stateful: bool = True,
    name: str | None = None,
) -> Any:
    """Call a Python function on arrays in each run. A replay reuses what it returned."""
    several = isinstance(Tout, list | tuple)
    types = tuple(map(as_dtype, Tout if several else [] if Tout is None else [Tout]))
    op = _PY_FUNC.op(*inp, name=name, func=func, types=types)
    return op if not types else op.outputs if several else op.outputs[0]


def Print(
    input_: Any,
    data: Sequence[Any],
    message: str | None = None,
    first_n: int | None = None,
    summarize: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Pass `input_` on, and print `data` to standard error."""
    limit, count = -1 if first_n is None else first_n, 3 if summarize is None else summarize
    return _PRINT(input_, *data, name=name, message=message or "", first_n=limit, count=count)


def Assert(
    condition: Any, data: Sequence[Any], summarize: int | None = None, name: str | None = None
) -> Operation:
    """Return an op that fails, showing `data`, when `condition` is false."""
    with name_scope(name, "Assert", [condition, *data]):
        test = convert_to_tensor(condition, dtypes.bool_, "Condition")
        return _ASSERT.op(test, *data, count=3 if summarize is None else summarize)
