"""The cheap check of gradients, and summaries, in every layout and at every size."""

import pytest


@pytest.mark.parametrize(
    ("value", "finite"), [("1", True), ("1e30", True), ("nan", False), ("-inf", False)]
)
def test_a_total_is_finite_just_when_its_tensors_are(start, value, finite):
    assert start("totals.with_last", value).finish().split() == [str(finite)] * 8


@pytest.mark.parametrize("where", ["cpu", "simulated"])
def test_a_summary_taken_in_place_is_that_of_the_values(start, where):
    assert start("figures.compare", where).finish() == "14 agree\n"
