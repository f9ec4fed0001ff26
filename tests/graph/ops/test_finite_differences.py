"""Every gradient, and the gradient of that gradient, against central differences."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest

from stepgate import tf
from stepgate.graph.framework.building import NO_GRADIENT, OP_DEFS
from stepgate.graph.registry import defop, like_input
from tests.graph.ops.cases import LINES, Case, answers, weights

STEP = 1e-6
DIRECTIONS = 2
SMOOTH = [line for line in LINES if "!" not in line[:2] and "values" in answers()[line.lstrip("~")]]
# These pass through float32, which needs a longer step.
COARSE = ("tf.to_float(tf.tile", "tf.cast(m, tf.float32)")
# Their gradients are built on what has none: Digamma, a stopped value, a backward loop.
FIRST_ORDER_ONLY = (
    "tf.lgamma",
    "tf.nn.moments",
    "tf.reduce_logsumexp",
    "tf.map_fn",
    "tf.scan",
    "tf.fold",
)


def assert_gradient(sess, case, outputs, step=STEP, tolerance=1e-5):
    """Compare the slope along random directions with the gradient; return the gradient."""
    total, grads = case.gradients(sess, outputs)
    rng = np.random.RandomState(1)
    for x, grad in zip(case.floats, sess.run(grads, case.feed), strict=True):
        assert grad.shape == case.feed[x].shape
        for _ in range(DIRECTIONS):
            direction = rng.standard_normal(grad.shape)
            up, down = (
                sess.run(total, {**case.feed, x: case.feed[x] + move * direction})
                for move in (step, -step)
            )
            slope = pytest.approx((up - down) / (2 * step), rel=tolerance, abs=tolerance)
            assert np.sum(grad * direction) == slope, f"the gradient for {x.name}"
    return grads


EXERCISED = set()


@pytest.fixture(scope="module", autouse=True)
def note_each_gradient_that_is_built():
    def noting(gradient):
        return lambda op, *grads: (EXERCISED.add(op.type), gradient(op, *grads))[1]

    with contextlib.ExitStack() as patches:
        for op_def in differentiable():
            patches.enter_context(mock.patch.dict(vars(op_def), grad=noting(op_def.grad)))
        yield


def differentiable():
    """Return the engine's ops that have a gradient, leaving out those that other tests declare."""
    ours = [op_def for op_def in OP_DEFS.values() if op_def.infer.__module__.startswith("stepgate")]
    return [op_def for op_def in ours if op_def.grad not in (None, NO_GRADIENT)]


@functools.cache
def check(line):
    """Check one line, once in each process."""
    with tf.Session(graph=tf.Graph()) as sess:
        case = Case(tf, line, "batch", np.float64)
        if any(mark in line for mark in COARSE):
            assert_gradient(sess, case, case.outputs, 1e-3, 1e-2)
        elif case.floats:
            # Bent, so that the gradients of linear ops depend on the inputs too.
            bent = [tf.sin(y) for y in case.outputs if y.dtype is tf.float64]
            grads = assert_gradient(sess, case, bent)
            if not any(mark in line for mark in FIRST_ORDER_ONLY):
                assert_gradient(sess, case, grads, tolerance=1e-4)


@pytest.mark.parametrize("line", SMOOTH)
def test_gradients_of_first_and_second_order(line):
    check(line)


def check_engine_ops():
    """Check the engine's own ops that no line can spell."""
    with tf.Session(graph=tf.Graph()) as sess:
        case = Case(tf, "m", "batch", np.float64)
        (m,) = case.floats
        chosen = tf.cond(m[0, 0] > 0, lambda: tf.mpi.all_reduce(m * m), lambda: -m)
        assert_gradient(sess, case, [chosen])

        rows = tf.TensorArray(m.dtype, 0, dynamic_size=True).unstack(m).write(4, m[0] * m[1])
        assert_gradient(sess, case, [tf.sin(rows.stack())])

        grads = [tf.sin(tf.gather(m, [2, 0, 2]))]
        for _ in range(3):
            grads = assert_gradient(sess, case, [tf.sin(grad) for grad in grads])

        variable = tf.Variable(weights((3, 4)))
        sess.run(variable.initializer)
        case.floats, case.feed = [variable], {variable: weights((3, 4))}
        assert_gradient(sess, case, [tf.sin(variable.read_value())])


def test_every_op_with_a_gradient_is_checked():
    check_engine_ops()
    for line in SMOOTH:
        check(line)
    assert {op_def.type for op_def in differentiable()} - EXERCISED == set(), (
        "add a line for each of these to cases.txt"
    )


@pytest.mark.parametrize(
    "slope",
    [lambda g, x: g * 2.002 * x, lambda g, x: tf.reverse(g, [0]) * 2 * x, lambda g, x: None],
    ids=["scaled", "misplaced", "missing"],
)
def test_a_planted_wrong_gradient_is_caught(slope):
    planted = defop(
        "Planted", kernel=np.square, infer=like_input, grad=lambda op, g: [slope(g, op.inputs[0])]
    )
    del OP_DEFS["Planted"]
    with tf.Session(graph=tf.Graph()) as sess:
        case = Case(tf, "m", "known", np.float64)
        assert_gradient(sess, case, [tf.square(case.outputs[0])])
        with pytest.raises(AssertionError, match="the gradient for m"):
            assert_gradient(sess, case, [planted(case.outputs[0])])
