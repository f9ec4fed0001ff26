"""Convolution and pooling layers. One dimension is an image of height one."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers.base import Layer
from stepgate.graph.layers.core import KernelLayer, is_channels_first, known_size
from stepgate.graph.op_api import ops
from stepgate.graph.ops.shaping import length


class _LayerWindow:
    """How a layer slides over its inputs."""

    def __init__(self, rank: int, size: Any, strides: Any, padding: str, layout: Any) -> None:
        if padding.lower() not in ("valid", "same"):
            raise ValueError(f"padding must be 'valid' or 'same', not {padding!r}.")
        self.rank, self.padding = rank, padding.upper()
        self.channels_first = is_channels_first(layout)
        self.size, self.strides = self.per_axis(size), self.per_axis(strides)

    def per_axis(self, value: Any) -> list[int]:
        sizes = list(value) if isinstance(value, Iterable) else [value] * self.rank
        if len(sizes) != self.rank or min(sizes) < 1:
            raise ValueError(f"Expected a positive integer or {self.rank} of them, not {value!r}.")
        return [int(size) for size in sizes]

    def for_image(self, sizes: list[int]) -> list[int]:
        return [1] * (3 - self.rank) + [*sizes, 1]

    def over(self, inputs: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function of channels-last images to the inputs, whatever their layout."""
        inputs.shape.with_rank(self.rank + 2)
        if self.channels_first:
            inputs = ops.transpose(inputs, [0, *range(2, self.rank + 2), 1])
        if self.rank == 2:
            outputs = apply(inputs)
        else:
            outputs = ops.squeeze(apply(ops.expand_dims(inputs, 1)), [1])
        if self.channels_first:
            return ops.transpose(outputs, [0, self.rank + 1, *range(1, self.rank + 1)])
        return outputs


class _Conv(KernelLayer):
    rank: ClassVar[int]

    def __init__(
        self,
        filters: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Any = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.filters = int(filters)
        self._window = _LayerWindow(self.rank, kernel_size, strides, padding, data_format)
        self._dilations = self._window.for_image(self._window.per_axis(dilation_rate))

    def build(self, input_shape: TensorShape) -> None:
        channels = known_size(self, input_shape, 1 if self._window.channels_first else -1)
        self._add_weights([*self._window.size, channels, self.filters], self.filters)

    def call(self, inputs: Tensor) -> Tensor:
        window = self._window

        def convolve(images: Tensor) -> Any:
            kernel = self.kernel if self.rank == 2 else ops.expand_dims(self.kernel, 0)
            strides = window.for_image(window.strides)
            return self._finish(
                ops.nn.conv2d(images, kernel, strides, window.padding, dilations=self._dilations)
            )

        return window.over(inputs, convolve)


class Conv1D(_Conv):
    rank = 1


class Conv2D(_Conv):
    rank = 2


class Conv2DTranspose(KernelLayer):
    """A convolution run backwards, which makes an image larger."""

    def __init__(
        self,
        filters: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.filters = int(filters)
        self._window = _LayerWindow(2, kernel_size, strides, padding, data_format)

    def build(self, input_shape: TensorShape) -> None:
        channels = known_size(self, input_shape, 1 if self._window.channels_first else -1)
        self._add_weights([*self._window.size, self.filters, channels], self.filters)

    def call(self, inputs: Tensor) -> Tensor:
        return self._window.over(inputs, self._enlarge)

    def _enlarge(self, images: Tensor) -> Any:
        window, sizes = self._window, [length(images, 0)]
        for axis, (size, stride) in enumerate(zip(window.size, window.strides, strict=True), 1):
            overhang = max(size - stride, 0) if window.padding == "VALID" else 0
            sizes.append(length(images, axis) * stride + overhang)
        sizes.append(self.filters)
        return self._finish(
            ops.nn.conv2d_transpose(images, self.kernel, sizes, window.strides, window.padding)
        )


class _Pooling(Layer):
    rank: ClassVar[int]
    function: ClassVar[str]

    def __init__(
        self,
        pool_size: Any = 2,
        strides: Any = None,
        padding: str = "valid",
        data_format: str | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self._window = _LayerWindow(
            self.rank, pool_size, pool_size if strides is None else strides, padding, data_format
        )

    def call(self, inputs: Tensor) -> Tensor:
        window, pool = self._window, getattr(ops.nn, self.function)
        size, strides = window.for_image(window.size), window.for_image(window.strides)
        return window.over(inputs, lambda images: pool(images, size, strides, window.padding))


class MaxPooling1D(_Pooling):
    rank, function = 1, "max_pool"


class MaxPooling2D(_Pooling):
    rank, function = 2, "max_pool"


class AveragePooling1D(_Pooling):
    rank, function = 1, "avg_pool"


class AveragePooling2D(_Pooling):
    rank, function = 2, "avg_pool"
