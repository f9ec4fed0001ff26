"""The layers, initializers and regularizers of `tf.contrib.layers` that scripts commonly use."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepgate.graph import dtypes
from stepgate.graph.api import ops
from stepgate.graph.basic_ops import add_n
from stepgate.graph.constants import convert_to_tensor
from stepgate.graph.graph import GraphKeys, add_to_collection, get_collection
from stepgate.graph.layers import lookup, scoped
from stepgate.graph.tensor import Tensor
from stepgate.graph.variable_scope import variable_scope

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


def fully_connected(
    inputs: Any,
    num_outputs: int,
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
    inputs = convert_to_tensor(inputs)
    with variable_scope(scope, "fully_connected", reuse=reuse, custom_getter=_with_old_names):
        layer = scoped.CLASSES["Dense"](
            num_outputs,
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
