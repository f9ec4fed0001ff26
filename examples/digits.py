"""A digit classifier, data-parallel under MPI, whose loss goes NaN.

    stepgate serve
    mpiexec -n 4 python digits.py --debugger 127.0.0.1:6064

Then type `run -f has_inf_or_nan` at the console. `stepgate demo` sets all of this up.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

from stepgate import tf, tf_debug

BATCH_SIZE = 32  # Over all ranks.


def load_data():
    pixels, digits = load_digits(return_X_y=True)
    images = pixels / 16
    images[1203] *= 255  # As in real data, one image is on another scale than the rest.
    return images.astype(np.float32), np.eye(10, dtype=np.float32)[digits]


def dense(inputs, shape, name, rng):
    with tf.name_scope(name):
        weights = tf.Variable(rng.normal(0, 0.1, shape).astype(np.float32), name="weights")
        biases = tf.Variable(tf.zeros(shape[1:]), name="biases")
        return tf.matmul(inputs, weights) + biases


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--debugger", metavar="HOST:PORT", help="a Stepgate server's address")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    rng = np.random.default_rng(0)  # Every rank starts from the same weights.
    images = tf.placeholder(tf.float32, [None, 64], name="images")
    labels = tf.placeholder(tf.float32, [None, 10], name="labels")
    hidden = tf.nn.relu(dense(images, (64, 32), "hidden", rng))
    probabilities = tf.nn.softmax(dense(hidden, (32, 10), "logits", rng))
    with tf.name_scope("loss"):
        log_likelihood = labels * tf.log(probabilities)
        loss = -tf.reduce_mean(tf.reduce_sum(log_likelihood, axis=1))

    optimizer = tf.train.GradientDescentOptimizer(0.5)
    train = optimizer.apply_gradients(
        [
            (tf.mpi.all_reduce(gradient, average=True), variable)
            for gradient, variable in optimizer.compute_gradients(loss)
        ]
    )

    sess = tf.Session()
    sess.run(tf.global_variables_initializer())
    if args.debugger:
        sess = tf_debug.TensorBoardDebugWrapperSession(sess, args.debugger)

    all_images, all_labels = load_data()
    for step in range(args.steps):
        batch = (step * BATCH_SIZE + np.arange(BATCH_SIZE)) % len(all_images)
        mine = np.array_split(batch, tf.mpi.size())[tf.mpi.rank()]
        value, _ = sess.run([loss, train], {images: all_images[mine], labels: all_labels[mine]})
        if tf.mpi.rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
