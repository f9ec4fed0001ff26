import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepgate_common.errors import ExpressionError
from stepgate_common.language.conditions import parse_condition


@pytest.mark.parametrize(
    ("text", "values", "hit"),
    [
        ("MAX>10", [12.5, np.nan], "max = 12.5 > 10"),
        ("max > 10", [1, np.inf], "max = inf > 10"),
        ("max > 0.1", [0.1], None),
        ("max > 1", [1.0000001], "max = 1.00000012 > 1"),
        ("nan", [np.nan, np.nan, 1], "2 of 3 values are NaN"),
        ("nan", [np.inf], None),
        ("has_inf_or_nan", [-np.inf, 1], "1 of 2 values is Inf"),
        ("zeros >= 50%", [0, 1], "zeros = 50% >= 50%"),
        ("not (norm > 5 or inf)", [3, 4], "norm = 5 <= 5 and no value is Inf"),
        ("min < 0 or mean > 0 and std > 9", [-1, 1], "min = -1 < 0"),
        ("shape != [None, 2]", [1], "shape = [1] != [None, 2]"),
    ],
)
def test_hits(text, values, hit):
    assert parse_condition(text).test(np.array(values, "f4"), None) == hit


def test_change():
    condition = parse_condition("change > 10%")
    before = np.array([3.0, 4.0])
    assert condition.needs_previous
    assert not parse_condition("nan").needs_previous
    assert condition.test(before * 1.5, before) == "change = 0.5 > 0.1"
    assert condition.test(before, None) is None
    assert condition.test(before, before[:1]) is None


@pytest.mark.parametrize("array", [np.array(["nan"]), np.array([False]), np.zeros(0)])
def test_no_false_hit(array):
    for text in ("nan", "max < 1", "zeros > 0.5", "change > 0", "nan or std > 1"):
        assert parse_condition(text).test(array, array) is None
        assert parse_condition(f"not ({text})").test(array, array) is None


@pytest.mark.parametrize("text", ["", "maxx > 1", "max >", "zeros > 90", "not " * 99 + "nan"])
def test_refusals(text):
    with pytest.raises(ExpressionError):
        parse_condition(text)


WORDS = ["nan", "inf", "max >", "change <", "zeros ==", "shape ==", "and", "or", "not", "1e999"]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from([*WORDS, *"()[],%-01"]), max_size=7).map(" ".join) | st.text())
def test_fuzzed_text(text):
    try:
        condition = parse_condition(text)
    except ExpressionError:
        return
    assert condition.test(np.array([0, np.nan, np.inf]), np.ones(3)) != ""
