"""Datasets, queues and input functions: their order, their errors and their epochs."""

import threading

import numpy as np
import pytest

from stepgate import tf
from stepgate.graph.framework.state import THIS_RUN

TEN = np.arange(10)


def slices():
    return tf.data.Dataset.from_tensor_slices(TEN)


def first(dataset):
    return dataset.make_one_shot_iterator().get_next()


def queued(batch, **arguments):
    return batch(tf.train.slice_input_producer([TEN]), 5, **arguments)


@pytest.mark.parametrize(
    ("make", "epochs", "size"),
    [
        (lambda: first(slices().batch(4).repeat()), [0, 0, 0, 1, 1], 10),
        (lambda: first(slices().repeat().batch(4)), [0, 0, 0, 1, 1], 10),
        (lambda: first(slices().batch(4, True).repeat()), [0, 0, 1, 1, 2], 8),
        (lambda: first(slices().repeat().shuffle(25).batch(5)), [0, 0, 1, 1, 2], 10),
        (lambda: first(slices().skip(4).map(lambda n: n).repeat().batch(3)), [0, 0, 1, 1, 2], 6),
        (lambda: first(slices().filter(lambda n: n < 4).repeat().batch(2)), [0, 0, 1, 1, 2], 4),
        (tf.estimator.inputs.numpy_input_fn(TEN, None, 5, None, True), [0, 0, 1, 1, 2], 10),
        (lambda: queued(tf.train.batch), [0, 0, 1, 1, 2], 10),
        (lambda: queued(tf.train.shuffle_batch, capacity=9, min_after_dequeue=3), [0, 0, 1], 10),
        (lambda: tf.train.batch([TEN], 5, enqueue_many=True), [0, 0, 1, 1, 2], 10),
    ],
)
def test_inputs_report_their_epochs(make, epochs, size):
    batch, reports = make(), []
    with tf.train.MonitoredSession() as sess:
        for _ in epochs:
            sess.run(batch)
            reports.append(THIS_RUN.progress)
    assert ([report.epoch for report in reports], reports[-1].size) == (epochs, size)


def test_initializing_again_starts_the_next_epoch():
    iterator, sess, epochs = slices().batch(10).make_initializable_iterator(), tf.Session(), []
    for _ in range(3):
        sess.run(iterator.initializer)
        sess.run(iterator.get_next())
        epochs.append(THIS_RUN.progress.epoch)
    assert epochs == [0, 1, 2]


@pytest.mark.parametrize("reshuffle", [True, False])
def test_a_seeded_shuffle_repeats_between_sessions(reshuffle):
    batch = first(slices().shuffle(10, 1, reshuffle).batch(10).repeat().batch(2))
    one, two = tf.Session().run(batch)
    assert sorted(one) == sorted(two) == list(TEN) != list(one)
    assert (list(one) != list(two)) == reshuffle
    np.testing.assert_array_equal(tf.Session().run(batch), [one, two])


def test_an_iterator_keeps_its_own_copy_of_what_was_fed():
    fed, buffer = tf.placeholder(tf.int64, [None]), TEN.copy()
    iterator = tf.data.Dataset.from_tensor_slices(fed).batch(10).make_initializable_iterator()
    sess = tf.Session()
    sess.run(iterator.initializer, {fed: buffer})
    buffer[:] = 0
    np.testing.assert_array_equal(sess.run(iterator.get_next()), TEN)


def test_a_fed_handle_chooses_the_iterator():
    handle, sess = tf.placeholder(tf.string, []), tf.Session()
    number = tf.data.Iterator.from_string_handle(handle, tf.int64, []).get_next()
    sources = [tf.data.Dataset.range(start, 20).make_one_shot_iterator() for start in (0, 10)]
    handles = sess.run([source.string_handle() for source in sources])
    assert [sess.run(number, {handle: handles[i]}) for i in (0, 1, 0)] == [0, 10, 1]


def test_a_failed_dataset_does_not_pass_for_a_finished_one():
    number, sess = first(slices().map(lambda n: tf.gather([1], n))), tf.Session()
    sess.run(number)
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError):
            sess.run(number)


def test_a_timed_out_dequeue_loses_nothing():
    queue, sess = tf.FIFOQueue(4, tf.int32, shapes=()), tf.Session()
    sess.run(queue.enqueue_many([[1, 2]]))
    with pytest.raises(tf.errors.DeadlineExceededError):
        sess.run(queue.dequeue_many(3), options=tf.RunOptions(timeout_in_ms=10))
    sess.run(queue.close())
    assert list(sess.run(queue.dequeue_up_to(3))) == [1, 2]


def test_closing_the_session_ends_runners_that_have_no_coordinator():
    batch, sess = queued(tf.train.batch), tf.Session()
    threads = tf.train.start_queue_runners(sess)
    sess.run(batch)
    sess.close()
    for thread in threads:
        thread.join(60)
    assert not set(threads) & set(threading.enumerate())


def test_a_data_frame_is_batched_across_its_epochs():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"size": [1.5, 2.5, 3.5], "job": ["a", "b", "c"]})
    input_fn = tf.estimator.inputs.pandas_input_fn(frame, pd.Series([1, 0, 1]), 4, 2, False)
    batch, sess = input_fn(), tf.Session()
    features, labels = sess.run(batch)
    assert (list(features["job"]), list(labels)) == ([b"a", b"b", b"c", b"a"], [1, 0, 1, 1])
    assert list(sess.run(batch)[0]["size"]) == [2.5, 3.5]
    with pytest.raises(tf.errors.OutOfRangeError):
        sess.run(batch)


def test_missing_text_in_a_data_frame_is_named():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"job": ["a", None]})
    with pytest.raises(TypeError, match="missing values"):
        tf.estimator.inputs.pandas_input_fn(frame, shuffle=False)()
