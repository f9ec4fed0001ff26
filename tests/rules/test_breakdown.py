"""Hangs, errors and lost ranks, and which of them is the cause of the others."""

from itertools import permutations

import pytest

from stepgate_protos.v1 import worker_pb2 as pb
from tests.rules.scene import CLOSED, HANG_SECONDS, TIMED_OUT


@pytest.fixture
def three(scene):
    job = scene(3)
    job.train(5)
    return job


def test_a_rank_in_another_collective_is_named_with_its_line(three):
    three.enter([0, 1])
    three.enter([2], "barrier", line=30)
    three.wait(HANG_SECONDS - 1)
    assert three.verdict() == [] and not three.job.hung
    three.wait(1)
    assert three.verdict() == [("hang", 2, 5)] and three.job.hung
    [finding] = three.findings()
    assert finding.location.line == 30
    assert finding.message == (
        "Rank 2 did not arrive at all_reduce (train.py:20): it is in barrier instead."
    )
    assert finding.consequences == ["ranks 0-1 wait in all_reduce"]


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("name", ["barrier", "all_reduce"])
def test_of_two_ranks_the_one_that_left_off_training_is_blamed(scene, odd, name):
    job = scene(2)
    job.train(3)
    job.enter([1 - odd])
    job.enter([odd], name, line=31, calling=f"torch.distributed.{name}")
    job.wait(HANG_SECONDS)
    assert job.verdict() == [("hang", odd, 3)]
    assert job.findings()[0].location.line == 31


def test_a_rank_outside_any_collective_gets_twice_the_time(three):
    three.enter([0, 2])
    three.stand(1, 12, "queue.Queue.get")
    three.wait(2 * HANG_SECONDS - 1)
    assert three.verdict() == []
    three.wait(1)
    assert three.verdict() == [("hang", 1, 5)]
    assert "stuck in queue.Queue.get" in three.findings()[0].message


def test_a_rank_that_keeps_moving_gets_four_times(three):
    three.enter([1, 2], "barrier")
    three.wait(4 * HANG_SECONDS - 1, lambda: three.stand(0, 40 + int(three.now) % 3))
    assert three.verdict() == []
    three.wait(1)
    assert three.verdict() == [("hang", 0, 5)]


def test_a_hang_that_ends_leaves_no_finding(three):
    three.enter([1, 2], "barrier")
    three.wait(5 * HANG_SECONDS)
    assert three.job.hung
    three.train(1)
    assert three.verdict() == [] and not three.job.hung and not three.job.stopped


def test_evaluation_on_one_rank_is_progress(three):
    def evaluate():
        three.activities[0].run += 1

    three.enter([1, 2], "barrier")
    three.wait(10 * HANG_SECONDS, evaluate)
    assert three.verdict() == []


@pytest.mark.parametrize("waiting", [[], [0, 1, 2]])
def test_where_all_ranks_stand_alike_none_is_blamed_and_it_takes_four_times(three, waiting):
    three.enter(waiting)
    three.wait(4 * HANG_SECONDS - 1)
    assert three.verdict() == []
    three.wait(1)
    assert three.verdict() == [("hang", None, 5)]


@pytest.mark.parametrize(("rank", "is_warning"), [(0, True), (1, False)])
def test_rank_0_may_keep_the_others_at_a_barrier_until_their_timeout(three, rank, is_warning):
    for worker in three.workers.values():
        worker.status.timeout_seconds = 8 * HANG_SECONDS
    three.enter({0, 1, 2} - {rank}, "barrier")
    three.wait(8 * HANG_SECONDS - 1)
    assert (len(three.job.warnings), three.job.hung) == (is_warning, not is_warning)
    three.wait(1)
    assert three.verdict() == [("hang", rank, 5)] and not three.job.warnings


def test_ranks_that_a_watchdog_aborts_are_not_blamed_for_the_hang(three):
    for worker in three.workers.values():
        worker.status.timeout_seconds = 5
    three.enter([0, 1])
    three.wait(5)
    three.leave([0], done=False)
    three.workers[0].status.death.signal = "SIGABRT"
    three.wait(1)
    three.leave([1, 2], done=False)
    assert three.verdict() == [("hang", 2, 5)]


@pytest.mark.parametrize(("first", "found"), [("SIGKILL", 1), ("", 1), ("SIGTERM", 0)])
def test_a_dead_rank_is_named_though_the_launcher_ends_its_peers_at_once(three, first, found):
    three.leave([1, 0, 2], done=False)
    for rank, worker in three.workers.items():
        worker.status.death.signal = first if rank == 1 else "SIGTERM"
    assert three.verdict() == [("lost_worker", 1, 5)] * found


def test_a_job_of_long_steps_may_wait_longer(scene):
    job = scene(2)
    job.train(3, seconds=3 * HANG_SECONDS)
    job.enter([0])
    job.wait(6 * HANG_SECONDS - 1)
    assert job.verdict() == []
    job.wait(1)
    assert job.verdict() == [("hang", 1, 3)]


def test_the_rule_sleeps_during_a_hold_and_starts_afresh_after_it(three):
    three.enter([0, 1])
    three.workers[2].status.stop.CopyFrom(pb.Stop(number=1, place=pb.PLACE_OP))
    three.wait(10 * HANG_SECONDS)
    three.workers[2].status.ClearField("stop")
    three.wait(2 * HANG_SECONDS - 1)
    assert three.verdict() == []


def test_a_frozen_rank_is_not_believed(scene):
    job = scene(2)
    job.train(3)
    job.enter([0, 1])
    job.frozen.add(0)
    job.wait(4 * HANG_SECONDS)
    assert job.verdict() == [("hang", 0, 3)]


def test_a_rank_that_never_began_is_named_late(scene):
    job = scene(2, joined=[0])
    job.enter([0])
    job.wait(4 * HANG_SECONDS - 1)
    assert job.verdict() == []
    job.wait(1)
    assert job.verdict() == [("hang", 1, 0)]


def test_a_hang_outlives_the_end_of_the_job(three):
    three.enter([0, 1])
    three.enter([2], "barrier", line=30)
    three.wait(HANG_SECONDS)
    for rank in range(3):
        three.leave([rank], done=False)
        three.wait(1)
    assert three.verdict() == [("hang", 2, 5)] and not three.job.hung


def test_a_rank_that_exited_early(three):
    three.leave([1])
    three.enter([0, 2])
    three.wait(HANG_SECONDS)
    assert three.verdict() == [("hang", 1, 5)]
    assert "exited after 5 steps" in three.findings()[0].message


def test_an_early_exit_is_the_cause_of_broken_connections(three):
    three.enter([0, 2])
    three.fail(0, CLOSED)
    assert three.verdict() == []
    three.leave([1])
    three.leave([2], done=False)
    assert three.verdict() == [("hang", 1, 5)]


def test_timeouts_are_consequences_of_the_hang(three):
    three.enter([0, 1])
    three.stand(2, 12)
    three.wait(3)
    three.fail(0, TIMED_OUT)
    three.fail(1, TIMED_OUT)
    three.leave([2], done=False)
    assert three.verdict() == [("hang", 2, 5)]
    [finding] = three.findings()
    assert finding.location.line == 12
    assert "the collective then failed on ranks 0-1" in finding.consequences


def test_the_first_error_wins_though_a_peer_spoke_sooner(three):
    three.enter([0, 2])
    three.fail(0, CLOSED)
    three.fail(1, "ValueError: bad shape")
    three.leave([2], done=False)
    assert three.verdict() == [("exception", 1, 5)]
    assert three.findings()[0].consequences == [
        "the collective then failed on rank 0",
        "rank 2 was then ended",
    ]


def test_a_scripts_own_timeout_is_its_own_error(three):
    three.fail(1, "TimeoutError: Connection reset by peer while reading s3://data")
    assert three.verdict() == [("exception", 1, 5)]


def test_peers_that_wait_for_a_crashed_rank_hang_but_add_no_finding(three):
    three.fail(1, "KeyError: 'label'")
    three.enter([0, 2])
    three.wait(3)
    assert three.verdict() == [("exception", 1, 5)] and three.job.hung


def test_an_error_that_may_yet_be_caught_is_no_finding(three):
    three.report(1, "exception", message="OpError: end of input")
    assert three.verdict() == []
    three.workers[1].reports[1].handled = True
    three.leave([0, 1, 2])
    assert three.verdict() == []


def test_broken_collectives_with_no_culprit_are_still_reported(three):
    three.enter([0, 1, 2])
    for rank in (2, 0, 1):
        three.fail(rank, TIMED_OUT)
    assert three.verdict() == [("exception", 2, 5)]


def test_a_killed_rank_is_named_with_its_host(three):
    three.enter([0, 2])
    three.leave([1], done=False)
    three.fail(0, CLOSED)
    three.leave([2], done=False)
    assert three.verdict() == [("lost_worker", 1, 5)]
    assert "Rank 1 on node1 (pid 101)" in three.findings()[0].message


def test_a_lost_rank_that_peers_wait_for(three):
    three.leave([1], done=False)
    three.enter([0, 2])
    three.wait(HANG_SECONDS)
    assert three.verdict() == [("lost_worker", 1, 5)] and three.job.hung


def test_ranks_that_leave_unneeded_or_together_are_no_finding(three):
    three.leave([1], done=False)
    three.wait(10 * HANG_SECONDS)
    three.enter([0])
    three.leave([0, 2], done=False)
    assert three.verdict() == []


@pytest.mark.parametrize("names", [("all_reduce", "broadcast"), ("broadcast", "all_reduce")])
@pytest.mark.parametrize("times_out", [False, True])
def test_of_two_ranks_with_equal_claims_neither_is_blamed(scene, names, times_out):
    job = scene(2)
    job.train(3)
    for rank, name in enumerate(names):
        job.enter([rank], name, line=30 + rank, calling=f"torch.distributed.{name}")
    job.wait(HANG_SECONDS - times_out)
    for rank in range(2 * times_out):
        job.fail(rank, TIMED_OUT)
    assert job.verdict() == [("hang", None, 3)]
    [finding] = job.findings()
    places = f"rank 0 in {names[0]} (train.py:30); rank 1 in {names[1]} (train.py:31)."
    assert finding.message.endswith(places)
    assert [stack.ranks for stack in finding.stacks] == [[0], [1]]


def die(job, signals, order):
    for rank in order:
        job.leave([rank], done=False)
        job.workers[rank].status.death.signal = signals[rank]


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(
    ("own", "peers"),
    [("SIGKILL", "SIGTERM"), ("SIGABRT", "SIGTERM"), ("SIGSEGV", "SIGTERM"), ("SIGBUS", "SIGKILL")],
)
def test_the_signal_names_the_dead_rank_whichever_link_closes_first(three, own, peers, order):
    die(three, [peers, own, peers], order)
    assert three.verdict() == [("lost_worker", 1, 5)]


@pytest.mark.parametrize("why", ["late", "handled", "not alone"])
def test_a_sigkill_that_a_launcher_may_have_sent_is_no_finding(three, why):
    signals = ["SIGTERM", "SIGKILL", "SIGKILL" if why == "not alone" else "SIGTERM"]
    three.workers[1].status.signals = int(why == "handled")
    die(three, signals, [0, 2])
    three.wait(3 * (why == "late"))
    die(three, signals, [1])
    assert three.verdict() == []


def test_a_crash_is_named_long_after_another_rank_left_unneeded(three):
    three.leave([0], done=False)
    three.wait(3)
    die(three, {1: "SIGSEGV"}, [1])
    assert three.verdict() == [("lost_worker", 1, 5)]


@pytest.mark.parametrize(("error", "kind"), [(CLOSED, "lost_worker"), (TIMED_OUT, "hang")])
def test_a_rank_killed_just_after_its_peer_fails_is_lost_only_if_it_closed_a_connection(
    scene, error, kind
):
    job = scene(2)
    job.train(3)
    job.enter([0])
    job.fail(0, error)
    die(job, {1: "SIGKILL"}, [1])
    assert job.verdict() == [(kind, 1, 3)]


@pytest.mark.parametrize(("signalled", "found"), [("before", 0), ("during", 1)])
def test_a_stuck_process_that_exits_was_ended_only_if_a_signal_came_meanwhile(
    scene, signalled, found
):
    job = scene(1)
    job.train(3)
    job.workers[0].status.signals = int(signalled == "before")
    job.wait(4 * HANG_SECONDS)
    assert job.verdict() == [("hang", 0, 3)]
    job.workers[0].status.signals = 1
    job.leave([0])
    assert len(job.verdict()) == found


@pytest.mark.parametrize("size", [1, 2])
def test_a_warning_of_slow_work_goes_at_a_clean_exit(scene, size):
    job = scene(size)
    job.train(3)
    job.workers[0].port.long_task = "saving a checkpoint"
    job.enter(range(1, size), "barrier")
    job.wait(4 * HANG_SECONDS)
    assert [each.kind for each in job.job.warnings] == ["hang"]
    job.workers[0].status.signals = 1
    job.leave(range(size))
    assert job.verdict() == [] and job.job.warnings == []
