"""Reading the strides, paddings and data formats that convolutions and pools are given."""

from collections.abc import Callable
from typing import Any

from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.ops import joining, transposition
from stepgate.graph.ops.common import channels_first, static_ints
from stepgate.graph.ops.windows import Padding, Window


def _spatial_part(items: tuple[Any, ...], neutral: Any, layout: Any, what: str) -> tuple[Any, ...]:
    first = channels_first(layout)
    if (items[0], items[1 if first else -1]) != (neutral, neutral):
        raise NotImplementedError(
            f"Stepgate's graph engine lacks `{what}` along the batch and channel axes: {items}."
        )
    return items[2:] if first else items[1:-1]


def spatial(value: Any, rank: int, data_format: str | None, what: str) -> tuple[int, ...]:
    """Return one number for each spatial axis, from one in all, one each, or one for every axis."""
    items = static_ints(1 if value is None else value, what)
    if len(items) not in (1, rank, rank + 2) or min(items) < 1:
        raise ValueError(
            f"`{what}` must be 1, {rank} or {rank + 2} positive integers, not {value}."
        )
    if len(items) == rank + 2:
        return _spatial_part(items, 1, data_format, what)
    return items * (rank // len(items))


def _padding(padding: Any, rank: int, data_format: str | None) -> Padding:
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        return padding.upper()
    if not isinstance(padding, list | tuple) or len(padding) != rank + 2:
        raise ValueError(f"`padding` must be SAME, VALID or a pair for each axis, not {padding!r}.")
    return _spatial_part(tuple(map(tuple, padding)), (0, 0), data_format, "padding")


def window(
    rank: int, strides: Any, padding: Any, data_format: str | None, dilations: Any = None
) -> Window:
    return Window(
        spatial(strides, rank, data_format, "strides"),
        spatial(dilations, rank, data_format, "dilations"),
        _padding(padding, rank, data_format),
    )


def channels_last(
    build: Callable[[Tensor], Tensor], images: Tensor, window: Window, data_format: str | None
) -> Tensor:
    """Apply an op that knows only channels-last images to either layout."""
    if not channels_first(data_format):
        return build(images)
    last = len(window.strides) + 1
    result = build(transposition.transpose(images, [0, *range(2, last + 1), 1]))
    return transposition.transpose(result, [0, last, *range(1, last)])


def sizes_last(sizes: Any, data_format: str | None) -> Tensor:
    """Return a shape vector with its channels last."""
    vector = convert_to_tensor(sizes, name="output_shape")
    if not channels_first(data_format):
        return vector
    return joining.concat([vector[:1], vector[2:], vector[1:2]], 0)
