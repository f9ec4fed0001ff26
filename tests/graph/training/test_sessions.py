"""Monitored sessions, their hooks, and the Supervisor."""

import logging
import threading

import numpy as np
import pytest

from stepgate import tf
from tests.support.processes import eventually


def training(x=1.0):
    loss = tf.square(tf.Variable(1.0, name="w"), name="loss") * x
    step = tf.train.get_or_create_global_step()
    return loss, tf.train.GradientDescentOptimizer(0.25).minimize(loss, step)


def train_until_stopped(train_op, **arguments):
    with tf.train.MonitoredTrainingSession(**arguments) as sess:
        while not sess.should_stop():
            sess.run(train_op)


def test_checkpoints_and_summaries_follow_their_intervals(tmp_path):
    ones = tf.data.Dataset.from_tensors(1.0).repeat(7)
    loss, train_op = training(ones.make_one_shot_iterator().get_next())
    tf.summary.scalar("cost", loss)
    train_until_stopped(
        train_op, checkpoint_dir=tmp_path, save_checkpoint_steps=3, save_summaries_steps=4
    )
    kept = tf.train.get_checkpoint_state(tmp_path).all_model_checkpoint_paths
    assert [path.rpartition("-")[2] for path in kept] == ["0", "3", "6", "7"]
    (file,) = tmp_path.glob("events.out.tfevents.*")
    events = [(e.step, v) for e in tf.train.summary_iterator(file) for v in e.summary.value]
    assert [(step, v.simple_value) for step, v in events if v.tag == "cost"] == [(1, 1), (5, 4**-4)]


def test_an_event_file_has_tensorboards_framing(tmp_path):
    tf.summary.FileWriter(tmp_path).add_event(tf.Event(step=3))
    (file,) = tmp_path.iterdir()
    # What TensorFlow's record writer gives for the same event.
    assert file.read_bytes().endswith(bytes.fromhex("020000000000000078270b341003c0a6d28d"))


def test_the_standard_hooks_feed_log_and_finish(caplog):
    x = tf.placeholder(tf.float32, [])
    _, train_op = training(x)
    final = tf.train.FinalOpsHook("w:0")
    hooks = [
        tf.train.FeedFnHook(lambda: {x: 1.0}),
        tf.train.LoggingTensorHook(["loss"], every_n_iter=2),
        tf.train.StopAtStepHook(num_steps=3),
        final,
    ]
    with caplog.at_level(logging.INFO, "tensorflow"):
        train_until_stopped(train_op, hooks=hooks)
    assert [message.split(" (")[0] for message in caplog.messages] == [
        "loss = 1.0",
        "loss = 0.0625",
    ]
    assert final.final_ops_values == 0.125


def test_a_nan_loss_raises_and_is_not_saved(tmp_path):
    loss, train_op = training(np.nan)
    with pytest.raises(tf.train.NanLossDuringTrainingError):
        train_until_stopped(train_op, checkpoint_dir=tmp_path, hooks=[tf.train.NanTensorHook(loss)])
    assert tf.train.load_variable(tmp_path, "w") == 1


@pytest.mark.parametrize("manager", ["monitored", "supervised"])
def test_a_queue_runners_failure_is_raised_and_ends_the_threads(manager):
    before = set(threading.enumerate())
    batch = tf.train.batch([tf.check_numerics(tf.random_normal([]) / 0, "bad input")], 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad input"):  # noqa: SIM117
        with (
            tf.train.MonitoredSession()
            if manager == "monitored"
            else tf.train.Supervisor().managed_session()
        ) as sess:
            sess.run(batch)
    assert set(threading.enumerate()) <= before


def test_a_supervisor_resumes_and_ends_quietly_with_its_input(tmp_path):
    rows = tf.train.slice_input_producer([np.ones(6, np.float32)], num_epochs=1)
    _, train_op = training(tf.reduce_mean(tf.train.batch(rows, 2)))
    supervisor = tf.train.Supervisor(logdir=tmp_path, save_model_secs=0)
    for _ in range(2):
        with supervisor.managed_session() as sess:
            while True:
                sess.run(train_op)
                supervisor.saver.save(sess, supervisor.save_path, supervisor.global_step)
    assert tf.train.load_variable(tmp_path, "global_step") == 6


def test_a_supervisor_saves_in_the_background_and_passes_errors_on(tmp_path):
    training()
    with pytest.raises(KeyError), tf.train.Supervisor(logdir=tmp_path).managed_session():
        eventually(lambda: tf.train.latest_checkpoint(tmp_path))
        raise KeyError
    assert tf.train.load_variable(tmp_path, "w") == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: tf.train.MonitoredTrainingSession(is_chief=False),
        lambda: tf.train.MonitoredTrainingSession(master="grpc://localhost"),
        lambda: tf.train.ExponentialMovingAverage(0.9, zero_debias=True),
        lambda: tf.layers.batch_normalization(tf.ones([1, 1]), renorm=True),
        lambda: tf.estimator.LinearRegressor(
            [tf.feature_column.numeric_column("x")], warm_start_from="a"
        ),
        lambda: tf.data.Dataset.range(3).interleave,
        lambda: tf.keras.Sequential().fit,
        lambda: tf.train.import_meta_graph,
    ],
)
def test_what_is_lacking_says_so(call):
    with pytest.raises((NotImplementedError, AttributeError), match="lacks"):
        call()
