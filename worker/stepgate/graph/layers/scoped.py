"""`tf.layers`: each layer as a class that lives in a variable scope, and as a function."""

from collections.abc import Callable
from typing import Any

from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import convolutional, core
from stepgate.graph.layers.base import Layer, ScopedLayer

SHARED_LAYERS: dict[str, type[Layer]] = {
    "dense": core.Dense,
    "batch_normalization": core.BatchNormalization,
    "dropout": core.Dropout,
    "flatten": core.Flatten,
    "conv1d": convolutional.Conv1D,
    "conv2d": convolutional.Conv2D,
    "conv2d_transpose": convolutional.Conv2DTranspose,
    "max_pooling1d": convolutional.MaxPooling1D,
    "max_pooling2d": convolutional.MaxPooling2D,
    "average_pooling1d": convolutional.AveragePooling1D,
    "average_pooling2d": convolutional.AveragePooling2D,
}
CLASSES: dict[str, Any] = {
    layer.__name__: type(layer.__name__, (ScopedLayer, layer), {"__doc__": layer.__doc__})
    for layer in SHARED_LAYERS.values()
}


def _as_function(layer: Any) -> Callable[..., Any]:
    def apply(inputs: Any, *args: Any, reuse: Any = None, **kwargs: Any) -> Any:
        return layer(*args, _reuse=reuse, _scope=kwargs.get("name"), **kwargs)(inputs)

    return apply


def batch_normalization(
    inputs: Any, *args: Any, training: Any = False, reuse: Any = None, **kwargs: Any
) -> Any:
    layer = CLASSES["BatchNormalization"](*args, _reuse=reuse, _scope=kwargs.get("name"), **kwargs)
    return layer(inputs, training=training)


def dropout(
    inputs: Tensor,
    rate: Any = 0.5,
    noise_shape: Any = None,
    seed: int | None = None,
    training: Any = False,
    name: str | None = None,
) -> Any:
    return CLASSES["Dropout"](rate, noise_shape, seed, name=name)(inputs, training=training)


def flatten(inputs: Tensor, name: str | None = None, data_format: str = "channels_last") -> Any:
    return CLASSES["Flatten"](data_format, name=name)(inputs)


FUNCTIONS: dict[str, Any] = {
    name: _as_function(CLASSES[c.__name__]) for name, c in SHARED_LAYERS.items()
} | {function.__name__: function for function in (batch_normalization, dropout, flatten)}
