"""What the recorded answers cannot show: lean graphs, layouts, sparse values, refusals."""

import numpy as np
import pytest

from stepgate import tf
from tests.graph.marks import needs_bfloat16
from tests.graph.ops.cases import INPUTS, LINES, Case, answers


def types_behind(tensor):
    found, pending = set(), [tensor]
    while pending:
        op = pending.pop().op
        if op.forward is not None:
            found.add(op.type)
            pending += op.inputs
    return found


def test_gradients_skip_the_reductions_that_static_shapes_rule_out(sess):
    x = tf.placeholder(tf.float32, [None, 3])
    (grad,) = tf.gradients(tf.tanh(x * x + tf.ones([3])) / 2, x)
    assert not types_behind(grad) & {"Shape", "SumToShape"}


def test_an_unknown_size_may_still_be_broadcast(sess):
    x, y = (tf.placeholder(tf.float32, [None, 2]) for _ in range(2))
    feed = {x: np.ones((1, 2)), y: np.ones((3, 2))}
    assert sess.run(tf.gradients(x * y, x)[0], feed).tolist() == [[3, 3]]


def test_lookups_have_sparse_gradients(sess):
    table = tf.Variable(tf.ones([1000, 2]))
    ids = tf.sparse_placeholder(tf.int64, [None, 5])
    rows = tf.nn.embedding_lookup_sparse(table, ids, None, combiner="mean")
    (grad,), _ = tf.clip_by_global_norm(tf.gradients(rows, table), 100.0)
    sess.run(table.initializer)
    fed = tf.SparseTensorValue([[0, 0], [0, 1], [1, 0]], [7, 9, 7], [2, 5])
    found, echoed = sess.run([grad, ids], {ids: fed})
    assert found.indices.tolist() == [7, 9]
    np.testing.assert_allclose(found.values, [[1.5, 1.5], [0.5, 0.5]], 1e-6)
    assert echoed.values.tolist() == [7, 9, 7]


@pytest.mark.parametrize(
    "build",
    [
        lambda x, layout: tf.nn.conv2d(x, INPUTS["fi"], [2, 1], "SAME", data_format=layout),
        lambda x, layout: tf.nn.max_pool(x, [3, 2], 2, "SAME", layout),
        lambda x, layout: tf.nn.bias_add(x, [1, 2], layout),
        lambda x, layout: tf.nn.conv2d_transpose(
            x, INPUTS["fi"][..., :2], tf.shape(x), 1, data_format=layout
        ),
    ],
)
def test_channels_may_come_first(sess, build):
    images = tf.constant(INPUTS["im"])
    first = build(tf.transpose(images, [0, 3, 1, 2]), "NCHW")
    np.testing.assert_allclose(
        *sess.run([tf.transpose(first, [0, 2, 3, 1]), build(images, "NHWC")])
    )


@pytest.mark.parametrize("dtype", [tf.float16, pytest.param(tf.bfloat16, marks=needs_bfloat16)])
def test_kernels_return_the_type_and_shape_that_was_inferred(dtype):
    wrong = []
    for line in (line for line in LINES if "values" in answers()[line.lstrip("~")]):
        with tf.Session(graph=tf.Graph()) as sess:
            case = Case(tf, line, "known", dtype.np)
            for value in case.feed.values():
                value.flags.writeable = False
            case.gradients(sess, case.outputs)
            tensors = [y for op in sess.graph.get_operations() for y in op.outputs]
            tensors = [y for y in tensors if y.op.flow is None and y.dtype.name != "variant"]
            for y, value in zip(tensors, sess.run(tensors, case.feed), strict=True):
                typed = y.dtype is tf.string or value.dtype == y.dtype.np
                if not typed or not y.shape.admits(np.shape(value)):
                    wrong.append(y.op.type)
    assert set(wrong) == set()


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda x: tf.reduce_sum(x, 0, reduction_indices=0), ValueError, "Cannot specify both"),
        (lambda x: tf.matmul(x, x, output_type=tf.int32), NotImplementedError, "`output_type`"),
        (lambda x: tf.concat([x, x], tf.to_int32(x[0, 0])), NotImplementedError, "needs `axis`"),
        (lambda x: tf.nn.max_pool(x, [2, 1, 1, 1], 1, "SAME"), NotImplementedError, "batch"),
        (lambda x: tf.nn.dropout(x), ValueError, "`rate` or its `keep_prob`"),
        (lambda x: tf.nn.softmax_cross_entropy_with_logits(logits=x), ValueError, "`labels`"),
        (lambda x: tf.norm(x, 2, [0, 1]), ValueError, "for matrices"),
        (lambda x: tf.einsum("ij->k", x), ValueError, "not valid"),
        (lambda x: tf.nn.fractional_max_pool, AttributeError, "lacks tf.nn.fractional_max_pool"),
    ],
)
def test_what_is_lacking_or_wrong_is_named(sess, build, error, words):
    with pytest.raises(error, match=words):
        build(tf.placeholder(tf.float32, [2, 2]))
