"""A Dense(2) layer recovers known weights, and saves a checkpoint at each iteration.

    python dense_regression.py [HOST:PORT]

In the console, try `step 10`, `pt dense/kernel`, `watch loss` and `continue`.
"""

import os
import sys
import tempfile

import numpy as np

from stepgate import tf, tf_debug

TRUE_KERNEL, TRUE_BIAS = [[1, -1], [3, -3], [2, -2]], [-5, 5]


def main(debugger=None):
    x = tf.placeholder(tf.float32, [None, 3], name="x")
    y = tf.placeholder(tf.float32, [None, 2], name="y")
    dense = tf.keras.layers.Dense(2)
    loss = tf.reduce_mean(tf.keras.losses.mean_squared_error(y, dense(x)), name="loss")
    train_op = tf.train.GradientDescentOptimizer(0.2).minimize(loss)
    saver = tf.train.Saver()

    rng = np.random.default_rng(0)
    with tf.Session() as sess, tempfile.TemporaryDirectory() as logdir:
        sess.run(tf.global_variables_initializer())
        if debugger:
            sess = tf_debug.TensorBoardDebugWrapperSession(sess, debugger)
        for iteration in range(50):
            xs = rng.normal(size=(128, 3))
            sess.run(train_op, {x: xs, y: xs @ TRUE_KERNEL + TRUE_BIAS})
            saver.save(sess, os.path.join(logdir, "model.ckpt"), global_step=iteration)

        print("last checkpoint:", os.path.basename(tf.train.latest_checkpoint(logdir)))
        for name in ("dense/kernel", "dense/bias"):
            print(f"{name}:", tf.train.load_variable(logdir, name).astype(float).round(2).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
