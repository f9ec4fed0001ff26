"""An estimator with its own model function, given the debugger's hook through `monitors`.

    python estimator_monitors.py [HOST:PORT]

In the console, try `step 5`, `pt loss`, `epoch` and `continue`.
"""

import sys
import tempfile

import numpy as np

from stepgate import tf, tf_debug


def model_fn(features, labels, mode):
    slope = tf.get_variable("slope", initializer=0.0)
    offset = tf.get_variable("offset", initializer=0.0)
    predictions = slope * features + offset
    loss = tf.reduce_mean(tf.square(predictions - labels), name="loss")
    train_op = tf.train.GradientDescentOptimizer(0.2).minimize(loss, tf.train.get_global_step())
    return tf.contrib.learn.ModelFnOps(mode, predictions, loss, train_op)


def main(debugger=None):
    x = np.linspace(-1, 1, 32, dtype=np.float32)
    monitors = [tf_debug.TensorBoardDebugHook(debugger)] if debugger else []
    with tempfile.TemporaryDirectory() as model_dir:
        estimator = tf.contrib.learn.Estimator(model_fn, model_dir)
        estimator.fit(x=x, y=2 * x + 1, steps=100, batch_size=8, monitors=monitors)
        slope, offset = map(estimator.get_variable_value, ("slope", "offset"))
        print(f"y = {slope:.2f} x + {offset:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
