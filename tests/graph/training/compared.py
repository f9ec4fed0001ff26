"""A TF1-style script that `stepgate trace` records. Each argument changes one thing."""

import sys

import numpy as np

from stepgate import tf

ways = sys.argv[1:]
tf.set_random_seed(1)
x, y = tf.placeholder(tf.float32, [None, 8], "x"), tf.placeholder(tf.float32, [None, 1], "y")
start = np.random.default_rng(0)
with tf.name_scope("hidden"):
    w = tf.Variable(start.normal(size=(8, 16)).astype("f") / 3, name="w")
    h = tf.matmul(x, w)
    h = h / (1 + tf.exp(-h)) if "spelled_out" in ways else h * tf.sigmoid(h)
with tf.name_scope("norm"):
    mean = tf.reduce_mean(tf.square(h), 1, keepdims=True)
    h = h * tf.rsqrt(mean + (1e-6 if "epsilon" in ways else 1e-5))  # line: epsilon
with tf.name_scope("head"):
    v = tf.Variable(start.normal(size=(16, 1)).astype("f") / 4, name="v")
    loss = tf.reduce_mean(tf.square(tf.matmul(h, v) - y))
train = tf.train.AdamOptimizer(0.02 if "rate" in ways else 0.01).minimize(loss)  # line: train
data = np.random.default_rng(2 if "data" in ways else 1)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(100):
        batch = data.normal(size=(32, 8)).astype("f")
        session.run(train, {x: batch, y: batch[:, :1]})
        if "crash" in ways:
            raise ValueError("planted")
print("trained to the end")
