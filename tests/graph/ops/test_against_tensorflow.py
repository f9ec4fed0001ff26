"""Values, gradients, shapes, names and errors, against answers recorded from TensorFlow."""

import numpy as np
import pytest

from stepgate import tf
from tests.graph.ops.cases import LINES, SHAPES, answers, observe


def assert_same(found, expected):
    assert [kind for kind, _ in found] == [kind for kind, _ in expected]
    for (kind, items), (_, wanted) in zip(found, expected, strict=True):
        if kind.startswith("float"):
            np.testing.assert_allclose(items, wanted, 2e-3 if "16[" in kind else 1e-4, 2e-5)
        else:
            assert items == wanted


def assert_as_precise(found, expected):
    """Knowing a size that TensorFlow leaves open does no harm."""
    for ours, theirs in zip(found, expected, strict=True):
        assert tf.TensorShape(ours).merge_with(theirs) == tf.TensorShape(ours)


@pytest.mark.parametrize("line", LINES)
def test_agrees_with_tensorflow(line):
    expected = answers()[line.lstrip("~")]
    ways = ("known", "batch") if ".shape[" in line else SHAPES
    found = {shapes: observe(tf, line, shapes) for shapes in ways}
    if "values" not in expected:
        assert expected.items() <= found["known"].items()
        return
    for result in found.values():
        assert_same(result["values"], expected["values"])
        assert_same(result["gradients"], expected["gradients"])
    assert_as_precise(found["known"]["shapes"], expected["shapes"])
    if not line.startswith("~"):
        assert found["known"]["names"] == expected["names"]
        assert found["known"]["types"] == expected["types"]
        assert found["batch"]["shapes"] == expected["batch_shapes"]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("tf.matmul(w, q)", "Matrix size-incompatible: In[0]: [4,2], In[1]: [3,3]"),
        ("m + w", "Incompatible shapes: [3,4] vs. [4,2]"),
        ("tf.reshape(m, [5, 2])", "tensor with 12 values, but the requested shape has 10"),
        ("tf.reshape(m, [5, -1])", "requires a multiple of 5"),
        ("tf.gather(m, i + 1)", "indices[0] = 3 is not in [0, 3)"),
        ("tf.gather(m, i - 1)", "indices[1] = -1 is not in [0, 3)"),
        ("m[3]", "slice index 3 of dimension 0 out of bounds"),
        ("k // 0", "Integer division by zero"),
        ("tf.concat([m, w], 0)", "ConcatOp : Dimension"),
        ("tf.check_numerics(z, 'odd')", "odd : Tensor had Inf and NaN values"),
        ("tf.check_numerics(z[3], 'odd')", "odd : Tensor had Inf values"),
        (
            "tf.nn.sparse_softmax_cross_entropy_with_logits(labels=i + 2, logits=m)",
            "Received a label value of 4 which is outside the valid range of [0, 4)",
        ),
    ],
)
def test_a_failing_run_has_tensorflows_words(line, phrase):
    found = observe(tf, line, "rank")
    assert found["failed"] == "InvalidArgumentError"
    assert phrase in found["message"]
