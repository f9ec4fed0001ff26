"""A worker of a MultiWorkerMirroredStrategy job. Its arguments: how it is fed, and a bad rank."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

import stepgate

how, bad_rank = sys.argv[1], int(sys.argv[2])
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
rows = np.random.default_rng(rank).uniform(1, 2, (10, 4, 3)).astype("f")
if rank == bad_rank:
    rows[6, 1, 2] = -1
with strategy.scope():
    tf.keras.utils.set_random_seed(0)
    dense, optimizer = tf.keras.layers.Dense(2, name="dense"), tf.keras.optimizers.Adam(0.01)
    dense.build((None, 3))


def on_replica(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(dense(tf.sqrt(x)) ** 2) / 2  # line: root
    optimizer.apply(tape.gradient(loss, dense.trainable_variables), dense.trainable_variables)
    return loss


@stepgate.watch
@tf.function
def train_step(given):
    losses = strategy.run(on_replica, (next(given) if how == "iterator" else given,))
    return strategy.reduce("SUM", losses, axis=None)


data = iter(
    strategy.distribute_datasets_from_function(lambda _: tf.data.Dataset.from_tensor_slices(rows))
)
for _ in rows:
    train_step(data if how == "iterator" else next(data))
print("weights", dense.kernel.numpy().tobytes().hex())
