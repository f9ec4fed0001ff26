"""What recorded answers cannot show of cells: dropout, a user's own, and the size of a loop."""

import tracemalloc

import numpy as np
import pytest

from stepgate import tf

cells = tf.nn.rnn_cell


def run(fetches, feeds=None):
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        return sess.run(fetches, feeds)


class Summing(cells.RNNCell):
    """As old scripts write one: no call to the base class, and a variable made in each step."""

    state_size = output_size = property(lambda self: 1)

    def __init__(self):
        pass

    def __call__(self, inputs, state, scope=None):
        total = state + inputs * tf.get_variable("gain", initializer=lambda: 2.0)
        return total, total


def test_a_cell_of_ones_own_runs_unrolled_and_in_a_loop():
    x = tf.constant([[[1.0], [2.0], [3.0]]])
    looped, _ = tf.nn.dynamic_rnn(Summing(), x, dtype=tf.float32)
    unrolled, _ = tf.nn.static_rnn(Summing(), tf.unstack(x, axis=1), dtype=tf.float32, scope="s")
    assert [np.ravel(y).tolist() for y in run([looped, unrolled])] == [[2, 6, 12]] * 2


def test_dropout_spares_an_lstms_memory():
    cell = cells.DropoutWrapper(cells.BasicLSTMCell(64), 1.0, 0.5, 0.5, seed=1)
    output, state = run(cell(tf.ones([1, 3]), cell.zero_state(1, tf.float32)))
    assert state.c.all()
    assert not state.h.all()
    assert not np.array_equal(output == 0, state.h == 0)


def test_a_batch_of_no_steps_keeps_its_state():
    x = tf.placeholder(tf.float32, [2, None, 3])
    outputs, state = tf.nn.dynamic_rnn(cells.GRUCell(4), x, initial_state=tf.ones([2, 4]))
    outputs, state = run([outputs, state], {x: np.zeros((2, 0, 3))})
    assert outputs.shape == (2, 0, 4)
    assert state.all()


def test_a_long_sequence_is_not_copied_at_each_step():
    x = tf.placeholder(tf.float32, [None, 1000])
    (gradient,) = tf.gradients(tf.map_fn(tf.tanh, x), x)
    values = np.zeros((200, 1000), np.float32)
    tracemalloc.start()
    try:
        assert run(gradient, {x: values}).all()
        assert tracemalloc.get_traced_memory()[1] < 20 * values.nbytes
    finally:
        tracemalloc.stop()


def test_a_list_of_cells_is_refused_with_advice():
    with pytest.raises(TypeError, match="MultiRNNCell"):
        tf.nn.dynamic_rnn([cells.GRUCell(1)], tf.zeros([1, 1, 1]), dtype=tf.float32)
