"""A replay leaves no mark, and blames only what it has seen."""

import numpy as np
import pytest

from stepgate_client import CommandError


def only(console, what="findings"):
    (found,) = console("findings")[what]
    return found


@pytest.mark.parametrize(
    "job",
    [["traps.remembers"], ["traps.autocast_as_a_decorator"], ["healthy.compiled", "step"]],
    ids=str,
)
def test_a_replay_leaves_no_mark_on_the_steps_that_follow(held, start, job):
    alone = start(*job)
    job, console = held(*job)
    for _ in range(3):
        console("step 2")
        assert console.tensor("head/linear").shape == (4, 3)
    console("continue")
    assert job.finish() == alone.finish()


def test_sharded_weights_can_still_be_converted(watched, start):
    alone = start("traps.converts_sharded_weights", ranks=2)
    job, console = watched("traps.converts_sharded_weights", ranks=2)
    assert job.finish() == alone.finish() and console("findings")["findings"] == []


@pytest.mark.parametrize(
    ("job", "phase", "label"),
    [
        (["counts_shapes_on_meta"], "forward", "ratio"),
        (["changes_its_input", False], "backward", "root"),
        (["carries_state_between_steps"], "backward", "root"),
        (["hands_a_gradient_on", "split"], "backward", "root"),
        (["hands_a_gradient_on", "adversarial"], "backward", "root"),
        (["large_values"], "forward", "ratio"),
        (["steps_inside_forward"], "backward", "root"),
        (["leaves_a_loss_on_a_layer"], "backward", "root"),
        (["passes_records", "mapping"], "forward", "ratio"),
        (["passes_records", "user_dict"], "forward", "ratio"),
        (["passes_records", "slots"], "forward", "ratio"),
        (["hides_a_method", "modules"], "forward", "ratio"),
        (["hides_a_method", "parameters"], "forward", "ratio"),
        (["hides_a_method", "buffers"], "forward", "ratio"),
        (["hides_a_method", "children"], "forward", "ratio"),
        (["hides_a_method", "train"], "forward", "ratio"),
        (["scaled", False, True], "forward", "ratio"),
        (["scaled", True, True], "forward", "ratio"),
    ],
    ids=str,
)
def test_the_true_birth_is_named(watched, line, job, phase, label):
    job, console = watched(f"traps.{job[0]}", *job[1:])
    job.finish()
    found = only(console)
    assert (found["step"], found["phase"], found["line"]) == (5, phase, line(f"faulty.{label}"))
    assert console("findings")["warnings"] == []


def test_a_sweep_keeps_no_earlier_model_alive_and_may_repeat_its_order(watched):
    job, console = watched("traps.sweeps")
    assert job.finish() == "0000"
    assert console("findings")["findings"] == console("findings")["warnings"] == []


@pytest.mark.parametrize("job", ["keeps_master_weights", "trains_a_new_head"])
def test_weights_that_are_copied_or_replaced_are_no_fault(watched, job):
    job, console = watched(f"traps.{job}")
    job.finish()
    assert console("findings")["findings"] == console("findings")["warnings"] == []


def test_a_replay_undoes_what_a_hook_did_and_not_what_a_signals_handler_did(watched):
    job, console = watched("traps.is_signalled_in_a_replay")
    assert job.finish() == "namespace(stop=True, hooked=6)\n"
    assert only(console)["evidence"] == "replayed"


def test_a_replay_copies_arrays_within_a_budget_and_the_smallest_first(start):
    assert start("traps.holds_arrays").finish() == "1 0\n"


def test_what_was_computed_out_of_sight_is_where_the_trail_ends(watched):
    found = only(watched("traps.computes_on_another_thread")[1])
    assert (found["step"], found["op"], found["phase"]) == (5, None, None)
    assert "out of sight" in found["message"]


@pytest.mark.parametrize(
    ("job", "ranks", "words"),
    [
        ("faulty.after_backward", 1, "between backward() and the update"),
        ("traps.hooks_an_output", 1, "a gradient hook"),
        ("traps.hooks_an_output", 2, "a gradient hook"),
        ("traps.sets_gradients_itself", 1, "No backward pass that was seen"),
    ],
)
def test_a_gradient_that_a_replay_does_not_spoil_is_not_reproduced(watched, job, ranks, words):
    found = only(watched(job, ranks=ranks)[1])
    assert (found["rank"], found["step"], found["evidence"]) == (ranks - 1, 5, "not_reproduced")
    assert words in found["message"] and found["micro_batch"] in (None, 0)


@pytest.mark.parametrize(("rows", "words"), [(10, "either may"), (5000, "at the end of training")])
def test_a_nan_that_the_script_writes_to_a_weight_is_found_and_not_laid_on_the_optimizer(
    watched, rows, words
):
    found = only(watched("traps.renormalises", rows)[1])
    assert (found["subject"], found["line"]) == ("0.weight", None) and words in found["message"]


def test_the_bad_one_of_64_micro_batches_is_named(watched, line):
    found = only(watched("traps.many_micro_batches")[1])
    assert (found["step"], found["micro_batch"], found["line"]) == (1, 9, line("faulty.root"))


def test_a_value_that_was_not_kept_is_fetched_by_another_replay(held):
    _, console = held("traps.large_values")
    console("step 2")
    early, later = console.tensor("middle/tanh"), console.tensor("middle/tanh_20")
    for _ in range(20):
        early = np.tanh(early)
    np.testing.assert_allclose(later, early, atol=1e-5)


@pytest.mark.parametrize(
    "job", [["changes_its_input", True], ["reads_an_iterator"], ["steps_in_backward"]], ids=str
)
def test_a_step_that_cannot_be_replayed_blames_no_op_and_every_op_does(watched, held, line, job):
    found = only(watched(f"traps.{job[0]}", *job[1:])[1])
    assert (found["step"], found["evidence"], found["op"]) == (5, "not_reproduced", None)
    assert "--every-op" in found["fix"]
    _, console = held(f"traps.{job[0]}", *job[1:], options=["--every-op"])
    (found,) = console("continue")["findings"]
    assert (found["step"], found["evidence"]) == (5, "observed")
    assert found["line"] in (line("faulty.root"), line("faulty.ratio"))


@pytest.mark.parametrize("fused", [False, True])
def test_one_step_that_a_scaler_drops_is_a_warning(watched, fused):
    _, console = watched("traps.scaled", fused, False)
    assert console("findings")["findings"] == []
    assert only(console, "warnings")["step"] == 5


def test_a_hunt_stops_at_a_nan_that_a_scaler_would_drop(held, line):
    _, console = held("faulty.under_a_scaler")
    (found,) = console("run -f has_inf_or_nan")["findings"]
    assert (found["step"], found["line"]) == (5, line("faulty.ratio"))


def test_a_block_is_one_step_however_many_updates_it_has(watched):
    _, console = watched("traps.two_updates_a_step")
    assert console("wait")["stop"]["step"] == 24 and console("findings")["findings"] == []


def test_a_nan_that_only_compiled_code_makes_is_called_that(watched):
    found = only(watched("traps.only_compiled_code_makes_it")[1])
    assert (found["step"], found["evidence"]) == (5, "not_reproduced")
    assert "only the compiled code makes it" in found["message"]


def test_a_breakpoint_inside_compiled_code_is_refused_or_says_that_it_cannot_fire(held):
    _, console = held("healthy.compiled", "model")
    console("break head/linear")
    assert "can never fire" in str(console("continue"))
    console("delete")
    console("step")
    with pytest.raises(CommandError, match="compiled"):
        console("break head/linear")
    console("break compiled")
    assert console("continue")["stop"]["op"] == "compiled"


@pytest.mark.parametrize(
    ("job", "words", "named"),
    [
        ("ignores_all_labels", "all 4 labels are ignored", "labels"),
        ("masks_a_whole_row", "a whole row is masked", "middle/masked_fill"),
        ("overflows_float16", "passes float16's limit", "middle/half"),
        ("never_initialises", "never initialised after to_empty", "head."),
    ],
)
def test_advice_names_the_cause_and_the_scripts_own_tensor(watched, job, words, named):
    found = only(watched(f"traps.{job}")[1])
    assert words in found["message"] and named in str(found["inputs"]), found


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_large_model_that_the_script_frees_is_checked_and_let_go(watched, spoiled):
    job, console = watched("traps.frees_a_large_model", spoiled)
    assert job.finish() == "True\n"
    found = [(each["kind"], each["subject"]) for each in console("findings")["findings"]]
    assert found == [("non_finite", "table")] * spoiled


def test_a_module_that_cannot_be_hashed_is_followed(watched):
    job, console = watched("traps.has_a_dataclass_for_a_loss")
    job.finish()
    assert console("why")["examined"]["steps"] > 0
