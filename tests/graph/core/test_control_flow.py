"""What runs, and what does not, under cond, case and while_loop."""

import pytest

from stepgate import tf


def test_only_the_taken_branch_has_effects(sess):
    go, counter = tf.placeholder(tf.bool, []), tf.Variable(0)
    bump = tf.cond(go, lambda: tf.group(counter.assign_add(1)), tf.no_op)
    counter.initializer.run()
    for on in (True, False, True):
        sess.run(bump, {go: on})
    assert counter.eval() == 2


def test_branches_must_agree(sess):
    with pytest.raises(ValueError, match="same type"):
        tf.cond(tf.constant(True), lambda: 1, lambda: 1.0)
    with pytest.raises(ValueError, match="same"):
        tf.cond(tf.constant(True), lambda: (1, 2), lambda: 1)


def test_case_takes_the_first_that_holds(sess):
    x = tf.placeholder(tf.int32, [])
    pairs = [(x > 1, lambda: tf.constant(2)), (x > 0, lambda: tf.constant(1))]
    chosen = tf.case(pairs, lambda: tf.constant(0))
    assert [chosen.eval({x: value}) for value in (5, 1, -1)] == [2, 1, 0]
    for result, value in ((tf.case(pairs), -1), (tf.case(pairs, exclusive=True), 5)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            result.eval({x: value})


def test_a_loop_sees_its_own_writes(sess):
    total = tf.Variable(1)

    def body(i):
        with tf.control_dependencies([total.assign_add(total)]):
            return i + 1

    turns = tf.while_loop(lambda i: i < 4, body, [0])
    total.initializer.run()
    assert (turns.eval(), total.eval()) == (4, 16)


def test_a_growing_loop_variable_needs_an_invariant(sess):
    arguments = (lambda v: tf.size(v) < 4, lambda v: tf.concat([v, v], 0), [tf.ones([1])])
    with pytest.raises(ValueError, match="shape_invariants"):
        tf.while_loop(*arguments)
    assert tf.while_loop(*arguments, [tf.TensorShape([None])]).eval().shape == (4,)


def test_maximum_iterations_ends_a_loop(sess):
    forever = lambda i, state: tf.constant(True)  # noqa: E731
    body = lambda i, state: (i + 1, {"x": state["x"] * 2})  # noqa: E731
    result = tf.while_loop(forever, body, (0, {"x": 1.0}), maximum_iterations=3)
    assert sess.run(result) == (3, {"x": 8})


def test_a_tensor_cannot_leave_its_loop(sess):
    inside = []
    tf.while_loop(lambda i: i < 2, lambda i: inside.append(i + 1) or inside[0], [0])
    with pytest.raises(ValueError, match="while loop"):
        inside[0] * 2
    with pytest.raises(ValueError, match="not fetchable"):
        sess.run(inside[0])


def test_an_error_in_a_loop_names_its_op(sess):
    body = lambda x: tf.check_numerics(tf.log(x), "oops", name="check")  # noqa: E731
    result = tf.while_loop(lambda x: tf.constant(True), body, [2.0])
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        result.eval()
    assert raised.value.op.name == "while/check"


def test_map_scan_and_fold(sess):
    rows = tf.placeholder_with_default([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], [None, 2])
    sums = tf.map_fn(lambda row: (tf.reduce_sum(row), tf.argmax(row)), rows, (tf.float32, tf.int64))
    running = tf.scan(tf.add, rows)
    backwards = tf.scan(tf.multiply, rows[:, 0], 2.0, reverse=True)
    assert (sums[0].shape.as_list(), running.shape.as_list()) == ([None], [None, 2])
    assert [part.tolist() for part in sess.run(sums)] == [[3, 7, 11], [1, 1, 1]]
    assert running.eval().tolist() == [[1, 2], [4, 6], [9, 12]]
    assert backwards.eval().tolist() == [30, 30, 10]
    assert tf.foldl(tf.subtract, rows).eval().tolist() == [-7, -8]
