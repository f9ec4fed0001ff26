"""One model on each real parallel set-up: unharmed when healthy, and its NaN named when not."""

import numpy as np
import pytest

from stepgate_client import CommandError

RANKS = {
    "ddp": 2,
    "fsdp1": 2,
    "fsdp1_original_weights": 2,
    "fsdp2": 2,
    "fsdp2_mixed": 2,
    "hsdp": 4,
    "tensor_parallel": 2,
    "sequence_parallel": 2,
    "loss_parallel": 2,
    "fsdp2_tensor_parallel": 4,
    "checkpointed": 2,
    "checkpointed_reentrant": 2,
    "all_gather": 2,
    "all_to_all": 2,
    "gpipe": 3,
    "one_f_one_b": 3,
    "zero_bubble": 3,
    "send_recv": 3,
    "inductor": 2,
    "inductor_fsdp2": 2,
    "zero1": 2,
    "zero2": 2,
    "zero3": 2,
    "hugging_face": 2,
    "lightning": 2,
    "lightning_manual": 2,
}
QUICK = ("fsdp1", "fsdp2", "tensor_parallel", "one_f_one_b", "send_recv")
SET_UPS = [pytest.param(name, marks=[pytest.mark.stacks] * (name not in QUICK)) for name in RANKS]
FAULTS = {"forward": "blocks.1/div", "backward": "backward/blocks.1/sqrt"}
WEIGHT = "blocks.1.up.weight"


def guilty(set_up):
    """The rank that the fault is planted in. In a pipeline it is the middle one."""
    return 1 if RANKS[set_up] == 3 else RANKS[set_up] - 1


def digests(job, set_up):
    printed = (job.finish(rank).splitlines() for rank in range(RANKS[set_up]))
    return [next(line for line in lines if line.startswith("digest")) for lines in printed]


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_healthy_job_trains_to_the_same_bits_whatever_a_console_looks_at(held, start, set_up):
    alone = digests(start("stacks.train", set_up, ranks=RANKS[set_up]), set_up)
    job, console = held("stacks.train", set_up, ranks=RANKS[set_up])
    console(f"focus {guilty(set_up)}")
    np.testing.assert_array_equal(console.tensor(WEIGHT), np.load(job.folder / "whole-0.npy"))

    assert console("step 2")["stop"]["step"] == 2
    listed = {each["name"]: each for each in console("lt blocks.1*")["tensors"]}
    assert listed[WEIGHT]["shape"] == [10, 6] and "blocks.1/div" in listed
    divided, rooted = console.tensor("blocks.1/div"), console.tensor("blocks.1/sqrt")
    np.testing.assert_allclose(rooted.astype("f"), np.sqrt(divided.astype("f")), rtol=1e-2)

    target = "head/linear" if set_up == "inductor_fsdp2" else "blocks.1/div"
    target = "cross_entropy" if set_up == "inductor" else target
    console(f"break {target}")
    assert console("continue")["stop"]["op"] == target
    assert np.isfinite(console.tensor(target)).all()
    console("delete")
    assert console("stepi")["stop"]["op"] not in (None, target)
    console("lt")

    assert console("continue")["stop"]["step"] == 14
    assert digests(job, set_up) == alone
    assert console("findings")["findings"] == console("findings")["warnings"] == []


@pytest.mark.parametrize("phase", FAULTS)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_nan_is_named_where_it_was_born_and_skipped(held, line, set_up, phase):
    job, console = held("stacks.train", set_up, phase, ranks=RANKS[set_up])
    (found,) = console("continue")["findings"]
    facts = [found[key] for key in ("kind", "rank", "step", "micro_batch", "phase", "op", "line")]
    where = [phase, FAULTS[phase], line(f"stacks.{phase}")]
    assert facts == ["non_finite", guilty(set_up), 3, 1, *where], found
    assert found["evidence"] == "replayed"
    assert all("took it to" in each for each in found["consequences"]), found
    console(f"focus {guilty(set_up)}")
    assert not np.isfinite(console.tensor(FAULTS[phase]).astype("f")).all()

    before = console.tensor(WEIGHT)
    console("skip")
    if console("step")["stop"]["step"] == 4:  # A last stage that it spared has begun step 4.
        np.testing.assert_array_equal(console.tensor(WEIGHT), before)
    assert np.isfinite(console.tensor(WEIGHT)).all()
    if not set_up.startswith("zero") or set_up == "zero_bubble":  # DeepSpeed's fault lasts.
        assert console("continue")["stop"]["step"] == 14
        job.finish()
        assert len(console("findings")["findings"]) == 1


@pytest.mark.parametrize("set_up", SET_UPS)
def test_with_every_op_the_same_nan_is_named_with_no_replay(held, line, set_up):
    _, console = held(
        "stacks.train", set_up, "forward", ranks=RANKS[set_up], options=["--every-op"]
    )
    (found,) = console("continue")["findings"]
    facts = [found[key] for key in ("rank", "step", "micro_batch", "evidence")]
    assert facts == [guilty(set_up), 3, 1, "observed"], found
    if "inductor" in set_up:
        assert found["op"].endswith("compiled")
    else:
        assert found["line"] == line("stacks.forward")


@pytest.mark.stacks
def test_one_step_that_deepspeed_drops_is_laid_to_the_rank_that_made_its_nan(watched):
    _, console = watched("stacks.train", "zero3_once", "backward", ranks=2)
    found = console("findings")
    assert found["findings"] == []
    assert [(each["rank"], each["step"]) for each in found["warnings"]] == [(1, 3)]


def test_a_sharded_tensor_is_shown_whole_and_only_its_copies_are_compared(held):
    job, console = held("stacks.train", "hsdp", ranks=4)
    whole = np.load(job.folder / "whole-0.npy")
    listed = console(f"lt {WEIGHT}")["tensors"][0]["stats"]
    assert (listed["shape"], listed["placement"]) == ([10, 6], "Replicate, Shard(0)")
    assert (listed["min"], listed["max"]) == (whole.min(), whole.max())
    assert listed["std"] == pytest.approx(whole.std(), rel=1e-4)
    np.testing.assert_array_equal(console.tensor(f"`{WEIGHT}`[7:2:-2, 1]"), whole[7:2:-2, 1])
    assert sum(console(f"hist {WEIGHT}")["histogram"]["counts"]) == whole.size
    compared = str(console(f"diff {WEIGHT}"))
    assert "is sharded" in compared and "copies of each are the same" in compared
    with pytest.raises(CommandError, match="sharded"):
        console(f"set {WEIGHT} = 0")


@pytest.mark.parametrize(
    ("set_up", "mistake", "kind"),
    [
        ("fsdp2", "never_cleared", "stale_gradients"),
        ("fsdp2", "same_data", "duplicate_data"),
        *(
            pytest.param(*case, marks=pytest.mark.stacks)
            for case in [
                ("fsdp1", "never_cleared", "stale_gradients"),
                ("fsdp1_original_weights", "never_cleared", "stale_gradients"),
                ("tensor_parallel", "never_cleared", "stale_gradients"),
                ("fsdp1", "same_data", "duplicate_data"),
                ("zero3", "same_data", "duplicate_data"),
            ]
        ),
    ],
)
def test_a_mistake_in_the_loop_is_found_in_a_sharded_job_too(watched, set_up, mistake, kind):
    _, console = watched("stacks.mistaken", set_up, mistake, ranks=2)
    assert [each["kind"] for each in console("findings")["findings"]] == [kind]


def test_an_optimizer_from_before_the_sharding_is_named_by_the_models_own_weights(watched):
    (found,) = watched("stacks.optimizer_first", ranks=2)[1]("findings")["findings"]
    assert found["kind"] == "not_updated" and found["subject"].startswith("stem.weight")
    assert "after fully_shard()" in found["fix"]


def test_a_nan_in_a_validation_is_a_warning_with_its_rank_line_and_row(watched, line):
    found = watched("stacks.validates", ranks=2)[1]("findings")
    (warning,) = found["warnings"]
    assert found["findings"] == [] and warning["line"] == line("stacks.validation")
    assert (warning["kind"], warning["rank"], warning["rows"]) == ("non_finite", 1, [5])


@pytest.mark.stacks
def test_a_hunt_stops_at_a_validation_that_cannot_be_replayed(held):
    _, console = held("stacks.validates", ranks=2)
    (found,) = console("run -f has_inf_or_nan")["findings"]
    assert (found["kind"], found["rank"], found["step"]) == ("non_finite", 1, 14)
