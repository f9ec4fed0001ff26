"""Convolutions, as matrix products over the patches of an image."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepgate.graph.framework.constants import convert_alike, ranked
from stepgate.graph.framework.default_graph import name_scope
from stepgate.graph.framework.graph import Kernel, Operation, Tensor
from stepgate.graph.ops import layouts, shaping
from stepgate.graph.ops.common import (
    FLOATS,
    combine,
    either,
    given,
    invalid,
    known_sizes,
    require,
    show,
    widened,
)
from stepgate.graph.ops.windows import Window
from stepgate.graph.registry import OpDef, Spec, defop


def _check_depth(depth: int | None, filter_depth: int | None) -> None:
    if None not in (depth, filter_depth) and depth != filter_depth:
        raise ValueError(
            f"Depth of input ({depth}) is not the input depth of the filter ({filter_depth})"
        )


def _convolve(window: Window, depthwise: bool, images: Any, filters: Any) -> Any:
    _check_depth(images.shape[-1], filters.shape[-2])
    patches = window.patches(images, filters.shape[:-2])
    if not depthwise:
        return np.tensordot(patches, filters, filters.ndim - 1)
    result = np.einsum("nyxijc,ijcm->nyxcm", patches, filters)
    return result.reshape(*result.shape[:3], math.prod(filters.shape[2:]))


def _to_images(window: Window, depthwise: bool, sizes: Any, filters: Any, grad: Any) -> Any:
    shape, taps = sizes.tolist(), filters.shape[:-2]
    _check_depth(shape[-1], filters.shape[-2])
    expected = _output_sizes(window, depthwise, shape, filters.shape)
    if list(grad.shape) != expected:
        raise invalid(
            "Conv2DBackpropInput: Size of out_backprop doesn't match computed: "
            f"actual = {show(grad.shape)}, computed = {show(expected)}"
        )
    whole, inner = window.canvas(shape, taps, grad.dtype)
    for offset, visited in window.taps(shape, taps):
        if depthwise:
            whole[visited] += (_by_channel(grad, filters.shape) * filters[offset]).sum(-1)
        else:
            whole[visited] += np.tensordot(grad, filters[offset].T, 1)
    return inner


def _to_filters(window: Window, depthwise: bool, images: Any, sizes: Any, grad: Any) -> Any:
    patches = window.patches(images, sizes.tolist()[:-2])
    if depthwise:
        return np.einsum("nyxijc,nyxcm->ijcm", patches, _by_channel(grad, sizes.tolist()))
    positions = list(range(images.ndim - 1))
    return np.tensordot(patches, grad, (positions, positions))


def _by_channel(grad: Any, filter_sizes: Sequence[int]) -> Any:
    return grad.reshape(*grad.shape[:-1], *filter_sizes[-2:])


def _output_sizes(
    window: Window, depthwise: bool, images: Sequence[int | None], filters: Sequence[int | None]
) -> list[int | None]:
    depth = combine(math.prod, filters[-2:]) if depthwise else filters[-1]
    return [images[0], *window.positions(images, filters[:-2]), depth]


def _family(type: str, rank: int, depthwise: bool = False) -> tuple[OpDef, OpDef]:
    """Declare a convolution and its two gradients, each of which is the others' gradient too."""

    def binder(kernel: Kernel) -> Callable[[Operation], Kernel]:
        return lambda op: widened(
            lambda *values: kernel(op.attrs["window"], depthwise, *values), op.outputs[0].dtype
        )

    def infer(images: Tensor, filters: Tensor, *, window: Window) -> Spec:
        image_sizes, filter_sizes = ranked(images, rank + 2), ranked(filters, rank + 2)
        _check_depth(image_sizes[-1], filter_sizes[-2])
        sizes = _output_sizes(window, depthwise, image_sizes, filter_sizes)
        return require(images, FLOATS, "input"), sizes

    def of_images(op: Operation, images: Tensor, filters: Tensor, grad: Tensor) -> Tensor:
        return backward(shaping.shape(images), filters, grad, **op.attrs)

    def of_filters(op: Operation, images: Tensor, filters: Tensor, grad: Tensor) -> Tensor:
        return learning(images, shaping.shape(filters), grad, **op.attrs)

    forward = defop(
        type,
        bind=binder(_convolve),
        infer=infer,
        grad=lambda op, g: [
            side(op, op.inputs[0], op.inputs[1], g) for side in (of_images, of_filters)
        ],
    )
    backward: OpDef = defop(
        type + "BackpropInput",
        bind=binder(_to_images),
        infer=lambda sizes, filters, grad, *, window: (
            grad.dtype,
            shaping.described_by(sizes).with_rank(rank + 2),
        ),
        grad=lambda op, g: [
            None,
            of_filters(op, g, op.inputs[1], op.inputs[2]),
            forward(g, op.inputs[1], **op.attrs),
        ],
        args=("input_sizes",),
    )
    learning: OpDef = defop(
        type + "BackpropFilter",
        bind=binder(_to_filters),
        infer=lambda images, sizes, grad, *, window: (grad.dtype, shaping.described_by(sizes)),
        grad=lambda op, g: [
            of_images(op, op.inputs[0], g, op.inputs[2]),
            None,
            forward(op.inputs[0], g, **op.attrs),
        ],
    )
    return forward, backward


_BY_RANK = {rank: _family(f"Conv{rank}D", rank) for rank in (1, 2, 3)}
_DEPTHWISE, _ = _family("DepthwiseConv2dNative", 2, depthwise=True)


def _apply(
    op_def: OpDef, images: Any, filters: Any, window: Window, data_format: Any, name: str
) -> Tensor:
    given(f"tf.nn.{name.lower()}", input=images, filters=filters)
    with name_scope(name, values=[images, filters]) as scope:
        images, filters = convert_alike([images, filters], ["input", "filter"])
        return layouts.channels_last(
            lambda x: op_def(x, filters, name=scope, window=window), images, window, data_format
        )


def conv1d(
    value: Any = None,
    filters: Any = None,
    stride: Any = None,
    padding: Any = None,
    use_cudnn_on_gpu: Any = None,
    data_format: str | None = None,
    name: str | None = None,
    input: Any = None,
    dilations: Any = None,
) -> Tensor:
    window = layouts.window(1, stride, padding, data_format, dilations)
    images = either("input", input, "value", value)
    return _apply(_BY_RANK[1][0], images, filters, window, data_format, name or "conv1d")


def conv2d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    padding: Any = None,
    use_cudnn_on_gpu: bool = True,
    data_format: str = "NHWC",
    dilations: Any = None,
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    window = layouts.window(2, strides, padding, data_format, dilations)
    filters = either("filters", filters, "filter", filter)
    return _apply(_BY_RANK[2][0], input, filters, window, data_format, name or "Conv2D")


def conv3d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    padding: Any = None,
    data_format: str = "NDHWC",
    dilations: Any = None,
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    window = layouts.window(3, strides, padding, data_format, dilations)
    filters = either("filters", filters, "filter", filter)
    return _apply(_BY_RANK[3][0], input, filters, window, data_format, name or "Conv3D")


def convolution(
    input: Any,
    filter: Any = None,
    padding: Any = None,
    strides: Any = None,
    dilation_rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    filters: Any = None,
    dilations: Any = None,
) -> Tensor:
    """Convolve along one, two or three axes, as the filter's rank says."""
    input, filters = convert_alike([input, either("filters", filters, "filter", filter)])
    rank = len(known_sizes(filters, "tf.nn.convolution")) - 2
    if rank not in _BY_RANK:
        raise ValueError(f"The filter must have rank 3, 4 or 5, but its shape is {filters.shape}.")
    dilations = either("dilations", dilations, "dilation_rate", dilation_rate)
    window = layouts.window(rank, strides, padding, data_format, dilations)
    return _apply(_BY_RANK[rank][0], input, filters, window, data_format, name or "convolution")


def atrous_conv2d(value: Any, filters: Any, rate: int, padding: str, name: Any = None) -> Tensor:
    return convolution(value, filters, padding, dilation_rate=rate, name=name)


def depthwise_conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    dilations: Any = None,
) -> Tensor:
    """Convolve each channel with filters of its own."""
    dilations = either("dilations", dilations, "rate", rate)
    window = layouts.window(2, strides, padding, data_format, dilations)
    return _apply(_DEPTHWISE, input, filter, window, data_format, name or "depthwise")


def separable_conv2d(
    input: Any,
    depthwise_filter: Any,
    pointwise_filter: Any,
    strides: Any,
    padding: Any,
    rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    dilations: Any = None,
) -> Tensor:
    with name_scope(name, "separable_conv2d", [input, depthwise_filter, pointwise_filter]) as scope:
        spread = depthwise_conv2d(
            input, depthwise_filter, strides, padding, rate, None, data_format, dilations
        )
        layout = data_format or "NHWC"
        return conv2d(spread, pointwise_filter, 1, "VALID", data_format=layout, name=scope)


def _transposed(rank: int) -> Callable[..., Tensor]:
    def build(
        value: Any = None,
        filter: Any = None,
        output_shape: Any = None,
        strides: Any = None,
        padding: Any = "SAME",
        data_format: str | None = None,
        name: str | None = None,
        input: Any = None,
        filters: Any = None,
        dilations: Any = None,
    ) -> Tensor:
        """Run a convolution backwards, from the shape of its output to `output_shape`."""
        value = either("input", input, "value", value)
        filters = either("filters", filters, "filter", filter)
        function = f"conv{rank}d_transpose"
        given(f"tf.nn.{function}", input=value, filters=filters, output_shape=output_shape)
        window = layouts.window(rank, strides, padding, data_format, dilations)
        with name_scope(name, function, [value, filters]) as scope:
            value, filters = convert_alike([value, filters], ["input", "filter"])
            sizes = layouts.sizes_last(output_shape, data_format)
            return layouts.channels_last(
                lambda x: _BY_RANK[rank][1](sizes, filters, x, name=scope, window=window),
                value,
                window,
                data_format,
            )

    return build


conv1d_transpose, conv2d_transpose, conv3d_transpose = map(_transposed, _BY_RANK)
