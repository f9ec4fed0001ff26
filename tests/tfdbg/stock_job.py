"""Programs that use nothing but TensorFlow: `stock_job.py ADDRESS PROGRAM FILE_OR_RANK`."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import debug

STEPS, BAD_STEP = 8, 5
tf.disable_eager_execution()


def classifier():
    x = tf.placeholder(tf.float32, [4, 3], name="x")
    labels = tf.constant(np.eye(4, 2, dtype=np.float32))
    weights = tf.Variable(np.arange(6, dtype=np.float32).reshape(3, 2) / 10, name="weights")
    odds = tf.nn.softmax(tf.matmul(x, weights), name="odds")
    loss = tf.negative(tf.reduce_sum(labels * tf.log(odds)), name="loss")  # the bad line
    return x, weights, odds, loss, tf.train.GradientDescentOptimizer(0.1).minimize(loss)


def batch(step, scale=1.0):
    return np.random.default_rng(step).normal(size=(4, 3)) * scale


def nan(address, file):
    """A hand-written cross-entropy that goes NaN; then a 64 MiB tensor in a graph of many ops."""
    x, _, odds, loss, train = classifier()
    session = debug.TensorBoardDebugWrapperSession(tf.Session(), address)
    session.run(tf.global_variables_initializer())
    returned = {}
    for step in range(STEPS):
        feed = {x: batch(step, 1e5 if step == BAD_STEP else 1)}
        returned[f"odds{step}"], returned[f"loss{step}"], _ = session.run([odds, loss, train], feed)

    def deep(depth):
        return deep(depth - 1) if depth else [tf.no_op(name="pad") for _ in range(7000)]

    deep(120)
    seed = tf.placeholder(tf.float32, [], name="seed")
    doubled = tf.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v * 2), [0, seed])[1]
    fetches = {"big": tf.random.uniform([4096, 4096]) * seed, "text": tf.as_string([seed, doubled])}
    for name in ("float16", "bfloat16", "float64", "int8", "int64", "bool", "complex64"):
        fetches[name] = tf.cast([seed, doubled], name)
    fetches = {name: tf.identity(value, name=f"out_{name}") for name, value in fetches.items()}
    for name, value in session.run(fetches, {seed: 1.5}).items():
        returned[name] = np.array(value.tolist(), "S") if name == "text" else value
    returned["bfloat16"] = returned["bfloat16"].astype(np.float32)
    np.savez(file, **returned)

    from tensorflow.python.profiler import tfprof_logger

    print(tfprof_logger.merge_default_with_oplog(session.graph).ByteSize())


def hooks(address, rank):
    """Trains under each hook, and prints whether the weights equal those of a plain session."""
    x, weights, _, loss, train = classifier()

    def trained(*hooks):
        with tf.train.MonitoredSession(hooks=hooks) as session:
            for step in range(STEPS):
                session.run([loss, train], {x: batch(step, 1 + int(rank))})
            return session.run(weights)

    plain = trained()
    for hook in (
        debug.TensorBoardDebugHook(address),
        debug.GrpcDebugHook(f"{address}/ungated/w{rank}-of-2", lambda *_: debug.WatchOptions()),
        debug.TensorBoardDebugHook(
            f"{address}/gated/w{rank}-of-2", send_traceback_and_source_code=False
        ),
    ):
        print(np.array_equal(trained(hook), plain))


if __name__ == "__main__":
    {"nan": nan, "hooks": hooks}[sys.argv[2]](sys.argv[1], *sys.argv[3:])
