"""A small job on the graph engine, with a fault chosen by its first argument."""

import os
import sys
import threading
from contextlib import suppress

import numpy as np

from stepgate import tf

fault = sys.argv[1] if len(sys.argv) > 1 else ""
x = tf.placeholder(tf.float32, [2], name="x")
w = tf.Variable(np.ones(2, np.float32), name="w")
loss = tf.reduce_sum(tf.square(w * tf.log(x)), name="loss")
optimizer = tf.train.GradientDescentOptimizer(0.01)
pairs = optimizer.compute_gradients(loss)
rank = 0
if "PMI_RANK" in os.environ:
    rank = tf.mpi.rank()
    pairs = [(tf.mpi.all_reduce(gradient, average=True), v) for gradient, v in pairs]
train = optimizer.apply_gradients(pairs)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for step in range(10**9 if fault in ("nan", "endless") else 8):
        batch = [2.0 + rank, 3.0 + step % 5]
        if step == 3:
            print("at step 3", os.getpid(), flush=True)
            if fault in ("nan", "brief-nan"):
                batch[0] = -1.0
            elif fault == "raise":
                raise ValueError("a bad row")
            elif fault == "exit":
                sys.exit(7)
            elif fault == "hang" and rank == 1:
                threading.Event().wait()
            elif fault == "caught":
                with suppress(tf.errors.InvalidArgumentError):
                    sess.run(loss)
        sess.run(train, {x: batch})
print("trained")
