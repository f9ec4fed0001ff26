"""A tensor as text, made where the tensor lives so that only what is shown travels."""

import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from stepgate_common.errors import ExpressionError
from stepgate_common.frame import Array
from stepgate_common.tensors.arrays import blocks, dtype_name, is_numeric, widened
from stepgate_common.tensors.codec import encode
from stepgate_common.tensors.regions import EDGE
from stepgate_common.tensors.stats import reals, summarise
from stepgate_protos.v1.inspect_pb2 import Preview, PreviewQuery
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_LINES = 20
MAX_WHOLE_ELEMENTS = 100_000
MAX_WHOLE_CHARACTERS = 1 << 20
"""The limit on a whole string tensor's text."""
MAX_STRING_CHARACTERS = 60
"""How much of each string is shown, unless the whole is asked for."""
MAX_RANGES = 32

_DEFAULT_WIDTH, _MIN_WIDTH, _MAX_WIDTH = 80, 20, 1000
_MAX_UNCUT_ELEMENTS = 1000
_MAX_CORNER_ELEMENTS = 256
_GAP = "..."

# Along each axis, the places shown. None stands for those left out.
_Places = list[list[int | None]]


def preview_corners(stats: TensorStats, corners: Array, query: PreviewQuery) -> Preview:
    """Show a large tensor from its summary, and the region that `regions.corners` names."""
    outline = np.broadcast_to(np.zeros((), corners.dtype), tuple(stats.shape))
    if query.whole:
        _check_whole(outline)
    return Preview(stats=stats, text=_page(outline, corners, query).text)


def preview(name: str, array: Array, query: PreviewQuery) -> Preview:
    """Show an array. Raises ExpressionError for bad ranges, or a `whole` that is too large."""
    array = np.asarray(array)
    ranges = _ranges(query.ranges)
    if query.whole:
        _check_whole(array)
    result = Preview(stats=summarise(name, array), text="[]")
    complete = True
    if array.size:
        page = _page(array, array, query)
        result.text, complete = page.text, page.complete
        if ranges and is_numeric(array):
            result.in_range = sum(int(_within(block, ranges).sum()) for block in blocks(array))
            for span, inside in zip(page.spans, _within(page.shown, ranges), strict=True):
                result.highlights.extend(span if inside else ())
    if complete and _can_be_sent(array):
        result.value.extend(encode(array))
    return result


def _page(outline: Array, values: Array, query: PreviewQuery) -> "_Page":
    width = min(max(query.width or _DEFAULT_WIDTH, _MIN_WIDTH), _MAX_WIDTH)
    for edges in _attempts(outline, query.whole):
        page = _Page(outline.shape, values, edges, width, query.whole)
        if page.text.count("\n") < MAX_LINES:
            break
    return page


def _ranges(bounds: Sequence[float]) -> list[tuple[float, float]]:
    ranges = list(zip(bounds[::2], bounds[1::2], strict=False))
    if len(bounds) % 2 or len(ranges) > MAX_RANGES or not all(low <= high for low, high in ranges):
        raise ExpressionError(
            f"Write a range as [LOW, HIGH], with the lower number first; at most {MAX_RANGES}."
        )
    return ranges


def _within(block: Array, ranges: list[tuple[float, float]]) -> Array:
    inside = np.zeros(block.shape, bool)
    with np.errstate(all="ignore"):
        # Floats are compared in their own precision, so that a float32 0.1 lies in [0, 0.1].
        values = widened(block)
        values = values if values.dtype.kind == "f" else reals(values)
        for bounds in ranges:
            low, high = (_as_dtype(bound, values) for bound in bounds)
            inside |= (low <= values) & (values <= high)
    return inside


def _as_dtype(bound: float, values: Array) -> Array:
    rounded = np.array(bound, values.dtype)
    return rounded if np.isfinite(rounded) else np.array(bound)


def _check_whole(array: Array) -> None:
    if array.size > MAX_WHOLE_ELEMENTS:
        excess = f"{array.size:,} elements, and at most {MAX_WHOLE_ELEMENTS:,}"
    elif not is_numeric(array) and sum(map(_length, array.ravel())) > MAX_WHOLE_CHARACTERS:
        excess = f"too much text: at most {MAX_WHOLE_CHARACTERS:,} characters"
    else:
        return
    raise ExpressionError(
        f"This tensor has {excess} can be printed. Take a slice, or save it with `pt NAME -w FILE`."
    )


def _length(item: object) -> int:
    return len(item) if isinstance(item, bytes | str) else 0


def _can_be_sent(array: Array) -> bool:
    kind = {"bytes": bytes, "str": str}.get(dtype_name(array))
    return is_numeric(array) if kind is None else all(isinstance(i, kind) for i in array.ravel())


def _attempts(array: Array, whole: bool) -> Iterator[list[int]]:
    """Yield how many places to show at each end of each axis, fewer each time; 0 is the first."""
    if whole or array.size <= _MAX_UNCUT_ELEMENTS:
        yield list(array.shape)
    if whole:
        return
    edges = [EDGE] * array.ndim
    outer = range(array.ndim - 2)
    inner = range(max(0, array.ndim - 2), array.ndim)
    # Outer axes give way first: one legible matrix says more than many scraps.
    cuts = [(axis, 1) for axis in outer] + [(axis, 0) for axis in outer[:-1]]
    cuts += [(axis, edge) for edge in (2, 1, 0) for axis in inner] + [(a, 0) for a in outer[-1:]]
    for axis, edge in [(None, 0), *cuts]:
        if axis is not None:
            edges[axis] = edge
        counts = (min(n, max(1, 2 * e)) for n, e in zip(array.shape, edges, strict=True))
        if math.prod(counts) <= _MAX_CORNER_ELEMENTS:
            yield list(edges)


class _Page:
    """Some of an array's elements laid out as numpy does it, with the place of each in the text.

    numpy's own summary keeps 6 places on every axis, so its length has no bound.
    """

    def __init__(
        self, shape: Sequence[int], array: Array, edges: list[int], width: int, whole: bool
    ) -> None:
        """`array` is the tensor, or just its corners: places past the gap count from the end."""
        self._places: _Places = [_places(n, e) for n, e in zip(shape, edges, strict=True)]
        self.shown = _picked(array, self._places)
        self.complete = self.shown.size == math.prod(shape)
        if is_numeric(array):
            cells = _number_cells(self.shown)
        else:
            limit = sys.maxsize if whole else MAX_STRING_CHARACTERS
            cells = [_string_cell(item, limit) for item in self.shown.tolist()]
            self.complete &= all(_length(item) <= limit for item in self.shown)
        self._cells = iter(cells)
        self._width = width
        self._parts: list[str] = []
        self._offset = self._line_start = 0
        self.spans: list[tuple[int, int]] = []
        self._lay_out(0)
        self.text = "".join(self._parts)

    def _write(self, text: str) -> None:
        self._parts.append(text)
        self._offset += len(text)

    def _new_line(self, count: int, indent: int) -> None:
        self._write("\n" * count)
        self._line_start = self._offset
        self._write(" " * indent)

    def _write_cell(self, cell: str) -> None:
        start = self._offset + len(cell) - len(cell.lstrip())
        self.spans.append((start, start + len(cell.strip())))
        self._write(cell)

    def _lay_out(self, axis: int) -> None:
        axes = len(self._places)
        if not axes:
            self._write_cell(next(self._cells))
            return
        self._write("[")
        for position, place in enumerate(self._places[axis]):
            innermost = axis == axes - 1
            cell = _GAP if place is None else next(self._cells) if innermost else ""
            if position:
                self._write(",")
                end = self._offset - self._line_start + 1 + len(cell) + axes
                if innermost and end <= self._width:
                    self._write(" ")
                else:
                    self._new_line(2 if axes - axis > 2 and axes < 6 else 1, axis + 1)
            if place is None:
                self._write(cell)
            elif innermost:
                self._write_cell(cell)
            else:
                self._lay_out(axis + 1)
        self._write("]")


def _places(length: int, edge: int) -> list[int | None]:
    if length <= max(1, 2 * edge):
        return list(range(length))
    return [*range(max(1, edge)), None, *range(-edge, 0)]


def _picked(array: Array, places: _Places) -> Array:
    """Return the elements at these places as a vector, touching no others."""
    kept = [[place for place in axis if place is not None] for axis in places]
    if all(len(axis) == length for axis, length in zip(kept, array.shape, strict=True)):
        return array.ravel()
    # numpy limits the number of index arrays, so axes with one place are indexed plainly.
    first = tuple(axis[0] if len(axis) == 1 else slice(None) for axis in kept)
    return np.asarray(array[(*first, ...)][np.ix_(*(a for a in kept if len(a) > 1))]).ravel()


def _number_cells(values: Array) -> list[str]:
    """Format numbers to one width, whatever print options the training script has set."""
    values = widened(values)
    with np.errstate(all="ignore"), np.printoptions(nanstr="nan", infstr="inf", formatter=None):
        text = np.array2string(
            values,
            max_line_width=_MAX_WIDTH,  # numpy builds one long line in quadratic time.
            precision=8,
            suppress_small=False,
            separator=",",
            threshold=sys.maxsize,
            sign="-",
            floatmode="maxprec",
            legacy=False,
        )
    return text[1:-1].replace("\n ", "").split(",")


def _string_cell(item: object, limit: int) -> str:
    if not isinstance(item, bytes | str):
        return f"<{type(item).__name__}>"  # Its own repr could run any code.
    plain = bytes(item[:limit]) if isinstance(item, bytes) else str(item[:limit])
    return repr(plain) + (_GAP if len(item) > limit else "")
