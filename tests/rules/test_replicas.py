"""The rules that compare replicas, merge their reports, and put causes first."""

import math
import random

import pytest

from tests.rules.scene import HANG_SECONDS


def drifts(who, since):
    return lambda rank, step: {"a": step, "b": step + 1000 * (rank == who and step >= since)}


def test_a_healthy_job_has_no_finding(scene):
    job = scene(4)
    job.train(60)
    job.leave(range(4))
    assert job.verdict() == []


def test_the_odd_replica_is_named_and_the_finding_outlives_the_history(scene):
    job = scene(3)
    job.train(300, weights=drifts(1, 7))
    assert job.verdict() == [("replica_divergence", 1, 7)]
    assert job.findings()[0].message == (
        "After step 7, b on rank 1 differs from the copy on ranks 0, 2. "
        "The weights sampled after step 6 agreed."
    )


def test_of_two_replicas_neither_is_blamed(scene):
    job = scene(2)
    job.train(3, weights=drifts(1, 0))
    assert job.verdict() == [("replica_divergence", None, 0)]


def test_one_differing_sample_counts_only_once_the_job_has_ended(scene):
    job = scene(3)
    job.train(5, weights=drifts(2, 4))
    assert job.verdict() == []
    job.leave(range(3))
    assert job.verdict() == [("replica_divergence", 2, 4)]


def test_weights_that_come_together_again_leave_no_finding(scene):
    job = scene(2)
    job.train(4, weights=drifts(1, 0))
    job.train(1)
    assert job.verdict() == [("replica_divergence", None, 0)]  # "b" has not been seen again.
    job.train(1, weights=drifts(None, 0))
    assert job.verdict() == []


def test_a_split_model_has_other_weights_the_same_batch_and_other_load_times(scene):
    job = scene(4)
    job.train(
        40,
        group=lambda rank: f"shard {rank % 2}",
        weights=lambda rank, step: {"w": step + 1000 * (rank % 2)},
        batch=lambda rank, step: step + 1000 * (rank // 2),
        load=lambda rank, step: 0.08 if rank % 2 else 0.0,
    )
    job.leave(range(4))
    assert job.verdict() == []


def test_duplicate_batches(scene):
    job = scene(3)
    job.train(10, batch=lambda rank, step: step)
    assert job.verdict() == [("duplicate_data", None, 0)]
    assert job.findings()[0].message.startswith("Ranks 0-2 train on the same batches")


def test_duplicates_between_nodes_that_begin_late(scene):
    job = scene(4)
    job.train(20)
    job.train(10, batch=lambda rank, step: step + 1000 * (rank % 2))
    assert job.verdict() == [("duplicate_data", None, 20)]


def test_a_constant_batch_or_a_tiny_data_set_is_no_duplicate(scene):
    draws = random.Random(0)
    for batch in (lambda rank, step: 7, lambda rank, step: draws.randrange(2)):
        job = scene(2)
        job.train(600, batch=batch)
        job.leave(range(2))
        assert job.verdict() == []


@pytest.mark.parametrize("slow", [lambda step: 0.08, lambda step: 0.16 * (step % 2)])
def test_a_straggler(scene, slow):
    job = scene(3)
    job.train(40, load=lambda rank, step: slow(step) if rank == 1 else 0.005)
    assert [each[:2] for each in job.verdict()] == [("straggler", 1)]
    [finding] = job.findings()
    assert finding.phase == "input" and "80.0 ms" in finding.message and "node1" in finding.fix


@pytest.mark.parametrize(
    ("load", "seconds"),
    [
        pytest.param(lambda rank, step: 0.08, 0.1, id="all alike"),
        pytest.param(lambda rank, step: 0.5 * (rank == 0 and step % 5 == 0), 0.1, id="logging"),
        pytest.param(lambda rank, step: 0.08 * (rank == 0 and step < 35), 0.1, id="cold cache"),
        pytest.param(lambda rank, step: 0.003 * rank, 0.004, id="tiny"),
        pytest.param(lambda rank, step: 0.05 * rank, 2.0, id="small beside the step"),
        pytest.param(lambda rank, step: 0.08 if rank else math.nan, 0.1, id="unknown"),
    ],
)
def test_not_a_straggler(scene, load, seconds):
    job = scene(2)
    job.train(120, load=load, seconds=seconds)
    job.leave(range(2))
    assert job.verdict() == []


@pytest.mark.parametrize("kind", ["not_updated", "stale_gradients"])
def test_the_ranks_reports_become_one_finding(scene, kind):
    job = scene(3)
    job.train(4)
    for rank in range(3):
        job.report(rank, kind, subject="head.weight", message="It is wrong.", fix="Mend it.")
    assert job.verdict() == [(kind, None, 4)]
    assert job.findings()[0].message == "It is wrong. This is so on ranks 0-2."


def test_what_a_nan_spoils_is_listed_under_it(scene):
    job = scene(3)
    job.train(6)
    job.report(1, "non_finite", phase="forward")
    job.report(0, "non_finite", phase="backward", secondary=True)
    job.train(30, weights=drifts(1, 6), loss=math.nan)
    job.fail(2, "ValueError: the loss is nan")
    assert job.verdict() == [("non_finite", 1, 6)]
    assert job.findings()[0].consequences == [
        "the all-reduce took it to rank 0",
        "the replicas' weights came apart at step 6",
        "rank 2 raised ValueError at step 36",
    ]


def test_an_error_long_after_a_passing_nan_stands_alone(scene):
    job = scene(1)
    job.report(0, "non_finite", phase="forward")
    job.train(30)
    job.fail(0, "KeyError: 3")
    assert job.verdict() == [("non_finite", 0, 0), ("exception", 0, 30)]


def test_what_ends_the_job_comes_before_what_wastes_effort(scene):
    job = scene(3)
    job.train(12, batch=lambda rank, step: step)
    job.enter([0, 1])
    job.enter([2], "barrier")
    job.wait(HANG_SECONDS)
    assert job.verdict() == [("hang", 2, 12), ("duplicate_data", None, 0)]


def test_one_in_a_thousand(scene):
    job = scene(1000)
    job.train(4, weights=drifts(617, 2))
    assert job.verdict() == [("replica_divergence", 617, 2)]
    assert "ranks 0-616, 618-999" in job.findings()[0].message
