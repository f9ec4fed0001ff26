"""One process: each fault is named, and nothing sound is."""

import re
import sys

import pytest

from tests.adapters.torch.conftest import JOBS

NON_FINITE = {
    "nan_label": (5, "input", None),
    "nan_while_preparing": (5, "input", "faulty.ratio"),
    "forward_after_dropout": (5, "forward", "faulty.ratio"),
    "backward_in_model": (5, "backward", "faulty.root"),
    "backward_in_loss": (5, "backward", "faulty.root"),
    "untaken_branch": (0, "forward", "faulty.where"),
    "written_through_a_view": (5, "forward", "faulty.ratio"),
    "custom_function": (5, "backward", "faulty.custom"),
    "checkpointed reentrant": (5, "backward", "faulty.root"),
    "checkpointed ": (5, "backward", "faulty.root"),
    "bfloat16": (5, "forward", "faulty.ratio"),
    "first_micro_batch": (5, "backward", "faulty.root"),
    "with_closure": (5, "forward", "faulty.ratio"),
    "two_optimizers": (5, "backward", "faulty.root"),
    "no_module optimizer": (5, "backward", "faulty.root"),
    "no_module data": (5, "backward", "faulty.root"),
    "no_module no_grad": (5, "backward", "faulty.root"),
    "no_optimizer": (0, "forward", "faulty.ratio"),
    "in_the_optimizer": (0, "update", "parts.step"),
    "compiled model": (5, "forward", "faulty.ratio"),
    "compiled loss": (5, "forward", "faulty.ratio"),
}


@pytest.mark.parametrize("case", NON_FINITE)
def test_a_nan_is_traced_to_its_step_phase_and_line(watched, line, case):
    name, *arguments = case.split(" ")
    job, console = watched(f"faulty.{name}", *arguments)
    job.finish()
    step, phase, label = NON_FINITE[case]
    (found,) = console("findings")["findings"]
    assert (found["kind"], found["step"], found["phase"]) == ("non_finite", step, phase), found
    assert (found["line"], found["evidence"]) == (label and line(label), "replayed")


@pytest.mark.parametrize(
    ("name", "subject", "cause"),
    [
        ("replaced_head", "head.weight, head.bias", "no optimizer holds"),
        ("layers_in_a_list", "middle.layers.0.weight", "no optimizer holds"),
        ("forgotten_module", "classifier.weight", "no optimizer holds"),
        ("optimizer_of_a_copy", "body.weight", "no optimizer holds"),
        ("detached", "body.weight, body.bias", "no gradient"),
        ("cleared_too_soon", "body.weight", "no gradient"),
        ("never_steps", "body.weight", "no update moves"),
    ],
)
def test_weights_that_never_change_are_named(watched, name, subject, cause):
    _, console = watched(f"faulty.{name}")
    found = console("findings")["findings"][0]
    assert found["kind"] == "not_updated"
    assert subject in found["subject"] and cause in found["message"]


@pytest.mark.parametrize(
    ("job", "first"),
    [
        (["cleared_every", 100], 1),
        (["cleared_every", 2], 1),
        (["cleared_every", 100, 40], 40),
        (["one_optimizer_never_cleared"], 1),
    ],
)
def test_stale_gradients_are_named_within_ten_steps(watched, job, first):
    _, console = watched(f"faulty.{job[0]}", *job[1:])
    (found,) = console("findings")["findings"]
    assert found["kind"] == "stale_gradients" and first <= found["step"] <= first + 10


def test_an_error_in_a_spawned_child_is_reported_at_its_line(watched, line):
    job, console = watched("faulty.wrong_shape")
    (found,) = console("findings")["findings"]
    assert (found["kind"], found["step"], found["line"]) == ("exception", 5, line("parts.forward"))
    assert "shapes cannot be multiplied" in job.wait()


@pytest.mark.parametrize(
    "job",
    [
        ["masks_and_huge_gradients"],
        ["scaler_overflows", False],
        ["scaler_overflows", True],
        ["accumulates"],
        ["gan", 1, False],
        ["gan", 3, False],
        ["gan", 3, True],
        ["warms_up"],
        ["target_network"],
        ["teacher"],
        ["rare_branches"],
        ["optimises_its_input"],
        ["gradient_penalty"],
        ["sparse_embeddings"],
        ["wrapped_optimizer"],
        ["loads_in_children"],
    ],
    ids=str,
)
def test_a_sound_job_has_no_finding_and_its_steps_are_counted(watched, job):
    job, console = watched(f"healthy.{job[0]}", *job[1:])
    job.finish()
    assert console("findings")["findings"] == []
    assert console("wait")["stop"]["step"] == 24


def test_a_loaders_spawned_child_is_no_worker(lab):
    server = lab.server("--no-hold")
    env = {"STEPGATE_ADDRESS": server.address}
    lab.python("-B", JOBS / "spawned_loader.py", env=env).finish()
    console = lab.console(server)
    assert [job["step"] for job in console("jobs")["jobs"]] == [12]
    assert len(console("workers")["workers"]) == 1
    assert console("findings")["findings"] == []


@pytest.mark.parametrize("what", ["model", "step", "optimizer"])
def test_compiled_code_trains_to_the_same_bits(watched, start, what):
    alone = start("healthy.compiled", what)
    job, console = watched("healthy.compiled", what)
    assert job.finish() == alone.finish() and "graphs 0" not in job.finish()
    assert console("findings")["findings"] == []
    assert console("wait")["stop"]["step"] == 24


def test_warnings_tracebacks_pickles_and_tracers_are_as_with_no_debugger(watched, start):
    alone = start("healthy.everyday_things")
    job, _ = watched("healthy.everyday_things")
    printed = [job.finish(), alone.finish()]
    if sys.version_info < (3, 11):  # Before that, `raise` puts back the frames that were taken out.
        printed = [re.sub(r"(?m)^  .*\n", "", each) for each in printed]
    assert printed[0] == printed[1]
