"""A linear model, with the console in this terminal or on a server.

    python linear.py --debug
    python linear.py --debugger 127.0.0.1:6064

Try `step`, `lt`, `pt weights`, `watch loss`, `step 20` and `plot loss`.
"""

import argparse

import numpy as np

from stepgate import tf, tf_debug


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--debug", action="store_true", help="show the console in this terminal")
    parser.add_argument("--debugger", metavar="HOST:PORT", help="a Stepgate server's address")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    x = tf.placeholder(tf.float32, [None, 2], name="x")
    y = tf.placeholder(tf.float32, [None, 1], name="y")
    weights = tf.Variable(tf.zeros([2, 1]), name="weights")
    bias = tf.Variable(0.0, name="bias")
    prediction = tf.add(tf.matmul(x, weights), bias, name="prediction")
    loss = tf.reduce_mean(tf.square(prediction - y), name="loss")
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)

    sess = tf.Session()
    sess.run(tf.global_variables_initializer())
    if args.debugger:
        sess = tf_debug.TensorBoardDebugWrapperSession(sess, args.debugger)
    elif args.debug:
        sess = tf_debug.LocalCLIDebugWrapperSession(sess)

    rng = np.random.default_rng(0)
    for _ in range(args.steps):
        inputs = rng.normal(size=(16, 2))
        sess.run(train, {x: inputs, y: inputs @ [[2.0], [-3.0]] + 0.5})
    (first, second), offset = sess.run([weights, bias])
    print(f"Learned y = {first[0]:.2f} x0 {second[0]:+.2f} x1 {offset:+.2f}")


if __name__ == "__main__":
    main()
