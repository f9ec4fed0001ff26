"""TensorFlow 2 loops of their own, each as a tf.function and eagerly."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from stepgate_client import CommandError
from tests.support.fixtures import line_of

pytestmark = pytest.mark.frameworks
HERE, BAD_STEP = Path(__file__), 2


@pytest.fixture(params=["function", "eager"])
def compiled(request):
    return tf.function if request.param == "function" else lambda step: step


def batches(planted, bad_step=BAD_STEP):
    rows = np.random.default_rng(0).uniform(1, 2, (5, 4, 3)).astype("f")
    rows[bad_step, 2] = planted
    return rows


def forward(x, w):
    return tf.math.log(x) * w  # line: forward


def backward(x, w):
    scaled = x * w
    root = tf.sqrt(scaled)  # line: backward
    return root + 1


@tf.function
def inner(x, w):
    return tf.sqrt(x * w)  # line: inner


def in_inner(x, w):
    return inner(x, w) * 2


def in_branch(x, w):
    if tf.reduce_min(x) < 0.5:
        x = 1 / x  # line: branch
    return x * w


def after_loop(x, w):
    for _ in tf.range(2):
        x = x * w
    return tf.math.log(x)  # line: loop


def training(model, rows, compiled, **options):
    def train(watch):
        w, optimizer = tf.Variable(tf.ones(3), name="w"), tf.keras.optimizers.Adam(0.01)

        def step(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(batch["x"], w))
            optimizer.apply(tape.gradient(loss, [w]), [w])
            return tf.reduce_mean(tf.cast(batch["x"] > 1.5, "float32")), loss

        step = watch(compiled(step), **options)
        for x in rows:
            step({"x": tf.constant(x)})
        return [each.numpy().tobytes() for each in (w, *optimizer.variables)]

    return train


def alone(train):
    return train(lambda step: step)


@pytest.mark.parametrize(
    ("model", "planted", "phase", "label"),
    [
        (forward, 0, "forward", "forward"),
        (backward, 0, "backward", "backward"),
        (in_inner, -1, "forward", "inner"),
        (in_inner, 0, "backward", "inner"),
        (in_branch, 0, "forward", "branch"),
        (after_loop, -1, "forward", "loop"),
    ],
)
def test_a_nan_is_named_and_skipped(start, compiled, model, planted, phase, label):
    rows = batches(planted)
    job = start(training(model, rows, compiled))

    found = job.first_fault()

    seen = found["step"], found["phase"], found["line"], found["evidence"]
    assert seen == (BAD_STEP, phase, line_of(HERE, label), "replayed"), found["message"]
    job("skip")
    assert job.finish() == alone(training(model, np.delete(rows, BAD_STEP, 0), compiled))


def test_an_eager_step_that_takes_models_in_turn_is_checked_throughout(start):
    def train(watch):
        models = [tf.Variable(tf.ones(3), name=name) for name in "ab"]

        @watch
        def step(x, w):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(forward(x, w))
            w.assign_sub(0.01 * tape.gradient(loss, w))
            return loss

        for number in range(24):
            step(tf.fill([3], 0.0 if number == 20 else 2.0), models[number % 2])

    assert start(train).first_fault()["step"] == 20


def test_a_bad_input_in_the_first_step_is_blamed_and_can_be_mended(start, compiled):
    job = start(training(forward, batches(np.nan, 0), compiled))

    found = job.first_fault()

    assert (found["step"], found["phase"], found["subject"]) == (0, "input", "batch/x")
    job("set batch/x = 2")
    job("step")
    np.testing.assert_allclose(job.console.tensor("loss"), np.log(2), 1e-6)


def test_with_no_copy_a_nan_is_caught_and_no_op_is_blamed(start, compiled):
    job = start(training(forward, batches(0), compiled, copy_donated=False))

    found = job.first_fault()

    assert (found["step"], found["op"]) == (BAD_STEP, None) and "copy_state=True" in found["fix"]
    with pytest.raises(CommandError, match="update has begun"):
        job("skip")


def test_looking_inside_changes_no_bit_and_runs_no_python_again(start, compiled, capfd):
    def train(watch):
        tf.keras.utils.set_random_seed(0)
        layers, calls = tf.keras.layers, itertools.count()
        model = tf.keras.Sequential(
            [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5)]
        )
        optimizer, mean = tf.keras.optimizers.SGD(0.1, 0.9), tf.keras.metrics.Mean()
        data = iter(tf.data.Dataset.from_tensor_slices(batches(1)))

        def step(x):
            next(calls)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x + tf.random.normal([3]), training=True) ** 2)
            optimizer.apply(
                tape.gradient(loss, model.trainable_variables), model.trainable_variables
            )
            mean.update_state(loss)
            tf.print("printed")

        step = watch(compiled(step))
        for _ in range(5):
            step(next(data))
        return [each.numpy().tobytes() for each in (*model.variables, *mean.variables)], next(calls)

    job = start(train)
    for _ in range(3):
        job("step")
        assert any("MatMul" in row["name"] for row in job("lt --all")["tensors"])

    debugged = job.finish()
    assert capfd.readouterr().err.count("printed") == 5
    assert debugged == alone(train)


def test_a_method_is_watched_for_each_instance(lab, start):
    import stepgate

    class Trainer:
        w = None

        @stepgate.watch
        @tf.function
        def step(self):
            self.w = tf.Variable(1.0) if self.w is None else self.w
            return self.w.assign_add(1.0)

    one, other = Trainer(), Trainer()

    assert [float(each.step()) for each in (one, other, one)] == [2, 2, 3]


@pytest.mark.parametrize("returned", ["recall", "total"])
def test_a_lone_result_is_the_loss_only_if_a_gradient_flows_through_it(start, compiled, returned):
    def train(watch):
        w = tf.Variable(tf.ones(3), name="w")

        @watch
        @compiled
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x + 1) * w)
            w.assign_sub(0.01 * tape.gradient(loss, w))
            positives = tf.reduce_sum(tf.cast(x * w > 0.5, "float32"))
            return positives / positives if returned == "recall" else loss / tf.reduce_max(x)

        for value in (1.0, 1.0, 0.0, 1.0, 1.0):
            step(tf.fill([3], value))

    job = start(train)
    found = job("step 4").get("findings", [])
    assert [each["step"] for each in found] == ([] if returned == "recall" else [2])
    job.finish()


def test_a_complex_weight_is_checked(start, compiled):
    def train(watch):
        w = tf.Variable(tf.ones(3, "complex64"), name="w")
        step = watch(compiled(lambda x: [w.assign_sub(0.01j * tf.complex(x, 0.0)), None][1]))
        for value in (1.0, 1.0, np.nan, 1.0):
            step(tf.fill([3], value))

    job = start(train)
    found = job.first_fault()
    assert (found["step"], found["op"]) == (2, "x")
    job.finish()


def test_a_replay_buffer_is_not_searched_for_inputs(start):
    def train(watch):
        w = tf.Variable(1.0, name="w")
        step = watch(lambda x, buffer: w.assign_sub(x * buffer[0][0]))
        for _ in range(3):
            step(tf.constant(0.1), [(np.float32(1), np.ones(2))] * 1000)

    job = start(train)
    job("step")
    names = {row["name"] for row in job("lt --all")["tensors"]}
    assert "x" in names and not any(name.startswith("buffer") for name in names)
    job.finish()
