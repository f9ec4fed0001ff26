"""Keras jobs, one after another in one process, each at a server address that the test gives.

It reads `NAME ADDRESS` from its standard input, trains, and prints one line.
"""

import sys

import keras
import numpy as np
from keras import layers, ops

import stepgate
from stepgate.adapters.keras import DebugCallback, install

BAD_STEP, BATCH = 5, 4
VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
CAN_GROUP = keras.backend.backend() != "torch" or VERSION >= (3, 16)


def data(planted=None):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 2, (7 * BATCH - 1, 6)).astype(np.float32)
    if planted is not None:
        x[BAD_STEP * BATCH] = planted
    return x, rng.uniform(0.5, 2, (len(x), 1)).astype(np.float32)


def fit(model, arrays, callbacks, loss="mse", steps_per_execution=1, **options):
    group = steps_per_execution if CAN_GROUP else 1
    model.compile(keras.optimizers.Adam(0.01), loss, steps_per_execution=group)
    model.fit(
        *arrays, BATCH, options.pop("epochs", 1), 0, callbacks, **{"shuffle": False, **options}
    )
    return [ops.convert_to_numpy(each) for each in (*model.variables, *model.optimizer.variables)]


def finite(weights):
    return all(np.isfinite(each).all() for each in weights)


def healthy(address):
    """Random layers, running statistics, no Input, shuffling, validation, three steps a call."""

    def train(callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [
                layers.Reshape([6, 1]),
                layers.Conv1D(4, 3, name="conv", kernel_regularizer="l2"),
                layers.BatchNormalization(name="norm"),
                layers.Dropout(0.25, name="drop"),
                layers.SimpleRNN(3, name="rnn"),
                layers.Dense(1, name="out"),
            ]
        )
        options = {"epochs": 2, "shuffle": True, "validation_data": data()}
        weights = fit(model, data(), callbacks, steps_per_execution=3, **options)
        return [each.tobytes() for each in weights]

    return train([]) == train([DebugCallback(address)])


class SqrtLayer(layers.Layer):
    def call(self, x):  # line: root
        return ops.sqrt(x)


class ResidualBlock(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.scale = layers.Dense(6, use_bias=False, kernel_initializer="ones", name="scale")
        self.root = SqrtLayer(name="root")

    def build(self, shape):
        self.scale.build(shape)

    def call(self, x):
        return self.root(self.scale(x) * 2) + x


def blocks():
    x = keras.Input([6])
    return keras.Model(x, layers.Dense(1, name="out")(ResidualBlock(name="block")(x)))


def backward(address):
    return finite(fit(blocks(), data(0), [DebugCallback(address)], steps_per_execution=4))


def bad_input(address):
    return finite(fit(blocks(), data(np.nan), [DebugCallback(address)]))


def not_copied(address):
    return finite(fit(blocks(), data(0), [DebugCallback(address, copy_state=False)]))


def ratio(y, prediction):  # line: ratio
    return ops.mean(prediction / y)


def own_loss(address):
    (x, _), (y, _) = data(), data(0)
    return finite(fit(blocks(), (x, y[:, :1]), [DebugCallback(address)], loss=ratio))


def guarded(x, address, earlier=0):
    """The loss scale's optimizer leaves out an update whose gradients are not finite."""
    model, y = blocks(), np.ones((len(x), 1), np.float32)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-5), 2.0), "mse")
    for callbacks in [[]] * earlier + [[DebugCallback(address)]]:
        model.fit(x, y, BATCH, 1, 0, callbacks, shuffle=False)
    return finite(model.get_weights())


def dropped(address):
    return guarded(np.concatenate([data(-1)[0], data()[0], data()[0]]), address)


def always_dropped(address):
    return guarded(np.concatenate([data()[0][: 2 * BATCH], -data()[0], -data()[0]]), address)


def resumed(address):
    return guarded(data()[0], address, earlier=2)


def accumulating(address):
    """A second fit, which ends part-way through an update's batches, as the first did."""
    model = blocks()
    model.compile(keras.optimizers.SGD(1e-5, gradient_accumulation_steps=2), "mse")
    for callbacks in ([], [DebugCallback(address)]):
        model.fit(*data(), BATCH, 1, 0, callbacks)
    return finite(model.get_weights())


def same_bits(address):
    def train(callbacks):
        keras.utils.set_random_seed(0)
        return [each.tobytes() for each in fit(blocks(), data(), callbacks, steps_per_execution=3)]

    return train([]) == train([DebugCallback(address)])


class Counted(keras.callbacks.Callback):
    """Counts the steps that the backend was asked to run one at a time."""

    alone = 0

    def __init__(self, ours):
        super().__init__()
        self._ours = ours

    def on_epoch_begin(self, epoch, logs=None):
        backend = self._ours._training._fit.backend
        backend.run = lambda batch: self._run(backend, batch)

    def _run(self, backend, batch):
        self.alone += 1
        return type(backend).run(backend, batch)


def stays_grouped(address):
    """Seven batches an epoch: two groups of three, and one that is left over."""

    def train(callbacks):
        keras.utils.set_random_seed(0)
        weights = fit(blocks(), data(), callbacks, steps_per_execution=3, epochs=4)
        return [each.tobytes() for each in weights]

    counted = Counted(ours := DebugCallback(address))
    same = train([]) == train([ours, counted])
    return same and (counted.alone <= 3 + 4 + 3 or keras.backend.backend() == "torch")


class TwoOptimizers(keras.Sequential):
    """The second one is no part of `compile`."""

    def train_step(self, batch):
        logs = super().train_step(batch)
        self.second.apply([self.trainable_weights[0] / 100], self.trainable_weights[:1])
        return logs


def never_undone(address):
    """A spike in a group that has state of its own, on TensorFlow."""
    import tensorflow as tf

    def train(kind, layer, callbacks):
        keras.utils.set_random_seed(0)
        model = kind([keras.Input([6]), layer, layers.Dense(1)])
        model.second = keras.optimizers.Adam()
        x, y = (np.tile(each[:24], (20, 1)) for each in data())
        y[400] = 1e4
        return [each.tobytes() for each in fit(model, (x, y), callbacks, steps_per_execution=3)]

    noisy = layers.Lambda(lambda x: x + tf.random.normal([], seed=1) / 100)
    cases = [(TwoOptimizers, layers.Identity()), (keras.Sequential, noisy)]
    return all(train(*each, []) == train(*each, [DebugCallback(address)]) for each in cases)


class Auxiliary(keras.Model):
    """One head is built only in training, and each call is counted."""

    def __init__(self):
        super().__init__()
        self.head, self.aux, self.calls = layers.Dense(1), layers.Dense(1), Calls()

    def call(self, x, training=False):
        self.calls.count += 1
        if training:
            self.add_loss(ops.mean(self.aux(x) ** 2))
        return self.head(x)


class Calls:
    count = 0


class OwnFunction(keras.Sequential):
    def make_train_function(self, force=False):
        import tensorflow as tf

        self.train_function = tf.function(lambda iterator: self.train_step(next(iterator)))


class Centred(keras.Sequential):
    """A variable has its first value from the first batch."""

    def train_step(self, batch):
        import tensorflow as tf

        if not hasattr(self.calls, "mean"):
            self.calls.mean = tf.Variable(tf.reduce_mean(batch[0], 0), trainable=False)
        return super().train_step((batch[0] - self.calls.mean, batch[1]))


class Freezes(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.layers[-2].trainable = not epoch
        self.model.make_train_function(force=True)


def unchanged(address):
    """On TensorFlow, models that only train alike if Keras's own function is left as it is."""
    import tensorflow as tf

    def noisy():
        noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(6,))
        return keras.Sequential([keras.Input([6]), noise, layers.Dense(1)])

    def centred():
        model = Centred([keras.Input([6]), layers.Dense(1)])
        model.calls = Calls()
        return model

    def train(make, options, own, callbacks):
        keras.utils.set_random_seed(0)
        (model := make()).compile("adam", "mse", **options)
        rows = tf.data.Dataset.from_tensor_slices(data()).filter(lambda *_: True).batch(BATCH)
        for _ in range(2):  # The rows do not tell their number, so the step meets their end.
            model.fit(rows, epochs=2, verbose=0, callbacks=[*own, *callbacks])
        calls = getattr(model, "calls", Calls).count
        return calls, [each.tobytes() for each in model.get_weights()]

    cases = [
        (Auxiliary, {}, []),
        (Auxiliary, {"run_eagerly": True}, []),
        (noisy, {"steps_per_execution": 3}, []),
        (lambda: OwnFunction([keras.Input([6]), layers.Dense(1)]), {}, []),
        (centred, {}, []),
        (centred, {"steps_per_execution": 3}, []),
        (blocks, {"steps_per_execution": 2}, [Freezes()]),
    ]
    return all(train(*each, []) == train(*each, [DebugCallback(address)]) for each in cases)


def untraceable(address):
    """The model makes a variable, and then fails."""
    model = keras.Sequential([layers.Dense(2), layers.Dense(1)])
    try:
        fit(model, data(), [DebugCallback(address)], loss=lambda y, prediction: {}["no such key"])
    except KeyError as error:
        return "no such key" in str(error)
    return False


def mirrored(address):
    """It must come first in its process, which has one CPU device once TensorFlow has started."""
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        return finite(fit(blocks(), data(np.nan), [DebugCallback(address)]))


def second_optimizer(address):
    model = TwoOptimizers([keras.Input([6]), layers.Dense(1)])
    model.second = keras.optimizers.Adam()
    return finite([*fit(model, data(np.nan), [DebugCallback(address)]), *model.second.variables])


def after_a_huge_loss(address):
    x, y = data()
    y[BATCH] = 1e6
    return finite(fit(blocks(), (x, y), [DebugCallback(address)]))


def first_step_eagerly(address):
    (model := blocks()).compile("adam", "mse", run_eagerly=True)
    x, y = (each[BAD_STEP * BATCH :] for each in data(0))
    model.fit(x, y, BATCH, 1, 0, [DebugCallback(address)], shuffle=False)
    return finite(model.get_weights())


def wide(address):
    """A kernel too large to fetch whole, so that the backend summarises it."""
    model = keras.Sequential([keras.Input([6]), layers.Dense(2**14, name="wide"), layers.Dense(1)])
    return finite(fit(model, data(), [DebugCallback(address)]))


def connected(address):
    """Three fits, with our callback added by itself, given as well, and in a CallbackList."""
    stepgate.connect(address)
    install()
    model, own = blocks(), []
    fit(model, data(), own, validation_data=data())
    fit(model, data(), [DebugCallback()])
    container = keras.callbacks.CallbackList(add_history=True, model=model, steps=7)
    fit(model, data(), container)
    fit(model, data(), None)
    return own == [] and len(container.callbacks) == 1


for line in sys.stdin:
    name, server = line.split()
    print(name, globals()[name](server), flush=True)
