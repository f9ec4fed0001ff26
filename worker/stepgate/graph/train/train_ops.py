"""Training ops from a short description, as estimators and `tf.contrib.layers` take it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from stepgate.graph.base.namespace import named, unsupported
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    control_dependencies,
    get_collection,
    name_scope,
)
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import identity
from stepgate.graph.train import optimizers
from stepgate.graph.train.global_step import get_global_step
from stepgate.graph.train.optimizer import Optimizer

_BY_NAME: dict[str, Callable[[Any], Optimizer]] = {
    "Adagrad": optimizers.AdagradOptimizer,
    "Adam": optimizers.AdamOptimizer,
    "Ftrl": optimizers.FtrlOptimizer,
    "Momentum": lambda rate: optimizers.MomentumOptimizer(rate, 0.9),
    "RMSProp": optimizers.RMSPropOptimizer,
    "SGD": optimizers.GradientDescentOptimizer,
}


def make_optimizer(given: Any, learning_rate: Any) -> Optimizer:
    """Return the optimizer for a name, a class, a function that makes one, or an optimizer."""
    maker = named("optimizer", _BY_NAME, given) if isinstance(given, str) else given
    if callable(maker):
        parameters = inspect.signature(maker).parameters.values()
        takes_rate = isinstance(maker, type) or any(p.default is p.empty for p in parameters)
        if takes_rate and learning_rate is None:
            raise ValueError(f"The optimizer {given} needs a learning_rate.")
        maker = maker(learning_rate) if takes_rate else maker()
    if not isinstance(maker, Optimizer):
        raise ValueError(f"The given object is not an Optimizer instance. Given: {given!r}")
    return maker


def apply_clipped(
    optimizer: Optimizer, pairs: list[tuple[Any, Any]], clip_norm: Any, global_step: Any = None
) -> Operation:
    gradients: Any = [gradient for gradient, _ in pairs]
    if clip_norm:
        gradients, _ = ops.clip_by_global_norm(gradients, clip_norm)
    clipped = zip(gradients, (variable for _, variable in pairs), strict=True)
    return optimizer.apply_gradients(clipped, global_step)


def optimize_loss(
    loss: Tensor,
    global_step: Any,
    learning_rate: Any,
    optimizer: Any,
    gradient_noise_scale: Any = None,
    gradient_multipliers: Any = None,
    clip_gradients: float | None = None,
    learning_rate_decay_fn: Callable[[Any, Any], Any] | None = None,
    update_ops: Iterable[Any] | None = None,
    variables: Any = None,
    name: str | None = None,
    summaries: Any = None,
    colocate_gradients_with_ops: bool = False,
    increment_global_step: bool = True,
) -> Tensor:
    """Return a tensor that takes one training step, and whose value is the loss."""
    unsupported(
        "tf.contrib.layers.optimize_loss",
        gradient_noise_scale=gradient_noise_scale,
        gradient_multipliers=gradient_multipliers,
        summaries=summaries or None,
    )
    with name_scope(name, "OptimizeLoss", [loss]):
        step = get_global_step() if global_step is None else global_step
        if learning_rate_decay_fn is not None:
            learning_rate = learning_rate_decay_fn(learning_rate, step)
        chosen = make_optimizer(optimizer, learning_rate)
        pairs = chosen.compute_gradients(loss, variables)
        update = apply_clipped(
            chosen, pairs, clip_gradients, step if increment_global_step else None
        )
        others = get_collection(GraphKeys.UPDATE_OPS) if update_ops is None else update_ops
        with control_dependencies([update, *others]):
            return identity(loss, "control_dependency")
