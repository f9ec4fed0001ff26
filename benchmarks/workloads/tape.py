"""The MLPs as a TensorFlow 2 step. Each step's loss is read, as a loop that logs it does."""

from collections.abc import Callable
from itertools import cycle

import tensorflow as tf

import stepgate
from benchmarks.workloads import data


def build(size: str, variant: str, address: str) -> Callable[[], object]:
    if variant == "check-numerics":
        tf.debugging.enable_check_numerics()
    layers = [list(map(tf.Variable, layer)) for layer in data.layers(size)]
    variables = tf.nest.flatten(layers)

    @tf.function
    def update(inputs, labels):
        with tf.GradientTape() as tape:
            for weights, biases in layers:
                logits = inputs @ weights + biases
                inputs = tf.nn.relu(logits)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(data.RATE * gradient)
        return loss

    if variant == "armed":
        stepgate.connect(address)
        update = stepgate.watch(update)
    batches = cycle([list(map(tf.constant, batch)) for batch in data.batches(size)])
    return lambda: float(update(*next(batches)))
