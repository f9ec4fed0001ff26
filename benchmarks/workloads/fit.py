"""The MLPs under Keras's `fit` on JAX. It runs on a thread, one call at a time."""

import os
import threading
from collections.abc import Callable
from itertools import cycle

import stepgate
from benchmarks.workloads import data

GROUP = 8


def build(size: str, variant: str, address: str) -> Callable[[], object]:
    """The size "grouped" is the medium model, with GROUP steps in each call."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    group, size = (GROUP, "medium") if size == "grouped" else (1, size)
    go, done = threading.Semaphore(0), threading.Semaphore(0)

    class Turns(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            float(logs["loss"])
            done.release()
            go.acquire()

    if variant == "armed":
        stepgate.connect(address)
    *hidden, last = (len(biases) for _, biases in data.layers(size))
    dense = keras.layers.Dense
    model = keras.Sequential([*(dense(width, "relu") for width in hidden), dense(last)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(data.RATE), loss, steps_per_execution=group)
    callbacks = [Turns(), *[keras.callbacks.TerminateOnNaN()] * (variant == "terminate-on-nan")]
    batches = (tuple(each) for each in cycle(data.batches(size)))
    options = {"callbacks": callbacks, "verbose": 0, "steps_per_epoch": 10**7}
    threading.Thread(target=model.fit, args=[batches], kwargs=options, daemon=True).start()
    done.acquire()

    def step() -> None:
        go.release()
        done.acquire()

    return step
