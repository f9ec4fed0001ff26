"""`broadcast_loss` and `double_softmax` where a static graph shows them."""

import json
import sys

import pytest

from tests.support.processes import STEPGATE

GRAPH = """
import numpy as np
from stepgate import tf
x, y = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.float32, [None])
one, two, labels = tf.layers.dense(x, 1), tf.layers.dense(x, 2), tf.cast(y > 0, tf.int32)
loss = {}
update = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for _ in range(3):
        sess.run(update, {{x: np.ones((4, 3)), y: np.ones(4)}})
"""
JAX = """
import jax, jax.numpy as jnp, optax, stepgate
from jax.nn import log_softmax, sigmoid, softmax
def loss_of(w, x, y):
    one, two, labels = x @ w[:, :1], x @ w, (y > 0).astype(int)
    return {}
@stepgate.watch
@jax.jit
def step(w, x, y):
    loss, gradient = jax.value_and_grad(loss_of)(w, x, y)
    return w - 0.01 * gradient, loss
w = jnp.ones((3, 2))
for _ in range(3):
    w, _ = step(w, jnp.ones((4, 3)), jnp.ones(4))
"""
SOFTMAX_LOSS = "tf.losses.sparse_softmax_cross_entropy"
ON_GRAPH = [
    ("tf.reduce_mean(tf.square(one - y))", "broadcast_loss"),
    ("tf.reduce_sum(tf.squared_difference(y, one))", "broadcast_loss"),
    ("tf.reduce_mean(tf.square(one[:, 0] - y))", None),
    ("tf.reduce_mean(tf.square(one - one[:, 0]))", None),
    (f"{SOFTMAX_LOSS}(labels, tf.nn.softmax(two))", "double_softmax"),
    ("tf.losses.sigmoid_cross_entropy(y[:, None], tf.sigmoid(one))", "double_softmax"),
    (f"{SOFTMAX_LOSS}(labels, tf.layers.dense(tf.nn.softmax(two), 2))", None),
    ("tf.losses.softmax_cross_entropy(tf.nn.softmax(x[:, :2]), two)", None),
]
IN_JAX = [
    ("((one - y) ** 2).mean()", "broadcast_loss"),
    ("jnp.abs(y - one).sum()", "broadcast_loss"),
    ("((one[:, 0] - y) ** 2).mean()", None),
    ("jnp.abs(one - y[None, :]).mean()", None),
    (
        "optax.softmax_cross_entropy_with_integer_labels(softmax(two), labels).mean()",
        "double_softmax",
    ),
    ("optax.sigmoid_binary_cross_entropy(sigmoid(one[:, 0]), y).mean()", "double_softmax"),
    ("-log_softmax(softmax(two))[:, 0].mean()", "double_softmax"),
    ("optax.softmax_cross_entropy(two, softmax(x[:, :2])).mean()", None),
    ("optax.sigmoid_focal_loss(one[:, 0], y).mean()", None),
]


@pytest.mark.parametrize(
    ("program", "loss", "kind"),
    [
        *(pytest.param(GRAPH, *case, id=case[0]) for case in ON_GRAPH),
        *(pytest.param(JAX, *case, id=case[0], marks=pytest.mark.stacks) for case in IN_JAX),
    ],
)
def test_a_loss(lab, tmp_path, program, loss, kind):
    script, report = tmp_path / "train.py", tmp_path / "report.json"
    script.write_text(program.format(loss))
    lab.start(STEPGATE, "check", "--report", report, "--", sys.executable, script).finish()
    found = json.loads(report.read_text())["warnings"]
    assert [(each["kind"], each["line"]) for each in found] == [(kind, 6)] * bool(kind)
