"""The layer protocol, and the two ways in which a layer names and makes its variables."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from stepgate.graph.base import dtypes, nest
from stepgate.graph.base.namespace import missing_name
from stepgate.graph.base.shapes import TensorShape
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    add_to_collection,
    get_collection_ref,
    get_default_graph,
    graph_of,
    name_scope,
)
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import lookup
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import placeholder
from stepgate.graph.variables.variable_scope import get_variable, variable_scope
from stepgate.graph.variables.variables import Variable

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")


def _snake_case(layer: object) -> str:
    return _WORD_START.sub("_", type(layer).__name__).lower().lstrip("_")


class Layer:
    """A Keras layer on graph tensors: `build` makes its weights once, and `call` its ops."""

    def __init__(
        self,
        trainable: bool = True,
        name: str | None = None,
        dtype: Any = None,
        activity_regularizer: Any = None,
        input_shape: Any = None,
        input_dim: int | None = None,
        batch_input_shape: Any = None,
    ) -> None:
        if batch_input_shape is not None:
            input_shape = batch_input_shape[1:]
        self.trainable, self.built = trainable, False
        self.name = name or self._default_name()
        self.dtype = None if dtype is None else dtypes.as_dtype(dtype).name
        self.activity_regularizer = lookup.regularizer(activity_regularizer)
        self._example_shape = input_shape if input_dim is None else [input_dim]
        self._weights: list[Variable] = []
        self._losses: list[Tensor] = []
        self._updates: list[Any] = []

    def _default_name(self) -> str:
        base, number = self._kind_and_number()
        return f"{base}_{number - 1}" if number > 1 else base

    def _kind_and_number(self) -> tuple[str, int]:
        kind, made = _snake_case(self), get_default_graph().layer_counts
        made[kind] += 1
        return kind, made[kind]

    def __getattr__(self, name: str) -> Any:
        raise missing_name(type(self).__name__, name, [*vars(self), *dir(type(self))])

    def build(self, input_shape: Any) -> None:
        """Make the weights, with `add_weight`."""

    def call(self, inputs: Any) -> Any:
        return inputs

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with graph_of(nest.flatten(inputs)).as_default(), self._scope():
            several = isinstance(inputs, list | tuple | dict) and all(
                isinstance(item, Tensor | Variable) for item in nest.flatten(inputs)
            )
            inputs = inputs if several else convert_to_tensor(inputs)
            if not self.built:
                first = nest.flatten(inputs)[0]
                if self._example_shape is not None:
                    first.shape[1:].assert_is_compatible_with(self._example_shape)
                if self.dtype is None:
                    self.dtype = first.dtype.name if first.dtype.is_floating else "float32"
                self.build(nest.map_structure(lambda tensor: tensor.shape, inputs))
                self.built = True
            if "training" in kwargs and "training" not in inspect.signature(self.call).parameters:
                del kwargs["training"]  # The layer is the same in training and out of it.
            outputs = self.call(inputs, *args, **kwargs)
            if self.activity_regularizer is not None:
                with name_scope("ActivityRegularizer"):
                    examples = ops.cast(ops.shape(outputs)[0], outputs.dtype)
                    self.add_loss(self.activity_regularizer(outputs) / examples)
            return outputs

    apply = __call__

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with name_scope(self.name):
            yield

    def add_weight(
        self,
        name: str | None = None,
        shape: Any = None,
        dtype: Any = None,
        initializer: Any = None,
        regularizer: Any = None,
        trainable: bool | None = None,
        constraint: Any = None,
    ) -> Variable:
        weight = self._make_weight(
            name or "Variable",
            TensorShape([] if shape is None else shape).as_list(),
            dtypes.as_dtype(dtype or self.dtype or dtypes.float32),
            lookup.initializer(initializer),
            lookup.regularizer(regularizer),
            trainable=trainable is not False,
            constraint=constraint,
        )
        self._weights.append(weight)
        return weight

    add_variable = add_weight

    def _make_weight(
        self, name: str, shape: Any, dtype: Any, initializer: Any, regularizer: Any, **traits: Any
    ) -> Variable:
        start = initializer or lookup.initializer(
            "glorot_uniform" if dtype.is_floating else "zeros"
        )
        weight = Variable(lambda: start(shape, dtype=dtype), name=name, dtype=dtype, **traits)
        if regularizer is not None:
            with name_scope(f"{weight.op.name}/Regularizer/"):
                self.add_loss(regularizer(weight))
        return weight

    def add_loss(self, losses: Any) -> None:
        self._losses += nest.flatten(losses)

    def add_update(self, updates: Any) -> None:
        self._updates += nest.flatten(updates)

    def _family(self) -> list["Layer"]:
        """Return this layer, and the layers that its attributes hold."""
        family: dict[Layer, None] = {}
        pending = [self]
        while pending:
            if (layer := pending.pop()) not in family:
                family[layer] = None
                held = nest.flatten([*vars(layer).values()])
                pending += [item for item in reversed(held) if isinstance(item, Layer)]
        return list(family)

    @property
    def trainable_weights(self) -> list[Variable]:
        layers = [layer for layer in self._family() if layer.trainable and self.trainable]
        return [weight for layer in layers for weight in layer._weights if weight.trainable]

    @property
    def non_trainable_weights(self) -> list[Variable]:
        trained = set(self.trainable_weights)
        return [weight for weight in self.weights if weight not in trained]

    @property
    def weights(self) -> list[Variable]:
        return [weight for layer in self._family() for weight in layer._weights]

    variables, trainable_variables = weights, trainable_weights
    non_trainable_variables = non_trainable_weights

    @property
    def losses(self) -> list[Tensor]:
        return [loss for layer in self._family() for loss in layer._losses]

    @property
    def updates(self) -> list[Any]:
        return [update for layer in self._family() for update in layer._updates]

    def count_params(self) -> int:
        return sum(weight.shape.num_elements() or 0 for weight in self.weights)

    def get_weights(self) -> list[Any]:
        """Return the weights' values in the default session."""
        return [weight.eval() for weight in self.weights]

    def set_weights(self, weights: Iterable[Any]) -> None:
        for weight, value in zip(self.weights, weights, strict=True):
            weight.load(value)


class ScopedLayer(Layer):
    """A tf.layers layer: its variables come from `get_variable`, so variable scopes share them."""

    def __init__(self, *args: Any, _reuse: Any = None, _scope: Any = None, **kwargs: Any) -> None:
        """`_scope` is the exact scope to use; without it, a taken name gets a number."""
        self._reuse, self._home, self._base_name = _reuse, _scope, ""
        self._variable_scope: Any = None
        super().__init__(*args, **kwargs)
        self._base_name = self._base_name or self.name

    def _default_name(self) -> str:
        self._base_name, number = self._kind_and_number()
        return f"{self._base_name}_{number}"  # TensorFlow counts these from 1, unlike their scopes.

    @contextmanager
    def _scope(self) -> Iterator[None]:
        if self._variable_scope is None:
            exact = self._home or (self._base_name if self._reuse else None)
            with variable_scope(exact, self._base_name, reuse=self._reuse) as self._variable_scope:
                yield
        else:
            scope = self._variable_scope
            with (
                variable_scope(scope, reuse=self.built, auxiliary_name_scope=False),
                name_scope(scope.original_name_scope),
            ):
                yield

    def _make_weight(
        self, name: str, shape: Any, dtype: Any, initializer: Any, regularizer: Any, **traits: Any
    ) -> Variable:
        # A frozen Keras layer only hides its weights from `trainable_weights`; this one means it.
        traits["trainable"] &= self.trainable
        penalties = get_collection_ref(GraphKeys.REGULARIZATION_LOSSES)
        before = len(penalties)
        weight: Variable = get_variable(name, shape, dtype, initializer, regularizer, **traits)
        self._losses += penalties[before:]
        return weight

    def add_loss(self, losses: Any) -> None:
        super().add_loss(losses)
        for loss in nest.flatten(losses):
            add_to_collection(GraphKeys.REGULARIZATION_LOSSES, loss)

    def add_update(self, updates: Any) -> None:
        super().add_update(updates)
        for update in nest.flatten(updates):
            add_to_collection(GraphKeys.UPDATE_OPS, update)


class Sequential(Layer):
    """Layers applied one after another. Train it with an optimizer; it has no `fit`."""

    def __init__(self, layers: Iterable[Layer] | None = None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.layers: list[Layer] = []
        self._sample: Any = None
        for layer in layers or ():
            self.add(layer)

    def add(self, layer: Layer) -> None:
        """Append a layer. If the first has an `input_shape`, its weights are made at once."""
        if not self.layers and layer._example_shape is not None:
            shape = [None, *layer._example_shape]
            self._sample = placeholder(layer.dtype or dtypes.float32, shape, f"{layer.name}_input")
        if self._sample is not None:
            self._sample = layer(self._sample)
        self.layers.append(layer)

    def call(self, inputs: Any, training: Any = None) -> Any:
        for layer in self.layers:
            inputs = layer(inputs, training=training)
        return inputs
