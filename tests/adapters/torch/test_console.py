"""The console's commands on a PyTorch worker."""

import json
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from stepgate_client import CommandError

SAVED = Path(__file__).parent / "step-v1.zip"


def test_stops_replays_and_saves_change_no_bit_and_no_output(held, start, tmp_path):
    alone = start("healthy.busy")
    job, console = held("healthy.busy")
    for move in ("step 2", "stepi 12", "until backward/net.head/linear", "step", "epoch"):
        console(move)
        for look in ("lt", "lp", "why input"):
            console(look)
        console(f"save {tmp_path}/{move.split()[0]}{len(move)}.zip")
    console("watch *")
    console("continue")
    assert job.finish() == alone.finish()


def test_a_gate_shows_the_run_that_was_and_names_it_by_module_path(held):
    _, console = held("healthy.plain")
    before = console.tensor("body.weight"), console.tensor("body.bias")
    console("step")
    x, made = console.tensor("input"), console.tensor("body/linear")
    np.testing.assert_allclose(made, x @ before[0].T + before[1], atol=1e-6)
    moved = console.tensor("body.weight") - before[0]
    np.testing.assert_allclose(moved, -0.05 * console.tensor("body.weight.grad"), atol=1e-7)
    assert "differ" not in str(console("lt")) + str(console("ri"))
    assert console("why loss")["fed_by"]
    assert "body/linear" in str(console("lp --all"))


def test_epochs_follow_the_training_loader_and_runs_count_evaluation(held):
    _, console = held("healthy.plain")
    stop = console("epoch")["stop"]
    assert (stop["epoch"], stop["step"], stop["run"]) == (1, 6, 6)
    stop = console("run")["stop"]
    assert (stop["step"], stop["run"], stop["training"]) == (6, 7, False)
    assert console.tensor("head/linear").shape == (4, 3)
    stop = console("epoch")["stop"]
    assert (stop["epoch"], stop["step"], stop["run"]) == (2, 12, 14)
    assert console("ri")["run"]["steps_per_epoch"] == 6


def test_breakpoints_fire_on_ops_lines_weights_and_gradients(held, line):
    _, console = held("healthy.plain")
    for target, op in [
        ("head/*", "head/linear"),
        (f"parts.py:{line('parts.loss')} if shape == []", "cross_entropy"),
        ("backward/middle/*", "backward/middle/dropout"),
        ("body.bias.grad if norm > 0", "body.bias.grad"),
        ("head.weight if change > 0", "head.weight"),
    ]:
        console(f"break {target}")
        assert console("continue")["stop"]["op"] == op
        console("delete")
    ops = [console("stepi")["stop"]["op"] for _ in range(4)]
    assert ops == ["head.bias", "head/linear", "y", "cross_entropy"]


def test_between_two_steps_the_last_update_is_not_called_undone(held, line):
    _, console = held("healthy.plain")
    console("step")
    console(f"break parts.py:{line('parts.between')}")
    console("continue")
    assert console("why update")["not_run"]["reason"] == "the optimizer has not stepped yet"
    assert [console("next")["stop"]["step"] for _ in range(2)] == [1, 2]
    assert console("why update")["not_run"]["reason"].startswith("the last step is over")


def test_weights_and_gradients_can_be_watched(held):
    _, console = held("healthy.plain")
    console("step")
    console("watch head.bias*")
    console("step 4")
    for name in ("head.bias", "head.bias.grad"):
        (series,) = console(f"plot {name} -s norm")["series"]
        assert len(set(series["values"])) == 4


def test_set_changes_what_follows_and_is_refused_when_too_late(held):
    _, console = held("healthy.plain")
    console("set head.bias = 0")
    console("until middle/dropout")
    console("set middle/dropout = 0")
    console("until cross_entropy")
    assert console.tensor("cross_entropy") == pytest.approx(np.log(3))
    with pytest.raises(CommandError, match="used already"):
        console("set body/linear = 1")
    before = console.tensor("body.bias")
    console("until backward/middle/dropout")
    console("set backward/middle/dropout = 1")
    console("step")
    np.testing.assert_allclose(console.tensor("body.bias"), before - 0.05 * 4, atol=1e-6)


@pytest.mark.parametrize(
    ("job", "weight"),
    [(["backward_in_model"], "body.weight"), (["no_module", "data"], "w")],
)
def test_skip_drops_the_update_that_would_spoil_the_weights(held, job, weight):
    _, console = held(f"faulty.{job[0]}", *job[1:])
    assert console("continue")["stop"]["step"] == 5
    before = console.tensor(weight)
    assert np.isnan(console.tensor(f"{weight}.grad")).any()
    console("skip")
    assert console("step")["stop"]["step"] == 6
    np.testing.assert_array_equal(console.tensor(weight), before)
    assert console("step 5")["stop"]["step"] == 11


def test_bfloat16_is_read_as_it_is_and_a_saved_step_replays_alone(held, lab, tmp_path):
    _, console = held("faulty.bfloat16")
    (found,) = console("continue")["findings"]
    held_as = "bfloat16" if find_spec("ml_dtypes") else "float32"
    assert console.tensor("body/linear").dtype.name == held_as
    console(f"save {tmp_path}/nan.zip")
    printed = lab.start("stepgate", "replay", tmp_path / "nan.zip").finish()
    assert found["message"] in printed and found["source"] in printed


def test_the_console_says_what_compiling_hides(held):
    _, console = held("faulty.compiled", "loss")
    console("continue")
    assert "inside compiled code" in str(console("lt"))


def test_a_file_of_the_first_version_replays():
    from stepgate.replay import report

    text = "\n".join(report(str(SAVED)))
    assert "non_finite at op backward/middle/sqrt" in text and "saved at step 5" in text


def test_a_file_cannot_ask_for_a_kernel_that_opens_files(tmp_path):
    from stepgate.replay import report
    from stepgate_common.errors import StepgateError

    with zipfile.ZipFile(SAVED) as source, zipfile.ZipFile(tmp_path / "odd.zip", "w") as odd:
        manifest = json.loads(source.read("manifest.json"))
        manifest["content"]["calls"][0]["op"] = "from_file.default"
        odd.writestr("manifest.json", json.dumps(manifest))
        for name in set(source.namelist()) - {"manifest.json"}:
            odd.writestr(name, source.read(name))
    with pytest.raises(StepgateError, match="from_file, which no step needs"):
        list(report(str(tmp_path / "odd.zip")))
