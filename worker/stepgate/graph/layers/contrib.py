"""The layers, initializers and regularizers of `tf.contrib.layers` that scripts commonly use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    add_to_collection,
    control_dependencies,
    get_collection,
    get_collection_ref,
)
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import lookup, scoped
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import add_n, identity
from stepgate.graph.ops.common import channels_first
from stepgate.graph.variables.variable_scope import variable_scope

_RENAMED = {"kernel": "weights", "bias": "biases"}
_TRUNCATION_FACTOR = 1.3 * 0.87962566103423978**2  # contrib's rounder correction, over core's.


def xavier_initializer(
    uniform: bool = True, seed: int | None = None, dtype: Any = dtypes.float32
) -> Any:
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


def variance_scaling_initializer(
    factor: float = 2.0,
    mode: str = "FAN_IN",
    uniform: bool = False,
    seed: int | None = None,
    dtype: Any = dtypes.float32,
) -> Any:
    scale = factor if uniform else factor * _TRUNCATION_FACTOR
    distribution = "uniform" if uniform else "truncated_normal"
    return ops.variance_scaling_initializer(scale, mode.lower(), distribution, seed, dtype)


def l1_l2_regularizer(scale_l1: Any = 1.0, scale_l2: Any = 1.0, scope: Any = None) -> lookup.L1L2:
    """Unlike Keras's, this L2 penalty is half the sum of squares."""
    return lookup.L1L2(scale_l1, scale_l2 / 2)


def l1_regularizer(scale: Any, scope: Any = None) -> lookup.L1L2:
    return l1_l2_regularizer(scale, 0.0)


def l2_regularizer(scale: Any, scope: Any = None) -> lookup.L1L2:
    return l1_l2_regularizer(0.0, scale)


def apply_regularization(
    regularizer: Callable[[Any], Any], weights_list: Iterable[Any] | None = None
) -> Tensor:
    weights = list(weights_list or get_collection(GraphKeys.WEIGHTS))
    if not weights:
        raise ValueError("No weights to regularize.")
    penalty = add_n([regularizer(weight) for weight in weights])
    add_to_collection(GraphKeys.REGULARIZATION_LOSSES, penalty)
    return penalty


def _with_old_names(getter: Callable[..., Any], name: str, **kwargs: Any) -> Any:
    folder, _, last = name.rpartition("/")
    return getter(f"{folder}/{_RENAMED.get(last, last)}", **kwargs)


def _weighted(
    kind: str,
    default_name: str,
    inputs: Any,
    geometry: Sequence[Any],
    activation_fn: Callable[[Tensor], Any] | None = ops.nn.relu,
    normalizer_fn: Callable[..., Any] | None = None,
    normalizer_params: Mapping[str, Any] | None = None,
    weights_initializer: Any = "glorot_uniform",
    weights_regularizer: Any = None,
    biases_initializer: Any = "zeros",
    biases_regularizer: Any = None,
    reuse: Any = None,
    trainable: bool = True,
    scope: Any = None,
) -> Any:
    """Apply a layer that has a kernel, with contrib's arguments and variable names."""
    inputs = convert_to_tensor(inputs)
    with variable_scope(scope, default_name, reuse=reuse, custom_getter=_with_old_names):
        layer = scoped.CLASSES[kind](
            *geometry,
            use_bias=normalizer_fn is None and biases_initializer is not None,
            kernel_initializer=weights_initializer,
            bias_initializer=biases_initializer,
            kernel_regularizer=weights_regularizer,
            bias_regularizer=biases_regularizer,
            trainable=trainable,
            dtype=inputs.dtype,
        )
        layer.build(inputs.shape)
        outputs = layer.call(inputs)
        if normalizer_fn is not None:
            outputs = normalizer_fn(outputs, **(normalizer_params or {}))
        return outputs if activation_fn is None else activation_fn(outputs)


def fully_connected(inputs: Any, num_outputs: int, *args: Any, **kwargs: Any) -> Any:
    return _weighted("Dense", "fully_connected", inputs, [num_outputs], *args, **kwargs)


def _layout(data_format: str | None) -> str:
    return "channels_first" if channels_first(data_format) else "channels_last"


def conv2d(
    inputs: Any,
    num_outputs: int,
    kernel_size: Any,
    stride: Any = 1,
    padding: str = "SAME",
    data_format: str | None = None,
    rate: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> Any:
    geometry = [num_outputs, kernel_size, stride, padding, _layout(data_format), rate]
    return _weighted("Conv2D", "Conv", inputs, geometry, *args, **kwargs)


def _pooling(function: str, default_name: str) -> Callable[..., Any]:
    def pool(
        inputs: Any,
        kernel_size: Any,
        stride: Any = 2,
        padding: str = "VALID",
        data_format: str | None = None,
        *,
        scope: str | None = None,
    ) -> Any:
        geometry = kernel_size, stride, padding, _layout(data_format)
        return scoped.FUNCTIONS[function](inputs, *geometry, name=scope or default_name)

    return pool


max_pool2d = _pooling("max_pooling2d", "MaxPool2D")
avg_pool2d = _pooling("average_pooling2d", "AvgPool2D")


def batch_norm(
    inputs: Any,
    decay: Any = 0.999,
    center: bool = True,
    scale: bool = False,
    epsilon: float = 0.001,
    activation_fn: Callable[[Tensor], Any] | None = None,
    *,
    updates_collections: str | None = GraphKeys.UPDATE_OPS,
    is_training: Any = True,
    reuse: Any = None,
    trainable: bool = True,
    fused: bool | None = None,
    data_format: str | None = None,
    scope: Any = None,
) -> Any:
    """With `updates_collections=None`, computing the result also updates the moving averages."""
    if updates_collections not in (None, GraphKeys.UPDATE_OPS):
        unsupported("tf.contrib.layers.batch_norm", updates_collections=updates_collections)
    inputs = convert_to_tensor(inputs)
    with variable_scope(scope, "BatchNorm", reuse=reuse):
        # contrib treats a matrix as a batch of one-pixel images, which changes the moving variance.
        matrix = inputs.shape.rank == 2
        images = inputs[:, None, None] if matrix else inputs
        axis = 1 if channels_first(data_format) and not matrix else -1
        layer = scoped.CLASSES["BatchNormalization"](
            axis,
            decay,
            epsilon,
            center,
            scale,
            fused=fused,
            trainable=trainable,
            dtype=inputs.dtype,
        )
        layer.build(images.shape)
        outputs = layer.call(images, is_training)
        outputs = outputs[:, 0, 0] if matrix else outputs
        if updates_collections is None:
            for update in layer.updates:
                get_collection_ref(GraphKeys.UPDATE_OPS).remove(update)
            with control_dependencies(layer.updates):
                outputs = identity(outputs)
        return outputs if activation_fn is None else activation_fn(outputs)


def flatten(inputs: Any, scope: str | None = None) -> Any:
    return scoped.flatten(inputs, scope or "Flatten")


def dropout(
    inputs: Any,
    keep_prob: Any = 0.5,
    noise_shape: Any = None,
    is_training: Any = True,
    scope: str | None = None,
    seed: int | None = None,
) -> Any:
    return scoped.dropout(inputs, 1 - keep_prob, noise_shape, seed, is_training, scope or "Dropout")
