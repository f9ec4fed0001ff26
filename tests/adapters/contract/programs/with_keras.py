"""The contract's model in Keras, on the backend that KERAS_BACKEND names."""

import common
import keras
import numpy as np

import stepgate


def train(address, batches):
    if address:
        stepgate.connect(address)
    log = keras.layers.Lambda(lambda x: keras.ops.log(x), name="log")  # line: log
    linear = keras.layers.Dense(1, use_bias=False, name="linear")
    model = keras.Sequential([keras.Input([3]), log, linear])
    model.set_weights([common.START])
    model.compile(keras.optimizers.SGD(common.RATE), "mse")
    for first in range(0, len(batches), common.STEPS_PER_EPOCH):
        epoch = batches[first : first + common.STEPS_PER_EPOCH]
        x, y = map(np.concatenate, zip(*epoch, strict=True))
        tell = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs, first=first: common.tell(first + batch)
        )
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[tell])
        if first + common.STEPS_PER_EPOCH == common.HEALTHY_STEPS:
            common.report(model.get_weights()[0])


common.main(train)
