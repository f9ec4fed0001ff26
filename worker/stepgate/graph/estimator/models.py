"""The models of the ready-made estimators: a linear part, a network, or the sum of both."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepgate.graph.estimator import columns
from stepgate.graph.estimator.columns import Column, Features
from stepgate.graph.estimator.heads import Head
from stepgate.graph.estimator.spec import EstimatorSpec, ModeKeys
from stepgate.graph.framework.default_graph import GraphKeys, control_dependencies, get_collection
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.layers import contrib, lookup, scoped
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import add_n, group
from stepgate.graph.train.global_step import get_global_step
from stepgate.graph.train.train_ops import apply_clipped, make_optimizer
from stepgate.graph.variables.state_ops import assign_add
from stepgate.graph.variables.variable_scope import variable_scope
from stepgate.graph.variables.variables import trainable_variables

_LINEAR_RATE, _NETWORK_RATE = 0.2, 0.05
_BATCH_NORM_MOMENTUM = 0.999


@dataclasses.dataclass
class ModelPart:
    """A part of a model, with its own variable scope and optimizer."""

    scope: str
    logits: Callable[[Features, int, bool], Any]
    optimizer: Any
    default_rate: float


def linear_part(
    feature_columns: Any,
    optimizer: Any,
    combiner: str = "sum",
    old_names: bool = False,
    highest_rate: float = _LINEAR_RATE,
) -> ModelPart:
    listed = columns.sorted_columns(feature_columns)

    def logits(features: Features, width: int, training: bool) -> Any:
        if old_names:
            names = {"dense_name": "weight", "bias_name": "bias_weight"}
            return columns.weighted_sum(features, listed, width, combiner, None, **names)
        return columns.linear_model(features, listed, width, combiner)

    rate = min(highest_rate, 1 / math.sqrt(len(listed)))
    return ModelPart("linear", logits, optimizer or "Ftrl", rate)


def network_part(
    feature_columns: Any,
    optimizer: Any,
    hidden_units: Sequence[int] | None,
    activation: Any,
    dropout: float | None,
    batch_norm: bool = False,
    old_names: bool = False,
    rate: float = _NETWORK_RATE,
) -> ModelPart:
    listed: list[Column] = columns.sorted_columns(feature_columns)
    if hidden_units is None:
        raise ValueError("A network needs hidden_units, such as [32, 16].")
    widths, activation = list(hidden_units), lookup.activation(activation)

    def layer(inputs: Tensor, width: int, then: Any, name: str) -> Any:
        if old_names:
            return contrib.fully_connected(inputs, width, then, scope=name)
        return scoped.FUNCTIONS["dense"](inputs, width, then, name=name)

    def logits(features: Features, width: int, training: bool) -> Any:
        if old_names:
            net = columns.input_from_feature_columns(features, listed)
        else:
            with variable_scope("input_from_feature_columns"):
                net = columns.input_layer(features, listed)
        for index, units in enumerate(widths):
            net = layer(net, units, activation, f"hiddenlayer_{index}")
            if dropout and training:
                net = ops.nn.dropout(net, rate=dropout)
            if batch_norm:
                name = f"hiddenlayer_{index}/batchnorm_{index}"
                net = scoped.batch_normalization(
                    net, momentum=_BATCH_NORM_MOMENTUM, training=training, name=name
                )
        return layer(net, width, None, "logits")

    return ModelPart("dnn", logits, optimizer or "Adagrad", rate)


def model_fn_for(
    head: Head, parts: Sequence[ModelPart], clip_norm: float | None = None
) -> Callable[..., EstimatorSpec]:
    if not parts:
        raise ValueError("Either linear_feature_columns or dnn_feature_columns must be defined.")

    def train(loss: Tensor) -> Any:
        updates = get_collection(GraphKeys.UPDATE_OPS)
        for part in parts:
            optimizer = make_optimizer(part.optimizer, part.default_rate)
            pairs = optimizer.compute_gradients(loss, trainable_variables(part.scope + "/"))
            updates.append(apply_clipped(optimizer, pairs, clip_norm))
        with control_dependencies([group(updates)]):
            return assign_add(get_global_step(), 1, name="train").op

    def model_fn(features: Any, labels: Any, mode: str) -> EstimatorSpec:
        # A bare matrix is the feature with no name.
        named = features if isinstance(features, Mapping) else {"": features}
        terms = []
        for part in parts:
            with variable_scope(part.scope):
                terms.append(part.logits(named, head.width, mode == ModeKeys.TRAIN))
        return head.spec(named, labels, mode, add_n(terms), train)

    return model_fn
