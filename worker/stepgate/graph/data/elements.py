"""What flows through a dataset, and what is known of it before anything runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepgate.graph.base import dtypes, nest
from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.graph import Tensor


class Position(NamedTuple):
    """Where an element stands in the data."""

    epoch: int = 0
    size: int | None = None  # Examples in one pass.
    examples: int = 1  # Examples in this element.
    repeats: bool = False  # Whether more passes follow, so that a cut leaves `size` as it is.


Element = tuple[Sequence[Any], Position]
Stream = Iterator[Element]


class Component:
    """The type and shape of one tensor in each element. Not a tuple, so `nest` sees a leaf."""

    def __init__(self, dtype: Any, shape: Any) -> None:
        self.dtype, self.shape = dtypes.as_dtype(dtype), TensorShape(shape)


def components_of(tensors: Any) -> Any:
    return nest.map_structure(lambda tensor: Component(tensor.dtype, tensor.shape), tensors)


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    """Map over tuples and dicts. To tf.data, a list is one value and not a structure."""
    if isinstance(structure, tuple):
        parts = [map_leaves(function, part) for part in structure]
        kind: Any = type(structure)
        return kind(*parts) if hasattr(structure, "_fields") else tuple(parts)
    if isinstance(structure, dict):
        return {key: map_leaves(function, part) for key, part in structure.items()}
    return function(structure)


def to_tensors(structure: Any) -> Any:
    def convert(value: Any) -> Tensor:
        if hasattr(value, "dense_shape"):
            raise NotImplementedError(
                "Stepgate's graph engine lacks sparse tensors in tf.data; pad them to dense ones."
            )
        return convert_to_tensor(value)

    return map_leaves(convert, structure)


def leaves_like(structure: Any, values: Any) -> list[Any]:
    """Flatten `values` only as deep as `structure` goes; None stands for None throughout."""
    if values is None:
        return [None] * len(nest.flatten(structure))
    if isinstance(structure, dict):
        return [x for key in sorted(structure) for x in leaves_like(structure[key], values[key])]
    if isinstance(structure, tuple | list):
        return [x for pair in zip(structure, values, strict=True) for x in leaves_like(*pair)]
    return [values]


def describe(types: Any, shapes: Any) -> Any:
    """Return the structure of components with these types and shapes."""
    pairs = zip(nest.flatten(types), leaves_like(types, shapes), strict=True)
    return nest.pack_as(types, [Component(*pair) for pair in pairs])


def stack(values: Sequence[Any], dtype: dtypes.DType) -> Any:
    try:
        batch = np.array(values, dtype.np)
        if dtype is not dtypes.string or len({np.shape(value) for value in values}) <= 1:
            return _unwrapped(batch)
    except ValueError:
        pass
    shapes = sorted({np.shape(value) for value in values})
    raise InvalidArgumentError.of(f"Cannot batch tensors with different shapes: {shapes[:2]}")


def _unwrapped(batch: Any) -> Any:
    """numpy keeps a scalar array whole inside an object array; strings must be bare bytes."""
    if batch.dtype == object and batch.ndim == 1:
        batch[:] = [item[()] if isinstance(item, np.ndarray) else item for item in batch]
    return batch


def stack_padded(values: Sequence[Any], component: Component, fill: Any = None) -> Any:
    """Stack values, padding each axis to the component's size or else to the longest."""
    longest = np.max([np.shape(value) for value in values], axis=0).astype(int).tolist()
    wanted = component.shape.sizes or [None] * len(longest)
    sizes = [most if size is None else size for size, most in zip(wanted, longest, strict=True)]
    if any(size < most for size, most in zip(sizes, longest, strict=True)):
        raise InvalidArgumentError.of(f"Cannot pad an element of shape {longest} to {sizes}.")
    if fill is None:
        fill = b"" if component.dtype is dtypes.string else 0
    batch = np.full([len(values), *sizes], fill, component.dtype.np)
    for row, value in enumerate(values):
        corner: Any = (row, *map(slice, np.shape(value)))
        batch[corner] = value
    return _unwrapped(batch)


def rows(array: NDArray[Any]) -> Iterator[Any]:
    """Yield the rows of an array as engine values: a string stays inside an array."""
    if array.dtype == object:
        return (array[index, ...] for index in range(len(array)))
    return iter(array)
