"""A PyTorch job's history, and what is done with nobody watching."""

import json

import pytest

from stepgate_client import CommandError
from tests.support.processes import eventually

stacks = pytest.mark.stacks


@pytest.fixture
def unattended(start, lab):
    def unattended(options, name, *arguments, ranks=1):
        server = lab.server("--no-hold", *options)
        job, console = start(name, *arguments, ranks=ranks, server=server), lab.console(server)
        job.wait()
        eventually(lambda: console("wait")["stop"]["state"] == "ended")
        return job, console

    return unattended


def curve(console, line):
    (series,) = console(f"plot {line}")["series"]
    return dict(zip(series["steps"], series["values"], strict=True))


def test_the_figures_are_those_that_the_script_works_out(watched):
    job, console = watched("recorded.adam")
    own = json.loads(job.finish())
    sampled = curve(console, "head.weight.grad")
    assert {0, 1, 2, 8} <= sampled.keys()
    for step in sampled:
        (row,) = console(f"layers step {step} head.weight")["layers"]
        assert [row["norm"], row["grad_norm"], row["update_ratio"]] == pytest.approx(
            own[step], 1e-4
        )
    assert curve(console, "twice") == {step: 2 * step for step in range(40)}
    assert set(curve(console, "logged/loss").values()) == {1}
    rates = [curve(console, name) for name in ("learning_rate", "learning_rate_1")]
    assert (rates[0][9], rates[0][10], rates[1][39]) == (0.01, 0.005, 0.00025)
    assert min(curve(console, "grad_norm").values()) > 0.01
    assert (job.folder / "0.err").read_text().count("'note' is not one") == 1
    shown = console("optimizer step 12")
    assert shown["update"]["clipping"] == "norm 0.01"
    assert [group["rate"] for group in shown["groups"]] == [0.005, 0.0005]
    assert [row["state"] for row in shown["state"]] == ["exp_avg", "exp_avg_sq"]


def test_a_rate_that_is_set_holds_under_a_scheduler(held):
    job, console = held("recorded.adam")
    console("step 5")
    assert console.tensor("learning_rate") == 0.01
    console("set learning_rate = 0.04")
    assert [group["rate"] for group in console("optimizer")["groups"]] == [0.04, 0.001]
    with pytest.raises(CommandError, match="a number from 0"):
        console("set learning_rate = -1")
    console("step 7")
    rates = curve(console, "learning_rate")
    assert (rates[4], rates[5], rates[9], rates[10]) == (0.01, 0.04, 0.04, 0.02)
    console("continue")
    job.finish()


def test_the_optimizers_state_can_be_read_set_and_watched(held):
    _, console = held("recorded.adam")
    console("step 5")
    assert console.tensor("head.weight.exp_avg").any()
    console("set head.weight.exp_avg = 3")
    console("watch head.weight.exp_avg")
    console("step 2")
    means = curve(console, "head.weight.exp_avg")
    assert means == pytest.approx({5: 2.7, 6: 2.43}, abs=0.01)
    assert curve(console, "head.bias.exp_avg_sq")[6] > 0


@pytest.mark.parametrize("leaking", [False, True])
def test_memory_says_whether_it_grows(watched, leaking):
    shown = watched("recorded.leaks", leaking)[1]("memory")
    assert shown["memory"][0]["growth"] == pytest.approx(4000 * leaking, 0.2)
    assert ("rank 0 grows" in shown["growing"]) == leaking


def test_memory_sees_a_leak_that_began_late(watched):
    console = watched("recorded.leaks", True, 112, 76)[1]
    assert console("memory")["memory"][0]["growth"] == pytest.approx(4000, 0.3)
    assert console("memory step 70")["memory"][0]["growth"] == 0


def test_a_breakpoint_on_a_figure_holds_before_the_update(held):
    _, console = held("rows.a_spike")
    console("break grad_norm > 10")
    stop = console("continue")["stop"]
    assert (stop["step"], stop["reason"]) == (60, "breakpoint")
    assert {row["row"] for row in console("batch")["rows"][:2]} == {41, 97}
    assert console("layers")["layers"][0]["step"] == 60


def test_each_hit_is_recorded_and_the_job_goes_on(unattended, start):
    conditions = ["loss > 100", "head/linear if max > 0", "exploding_gradients 1e9"]
    job, console = unattended([f"--break={each}" for each in conditions], "rows.a_spike")
    assert job.finish() == start("rows.a_spike").finish()
    hits = [each for each in console("findings")["warnings"] if each["kind"] == "breakpoint"]
    (rare,) = (each for each in hits if each["subject"] == conditions[0])
    assert rare["step"] == 60 and "> 100" in rare["message"] and 41 in rare["rows"]
    often = [each for each in hits if each is not rare]
    assert [each["step"] for each in often] == list(range(10))
    assert often[-1]["op"] == "head/linear" and "90 more" in often[-1]["consequences"][0]
    assert list(curve(console, "hits_2")) == list(range(100))


@pytest.mark.parametrize("how", ["", "ddp", "fsdp"])
def test_bad_steps_are_dropped_on_all_ranks(unattended, start, how):
    ranks = 2 if how else 1
    job, console = unattended(
        ["--skip-bad-steps=2"], "recorded.bad_batches", how, [3, 4], ranks=ranks
    )
    without = start("recorded.bad_batches", how, [3, 4], True, ranks=ranks)
    assert [job.finish(rank) for rank in range(ranks)] == [without.finish(r) for r in range(ranks)]
    found = console("findings")
    assert found["findings"] == []
    listed = [
        (each["step"], each["rank"], each["rows"], each["skipped"]) for each in found["warnings"]
    ]
    assert listed == [(3, ranks - 1, [13], True), (4, ranks - 1, [17], True)]
    assert found["warnings"][0]["consequences"][0] == "the update was dropped"
    assert curve(console, f"loss --rank {ranks - 1}")[3] == "nan"


def test_one_bad_step_too_many_is_a_finding(unattended):
    found = unattended(["--skip-bad-steps=1"], "recorded.bad_batches", "", [3, 7])[1]("findings")
    assert [found[key][0]["step"] for key in ("warnings", "findings")] == [3, 7]


@pytest.mark.parametrize(
    ("how", "to"),
    [
        *[("", 4), ("", 0), ("scaled", 4), ("ddp", 4), ("fsdp", 4), ("fsdp", 0)],
        *(pytest.param(how, 4, marks=stacks) for how in ("fsdp1", "tensor", "zero1", "zero2")),
    ],
)
def test_after_a_rewind_the_same_batches_give_the_same_bits(held, start, how, to):
    ranks = 1 if how in ("", "scaled") else 2
    further = list(range(10)) + list(range(20, 26))
    job, console = held("recorded.takes", how, further, ranks=ranks, options=["--keep-weights=4"])
    never = start("recorded.takes", how, further[:to] + further[10:], ranks=ranks)
    console("step 10")
    assert console("rewind")["kept"]["steps"] == [0, 4, 8]
    before = console.tensor("head.bias")
    assert console(f"rewind step {to}")["rewound"] == {"to": to, "at": 10}
    assert (console.tensor("head.bias") != before).all()
    console("continue")
    for rank in range(ranks):
        assert job.finish(rank).splitlines()[-2:] == never.finish(rank).splitlines()[-2:]
    assert console("findings")["findings"] == []


@pytest.mark.parametrize("how", ["", "fsdp"])
def test_a_rewind_at_a_nan_ends_that_step_first(held, start, how):
    ranks, options = 2 if how else 1, ["--keep-weights=2:2"]
    job, console = held("recorded.takes", how, [0, 1, 2, 3, 4, 99, 6], ranks=ranks, options=options)
    never = start("recorded.takes", how, [0, 1, 2, 3, 6], ranks=ranks)
    assert console("continue")["stop"]["reason"] == "non_finite"
    with pytest.raises(CommandError, match="Kept on every rank: step 2, 4"):
        console("rewind step 3")
    assert console("rewind step 4")["stop"]["step"] == 6
    console("continue")
    assert job.finish() == never.finish()


def test_the_state_from_before_a_spike_outlasts_later_ones(held):
    _, console = held("rows.a_spike", options=["--keep-weights=8:2"])
    console("step 62")
    eventually(lambda: console("findings")["warnings"])
    console("step 30")
    assert console("rewind")["kept"]["steps"] == [56, 88]


def test_a_state_over_the_budget_is_not_kept_and_the_job_goes_on(held):
    job, console = held("recorded.adam", options=["--keep-weights=2", "--keep-size=100"])
    console("step 5")
    with pytest.raises(CommandError, match="what --keep-size leaves"):
        console("rewind step 4")
    console("continue")
    job.finish()
