"""Names, types, shapes and scopes. The expected values are TensorFlow's."""

import numpy as np
import pytest

from stepgate import tf

pytestmark = pytest.mark.usefixtures("sess")


def test_names_are_made_unique_whatever_their_case():
    names = [tf.constant(0, name=name).op.name for name in ("a", "a_1", "A", "a", "a_1")]
    assert names == ["a", "a_1", "A_2", "a_3", "a_1_1"]


def test_a_scope_can_be_entered_again_or_left():
    with tf.name_scope("outer") as outer, tf.name_scope(None):
        top = tf.no_op()
    with tf.name_scope(outer):
        inner = tf.constant(1.0) + 2
    assert (top.name, inner.name) == ("NoOp", "outer/add:0")
    assert inner.op.inputs[1].name == "outer/add/y:0"


def test_a_bad_name_is_refused():
    with pytest.raises(ValueError, match="not a valid"):
        tf.constant(1, name="two words")


def test_a_variable_is_four_ops():
    tf.Variable(1.0, name="w")
    names = [op.name for op in tf.get_default_graph().get_operations()]
    assert names == ["w/initial_value", "w", "w/Assign", "w/read"]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, "int32"),
        (2**40, "int64"),
        ([1, 2.5], "float32"),
        ([], "float32"),
        (True, "bool"),
        (["a", b"b"], "string"),
        (1j, "complex128"),
        (np.float64(1), "float64"),
        (np.arange(2), "int64"),
        ([np.ones(2), np.ones(2)], "float32"),
    ],
)
def test_the_type_of_a_constant(value, dtype):
    assert tf.constant(value).dtype.name == dtype


@pytest.mark.parametrize(
    ("value", "dtype"), [(0.5, "int32"), ("a", "float32"), (1, "string"), (1, "bool")]
)
def test_a_python_value_that_does_not_fit_is_refused(value, dtype):
    with pytest.raises(TypeError):
        tf.constant(value, dtype)


def test_a_short_constant_is_padded_and_a_long_one_refused():
    assert tf.constant([1, 2], shape=[2, 2]).eval().tolist() == [[1, 2], [2, 2]]
    with pytest.raises(ValueError, match="Too many"):
        tf.constant([1, 2, 3], shape=[2])


def test_a_constant_keeps_its_value_when_the_array_changes():
    array = np.zeros(2)
    constant = tf.constant(array)
    array += 1
    assert constant.eval().tolist() == [0, 0]


def test_shapes_behave_as_in_tf1():
    shape = tf.placeholder(tf.float32, [None, 3]).get_shape()
    assert (str(shape), shape[0].value, int(shape[1] * 2)) == ("(?, 3)", None, 6)
    assert shape[1:] == [3]
    assert shape.merge_with([5, None]).as_list() == [5, 3]
    assert tf.zeros([shape[1], 2]).shape.as_list() == [3, 2]
    with pytest.raises(ValueError, match="not compatible"):
        shape.merge_with([5, 4])


def test_tensors_of_two_graphs_do_not_mix():
    with tf.Graph().as_default():
        other = tf.constant(1.0)
    assert (other + 1).graph is other.graph
    with pytest.raises(ValueError, match="same graph"):
        tf.constant(1.0) + other


def test_a_finalized_graph_takes_no_op():
    tf.get_default_graph().finalize()
    with pytest.raises(RuntimeError, match="finalized"):
        tf.no_op()


def test_variable_scopes_share_by_name():
    with tf.variable_scope("net", initializer=tf.constant_initializer(3)) as scope:
        first = tf.get_variable("w", [2])
        scope.reuse_variables()
        assert tf.get_variable("w") is first
        with pytest.raises(ValueError, match="specified shape"):
            tf.get_variable("w", [3])
    with tf.variable_scope("elsewhere"), tf.variable_scope(scope):
        assert tf.get_variable("w") is first
    first.initializer.run()
    assert first.eval().tolist() == [3, 3]


def test_default_scope_names_start_afresh_for_reuse():
    def build():
        with tf.variable_scope("net", reuse=tf.AUTO_REUSE):
            for _ in range(2):
                with tf.variable_scope(None, default_name="layer"):
                    yield tf.get_variable("w", []).op.name

    assert list(build()) == list(build()) == ["net/layer/w", "net/layer_1/w"]


def test_a_template_shares_its_variables(sess):
    template = tf.make_template("net", lambda: tf.get_variable("w", []))
    with tf.variable_scope("first"):
        variable = template()
    assert (template(), variable.op.name) == (variable, "first/net/w")


def test_a_regularizer_adds_its_loss_once():
    for _ in range(2):
        with tf.variable_scope("net", reuse=tf.AUTO_REUSE, regularizer=tf.reduce_sum):
            tf.get_variable("w", initializer=[1.0, 2.0]).initializer.run()
    losses = tf.get_collection(tf.GraphKeys.REGULARIZATION_LOSSES)
    assert [loss.eval() for loss in losses] == [3]


def test_what_the_engine_lacks_is_named():
    with pytest.raises(
        AttributeError, match=r"lacks tf\.placeholdr\. Did you mean tf\.placeholder"
    ):
        tf.placeholdr  # noqa: B018
    with pytest.raises(AttributeError, match=r"lacks tf\.mpi\.scatter"):
        tf.mpi.scatter  # noqa: B018
    with pytest.raises(NotImplementedError, match="partitioner"):
        tf.get_variable("w", [2], partitioner=len)


def test_an_op_knows_the_line_that_made_it():
    site = tf.exp(1.0).op.stack[-1]
    assert (site.file, site.function) == (__file__, "test_an_op_knows_the_line_that_made_it")
