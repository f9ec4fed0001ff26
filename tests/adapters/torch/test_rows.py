"""The dataset rows of a NaN, an error and a spike."""

import pytest


def only(console, key="findings"):
    (found,) = console("findings")[key]
    return found


WAYS = ["plain", "subset", "workers", "unordered", "ahead", "thread", "skipping", "chunks"]


@pytest.mark.parametrize("how", [*WAYS, "accumulated", "told", "ranks"])
def test_a_nan_names_its_one_row(watched, how):
    _, console = watched("rows.a_zero", how, ranks=2 if how == "ranks" else 1)
    found = console("findings")["findings"][0]
    assert (found["kind"], found["rows"], found["whole_batch"]) == ("non_finite", [41], False)
    listed = console(f"batch step {found['step']} --all")["rows"]
    assert len(listed) == {"accumulated": 32, "chunks": 16, "ranks": 16}.get(how, 8)
    assert [row["row"] for row in listed if row["bad"]] == [41] == [listed[0]["row"]]
    assert (listed[0]["rank"], listed[0]["micro_batch"]) == (found["rank"], found["micro_batch"])


def test_rows_may_have_names(watched):
    assert only(watched("rows.a_zero", "names")[1])["rows"] == ["41.png"]


@pytest.mark.parametrize("how", ["sorted", "permuted"])
def test_a_batch_that_was_reordered_is_listed_whole(watched, how):
    found = only(watched("rows.a_zero", how)[1])
    assert found["whole_batch"] and len(found["rows"]) == 8 and 41 in found["rows"]


def test_a_feature_is_not_taken_for_a_row(watched):
    found = only(watched("rows.a_dead_feature")[1])
    assert found["whole_batch"] and found["rows"] == list(range(6))


def test_a_batch_that_the_script_leaves_is_the_one_listed(watched):
    assert only(watched("rows.left_alone")[1], "warnings")["rows"] == list(range(40, 48))


@pytest.mark.parametrize("how", ["dataset", "worker", "label", "token"])
def test_an_error_names_its_one_row(watched, how):
    found = only(watched("rows.an_error", how)[1])
    assert (found["kind"], found["rows"], found["whole_batch"]) == ("exception", [41], False)


@pytest.mark.parametrize(("how", "rows"), [("own", list(range(40, 48))), ("afterwards", None)])
def test_another_error_lists_its_batch_if_it_has_one(watched, how, rows):
    found = only(watched("rows.an_error", how)[1])
    assert (found["rows"], found["whole_batch"]) == (rows, bool(rows))


@pytest.mark.parametrize(
    "arguments",
    [
        *([loss] for loss in ("mse", "l1", "huber", "by_hand", "flat")),
        *(["mse", how] for how in ("accumulated", "scaled", "ranks", "device")),
    ],
    ids="-".join,
)
def test_a_spike_names_its_rows_and_layers(watched, arguments):
    _, console = watched("rows.a_spike", *arguments, ranks=2 if "ranks" in arguments else 1)
    found = only(console, "warnings")
    assert (found["kind"], found["step"], found["whole_batch"]) == ("loss_spike", 60, False)
    assert sorted(found["rows"]) == [41, 97] and console("findings")["findings"] == []
    explained = console("why")
    assert {row["row"] for row in explained["rows"][:2]} == {41, 97}
    assert explained["series"][0]["peak"]["step"] == 60 == explained["layers"][0]["step"]
    if arguments[0] == "mse":
        assert found["layers"][0]["value"] > 30 * found["layers"][0]["usual"]
        shares = [row["loss"] for row in console("batch step 60 --all --rank 0")["rows"]]
        loss = console("plot --steps 60:60 --rank 0")["series"][0]["values"]
        assert [sum(shares)] == pytest.approx(loss, 1e-4)
        ours, own = (each["values"] for each in console("plot grad_norm own_norm")["series"])
        assert ours == pytest.approx(own, 1e-4) and max(ours) > 10


def test_a_spike_of_a_loss_with_no_known_terms_lists_the_whole_batch(watched):
    found = only(watched("rows.a_spike", "unknown")[1], "warnings")
    assert found["whole_batch"] and len(found["rows"]) == 8 and {41, 97} < set(found["rows"])


def test_the_same_job_with_sound_rows_has_no_spike_and_a_spike_changes_no_bit(watched, start):
    assert watched("rows.a_spike", "mse", "", False)[1]("findings")["warnings"] == []
    assert watched("rows.a_spike")[0].finish() == start("rows.a_spike").finish()


@pytest.mark.parametrize("how", ["flattened", "time_major", "masked"])
def test_a_spike_in_a_language_model_names_its_row(watched, how):
    found = only(watched("rows.a_spike_of_tokens", how)[1], "warnings")
    assert (found["step"], found["rows"]) == (150, [1203])


def test_no_checkpoint_is_run_again_for_the_shares(watched):
    job, console = watched("rows.checkpointed_loss")
    assert job.finish() == "100\n" and only(console, "warnings")["whole_batch"]


@pytest.mark.parametrize("how", ["plain", "told"])
def test_at_an_op_the_rows_are_those_of_the_step_in_progress(held, how):
    _, console = held("rows.a_zero", how)
    console("break if inf")
    step = console("continue")["stop"]["step"]
    listed = console("batch")["rows"]
    assert len(listed) == 8 and {row["step"] for row in listed} == {step}
    assert 41 in [row["row"] for row in listed]
    assert console("why")["findings"] == []


def test_at_a_nan_in_a_validation_the_rows_and_the_cause_are_its_own(held, line):
    _, console = held("rows.validated")
    console("break if nan")
    console("continue")
    assert [row["row"] for row in console("batch")["rows"]] == list(range(40, 48))
    assert "trains nothing" in str(console("batch"))
    (found,) = console("why")["findings"]
    assert (found["kind"], found["line"]) == ("non_finite", line("rows.root"))
    assert len(console("batch step 0")["rows"]) == 4


def test_at_a_hang_the_rows_are_said_to_be_the_last_finished_steps(held):
    _, console = held("rows.hangs_in_step_three", options=["--hang-after", "1"])
    assert console("continue")["stop"]["reason"] == "hang"
    listed = console("batch")
    assert sorted(row["row"] for row in listed["rows"]) == list(range(16, 24))
    assert "These rows are of step 2. Those of step 3 are unknown." in str(listed)


def test_a_blamed_row_is_not_marked_on_another_rank_that_has_one_of_its_number(held):
    _, console = held("rows.own_files", ranks=2)
    console("continue")
    rows = console("batch")["rows"]
    assert [(row["rank"], row["bad"]) for row in rows if row["row"] == 41] == [
        (1, True),
        (0, False),
    ]


@pytest.mark.parametrize("how", ["indexed", "placed", "copied", "numpy", "columns"])
def test_no_single_row_is_named_if_the_loop_has_moved_them(held, how):
    (found,) = held("rows.reordered", how)[1]("continue")["findings"]
    assert sorted(found["rows"]) == ([41] if how == "columns" else list(range(40, 48)))
