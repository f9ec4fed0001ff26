"""Several ranks over gloo. They learn their rank only from `init_process_group`."""

import json

import pytest

from stepgate_client import CommandError
from tests.support.processes import ROOT, eventually


@pytest.mark.parametrize("how", ["ddp", "views", "each", "flat", "hooks"])
def test_the_rank_that_made_a_nan_is_told_from_the_infected(watched, line, how):
    job, console = watched("parallel.nan_on_rank_1", how, ranks=2)
    job.finish()
    (found,) = console("findings")["findings"]
    assert (found["rank"], found["step"], found["line"]) == (1, 5, line("faulty.root"))
    assert found["consequences"] == ["the all-reduce took it to rank 0"]


@pytest.mark.parametrize("how", ["ddp", "ddp_no_sync", "fsdp", "fsdp_no_sync"])
def test_the_micro_batch_that_made_a_nan_is_told_from_those_that_added_to_it(watched, line, how):
    _, console = watched("parallel.nan_in_an_early_micro_batch", how, ranks=2)
    (found,) = console("findings")["findings"]
    facts = [found[key] for key in ("rank", "step", "micro_batch", "line")]
    assert facts == [1, 1, 1, line("faulty.root")], found


def test_a_rank_that_spoils_only_anothers_shard_is_named_though_it_goes_on(held):
    job, console = held("parallel.nan_in_another_shard", ranks=2)
    (found,) = console("continue")["findings"]
    assert (found["rank"], found["step"], found["evidence"]) == (1, 5, "not_reproduced")
    assert "--every-op" in found["fix"]
    assert "except on rank 1" in str(console("skip"))
    assert console("continue")["stop"]["step"] == 24
    job.finish()


@pytest.mark.parametrize("how", ["fsdp", "fsdp1"])
def test_a_nan_loss_that_stops_no_other_rank_is_named_as_likely(watched, start, line, how):
    alone = start("parallel.ignores_all_labels_on_rank_1", how, ranks=2)
    job, console = watched("parallel.ignores_all_labels_on_rank_1", how, ranks=2)
    (found,) = console("findings")["findings"]
    facts = [found[key] for key in ("rank", "step", "line", "evidence")]
    assert facts == [1, 5, line("parts.loss"), "not_reproduced"]
    assert "labels are ignored" in found["message"] and "likely" in found["message"]
    assert [job.finish(rank) for rank in (0, 1)] == [alone.finish(rank) for rank in (0, 1)]


def test_a_skip_is_refused_once_a_replica_has_updated(held):
    _, console = held("parallel.nan_in_the_loss_alone", ranks=2)
    assert console("continue")["findings"][0]["rank"] == 1
    with pytest.raises(CommandError, match="must reach every rank"):
        console("skip")


@pytest.mark.parametrize("how", ["all_gather", "all_reduce", "differentiable", "functional"])
@pytest.mark.parametrize("options", [[], ["--every-op"]], ids=str)
def test_a_nan_is_followed_back_through_a_collective_in_the_loss(held, how, options):
    _, console = held("parallel.mixes_in_the_loss", how, ranks=2, options=options)
    (found,) = console("continue")["findings"]
    assert (found["rank"], found["step"], found["op"]) == (1, 5, "middle/div")
    assert found["consequences"][0].endswith("took it to rank 0")


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_stops_inside_a_step_change_no_bit_on_any_rank(held, start, how):
    alone = start("parallel.trains", how, ranks=2)
    job, console = held("parallel.trains", how, ranks=2)
    for command in ("step 2", "lt", "until cross_entropy", "lt", "step", "lt", "continue"):
        console(command)
    assert [job.finish(rank) for rank in (0, 1)] == [alone.finish(rank) for rank in (0, 1)]
    assert console("findings")["findings"] == []


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        (["trains", "ddp", "rate"], "replica_divergence"),
        (["trains", "each", "rate"], "replica_divergence"),
        (["head_outside_ddp"], "replica_divergence"),
        (["trains", "flat", "data"], "duplicate_data"),
        (["slow_input"], "straggler"),
        (["slow_logging", False], None),
        (["slow_logging", True], None),
        (["resizes_its_batch"], None),
        (["raises"], "exception"),
        (["trains", "hooks"], None),
        (["one_graph", "random"], None),
        (["one_graph", "slice"], None),
        (["local_sgd", False], None),
        (["local_sgd", True], None),
        (["zero"], None),
    ],
    ids=str,
)
def test_only_replicas_are_compared(watched, job, kind):
    job, console = watched(f"parallel.{job[0]}", *job[1:], ranks=2)
    findings = console("findings")["findings"]
    assert [found["kind"] for found in findings] == [kind] * bool(kind), findings
    if kind in ("straggler", "exception"):
        assert findings[0]["rank"] == 1
    elif kind is None:
        job.finish()
        assert console("wait")["stop"]["step"] == 24


@pytest.mark.parametrize("how", ["ddp", "each", "buffers"])
def test_a_rank_that_waits_in_a_collective_reads_as_inside_it(held, line, how):
    _, console = held("parallel.stuck", how, ranks=2, options=["--hang-after", "2"])
    console("continue")
    (found,) = eventually(lambda: console("findings")["findings"])
    assert (found["kind"], found["rank"], found["step"]) == ("hang", 1, 3)


def test_the_example_is_diagnosed_under_torchrun_with_no_change(lab, tmp_path):
    example, report = ROOT / "examples" / "torch_ddp.py", tmp_path / "report.json"
    torchrun = ["torchrun", "--standalone", "--nproc-per-node", 2, example]
    check = lab.start("stepgate", "check", "--report", report, "--", *torchrun)
    assert check.wait() == 1, check.stderr
    (found,) = json.loads(report.read_text())["findings"]
    assert (found["kind"], found["rank"], found["phase"]) == ("non_finite", 1, "forward")
    assert "rows.sum" in found["source"]
