"""Faults that raise no error. Each kind has jobs with the fault, and jobs that only look so."""

import pytest

FAULTS = {
    "broadcast_loss": "column_in_mse column_by_hand crossed_target",
    "double_softmax": "softmax_layer sigmoid_twice normalised_by_hand",
    "batch_mixing": "lstm_across_the_batch encoder_across_the_batch view_for_transpose "
    "softmax_over_rows mean_over_rows",
    "future_leak": "no_mask padded_on_both_sides mask_off_by_one",
    "wrong_mode": "left_in_eval never_in_train accuracy_in_train loss_in_train",
    "clipped_before_unscale": "unscaled_too_late only_one_unscaled",
    "memory_growth": "list_of_outputs moving_average",
    "repeated_data": "whole_stream_in_each_worker set_epoch_misses_the_workers "
    "seeded_before_each_epoch workers_share_a_generator epochs_share_a_seed",
    "lost_updates": "adam_in_bfloat16 sgd_in_float16",
    "zero_learning_rate": "decays_too_soon stepped_for_each_batch",
}
ALIKE = {
    "broadcast_loss": "energy_distance nearest_target",
    "double_softmax": "distillation probabilities_where_wanted",
    "batch_mixing": "time_major_inside normalised_and_checkpointed graph_convolution mixed_up "
    "running_centre",
    "future_leak": "causal padded_on_the_left masked_language_model prefix_sees_itself autoencoder",
    "wrong_mode": "validated_rightly statistics_frozen monte_carlo_dropout acts_in_train",
    "clipped_before_unscale": "limit_times_the_scale two_share_a_scaler only_measures_the_norm",
    "memory_growth": "detached short_window only_garbage",
    "repeated_data": "stream_split_by_worker stream_of_few_values set_epoch_is_called "
    "set_epoch_reaches_new_workers workers_seeded_by_pytorch unshuffled",
    "lost_updates": "large_steps_in_bfloat16 warms_up_in_bfloat16 small_steps_under_autocast",
    "zero_learning_rate": "from_zero_and_back pauses",
}
SHARED_LINES = {"repeated_data": "passes", "lost_updates": "in_16_bits"}


def each_of(table):
    return [(kind, name) for kind, names in table.items() for name in names.split()]


def said(job, console):
    found = console("findings")
    assert "one of the checks failed" not in (job.folder / "0.err").read_text()
    return found["findings"] + found["warnings"]


@pytest.mark.parametrize(("kind", "name"), each_of(FAULTS))
def test_a_fault_is_a_warning_with_its_line(watched, line, kind, name):
    job, console = watched(f"silent.{name}")
    job.finish()
    (found,) = said(job, console)
    assert (found["kind"], found["warning"]) == (kind, True)
    assert found["line"] == line(f"silent.{SHARED_LINES.get(kind, name)}")
    assert f"--ignore {kind}" in found["fix"]


@pytest.mark.parametrize(("kind", "name"), each_of(ALIKE))
def test_a_look_alike_is_quiet(watched, kind, name):
    job, console = watched(f"silent.{name}")
    job.finish()
    assert said(job, console) == []


@pytest.mark.parametrize(
    "name",
    ["encoder_across_the_batch", "softmax_over_rows", "no_mask", "normalised_and_checkpointed",
     "time_major_inside", "accuracy_in_train", "workers_share_a_generator"],
)  # fmt: skip
def test_no_bit_no_generator_and_no_count_of_a_hook_changes(watched, start, name):
    alone = start("silent.counts_its_hooks", name)
    assert watched("silent.counts_its_hooks", name)[0].finish() == alone.finish()


def test_the_checks_leave_another_threads_draws_as_they_are(watched):
    job, console = watched("silent.draws_on_another_thread")
    job.finish()
    assert said(job, console) == []


def test_the_checks_work_beside_a_live_trace(held, line):
    _, console = held("silent.view_for_transpose", options=["--every-op"])
    console("step 6")
    (found,) = console("findings")["warnings"]
    assert found["line"] == line("silent.view_for_transpose")


@pytest.mark.parametrize(("how", "ranks"), [("dtype", 2), ("size", 2), ("dtype", 3)])
def test_collectives_of_two_shapes_name_the_rank_that_left_its_habit(watched, line, how, ranks):
    found = watched("parallel.reduces", how, ranks=ranks)[1]("findings")["findings"][0]
    assert (found["kind"], found["rank"], found["step"]) == ("collective_mismatch", 1, 5)
    assert found["line"] == line(f"parallel.{how}") and "4 float32" in found["message"]


def test_reductions_by_different_paths_are_a_warning(watched):
    (found,) = said(*watched("parallel.reduces", "paths", ranks=2))
    assert (found["kind"], found["rank"], found["warning"]) == ("collective_mismatch", 1, True)


def test_another_layers_all_gather_is_named_though_it_has_the_same_size(watched, line):
    found = watched("parallel.skips_a_layer", [1], ranks=2)[1]("findings")["findings"][0]
    assert (found["kind"], found["rank"], found["step"]) == ("collective_mismatch", 1, 5)
    assert found["line"] == line("parallel.layers") and "for 1 " in found["message"]


@pytest.mark.parametrize(
    "arguments",
    [*(["reduces", how] for how in ("two_lines", "dummy", "uneven")), ["skips_a_layer", [0, 1]]],
    ids=str,
)
def test_collectives_that_are_meant_to_meet_are_quiet(watched, arguments):
    job, console = watched(f"parallel.{arguments[0]}", arguments[1], ranks=2)
    job.finish()
    assert said(job, console) == []


@pytest.mark.parametrize(
    ("how", "subject"), [("local_norm", "0.middle.bias"), ("own_seed", "0.head.bias"), ("", "")]
)
def test_weights_that_tensor_parallel_leaves_whole_are_compared(watched, how, subject):
    found = said(*watched("parallel.tensor_parallel", how, ranks=2))
    assert [(each["kind"], each["subject"]) for each in found] == [
        ("replica_divergence", subject)
    ] * bool(how)
