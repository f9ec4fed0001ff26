"""Static shapes: what is known of a tensor's sizes while the graph is built."""

import math
import operator
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, overload

Sizes = tuple[int | None, ...]


def _size(value: Any) -> int | None:
    if isinstance(value, Dimension):
        return value.value
    if value is None:
        return None
    size = operator.index(value)
    if size < 0:
        raise ValueError(f"Dimension {size} must be >= 0")
    return size


def _arithmetic(apply: Callable[[int, int], int]) -> Callable[["Dimension", Any], "Dimension"]:
    def method(self: "Dimension", other: Any) -> Any:
        try:
            size = other.value if isinstance(other, Dimension) else operator.index(other)
        except TypeError:
            return NotImplemented
        return Dimension(None if self.value is None or size is None else apply(self.value, size))

    return method


def _comparison(apply: Callable[[int, int], bool]) -> Callable[["Dimension", Any], Any]:
    def method(self: "Dimension", other: Any) -> Any:
        try:
            size = _size(other)
        except (TypeError, ValueError):
            return NotImplemented
        return None if self.value is None or size is None else apply(self.value, size)

    return method


class Dimension:
    """One size of a shape; `value` is None when it is unknown."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value: int | None = _size(value)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(lambda a, b: b - a)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(lambda a, b: b // a)
    __mod__ = _arithmetic(operator.mod)
    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)

    def is_compatible_with(self, other: Any) -> bool:
        size = _size(other)
        return self.value is None or size is None or self.value == size

    def merge_with(self, other: Any) -> "Dimension":
        return Dimension(merge_size(self.value, _size(other)))

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        if self.value is None:
            raise TypeError("This dimension is unknown until the graph runs; use tf.shape.")
        return self.value

    def __repr__(self) -> str:
        return f"Dimension({self.value})"

    def __str__(self) -> str:
        return "?" if self.value is None else str(self.value)


class TensorShape:
    """A shape known fully, in part, or not at all (`sizes` is then None)."""

    __slots__ = ("sizes",)

    def __init__(self, dims: Any) -> None:
        self.sizes: Sizes | None
        if dims is None:
            self.sizes = None
        elif isinstance(dims, TensorShape):
            self.sizes = dims.sizes
        else:
            try:
                items = iter(dims)
            except TypeError:
                items = iter([dims])
            self.sizes = tuple(map(_size, items))

    @property
    def rank(self) -> int | None:
        return None if self.sizes is None else len(self.sizes)

    @property
    def ndims(self) -> int | None:
        return self.rank

    @property
    def dims(self) -> list[Dimension] | None:
        return None if self.sizes is None else list(self)

    def as_list(self) -> list[Any]:
        if self.sizes is None:
            raise ValueError("as_list() is not defined on an unknown TensorShape.")
        return list(self.sizes)

    def is_fully_defined(self) -> bool:
        return self.sizes is not None and None not in self.sizes

    def num_elements(self) -> int | None:
        return int(math.prod(self.as_list())) if self.is_fully_defined() else None

    def is_compatible_with(self, other: Any) -> bool:
        theirs = as_shape(other).sizes
        return theirs is None or self.admits(theirs)

    def admits(self, sizes: Sizes) -> bool:
        """Tell whether a value with these sizes can have this shape."""
        if self.sizes is None:
            return True
        if len(sizes) != len(self.sizes):
            return False
        for mine, theirs in zip(self.sizes, sizes, strict=True):
            if mine != theirs and mine is not None and theirs is not None:
                return False
        return True

    def assert_is_compatible_with(self, other: Any) -> None:
        if not self.is_compatible_with(other):
            raise ValueError(f"Shapes {self} and {as_shape(other)} are incompatible")

    def assert_is_fully_defined(self) -> None:
        if not self.is_fully_defined():
            raise ValueError(f"Shape {self} is not fully defined")

    def assert_has_rank(self, rank: int) -> None:
        self.with_rank(rank)

    def merge_with(self, other: Any) -> "TensorShape":
        """Combine what both shapes know."""
        theirs = as_shape(other)
        if not self.is_compatible_with(theirs):
            raise ValueError(f"Shapes {self} and {theirs} are not compatible")
        if self.sizes is None or theirs.sizes is None:
            return theirs if self.sizes is None else self
        return TensorShape(map(merge_size, self.sizes, theirs.sizes))

    def most_specific_compatible_shape(self, other: Any) -> "TensorShape":
        """Keep only what both shapes agree on."""
        theirs = as_shape(other).sizes
        if self.sizes is None or theirs is None or len(theirs) != len(self.sizes):
            return TensorShape(None)
        return TensorShape(a if a == b else None for a, b in zip(self.sizes, theirs, strict=True))

    def concatenate(self, other: Any) -> "TensorShape":
        theirs = as_shape(other).sizes
        return TensorShape(None if self.sizes is None or theirs is None else self.sizes + theirs)

    def with_rank(self, rank: int) -> "TensorShape":
        if self.rank not in (None, rank):
            raise ValueError(f"Shape {self} must have rank {rank}")
        return self.merge_with([None] * rank)

    def with_rank_at_least(self, rank: int) -> "TensorShape":
        if self.rank is not None and self.rank < rank:
            raise ValueError(f"Shape {self} must have rank at least {rank}")
        return self

    def with_rank_at_most(self, rank: int) -> "TensorShape":
        if self.rank is not None and self.rank > rank:
            raise ValueError(f"Shape {self} must have rank at most {rank}")
        return self

    @overload
    def __getitem__(self, key: int) -> Dimension: ...
    @overload
    def __getitem__(self, key: slice) -> "TensorShape": ...
    def __getitem__(self, key: int | slice) -> "Dimension | TensorShape":
        if isinstance(key, slice):
            return TensorShape(None if self.sizes is None else self.sizes[key])
        return Dimension(None if self.sizes is None else self.sizes[key])

    def __iter__(self) -> Iterator[Dimension]:
        if self.sizes is None:
            raise ValueError("Cannot iterate over a shape with unknown rank.")
        return map(Dimension, self.sizes)

    def __len__(self) -> int:
        if self.sizes is None:
            raise ValueError("Cannot take the length of shape with unknown rank.")
        return len(self.sizes)

    def __bool__(self) -> bool:
        return self.sizes is not None

    def __add__(self, other: Any) -> "TensorShape":
        return self.concatenate(other)

    def __radd__(self, other: Any) -> "TensorShape":
        return as_shape(other).concatenate(self)

    def __eq__(self, other: object) -> bool:
        try:
            return self.sizes == as_shape(other).sizes
        except (TypeError, ValueError):
            return False

    def __hash__(self) -> int:
        return hash(self.sizes)

    def __repr__(self) -> str:
        return f"TensorShape({self.dims})"

    def __str__(self) -> str:
        if self.sizes is None:
            return "<unknown>"
        return f"({', '.join(map(str, self))}{',' if len(self.sizes) == 1 else ''})"


def as_shape(shape: Any) -> TensorShape:
    return shape if isinstance(shape, TensorShape) else TensorShape(shape)


def merge_size(a: int | None, b: int | None) -> int | None:
    """Return the size that both describe."""
    if a is not None and b is not None and a != b:
        raise ValueError(f"Dimensions must be equal, but are {a} and {b}")
    return b if a is None else a


def broadcast_shapes(a: Any, b: Any) -> TensorShape:
    """Return the shape that broadcasting two shapes gives."""
    left, right = as_shape(a).sizes, as_shape(b).sizes
    if left is None or right is None:
        return TensorShape(None)
    pairs = zip_longest(reversed(left), reversed(right), fillvalue=1)
    return TensorShape([y if x == 1 else x if y == 1 else merge_size(x, y) for x, y in pairs][::-1])
