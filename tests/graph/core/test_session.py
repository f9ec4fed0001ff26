"""Fetches, feeds, variables and the order of a run."""

import collections
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stepgate import tf


def test_fetches_keep_their_structure(sess):
    one = tf.constant(1)
    pair = collections.namedtuple("Pair", "a b")
    got = sess.run({"p": pair(one, one.op), "rest": [(one.name,), []], "s": tf.constant("é")})
    assert got == {"p": pair(1, None), "rest": [(1,), []], "s": "é".encode()}
    assert type(got["p"]) is pair


def test_a_feed_cuts_off_what_made_the_tensor(sess):
    doubled = tf.placeholder(tf.float32) * 2
    assert sess.run(doubled + 1, {doubled: 4}) == 5
    with pytest.raises(tf.errors.InvalidArgumentError, match="must feed") as raised:
        sess.run(doubled)
    assert raised.value.op.type == "Placeholder"


def test_a_fed_constant_is_not_folded(sess):
    two = tf.constant(2.0)
    default = tf.placeholder_with_default(two, [])
    result = tf.square(two) + default
    assert [sess.run(result, feed) for feed in ({}, {two: 3}, {default: 0})] == [6, 12, 4]


def test_a_tuple_of_tensors_can_be_fed(sess):
    state = (tf.zeros([]), tf.zeros([]))
    assert sess.run(state[0] - state[1], {state: (5, 2)}) == 3


def test_bad_feeds_are_refused(sess):
    x = tf.placeholder(tf.float32, [2])
    with pytest.raises(ValueError, match="Cannot feed value of shape"):
        sess.run(x, {x: [1, 2, 3]})
    with pytest.raises(TypeError, match=r"cannot be a tf\.Tensor"):
        sess.run(x, {x: tf.zeros([2])})
    with pytest.raises(TypeError, match="feed_dict key"):
        sess.run(x, {"nothing:0": 1})


def test_neither_a_feed_nor_a_result_is_the_variables_own_array(sess):
    variable, x = tf.Variable([0.0]), tf.placeholder(tf.float32, [1])
    fed = np.ones(1, np.float32)
    sess.run(variable.assign(x), {x: fed})[0] = 7
    fed[0] = 8
    sess.run(variable)[0] = 9
    assert sess.run(variable) == [1]


def test_one_variable_can_start_from_another(sess):
    first = tf.Variable(2.0)
    others = [tf.Variable(first * 3), tf.Variable(first.initialized_value() + 1)]
    sess.run(tf.global_variables_initializer())
    assert sess.run(others) == [6, 3]


def test_an_uninitialised_variable_is_named(sess):
    variable = tf.Variable(1.0, name="w")
    assert sess.run(tf.report_uninitialized_variables()).tolist() == [b"w"]
    with pytest.raises(tf.errors.FailedPreconditionError, match="uninitialized value w"):
        sess.run(variable + 1)


def test_a_read_after_a_write_sees_it(sess):
    counter = tf.Variable(0)
    bump = counter.assign_add(1)
    with tf.control_dependencies([bump]):
        after = tf.identity(counter)
    counter.initializer.run()
    assert sess.run(after) == 1
    assert sess.run([bump.op, counter])[1] == 2


def test_scatters_add_up_repeated_rows_and_leave_the_initial_value_alone(sess):
    table = tf.Variable([[1.0], [2.0], [3.0]])
    table.initializer.run()
    assert tf.scatter_add(table, [0, 0], [[1.0], [1.0]]).eval().ravel().tolist() == [3, 2, 3]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 3\)"):
        tf.scatter_update(table, [-1], [[0.0]]).eval()
    table.initializer.run()
    assert table.eval().ravel().tolist() == [1, 2, 3]


def test_an_update_waits_for_all_that_does_not_need_it(sess):
    weight = tf.Variable(1.0)
    train = tf.train.GradientDescentOptimizer(0.5).minimize(weight * weight)
    check = tf.Assert(False, ["stop"])
    weight.initializer.run()
    with pytest.raises(tf.errors.InvalidArgumentError, match="stop"):
        sess.run([train, check])
    assert weight.eval() == 1


def test_py_func(sess):
    halves = tf.py_func(lambda x: (x / 2, "done"), [tf.constant([3.0])], [tf.float32, tf.string])
    assert sess.run(halves) == [[1.5], b"done"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="but expects"):
        tf.py_func(lambda: 1.0, [], tf.float32).eval()


def test_numpy_stays_silent(sess):
    x = tf.placeholder(tf.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = sess.run([tf.log(x), x / x, tf.log(-1.0), tf.constant(1e300, tf.float32)], {x: 0})
    assert str(np.array(got)) == "[-inf  nan  nan  inf]"


def test_threads_share_a_session(sess):
    counter, x = tf.Variable(0), tf.placeholder(tf.int32, [])
    fetches = [x * 2, counter.assign_add(1)]
    counter.initializer.run()
    with ThreadPoolExecutor(4) as pool:
        doubled = list(pool.map(lambda n: sess.run(fetches, {x: n})[0], range(400)))
    assert (doubled, counter.eval()) == (list(range(0, 800, 2)), 400)


def test_an_interactive_session_is_the_default_until_closed():
    session = tf.InteractiveSession(graph=tf.Graph())
    one = tf.constant(1)
    assert one.eval() == 1
    session.close()
    with pytest.raises(ValueError, match="No default session"):
        one.eval()


def test_a_chain_of_50_000_ops_needs_no_recursion(sess):
    y = x = tf.placeholder(tf.float32, [])
    for _ in range(25_000):
        y = -y
    (slope,) = tf.gradients(y, x)
    assert len(sess.graph.get_operations()) > 50_000
    assert sess.run([y, slope], {x: 3}) == [3, 1]


def test_a_scalar_keeps_its_type(sess):
    """On numpy 1, arithmetic with a Python number widens a scalar to 64 bits."""
    x, counter = tf.placeholder(tf.float32, []), tf.Variable(0)
    sess.run(counter.initializer)
    fetches = [tf.sigmoid(x), tf.reduce_mean([x, x]), counter.count_up_to(2), counter]
    values = sess.run(fetches, {x: 0.5})
    assert [value.dtype.name for value in values] == ["float32", "float32", "int32", "int32"]
