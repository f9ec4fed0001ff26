"""The MLPs as a jitted JAX step. Each step's loss is read, as a training loop that logs it does."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp

import stepgate
from benchmarks.workloads import data


def _loss(layers: Any, inputs: Any, labels: Any) -> Any:
    for weights, biases in layers:
        logits = inputs @ weights + biases
        inputs = jax.nn.relu(logits)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


@jax.jit
def _update(layers: Any, inputs: Any, labels: Any) -> tuple[Any, Any]:
    loss, grads = jax.value_and_grad(_loss)(layers, inputs, labels)
    return jax.tree.map(lambda weight, grad: weight - data.RATE * grad, layers, grads), loss


def build(size: str, variant: str, address: str) -> Callable[[], object]:
    jax.config.update("jax_debug_nans", variant == "debug-nans")
    update = _update
    if variant == "armed":
        stepgate.connect(address)
        update = stepgate.watch(update)
    layers = jax.device_put(data.layers(size))
    batches = cycle(jax.device_put(data.batches(size)))

    def step() -> float:
        nonlocal layers
        layers, loss = update(layers, *next(batches))
        return float(loss)

    return step
