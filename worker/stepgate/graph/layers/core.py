"""Dense, dropout, embedding and normalization layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from stepgate.graph.base import dtypes
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.control.control_flow import cond
from stepgate.graph.framework.constants import constant_value, convert_to_tensor
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import lookup
from stepgate.graph.layers.base import Layer
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import identity
from stepgate.graph.train.moving_averages import assign_moving_average

_MIN_FUSED_EPSILON = 1.001e-5


def known_size(layer: Layer, shape: TensorShape, axis: int) -> int:
    size = shape.sizes[axis] if shape.sizes and len(shape.sizes) > 1 else None
    if size is None:
        raise ValueError(
            f"The inputs of the layer {layer.name} need at least two dimensions and a known size "
            f"on axis {axis}, but have shape {shape}. Use tf.reshape or set_shape."
        )
    return size


def if_training(training: Any, when_true: Callable[[], Any], when_false: Callable[[], Any]) -> Any:
    """Choose now if `training` is known, and else in each run."""
    known = constant_value(False if training is None else training)
    if known is not None:
        return when_true() if known else when_false()
    return cond(ops.cast(training, dtypes.bool_), when_true, when_false)


class KernelLayer(Layer):
    """A layer with a kernel, a bias and an activation."""

    def __init__(
        self,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        trainable: bool = True,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(trainable, name, activity_regularizer=activity_regularizer, **kwargs)
        self.activation, self.use_bias = lookup.activation(activation), use_bias
        self._kernel = (lookup.initializer(kernel_initializer), kernel_regularizer, True)
        self._bias = (lookup.initializer(bias_initializer), bias_regularizer, True)
        self._constraints = (kernel_constraint, bias_constraint)

    def _add_weights(self, kernel_shape: Sequence[int], width: int) -> None:
        on_kernel, on_bias = self._constraints
        self.kernel = self.add_weight("kernel", kernel_shape, None, *self._kernel, on_kernel)
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight("bias", [width], None, *self._bias, on_bias)

    def _finish(self, outputs: Tensor) -> Any:
        return self.activation(ops.nn.bias_add(outputs, self.bias) if self.use_bias else outputs)


class Dense(KernelLayer):
    """`activation(inputs @ kernel + bias)`, along the last axis."""

    def __init__(self, units: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.units = int(units)

    def build(self, input_shape: TensorShape) -> None:
        self._add_weights([known_size(self, input_shape, -1), self.units], self.units)

    def call(self, inputs: Tensor) -> Any:
        inputs, rank = ops.cast(inputs, self.kernel.dtype), inputs.shape.rank
        if rank is None or rank <= 2:
            return self._finish(ops.matmul(inputs, self.kernel))
        outputs = ops.tensordot(inputs, self.kernel, [[rank - 1], [0]])
        outputs.set_shape(inputs.shape[:-1].concatenate([self.units]))
        return self._finish(outputs)


class Activation(Layer):
    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = lookup.activation(activation)

    def call(self, inputs: Tensor) -> Any:
        return self.activation(inputs)


class Flatten(Layer):
    """Keeps the first axis, and joins the others."""

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channels_first = is_channels_first(data_format)

    def call(self, inputs: Tensor) -> Tensor:
        if self.channels_first and (rank := inputs.shape.rank or 0) > 2:
            inputs = ops.transpose(inputs, [0, *range(2, rank), 1])
        rest = inputs.shape[1:]
        if rest.is_fully_defined():
            return ops.reshape(inputs, [-1, math.prod(rest.as_list())])
        return ops.reshape(inputs, [ops.shape(inputs)[0], -1])


def is_channels_first(data_format: str | None) -> bool:
    layout = (data_format or "channels_last").lower()
    if layout not in ("channels_first", "channels_last"):
        raise ValueError(f"data_format must be channels_first or channels_last, not {layout!r}.")
    return layout == "channels_first"


class Dropout(Layer):
    """Zeroes the share `rate` of its inputs while training, and scales up the rest."""

    def __init__(
        self, rate: Any = 0.5, noise_shape: Any = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = rate, noise_shape, seed

    def call(self, inputs: Tensor, training: Any = None) -> Any:
        def dropped() -> Any:
            shape = self.noise_shape
            if isinstance(shape, list | tuple):
                shape = [ops.shape(inputs)[i] if n is None else n for i, n in enumerate(shape)]
            return ops.nn.dropout(inputs, rate=self.rate, noise_shape=shape, seed=self.seed)

        return if_training(training, dropped, lambda: identity(inputs))


class Embedding(Layer):
    """Looks integers up in a table, whose gradient is sparse."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        activity_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        input_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        unsupported("tf.keras.layers.Embedding", mask_zero=mask_zero or None)
        if input_length is not None:
            kwargs.setdefault("input_shape", [input_length])
        kwargs.setdefault("dtype", dtypes.float32)
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.input_dim, self.output_dim = input_dim, output_dim
        self._table = (embeddings_initializer, embeddings_regularizer, True, embeddings_constraint)

    def build(self, input_shape: TensorShape) -> None:
        shape = [self.input_dim, self.output_dim]
        self.embeddings = self.add_weight("embeddings", shape, None, *self._table)

    def call(self, inputs: Tensor) -> Any:
        ids = inputs if inputs.dtype.is_integer else ops.cast(inputs, dtypes.int32)
        return ops.nn.embedding_lookup(self.embeddings, ids)


class BatchNormalization(Layer):
    """Normalizes by the batch while training, and else by moving averages; see `updates`."""

    def __init__(
        self,
        axis: int = -1,
        momentum: Any = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        renorm: bool = False,
        fused: bool | None = None,
        **kwargs: Any,
    ) -> None:
        unsupported("batch normalization", renorm=renorm or None)
        if not isinstance(axis, int):
            (axis,) = axis
        super().__init__(**kwargs)
        self.axis, self.momentum, self.epsilon, self.fused = axis, momentum, epsilon, fused
        self._gamma = scale and (gamma_initializer, gamma_regularizer, True, gamma_constraint)
        self._beta = center and (beta_initializer, beta_regularizer, True, beta_constraint)
        self._moving = {"mean": moving_mean_initializer, "variance": moving_variance_initializer}

    def build(self, input_shape: TensorShape) -> None:
        shape = [known_size(self, input_shape, self.axis)]
        self.gamma = self.add_weight("gamma", shape, None, *self._gamma) if self._gamma else None
        self.beta = self.add_weight("beta", shape, None, *self._beta) if self._beta else None
        self.moving_mean, self.moving_variance = (
            self.add_weight(f"moving_{name}", shape, initializer=start, trainable=False)
            for name, start in self._moving.items()
        )

    def call(self, inputs: Tensor, training: Any = None) -> Any:
        rank = len(inputs.shape.as_list())
        axis, moving = self.axis % rank, (self.moving_mean, self.moving_variance)
        # TensorFlow's fused kernel for images keeps the unbiased variance in its average.
        fused = self.fused is not False and rank == 4 and axis in (1, 3)

        def from_batch() -> list[Any]:
            mean, variance = ops.nn.moments(inputs, [a for a in range(rank) if a != axis])
            if not fused:
                return [mean, variance, variance]
            count = ops.cast(ops.size(inputs) // ops.size(mean), inputs.dtype)
            return [mean, variance, variance * count / ops.maximum(count - 1, 1)]

        mean, variance, tracked = if_training(
            training, from_batch, lambda: [convert_to_tensor(v) for v in (*moving, moving[1])]
        )
        known = constant_value(False if training is None else training)
        if self.trainable and (known is None or known):
            decay = if_training(training, lambda: convert_to_tensor(self.momentum), lambda: 1.0)
            self.add_update([*map(assign_moving_average, moving, (mean, tracked), [decay] * 2)])
        terms = [mean, variance, self.beta, self.gamma]
        if axis != rank - 1:
            spread = [-1] + [1] * (rank - 1 - axis)
            terms = [None if term is None else ops.reshape(term, spread) for term in terms]
        epsilon = max(self.epsilon, _MIN_FUSED_EPSILON) if fused else self.epsilon
        return ops.nn.batch_normalization(inputs, *terms, epsilon)
