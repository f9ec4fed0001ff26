"""What an accelerator asks of the adapter, on a stand-in that counts each wait for it."""

import json

import pytest

from stepgate_client import compare_traces
from tests.adapters.torch.conftest import Job


@pytest.mark.parametrize("how", ["plain", "micro_batches"])
def test_every_step_but_an_early_one_waits_for_the_device_once(watched, start, how):
    alone = start("on_device.reads_in_each_step", how)
    job, _ = watched("on_device.reads_in_each_step", how)
    assert json.loads(alone.finish()) == [0] * 24
    # The one pass in which a change is followed through the model reads more.
    first, second, *later = json.loads(job.finish())
    assert min(first, second) == 1 and later == [1] * 22


def test_nothing_waits_while_a_graph_is_captured(watched):
    job, console = watched("on_device.captures")
    assert job.finish() == "illegal 0\n"
    assert console("findings")["findings"] == []


def test_a_replay_draws_the_steps_own_numbers_and_leaves_the_generator_as_it_was(held, start):
    alone = start("on_device.drops_out")
    job, console = held("on_device.drops_out")
    for move in ("step 3", "step"):
        console(move)
        assert "differ" not in str(console("lt"))
        assert 0 < (console.tensor("middle/dropout") == 0).sum() < 32
    console("continue")
    assert job.finish() == alone.finish()


@pytest.mark.parametrize(("phase", "label"), [("forward", "ratio"), ("backward", "root")])
@pytest.mark.parametrize("options", [[], ["--every-op"]], ids=str)
def test_a_nan_is_named_though_backward_runs_on_the_devices_thread(
    held, line, phase, label, options
):
    job, console = held("on_device.nan", phase, options=options)
    (found,) = console("continue")["findings"]
    assert (found["step"], found["phase"], found["line"]) == (5, phase, line(f"faulty.{label}"))
    console("detach")
    assert job.finish() == "another thread True\n"


def test_a_breakpoint_holds_the_devices_thread(held):
    job, console = held("on_device.drops_out")
    console("break backward/middle/dropout")
    assert console("continue")["stop"]["op"] == "backward/middle/dropout"
    assert console.tensor("backward/middle/dropout").shape == (4, 8)
    console("detach")
    job.finish()


def test_a_device_error_in_our_wait_is_the_jobs_finding(watched):
    job, console = watched("on_device.asserts")
    (found,) = console("findings")["findings"]
    assert (found["kind"], found["step"]) == ("exception", 5)
    assert "device-side assert" in found["message"] and "CUDA_LAUNCH_BLOCKING" in found["fix"]
    assert "device-side assert" in job.wait()
    assert "switched off" not in (job.folder / "0.err").read_text()


def test_a_trace_is_sketched_on_the_device(forker, tmp_path):
    for name, job in (("a", "drops_out"), ("b", "drops_out"), ("c", "captures")):
        (folder := tmp_path / name).mkdir()
        variables = {"STEPGATE_TRACE_DIR": str(folder), "STEPGATE_TRACE_STEPS": "0:2"}
        Job(forker, folder, f"on_device.{job}", [], 1, None, variables).finish()

    same = compare_traces(tmp_path / "a", tmp_path / "b", exact=True)

    assert same.agree and same.tensors > 40
    assert not compare_traces(tmp_path / "a", tmp_path / "c").agree


def test_a_replay_has_the_scripts_default_device(watched, line):
    (found,) = watched("on_device.by_default")[1]("findings")["findings"]
    assert (found["evidence"], found["line"]) == ("replayed", line("faulty.ratio"))
