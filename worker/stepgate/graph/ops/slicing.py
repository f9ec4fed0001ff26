"""Taking a box out of a tensor: `x[...]`, `tf.slice` and `tf.strided_slice`."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import Sizes
from stepgate.graph.framework.constants import convert_to_tensor, partial_value
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import BaseVariable, Kernel, Operand, Operation, Tensor
from stepgate.graph.ops import joining, logic, shaping
from stepgate.graph.ops.common import INDICES, ints, invalid, known_int, require
from stepgate.graph.registry import Spec, defop

# In a key, this stands for the next of the op's scalar inputs.
_FED = "?"
Key = tuple[Any, ...]


def _filled(key: Key, values: Iterable[Any]) -> Key:
    supply = iter(values)

    def fill(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(fill(part.start), fill(part.stop), fill(part.step))
        return next(supply) if part is _FED else part

    return tuple(map(fill, key))


def _sliced_sizes(sizes: Sizes, key: Key) -> Iterator[int | None]:
    spare = len(sizes) - sum(part is not None and part is not ... for part in key)
    if spare < 0:
        raise ValueError(f"Index out of range using input dim {len(sizes)}")
    axis = 0
    for part in key:
        if part is None:
            yield 1
        elif part is ...:
            yield from sizes[axis : axis + spare]
            axis += spare
        else:
            size = sizes[axis]
            if isinstance(part, slice):
                unknown = size is None or _FED in (part.start, part.stop, part.step)
                yield None if unknown else len(range(size or 0)[part])
            elif size is not None and part is not _FED and not -size <= part < size:
                raise ValueError(f"slice index {part} of dimension {axis} out of bounds.")
            axis += 1


def _static_key(key: Key, scalars: Iterable[Tensor]) -> Key:
    return _filled(key, (_FED if (n := known_int(scalar)) is None else n for scalar in scalars))


def _infer_strided(x: Tensor, *scalars: Tensor, key: Key) -> Spec:
    if x.shape.sizes is None:
        return x.dtype, None
    return x.dtype, list(_sliced_sizes(x.shape.sizes, _static_key(key, scalars)))


def _bind_strided(op: Operation) -> Kernel:
    template = op.attrs["key"]

    def take(x: Any, *scalars: Any) -> Any:
        key = _filled(template, map(int, scalars)) if scalars else template
        try:
            return x[key]
        except IndexError:
            list(_sliced_sizes(x.shape, key))  # Raises with TensorFlow's wording.
            raise

    return take


def _known_part(op: Operation) -> list[int | None] | None:
    values, key = partial_value(op.inputs[0]), _static_key(op.attrs["key"], op.inputs[1:])
    if values is None or op.outputs[0].shape.rank not in (0, 1):
        return None
    try:
        return list(np.array(values, object).reshape(op.inputs[0].shape.as_list())[key].flat)
    except (IndexError, TypeError):  # The key itself is not known yet.
        return None


def _put_back(grad: Any, sizes: Any, *scalars: Any, key: Key) -> Any:
    result = np.zeros(sizes.tolist(), grad.dtype)
    result[_filled(key, map(int, scalars)) if scalars else key] = grad
    return result


_STRIDED_SLICE = defop(
    "StridedSlice",
    bind=_bind_strided,
    infer=_infer_strided,
    grad=lambda op, grad: [
        _STRIDED_SLICE_GRAD(grad, shaping.shape(op.inputs[0]), *op.inputs[1:], **op.attrs),
        *[None] * len(op.inputs[1:]),
    ],
    partial=_known_part,
)
_STRIDED_SLICE_GRAD: Any = defop(
    "StridedSliceGrad",
    kernel=_put_back,
    infer=lambda grad, sizes, *scalars, key: (grad.dtype, shaping.described_by(sizes)),
    grad=lambda op, grad: [
        _STRIDED_SLICE(grad, *op.inputs[2:], **op.attrs),
        *[None] * len(op.inputs[1:]),
    ],
)


def getitem(tensor: Any, key: Any, name: str | None = None) -> Tensor:
    """Index as numpy does, with integers, slices, `...`, None or scalar tensors."""
    scalars: list[Any] = []

    def mark(part: Any) -> Any:
        if part is None or part is ...:
            return part
        if isinstance(part, slice):
            return slice(mark(part.start), mark(part.stop), mark(part.step))
        if isinstance(part, Operand) and part.dtype.is_integer and not part.shape.sizes:
            scalars.append(part)
            return _FED
        try:
            return operator.index(part)
        except TypeError:
            raise TypeError(
                "Only integers, slices (`:`), ellipsis (`...`), tf.newaxis (`None`) and scalar "
                f"tf.int32/tf.int64 tensors are valid indices, got {part!r}. Use tf.gather."
            ) from None

    parts = tuple(map(mark, key if isinstance(key, tuple | list) else [key]))
    if parts.count(...) > 1:
        raise ValueError("Multiple ellipses in slice spec not allowed")
    # With an ellipsis in the key, numpy always returns an array and never a bare element.
    parts = parts if ... in parts else (*parts, ...)
    part = _STRIDED_SLICE(tensor, *scalars, name=name or "strided_slice", key=parts)
    if isinstance(tensor, BaseVariable):
        vars(part)["assign"] = functools.partial(_assign_part, tensor, part)
    return part


def _assign_part(
    variable: BaseVariable, part: Tensor, value: Any, name: str | None = None
) -> Tensor:
    """`variable[key].assign(value)`: returns the whole variable's new value."""
    with name_scope(name, "strided_slice_assign", [variable]) as scope:
        old, new = variable.read_value(), convert_to_tensor(value, variable.dtype, "value")
        part.shape.assert_is_compatible_with(new.shape)
        marks, values = (
            _STRIDED_SLICE_GRAD(x, shaping.shape(old), *part.op.inputs[1:], **part.op.attrs)
            for x in (True, new)
        )
        result: Tensor = variable.assign(logic.where_v2(marks, values, old), name=scope)
    return result


def strided_slice(
    input_: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    var: Any = None,
    name: str | None = None,
) -> Tensor:
    """Slice by vectors of bounds; bit `i` of each mask changes the meaning of entry `i`."""
    unsupported("tf.strided_slice", var=var)
    with name_scope(name, "StridedSlice", [input_, begin, end, strides]) as scope:
        starts, stops = joining.unstack(ints(begin)), joining.unstack(ints(end))
        steps = [None] * len(starts) if strides is None else joining.unstack(ints(strides))
        key: list[Any] = []
        for index, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
            bit = 1 << index
            if (ellipsis_mask | new_axis_mask) & bit:
                key.append(... if ellipsis_mask & bit else None)
            elif shrink_axis_mask & bit:
                key.append(start)
            else:
                key.append(
                    slice(
                        None if begin_mask & bit else start, None if end_mask & bit else stop, step
                    )
                )
        return getitem(input_, tuple(key), scope)


def _box_size(total: int | None, start: int | None, size: int | None) -> int | None:
    if size != -1:
        return size
    return None if total is None or start is None else total - start


def _box(x: Any, begin: Any, size: Any) -> Any:
    if not begin.shape == size.shape == (x.ndim,):
        raise invalid(f"Expected begin and size arguments to be 1-D tensors of size {x.ndim}")
    key = []
    for axis, (start, count) in enumerate(zip(begin.tolist(), size.tolist(), strict=True)):
        total = x.shape[axis]
        if not 0 <= start <= total:
            raise invalid(f"Expected begin[{axis}] in [0, {total}], but got {start}")
        if not -1 <= count <= total - start:
            raise invalid(f"Expected size[{axis}] in [0, {total - start}], but got {count}")
        key.append(slice(start, None if count == -1 else start + count))
    return x[(*key, ...)]


def _infer_box(x: Tensor, begin: Tensor, size: Tensor) -> Spec:
    require(begin, INDICES, "begin")
    rank = begin.shape.merge_with(size.shape).merge_with([x.shape.rank])[0].value
    if rank is None:
        return x.dtype, None
    starts, sizes = (partial_value(vector) or [None] * rank for vector in (begin, size))
    return x.dtype, list(map(_box_size, x.shape.with_rank(rank).as_list(), starts, sizes))


def _box_gradient(op: Operation, grad: Tensor) -> list[Tensor | None]:
    x, begin, _ = op.inputs
    whole, part = (shaping.shape(tensor, out_type=begin.dtype) for tensor in (x, op.outputs[0]))
    padded = joining.pad(grad, joining.stack([begin, whole - part - begin], 1))
    padded.set_shape(x.shape)
    return [padded, None, None]


_SLICE = defop(
    "Slice",
    kernel=_box,
    infer=_infer_box,
    grad=_box_gradient,
    args=("input", "begin", "size"),
    same_dtype=(1, 2),
)


def slice_(input_: Any, begin: Any, size: Any, name: str | None = None) -> Tensor:
    """Take `size` elements from `begin` along each axis; a size of -1 takes the rest."""
    return _SLICE(input_, ints(begin), ints(size), name=name)
