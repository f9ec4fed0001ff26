"""The contract's model in TensorFlow 2, as a tf.function or eagerly."""

import sys

import common
import tensorflow as tf

import stepgate


def train(address, batches):
    if address:
        stepgate.connect(address)
    w = tf.Variable(common.START)

    def update(x, y):
        with tf.GradientTape() as tape:
            features = tf.math.log(x, name="log")  # line: log
            loss = tf.reduce_mean((features @ w - y) ** 2)
        w.assign_sub(common.RATE * tape.gradient(loss, w))
        return loss

    update = stepgate.watch(update if sys.argv[2] == "eager" else tf.function(update))
    for step, (x, y) in enumerate(batches):
        stepgate.set_epoch(step // common.STEPS_PER_EPOCH)
        common.tell(step)
        update(x, y)
        if step + 1 == common.HEALTHY_STEPS:
            common.report(w)


common.main(train)
