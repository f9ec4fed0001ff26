"""One model in three frameworks, for `stepgate trace`. Further arguments each change one thing."""

import sys

import numpy as np

import stepgate

framework, *ways = sys.argv[1:]
rate = 0.011 if "rate" in ways else 0.01
data = np.random.default_rng(2 if "data" in ways else 1).normal(size=(320, 8)).astype("f")
seed = 1 + ("seed" in ways)


def activation(x, ops):
    if "tanh" in ways:
        return ops.tanh(x)
    return x / (1 + ops.exp(-x)) if "spelled_out" in ways else x * (1 + ops.tanh(x / 2)) / 2


def with_jax():
    import jax
    import optax

    start, optimizer = np.random.default_rng(seed), optax.adam(rate)
    shapes = {"w": (8, 16), "v": (16, 1)}
    params = {name: jax.numpy.array(start.normal(size=each) / 3) for name, each in shapes.items()}

    def loss_of(params, x):
        return ((activation(x @ params["w"], jax.numpy) @ params["v"] - x[:, :1]) ** 2).mean()

    def step(params, state, x):
        loss, gradients = jax.value_and_grad(loss_of)(params, x)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    step, state = stepgate.watch(jax.jit(step, donate_argnums=(0, 1))), optimizer.init(params)
    for batch in np.split(data, 10):
        params, state, _ = step(params, state, batch)


def with_tensorflow():
    import tensorflow as tf

    start = np.random.default_rng(seed)
    w, v = (tf.Variable(start.normal(size=n) / 3, dtype="float32") for n in ((8, 16), (16, 1)))
    optimizer = tf.keras.optimizers.Adam(rate)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((activation(x @ w, tf) @ v - x[:, :1]) ** 2)
        optimizer.apply(tape.gradient(loss, [w, v]), [w, v])
        return loss

    step = stepgate.watch(tf.function(step))
    for batch in np.split(data, 10):
        step(batch)


def with_keras():
    import keras

    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(16, lambda x: activation(x, keras.ops))
    model = keras.Sequential([keras.Input((8,)), hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    model.fit(data, data[:, :1], shuffle=False, verbose=0)


globals()[f"with_{framework}"]()
sys.exit("The trace did not end the job.")
