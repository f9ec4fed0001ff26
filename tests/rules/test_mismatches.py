"""Who is blamed for collectives that do not match, in whatever order the ranks report."""

from itertools import permutations

import pytest

from stepgate_protos.v1 import worker_pb2 as pb

USUAL = pb.CollectiveCall(id=1, kind="all_reduce", payload="4 float32")
CALLS = {
    "a": USUAL,
    "A": pb.CollectiveCall(id=2, kind="all_reduce", payload="4 float32", frames=[{"line": 9}]),
    "b": pb.CollectiveCall(id=3, kind="all_reduce", payload="8 float32"),
    "c": pb.CollectiveCall(id=4, kind="all_reduce", payload="9 float32"),
    "g": pb.CollectiveCall(id=5, kind="all_gather", payload="4 float32"),
    **{
        letter: pb.CollectiveCall(
            id=line,
            kind="all_reduce",
            own_reduction=True,
            frames=[{"line": 5}, {"line": line}],
            branches=["", ""],
        )
        for letter, line in (("l", 10), ("e", 20))
    },
}


def report(job, rank, letters):
    run = pb.CollectiveRun(group=1, calls=[CALLS[letter].id for letter in letters])
    log = pb.CollectiveLog(calls=CALLS.values(), runs=[run])
    job.workers[rank].receive(pb.LinkRequest(summary=pb.Summary(collectives=log)))
    return job.verdict()


@pytest.mark.parametrize(
    ("size", "calls", "culprit"),
    [
        (3, ["a", "a", "b"], 2),
        (3, ["a", "A", "b"], 2),
        (4, ["a", "b", "a", "a"], 1),
        (8, ["b", "a", "a"], 0),
        (3, ["aaab", "aaab", "aaaa"], 2),
        (2, ["aaab", "aaaa"], 0),
        (3, ["aaaa", "abaa", "aaaa"], 1),
        (2, ["a", "b"], None),
        (3, ["a", "b", "c"], None),
        (4, ["a", "a", "b", "b"], None),
    ],
)
def test_the_blame_does_not_depend_on_who_reports_first(scene, size, calls, culprit):
    for order in permutations(range(len(calls))):
        job = scene(size)
        verdicts = [report(job, rank, calls[rank]) for rank in order]
        assert verdicts[-1] == [("collective_mismatch", culprit, 0)], order


def test_calls_that_differ_only_in_their_line_are_no_finding(scene):
    job = scene(2)
    assert report(job, 0, "a") == report(job, 1, "A") == []


@pytest.mark.parametrize(("later", "is_finding"), [("g", True), ("a" * 9 + "g", False)])
def test_an_extra_reduction_is_a_finding_if_the_ranks_part_soon_after(scene, later, is_finding):
    job = scene(2)
    report(job, 0, "lle" + "a" * len(later))
    assert report(job, 1, "lll" + later) == [("collective_mismatch", 0, 0)] * is_finding
    (found,) = job.job.findings + job.job.warnings
    assert found.location.line == 20
