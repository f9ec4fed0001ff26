"""An MLP as a TF1 program, on our engine or on TensorFlow; and the same by hand in numpy."""

from collections.abc import Callable
from itertools import cycle

import numpy as np

from benchmarks.workloads import data


def build(size: str, variant: str, address: str) -> Callable[[], object]:
    if variant == "numpy":
        return _by_hand(size)
    if variant.startswith(("tensorflow", "tfdbg")):
        import tensorflow.compat.v1 as tf
        from tensorflow.python import debug as tf_debug

        tf.disable_v2_behavior()
    else:
        from stepgate import tf, tf_debug

    hidden = x = tf.placeholder(tf.float32, [None, data.WIDTHS[size][0]])
    y = tf.placeholder(tf.int64, [None])
    for weights, biases in data.layers(size):
        logits = tf.matmul(hidden, tf.Variable(weights)) + tf.Variable(biases)
        hidden = tf.nn.relu(logits)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
    fetches = [loss, tf.train.GradientDescentOptimizer(data.RATE).minimize(loss)]
    threads = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    sess = tf.Session(config=threads)
    sess.run(tf.global_variables_initializer())
    if variant in ("armed", "tfdbg-idle"):
        sess = tf_debug.TensorBoardDebugWrapperSession(sess, address)
    elif variant == "tfdbg-nan":
        sess = tf_debug.GrpcDebugWrapperSession(sess, address)
    feeds = cycle([{x: inputs, y: labels} for inputs, labels in data.batches(size)])
    return lambda: sess.run(fetches, next(feeds))


def _by_hand(size: str) -> Callable[[], object]:
    layers, batches = data.layers(size), cycle(data.batches(size))

    def step() -> object:
        inputs, labels = next(batches)
        values = [inputs]
        for weights, biases in layers[:-1]:
            values.append(np.maximum(values[-1] @ weights + biases, 0))
        logits = values[-1] @ layers[-1][0] + layers[-1][1]
        grad = np.exp(logits - logits.max(1, keepdims=True))
        grad /= grad.sum(1, keepdims=True)
        right = np.arange(len(labels)), labels
        loss = -np.log(grad[right]).mean()
        grad[right] -= 1
        grad *= data.RATE / len(labels)
        for (weights, biases), value in zip(layers[::-1], values[::-1], strict=True):
            below = None if value is inputs else grad @ weights.T * (value > 0)
            weights -= value.T @ grad
            biases -= grad.sum(0)
            grad = below
        return loss

    return step
