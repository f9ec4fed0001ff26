"""The backward walk, through branches and loops too, against finite differences."""

import numpy as np
import pytest

from stepgate import tf


def loop(turns, body, start):
    return tf.while_loop(lambda i, _: i < turns, lambda i, h: (i + 1, body(i, h)), [0, start])[1]


def nested_cond(x):
    inner = lambda: tf.cond(x[1] > 0, lambda: x * x, lambda: tf.exp(x))  # noqa: E731
    return tf.cond(x[0] > 0, inner, lambda: tf.ones_like(x)) * x


def cond_in_loop(x):
    return loop(3, lambda i, h: tf.cond(h[0] > 0, lambda: tf.tanh(h) - x, lambda: h * x), x)


def loop_in_cond(x):
    return tf.cond(x[0] > 0, lambda: loop(2, lambda i, h: h * x, x), lambda: -x)


def loop_in_loop(x):
    return loop(3, lambda i, h: loop(i, lambda j, g: tf.tanh(g * h + x), h) * x, x)


def loop_that_never_turns(x):
    return loop(0, lambda i, h: h * x, x * 2)


def loop_that_swaps(x):
    body = lambda i, a, b: (i + 1, b * x, x)  # noqa: E731
    return tf.while_loop(lambda i, a, b: i < 3, body, [0, x * x, tf.ones_like(x)])[1]


def loop_that_gathers(x):
    return loop(2, lambda i, total: total + tf.gather(x, i) ** 2, tf.zeros([], tf.float64))


def gradient_in_loop(x):
    return loop(2, lambda i, h: h - 0.1 * tf.gradients(tf.reduce_sum(h * h * x), h)[0], x)


def scan_of_map(x):
    return tf.scan(lambda state, row: tf.tanh(state * row), tf.map_fn(lambda row: row * x, x))


def slope_of_cond(x):
    return tf.gradients(nested_cond(x), x)[0]


def slope_of_sparse_sum(x):
    y = tf.reduce_sum(tf.gather(x, [0, 0]) ** 3) * tf.reduce_sum(tf.gather(x, [1]) ** 2)
    return tf.convert_to_tensor(tf.gradients(y, x)[0])


@pytest.mark.parametrize(
    "build",
    [
        nested_cond,
        cond_in_loop,
        loop_in_cond,
        loop_in_loop,
        loop_that_never_turns,
        loop_that_swaps,
        loop_that_gathers,
        gradient_in_loop,
        scan_of_map,
        slope_of_cond,
        slope_of_sparse_sum,
    ],
)
def test_against_finite_differences(sess, build):
    x = tf.placeholder(tf.float64, [2])
    y = tf.reduce_sum(build(x))
    slope = tf.convert_to_tensor(tf.gradients(y, x)[0])
    for point in np.array([[0.7, 0.4], [0.7, -0.4], [-0.7, 0.4]]):
        nudges = np.eye(2) * 1e-6
        expected = [(y.eval({x: point + d}) - y.eval({x: point - d})) / 2e-6 for d in nudges]
        np.testing.assert_allclose(slope.eval({x: point}), expected, rtol=1e-5, atol=1e-8)


def test_a_gradient_built_in_a_branch_passes_through_another(sess):
    x, go = tf.placeholder(tf.float32, []), tf.placeholder(tf.bool, [])
    y = tf.cond(x > 0, lambda: x * x, lambda: 3 * x)
    slope = tf.cond(go, lambda: tf.gradients(y, x)[0], lambda: -1.0)
    got = [slope.eval({x: value, go: on}) for value, on in ((2, True), (-2, True), (2, False))]
    assert got == [4, 3, -1]


def test_the_backward_pass_reuses_the_random_numbers_of_a_loop(sess):
    x = tf.constant(1.0)
    y = loop(3, lambda i, h: h * tf.random_uniform([], 1, 2), x)
    value, slope = sess.run([y, tf.gradients(y, x)[0]])
    assert slope == pytest.approx(value)


def test_gradients_of_two_lookups_stay_sparse(sess):
    table = tf.Variable(np.ones((1000, 2), np.float32))
    (grad,) = tf.gradients([tf.gather(table, [3]), tf.gather(table, [5, 3])], table)
    table.initializer.run()
    assert sorted(sess.run(grad).indices) == [3, 3, 5]


def test_stops_and_missing_paths(sess):
    a = tf.constant(1.0)
    b, unrelated = 2 * a, tf.constant([1.0, 1.0])
    assert sess.run(tf.gradients(a + b, [a, b])) == [3, 1]
    assert sess.run(tf.gradients(a + b, [a, b], stop_gradients=[b])) == [1, 1]
    assert tf.gradients(tf.cast(tf.cast(a, tf.int32), tf.float32), [a, unrelated]) == [None, None]
    assert tf.gradients(a, unrelated, unconnected_gradients="zero")[0].eval().tolist() == [0, 0]


def test_a_second_gradient_of_a_loop_is_refused(sess):
    x = tf.constant(2.0)
    (slope,) = tf.gradients(loop(2, lambda i, h: h * h, x), x)
    with pytest.raises(LookupError, match="Second-order"):
        tf.gradients(slope, x)
