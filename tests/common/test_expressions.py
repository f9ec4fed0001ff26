import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepgate_common.errors import ExpressionError
from stepgate_common.language.expressions import evaluate, tensor_names
from stepgate_common.language.expressions.functions import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.arange(12, dtype="f4").reshape(3, 4)
X.flags.writeable = False
TENSORS = {
    "x": X,
    "s": np.array([b"a", b"b"], object),
    "h": np.ones(1000, ml_dtypes.bfloat16),
    "empty": np.zeros((0, 2)),
}


def value(text):
    return evaluate(text, lambda name: TENSORS.get(name, X))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("np.sum(`a/b:0`, axis=0, keepdims=True) * 2.5", X.sum(0, keepdims=True) * 2.5),
        ("x[-1, ::-2]", X[-1, ::-2]),
        ("x[..., None][[0, 2], 1]", X[..., None][[0, 2], 1]),
        ("x[(x > 2) & ~(x > 8)]", X[(X > 2) & ~(X > 8)]),
        ("np.linalg.norm(x @ transpose(x))", np.linalg.norm(X @ X.T)),
        ("where(x > 5, -inf, zeros_like(x))", np.where(X > 5, -np.inf, X * 0)),
        ("[-2**2, 2**3**2, 7 - 2 - 1, 10**-3, 10**30]", np.array([-4, 512, 4, 1e-3, 1e30])),
        ("shape(x)", np.array([3, 4])),
        ("s[1]", np.array(b"b", object)),
        ("sum(h)", np.float32(1000)),
        ("mean(empty)", np.float64("nan")),
    ],
)
def test_agrees_with_numpy(text, expected):
    np.testing.assert_array_equal(value(text), expected, strict=True)


def test_a_slice_is_a_view_of_any_size():
    huge = np.broadcast_to(X, (10**12, 3, 4))
    assert evaluate("x[1:, 0]", lambda _: huge).shape == (10**12 - 1, 4)


def test_names():
    assert tensor_names("sum(`a/b:0`) + loss * `a/b:0` + nan") == ["a/b:0", "loss"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("__import__(x)", "not a function"),
        ("x.shape", "no attributes"),
        ("np.random.rand(3)", "no random"),
        ("abs(x, out=x)", r"Write abs\(x\)"),
        ("maen(x)", "Did you mean mean"),
        ("zeros([10**6, 10**6])", "limit"),
        ("sum(zeros([0, 10**12]), axis=0)", "limit"),
        ("arange(10**5)[:, None] + arange(10**5)", "limit"),
        ("x[int32(zeros([10**5, 1])), int32(zeros(10**5))]", "limit"),
        ("zeros([3000, 3000]) @ zeros([3000, 3000])", "limit"),
        ("(" * 100 + "1" + ")" * 100, "nests"),
        ("1+" * 3000, "characters"),
        ("s * 9", "needs numbers"),
        ("x[7]", "out of bounds"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, words):
    with pytest.raises(ExpressionError, match=words):
        value(text)


ATOMS = [*TENSORS, "0", "1", "-1", "2.5", "nan", "inf", "10**18", "None", "[]", "[0, 1]", "True"]
SYMBOLS = ["+", "**", "@", "//", "&", "<", "-", "%"]
TREES = st.recursive(
    st.sampled_from(ATOMS),
    lambda e: (
        st.builds("({} {} {})".format, e, st.sampled_from(SYMBOLS), e)
        | st.builds("{}[{}, {}:]".format, e, e, e)
    ),
    max_leaves=6,
)
SOUP = st.lists(st.sampled_from([*ATOMS, *SYMBOLS, *"()[],:=`.", "sum("]), max_size=9).map("".join)


def array_or_our_error(text):
    try:
        return isinstance(value(text), np.ndarray)
    except ExpressionError:
        return True


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(TREES | SOUP | st.text(max_size=20))
def test_fuzzed_text(text):
    assert array_or_our_error(text)


def test_every_function_on_awkward_arguments():
    rng = np.random.default_rng(0)
    for name in FUNCTIONS:
        for arguments in [[a] for a in ATOMS] + [rng.choice(ATOMS, n) for n in [2, 2, 3] * 10]:
            assert array_or_our_error(f"{name}({', '.join(arguments)})")
