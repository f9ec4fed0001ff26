"""The largest or the mean value in each window of an image."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph.framework.constants import convert_to_tensor, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.ops import layouts, reductions, shaping
from stepgate.graph.ops.common import FLOATS, REALS, either, given, require
from stepgate.graph.ops.windows import Window
from stepgate.graph.registry import OpDef, Spec, defop, like_input

Size = tuple[int, ...]


def _views(images: Any, window: Window, ksize: Size, fill: Any = 0) -> list[Any]:
    """Return, for each place in the window, the values that it sees as the window slides."""
    padded = window.padded(images, ksize, fill)
    return [padded[visited] for _, visited in window.taps(images.shape, ksize)]


def _fold(ufunc: np.ufunc, views: list[Any]) -> Any:
    result = views[0].copy()
    for view in views[1:]:
        ufunc(result, view, out=result)
    return result


def _spread(shape: Any, window: Window, ksize: Size, shares: list[Any]) -> Any:
    """The reverse of `_views`: add each share to the pixels that its place saw."""
    whole, inner = window.canvas(shape, ksize, shares[0].dtype)
    for (_, visited), share in zip(window.taps(shape, ksize), shares, strict=True):
        whole[visited] += share
    return inner


def _candidates(images: Any, window: Window, ksize: Size) -> list[Any]:
    return _views(images, window, ksize, reductions.extreme(images.dtype, highest=False))


def _winners(images: Any, peaks: Any, window: Window, ksize: Size) -> list[Any]:
    """Mark, for each place in the window, where it is the first to hold the largest value."""
    undecided, marks = np.ones(peaks.shape, bool), []
    for view in _candidates(images, window, ksize):
        marks.append((view == peaks) & undecided)
        undecided ^= marks[-1]
    return marks


def _max_backward(images: Any, peaks: Any, grad: Any, *, window: Window, ksize: Size) -> Any:
    zero = np.zeros((), grad.dtype)
    shares = [np.where(won, grad, zero) for won in _winners(images, peaks, window, ksize)]
    return _spread(images.shape, window, ksize, shares)


def _at_winners(images: Any, peaks: Any, values: Any, *, window: Window, ksize: Size) -> Any:
    return np.select(_winners(images, peaks, window, ksize), _views(values, window, ksize))


def _counts(shape: Any, dtype: Any, window: Window, ksize: Size) -> Any:
    """Count the pixels in each window; padding does not count."""
    return _fold(np.add, _views(np.ones([1, *shape[1:-1], 1], dtype), window, ksize))


def _average(images: Any, *, window: Window, ksize: Size) -> Any:
    total = _fold(np.add, _views(images, window, ksize))
    return total / _counts(images.shape, images.dtype, window, ksize)


def _average_backward(sizes: Any, grad: Any, *, window: Window, ksize: Size) -> Any:
    share = grad / _counts(sizes.tolist(), grad.dtype, window, ksize)
    return _spread(sizes.tolist(), window, ksize, [share] * int(np.prod(ksize)))


def _inferring(allowed: Any) -> Callable[..., Spec]:
    def infer(images: Tensor, *, window: Window, ksize: Size) -> Spec:
        sizes = ranked(images, len(ksize) + 2)
        dtype = require(images, allowed, "input")
        return dtype, [sizes[0], *window.positions(sizes, ksize), sizes[-1]]

    return infer


_MAX_POOL = defop(
    "MaxPool",
    kernel=lambda images, **attrs: _fold(np.maximum, _candidates(images, **attrs)),
    infer=_inferring(REALS),
    grad=lambda op, grad: [_MAX_POOL_GRAD(op.inputs[0], op.outputs[0], grad, **op.attrs)],
)
_MAX_POOL_GRAD: OpDef = defop(
    "MaxPoolGrad",
    kernel=_max_backward,
    infer=like_input,
    grad=lambda op, grad: [None, None, _MAX_POOL_GRAD_GRAD(*op.inputs[:2], grad, **op.attrs)],
)
_MAX_POOL_GRAD_GRAD: OpDef = defop(
    "MaxPoolGradGrad",
    kernel=_at_winners,
    infer=lambda images, peaks, values, **attrs: like_input(peaks),
)
_AVG_POOL: OpDef = defop(
    "AvgPool",
    kernel=_average,
    infer=_inferring(FLOATS),
    grad=lambda op, grad: [_AVG_POOL_GRAD(shaping.shape(op.inputs[0]), grad, **op.attrs)],
)
_AVG_POOL_GRAD: OpDef = defop(
    "AvgPoolGrad",
    kernel=_average_backward,
    infer=lambda sizes, grad, **attrs: (grad.dtype, shaping.described_by(sizes)),
    grad=lambda op, grad: [None, _AVG_POOL(grad, **op.attrs)],
)


def _apply(
    op_def: OpDef, images: Any, ksize: Any, window: Window, layout: Any, name: str
) -> Tensor:
    given(op_def.type, input=images, ksize=ksize)
    size = layouts.spatial(ksize, len(window.strides), layout, "ksize")
    with name_scope(name, values=[images]) as scope:
        return layouts.channels_last(
            lambda x: op_def(x, name=scope, window=window, ksize=size),
            convert_to_tensor(images, name="input"),
            window,
            layout,
        )


def _pooler(op_def: OpDef, rank: int, default_name: str) -> Callable[..., Tensor]:
    def build(
        value: Any = None,
        ksize: Any = None,
        strides: Any = None,
        padding: Any = None,
        data_format: str | None = None,
        name: str | None = None,
        input: Any = None,
    ) -> Tensor:
        window = layouts.window(rank, strides, padding, data_format)
        images = either("input", input, "value", value)
        return _apply(op_def, images, ksize, window, data_format, name or default_name)

    return build


max_pool = _pooler(_MAX_POOL, 2, "MaxPool")
max_pool1d = _pooler(_MAX_POOL, 1, "MaxPool1d")
max_pool2d = _pooler(_MAX_POOL, 2, "MaxPool2d")
max_pool3d = _pooler(_MAX_POOL, 3, "MaxPool3D")
avg_pool = _pooler(_AVG_POOL, 2, "AvgPool")
avg_pool1d = _pooler(_AVG_POOL, 1, "AvgPool1D")
avg_pool3d = _pooler(_AVG_POOL, 3, "AvgPool3D")


def pool(
    input: Any,
    window_shape: Any,
    pooling_type: str,
    padding: str,
    dilation_rate: Any = None,
    strides: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    dilations: Any = None,
) -> Tensor:
    """Pool along as many axes as `window_shape` has; `pooling_type` is MAX or AVG."""
    op_def = {"MAX": _MAX_POOL, "AVG": _AVG_POOL}.get(pooling_type.upper())
    if op_def is None:
        raise ValueError(f"`pooling_type` must be MAX or AVG, but is {pooling_type!r}.")
    dilations = either("dilations", dilations, "dilation_rate", dilation_rate)
    window = layouts.window(len(window_shape), strides, padding, data_format, dilations)
    name = name or f"{pooling_type.lower()}_pool"
    return _apply(op_def, input, window_shape, window, data_format, name)
