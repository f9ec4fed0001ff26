"""Which rank a NaN is laid to, whatever the order in which the ranks' reports arrive."""

import pytest


def warned(job):
    assert job.verdict() == []
    return [(each.rank if each.HasField("rank") else None, each.step) for each in job.job.warnings]


def test_a_rank_that_only_dropped_the_step_is_not_taken_to_have_made_it(scene):
    job = scene(2)
    job.train(3)
    for rank in range(2):
        job.report(rank, "non_finite", warning=True, subject="a gradient")
    job.report(0, "non_finite", phase="backward", secondary=True)
    assert warned(job) == [(None, 3)]
    job.report(1, "non_finite", phase="backward", op="sqrt")
    assert job.verdict() == [("non_finite", 1, 3)]


def test_a_rank_that_gave_a_nan_and_was_spared_is_blamed(scene):
    job = scene(2)
    job.train(3)
    job.report(1, "non_finite", warning=True, subject="a gradient", spared=True)
    job.report(0, "non_finite", phase="backward", secondary=True)
    assert job.verdict() == [("non_finite", 1, 3)]


@pytest.mark.parametrize(
    ("own", "blamed"),
    [({"subject": "a gradient"}, None), ({"subject": "loss"}, 1), ({"op": "sqrt"}, 1)],
)
def test_a_dropped_step_is_laid_to_a_rank_only_by_evidence_that_the_others_lack(scene, own, blamed):
    job = scene(2)
    job.train(3)
    job.report(0, "non_finite", warning=True, subject="a gradient")
    job.report(1, "non_finite", warning=True, **own)
    assert warned(job) == [(blamed, 3)]
