"""What the adapter tells the agent about a session's runs."""

import numpy as np
import pytest

from stepgate import tf
from stepgate.adapters.drops import LASTING
from stepgate.adapters.graph.history import Epochs
from stepgate.agent.interface import Verdict
from stepgate.graph.framework.state import InputProgress
from stepgate.graph.runtime.observer import unobserved
from tests.graph.marks import needs_bfloat16

STEP = ["run", "before_update", "step_done"]
NO_STEP = ["run", "run_done"]


def events_of(agent, sess, fetches, feed=None):
    agent.events.clear()
    sess.run(fetches, feed)
    return agent.events


def test_only_an_update_of_weights_is_a_step(sess, agent):
    w, total, count = tf.Variable(1.0), tf.Variable(0.0, trainable=False), tf.Variable(0.0)
    fed = tf.placeholder_with_default(2.0, [])
    (grad,) = tf.gradients(w * w, w)
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    two_optimizers = [optimizer.minimize(w * w), optimizer.minimize(w + 1)]
    init = tf.global_variables_initializer()
    for fetch in (init, grad, w.assign(fed), total.assign_add(grad), count.assign_add(1)):
        assert events_of(agent, sess, fetch) == NO_STEP
    for fetch in (two_optimizers, w.assign_sub(grad), w.assign(w - grad), w.assign_sub(fed)):
        assert events_of(agent, sess, fetch) == STEP


def test_an_update_on_an_untaken_branch_is_no_step(sess, agent):
    w, go = tf.Variable(1.0), tf.placeholder(tf.bool, [])
    loss = w * w
    train = tf.cond(go, lambda: tf.train.GradientDescentOptimizer(0.25).minimize(loss), tf.no_op)
    sess.run(w.initializer)
    assert events_of(agent, sess, train, {go: False}) == NO_STEP
    assert events_of(agent, sess, train, {go: True}) == STEP
    assert w.eval() == 0.5


def test_a_nan_that_a_branch_keeps_from_the_weights_is_a_warning_until_it_lasts(sess, agent):
    w, x = tf.Variable(1.0), tf.placeholder(tf.float32, [])
    loss = w * tf.log(x)
    pairs = tf.train.GradientDescentOptimizer(0.25).compute_gradients(loss)
    update = tf.train.GradientDescentOptimizer(0.25).apply_gradients
    train = tf.cond(tf.is_finite(loss), lambda: update(pairs), tf.no_op)
    sess.run(w.initializer)
    seen = []
    for value in [-1, 1, *[-1] * LASTING]:
        assert events_of(agent, sess, train, {x: value}) == STEP
        seen.append((bool(agent.sentinels.bad), agent.sentinels.dropped))
    assert seen == [(True, True), (False, False), *[(True, True)] * (LASTING - 1), (True, False)]
    assert agent.sentinels.since == 2 and w.eval() == 1


def test_steps_count_on_from_a_restored_global_step(sess, agent):
    w, global_step = tf.Variable(1.0), tf.train.get_or_create_global_step()
    train = tf.train.GradientDescentOptimizer(0.1).minimize(w * w, global_step)
    sess.run([w.initializer, global_step.assign(500)])
    sess.run(train)
    assert agent.step == global_step.eval() == 501


def test_sentinels_come_after_collectives_and_before_any_change(sess, agent):
    w, x = tf.Variable(1.0, name="w"), tf.placeholder(tf.float32, [])
    loss = tf.identity(w * tf.log(x), "loss")
    grad = tf.mpi.all_reduce(tf.gradients(loss, w)[0], name="sum")
    train = tf.train.GradientDescentOptimizer(0.1).apply_gradients([(grad, w)])
    sess.run(w.initializer)
    weights = []
    agent.at["before_update"] = lambda frame: weights.append(frame.read("w:0"))
    assert events_of(agent, sess, train, {x: -1}) == ["run", "sum", "collective_done", *STEP[1:]]
    assert (agent.sentinels.bad, agent.sentinels.infected) == (["loss:0", "sum:0"], False)
    assert weights == [1]


@pytest.mark.parametrize(
    "dtype", [tf.float16, pytest.param(tf.bfloat16, marks=needs_bfloat16), tf.float32, tf.float64]
)
def test_a_bad_gradient_trips_though_the_loss_is_finite(sess, agent, dtype):
    w = tf.Variable([0.0, 1.0], dtype=dtype)
    (grad,) = tf.gradients(tf.reduce_sum(tf.sqrt(w)), w)
    sess.run(w.initializer)
    sess.run(w.assign_sub(grad))
    assert (agent.sentinels.loss, agent.sentinels.bad) == (1, [grad.name])


def test_a_huge_but_finite_gradient_trips_nothing(sess, agent):
    w = tf.Variable([1.0, -1.0])
    train = tf.train.GradientDescentOptimizer(0.0).minimize(tf.reduce_sum(w * 1e30))
    sess.run(w.initializer)
    sess.run(train)
    assert (agent.sentinels.loss, list(agent.sentinels.bad)) == (0, [])


def test_a_loss_that_was_not_fetched_cannot_fail_the_run(sess, agent):
    w = tf.Variable(1.0)
    extra = tf.check_numerics(tf.log(-tf.stop_gradient(w)), "bad")
    train = tf.train.GradientDescentOptimizer(1.0).minimize(tf.add_n([w, extra]))
    sess.run(w.initializer)
    sess.run(train)
    assert w.eval() == 0


def test_skip_drops_the_update_and_still_counts_the_step(sess, agent):
    w, step = tf.Variable(1.0), tf.train.get_or_create_global_step()
    train = tf.train.AdamOptimizer().minimize(w * w, step)
    state = [v for v in tf.global_variables() if v is not step]
    sess.run(tf.global_variables_initializer())
    before = sess.run(state)
    agent.at["before_update"] = lambda frame: Verdict.SKIP
    sess.run(train)
    assert (sess.run(state), sess.run(step)) == (before, 1)


def test_a_folded_shape_stays_right_after_a_skip(sess, agent):
    w = tf.Variable([1.0, 2.0])
    doubled = w * 2
    with tf.control_dependencies([w.assign_sub(tf.exp(doubled))]):
        shape = tf.shape(doubled)
    sess.run(w.initializer)
    agent.at["before_update"] = lambda frame: Verdict.SKIP
    assert sess.run(shape).tolist() == [2]


def test_ops_are_reported_only_while_wanted(sess, agent):
    x = tf.placeholder(tf.int32, [], name="x")
    result = tf.while_loop(lambda i: i < x, lambda i: tf.add(i, 1, name="next"), [0])
    sess.run(result, {x: 3})
    assert agent.ops == []
    seen, agent.wants_ops = [], True
    agent.at["while/next"] = lambda frame: seen.append((frame.read("while/next:0"), frame.replayed))
    sess.run(result, {x: 3})
    assert (agent.ops[0], seen) == ("x", [(1, False), (2, False), (3, False)])


def test_an_error_stops_at_its_op_and_reaches_the_script(sess, agent):
    x = tf.placeholder(tf.float32, [10, None])
    product = tf.matmul(x * 2, tf.random_normal([3, 3]), name="bad")
    shapes = []
    agent.at["failed"] = lambda frame, node: shapes.extend(frame.read(i).shape for i in node.inputs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Matrix size-incompatible"):
        sess.run(product, {x: np.ones((10, 2))})
    assert shapes == [(10, 2), (3, 3)]


def test_the_end_of_an_input_is_no_fault(sess, agent):
    with pytest.raises(tf.errors.OutOfRangeError):
        sess.run(tf.py_func(iter(()).__next__, [], tf.float32))
    assert agent.events == NO_STEP


def test_hidden_runs_are_not_reported(sess, agent):
    with unobserved():
        assert events_of(agent, sess, tf.no_op()) == []


def test_an_epoch_is_complete_with_the_step_that_ends_it(sess, agent):
    batches = tf.data.Dataset.from_tensor_slices(np.ones(10, np.float32)).batch(4).repeat()
    w = tf.Variable(1.0)
    loss = tf.reduce_sum(w * tf.data.make_one_shot_iterator(batches).get_next())
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    sess.run(w.initializer)
    assert [sess.run(train) or agent.epoch for _ in range(7)] == [0, 0, 1, 1, 1, 2, 2]
    assert agent.frame.info.steps_per_epoch == 2.5


def test_epochs_go_on_when_an_input_starts_again():
    epochs = Epochs()
    counts = [epochs.hand_over(InputProgress(0, 4, 2), source) for source in "aaaabb"]
    assert (counts, epochs.complete) == ([0, 0, 1, 1, 2, 2], 3)
