"""Reading, explaining and changing a run."""

import numpy as np
import pytest

from stepgate import tf
from stepgate_common.errors import NoValueError, StepgateError


def noisy_model():
    """Return a training op with a random op, a loop, a sparse update and a side effect in it."""
    table = tf.Variable(np.arange(6, dtype=np.float32).reshape(3, 2), name="table")
    calls = tf.Variable(0, trainable=False)
    with tf.control_dependencies([calls.assign_add(1)]):
        rows = tf.multiply(tf.gather(table, [0, 2]), tf.random_normal([2, 2], seed=1), "rows")
    body = lambda i, h: (i + 1, tf.tanh(h + tf.random_uniform([], seed=2)))  # noqa: E731
    hidden = tf.identity(tf.while_loop(lambda i, h: i < 3, body, [0, rows])[1], "hidden")
    return tf.train.AdagradOptimizer(0.5).minimize(tf.reduce_sum(hidden * hidden))


def read_all(frame):
    for node in frame.nodes():
        for output in () if node.why_not else node.outputs:
            if output.dtype != "variant":
                frame.read(output.name)


def test_replays_give_the_runs_own_values_and_change_nothing(sess, agent):
    train = noisy_model()
    fetches = ["rows:0", "hidden:0"]
    with tf.Session() as plain:
        plain.run(tf.global_variables_initializer())
        expected = [plain.run([fetches, train])[0] for _ in range(3)]
        weights = plain.run(tf.global_variables())
    sess.run(tf.global_variables_initializer())
    agent.at["before_update"] = read_all
    for values in expected:
        sess.run(train)
        read_all(agent.frame)
        np.testing.assert_array_equal([agent.frame.read(name) for name in fetches], values)
        assert agent.frame.replayed
    np.testing.assert_equal(sess.run(tf.global_variables()), weights)


def explained(sess, agent, train):
    found = []

    def explain(frame):
        inspector = agent.inspect()
        found.append(inspector.finding(inspector.origin(agent.sentinels.bad)))

    agent.at["before_update"] = explain
    sess.run(train)
    return found


def test_a_nan_is_traced_to_its_op_and_line_inside_a_loop(sess, agent):
    w = tf.Variable(1.0)
    body = lambda i, h: (i + 1, tf.sqrt(h - 0.9, name="root"))  # noqa: E731
    loss = tf.while_loop(lambda i, h: i < 5, body, [0, w * 1.0])[1]
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    sess.run(w.initializer)
    found = explained(sess, agent, train)
    assert (found[0].op, found[0].location.line) == ("while/root", body.__code__.co_firstlineno)
    assert "negative" in found[0].message


@pytest.mark.parametrize(("exponent", "cause"), [(2.0, "overflow"), (0.5, "negative")])
def test_a_negative_base_is_blamed_only_for_a_nan(sess, agent, exponent, cause):
    w = tf.Variable([-1e30, 2.0])
    train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(tf.pow(w, exponent)))
    sess.run(w.initializer)
    found = explained(sess, agent, train)
    assert cause in found[0].message


def test_each_op_that_did_not_run_says_why(sess, agent):
    w = tf.Variable(1.0, name="w")
    middle = tf.exp(tf.square(w, name="upstream"), name="middle")
    result = tf.cond(middle > 0, lambda: tf.abs(w, "taken"), lambda: tf.negative(w, "untaken"))
    accuracy = tf.identity(tf.tanh(w, name="aside"), name="accuracy")
    sess.run(w.initializer)
    sess.run(accuracy)
    sess.run(result, {middle: 1})
    nodes = agent.inspect().index.by_name
    assert nodes["cond/taken"].why_not == nodes["middle"].why_not == ""
    assert "feed of middle:0" in nodes["upstream"].why_not
    assert "Greater:0 is false" in nodes["cond/untaken"].why_not
    assert "fetching accuracy:0" in nodes["aside"].why_not
    assert "initializer" in nodes["w/Assign"].why_not
    assert (nodes["w/Assign"].run_count, nodes["w/read"].run_count) == (1, 2)


def test_before_a_run_there_are_feeds_and_variables_only(sess, agent):
    x, w = tf.placeholder(tf.string, name="x"), tf.Variable(1.0, name="w")

    def look(frame):
        inspector = agent.inspect()
        assert inspector.read("x").tolist() == [b"a"]
        assert inspector.stats("w").unavailable == "uninitialised"
        with pytest.raises(NoValueError, match="not run yet"):
            inspector.read("w/initial_value")

    agent.at["run"] = look
    sess.run([w.initializer, x], {x: ["a"]})
    assert agent.events == ["run", "run_done"]


@pytest.mark.parametrize(
    ("tensor", "weight"), [("w:0", 5 - 2 * 5 * 9), ("scale:0", 1 - 2 * 25), ("x:0", 1 - 2 * 36)]
)
def test_a_value_set_before_the_update_flows_into_it(sess, agent, tensor, weight):
    w, x = tf.Variable(1.0, name="w"), tf.placeholder(tf.float32, [], name="x")
    train = tf.train.GradientDescentOptimizer(1.0).minimize(tf.square(w * tf.add(x, 1, "scale")))
    sess.run(w.initializer)
    agent.at["before_update"] = lambda frame: frame.write(tensor, np.array(5, np.float32))
    sess.run(train, {x: 2})
    assert w.eval() == weight


def test_a_constant_set_at_its_op_reaches_what_was_folded(sess, agent):
    result = tf.square(tf.constant(2.0, name="two"))
    agent.wants_ops = True
    agent.at["two"] = lambda frame: frame.write("two:0", np.array(3, np.float32))
    assert sess.run(result) == 9
    agent.at.clear()
    assert sess.run(result) == 4


@pytest.mark.parametrize("tensor", ["w:0", "factor:0"])
def test_what_a_running_loop_has_taken_can_only_be_set_at_its_end(sess, agent, tensor):
    factor = tf.identity(w := tf.Variable(2.0, name="w"), name="factor")
    body = lambda i, h: (i + 1, tf.multiply(h, factor, name="inner"))  # noqa: E731
    cube = tf.while_loop(lambda i, h: i < 3, body, [0, 1.0])[1]
    slope, three, turns = tf.gradients(cube, w)[0], np.array(3, np.float32), []

    def refused(frame):
        with pytest.raises(StepgateError, match="`until while/Loop`") as error:
            frame.write(tensor, three)
        turns.append(error)

    sess.run(w.initializer)
    agent.wants_ops = True
    agent.at.update({"while/inner": refused, "while/Loop": lambda at: at.write(tensor, three)})
    assert sess.run([cube, slope]) == [27, 27] and len(turns) == 3


def test_a_change_that_could_have_no_effect_is_refused(sess, agent):
    w = tf.Variable(1.0)
    share = tf.identity(tf.gradients(w * w, w)[0], "share")
    train = w.assign_sub(tf.mpi.all_reduce(share))

    def refused(frame):
        with pytest.raises(StepgateError, match=r"already gone into|is over"):
            frame.write("share:0", np.array(0, np.float32), dry_run=True)

    sess.run(w.initializer)
    agent.at.update(before_update=refused, step_done=refused)
    assert sess.run(train) == -1


def test_a_profile_times_the_ops_that_ran(sess, agent):
    x = tf.placeholder(tf.float32)
    tf.tanh(x)
    sess.run(tf.exp(x), {x: 1})
    assert list(agent.frame.profile()) == ["Exp"]
