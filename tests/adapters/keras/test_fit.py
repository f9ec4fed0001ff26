"""`model.fit` on each backend. Keras loads slowly, so one process serves all its checks."""

import subprocess
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from stepgate_client import CommandError
from tests.support.fixtures import line_of
from tests.support.processes import eventually
from tests.support.renaming import after, our_lines

SCENARIOS = Path(__file__).with_name("scenarios.py")
BAD_STEP, STEPS_PER_EPOCH = 5, 7
SECONDS = 600  # Loading Keras and compiling a model take minutes on a loaded machine.
pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(2 * SECONDS)]


def healthy(console):
    assert console("until norm")["stop"]["step"] == 0
    assert console("step 2")["stop"]["step"] == 2
    names = {row["name"] for row in console("lt --all")["tensors"]}
    assert {"x", "norm/moving_mean", "drop", "rnn", "gradients/conv/kernel", "loss"} <= names
    stop = console("epoch")["stop"]
    assert (stop["epoch"], stop["step"]) == (1, STEPS_PER_EPOCH)
    console("until drop")
    assert 0 < np.mean(console.tensor("drop") == 0) < 0.6
    replayed = console("until out") and console.tensor("out")
    console("step")
    penalty = console.tensor("loss") - np.mean((replayed - console.tensor("y")) ** 2)
    assert 0 < penalty < 0.05  # So the replay drew the step's own dropout mask.
    return True


def fault(console):
    (finding,) = console("continue")["findings"]
    assert finding["step"] == BAD_STEP and "checked after its update" in finding["message"]
    return finding


def backward(console):
    finding = fault(console)
    seen = finding["op"], finding["phase"], finding["line"]
    assert seen == ("gradients/block/root", "backward", line_of(SCENARIOS, "root"))
    console("skip")
    return True


def bad_input(console):
    finding = fault(console)
    assert (finding["op"], finding["phase"]) == ("x", "input")
    console("set x = 1")
    return True


def not_copied(console):
    finding = fault(console)
    assert "already changed" in finding["message"] and "copy_state=True" in finding["fix"]
    assert "intact" not in console("wait")["stop"]["detail"]
    with pytest.raises(CommandError, match="update has begun"):
        console("skip")
    return False


def own_loss(console):
    finding = fault(console)
    assert (finding["op"], finding["line"]) == ("loss", line_of(SCENARIOS, "ratio"))
    console("skip")
    return True


def dropped(console):
    assert console("step 20")["stop"]["step"] == 20
    result = console("findings")
    assert result["findings"] == [] and [each["step"] for each in result["warnings"]] == [BAD_STEP]
    return True


def always_dropped(console):
    (finding,) = console("continue")["findings"]
    assert (finding["step"], finding["op"]) == (2, "block/root")
    return True


def resumed(console):
    assert console("step")["stop"]["step"] == 2 * STEPS_PER_EPOCH + 1
    return True


def accumulating(console):
    assert console("step")["stop"]["step"] == STEPS_PER_EPOCH + 1
    return True


def stays_grouped(console):
    assert console("step 16")["stop"]["step"] == 16
    assert console("plot step_time")["series"][0]["steps"] == list(range(16))
    return True


def after_a_huge_loss(console):
    """The later losses are lost in Keras's sum, so they are unknown, and not 0."""
    console("step 5")
    assert console("plot loss")["series"][0]["steps"] == [0, 1]
    return True


def wide(console):
    console("step")
    before = console.tensor("wide/kernel")
    console("step")
    (row,) = console("layers wide/kernel")["layers"]
    assert row["norm"] == pytest.approx(np.linalg.norm(before), 1e-4)
    return True


def connected(console):
    stop = console("epoch 3")["stop"]
    assert (stop["epoch"], stop["step"], stop["run"]) == (3, *[3 * STEPS_PER_EPOCH] * 2)
    assert len(console("jobs")["jobs"]) == 1
    return True


def ended(process):
    return process.popen.poll() is not None or "switched off" in process.stderr


def run(lab, backend, arguments, **checks):
    """Put each scenario through its check, and return the lines that Stepgate printed."""
    env = {"KERAS_BACKEND": backend}
    process = lab.python(*arguments, env=env, stdin=subprocess.PIPE, text=True)
    for name, check in checks.items():
        server = lab.server()
        print(name, server.address, file=process.popen.stdin, flush=True)
        console = lab.console(server)
        eventually(lambda c=console: "stop" in c("wait --timeout 0") or ended(process), SECONDS)
        assert not ended(process), process.stderr
        console("wait")
        expected = check(console)
        console("detach")
        eventually(lambda n=name: f"{n} " in process.stdout or process.popen.poll(), SECONDS)
        assert f"{name} {expected}" in process.stdout, process.stderr
    process.popen.stdin.close()
    assert process.wait(SECONDS) == 0, process.stderr
    return our_lines(process.stderr)


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_fit(lab, backend):
    faults = (backward, bad_input, not_copied, own_loss)
    checks = (
        healthy,
        stays_grouped,
        wide,
        after_a_huge_loss,
        *faults,
        dropped,
        always_dropped,
        resumed,
        accumulating,
        connected,
    )
    assert run(lab, backend, [SCENARIOS], **{check.__name__: check for check in checks}) == []


def test_on_tensorflow_a_model_trains_to_the_same_bits_or_fails_the_same_way(lab):
    names = ["never_undone", "unchanged", "untraceable"]
    lines = "".join(f"{name} {lab.server('--no-hold').address}\n" for name in names)
    env = {"KERAS_BACKEND": "tensorflow"}
    process = lab.python(SCENARIOS, env=env, stdin=subprocess.PIPE, text=True)
    process.popen.communicate(lines, SECONDS)
    assert process.finish().splitlines() == [f"{name} True" for name in names]
    assert our_lines(process.stderr) == []


def test_on_tensorflow_replicas_a_second_optimizer_and_an_eager_first_step_are_checked(lab):
    def mirrored(console):
        assert "several replicas" in fault(console)["message"]
        return False

    def skips(step, op):
        def check(console):
            (finding,) = console("continue")["findings"]
            assert (finding["step"], finding["op"]) == (step, op)
            console("skip")
            return True

        return check

    checks = {
        "mirrored": mirrored,
        "second_optimizer": skips(BAD_STEP, "x"),
        "first_step_eagerly": skips(0, "gradients/block/root"),
    }
    assert run(lab, "tensorflow", [SCENARIOS], **checks) == []


def run_without(lab, backend, name, lost, **checks):
    """Run on the real Keras less one private name. That must cost one line, and no bit."""
    arguments = after(f"rename('keras', {name!r})", SCENARIOS)
    (line,) = run(lab, backend, arguments, same_bits=two_steps, **checks)
    assert f"Keras {version('keras')}" in line and lost in line


def two_steps(console):
    assert console("step 2")["stop"]["step"] == 2
    return True


def not_replayed(step):
    def check(console):
        (finding,) = console("continue")["findings"]
        assert (finding["step"], finding["op"], finding["evidence"]) == (step, None, "observed")
        assert "cannot be replayed" in finding["message"]
        console("skip")
        return True

    return check


def test_with_no_count_of_batches_only_an_accumulating_fit_counts_from_0(lab):
    run_without(lab, "jax", "_iterations", "from 0", resumed=resumed, accumulating=two_steps)


def test_with_no_masks_a_nan_is_still_caught_and_no_layer_is_blamed(lab):
    run_without(lab, "jax", "get_keras_mask", "not replayed", backward=not_replayed(BAD_STEP))


def test_with_no_early_build_a_later_step_is_still_replayed(lab):
    run_without(lab, "tensorflow", "_symbolic_build", "a first step", backward=backward)


def test_a_group_that_cannot_be_taken_apart_is_one_step(lab):
    if tuple(map(int, version("keras").split(".")[:2])) < (3, 16):
        pytest.skip("before Keras 3.16, a group's batches come one by one")
    checks = {"backward": not_replayed(BAD_STEP // 4), "own_loss": own_loss}
    run_without(lab, "jax", "PartialBatchList", "counts as one step", **checks)
