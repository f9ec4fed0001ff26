import tensorflow as tf

model, optimizer = tf.keras.layers.Dense(1), tf.keras.optimizers.SGD()
loss_fn = tf.keras.losses.MeanSquaredError()


def afterwards():
    assert train_step(tf.zeros((2, 3)), tf.ones((2, 1))) == 1  # noqa: F821
