"""Training loops that know nothing of Stepgate, under `stepgate check`."""

import json
import sys
from pathlib import Path

import pytest

from stepgate_client import Client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
PROGRAM = [sys.executable, "-B", Path(__file__).parent / "jobs" / "trainers.py"]


@pytest.fixture
def check(lab, tmp_path):
    def check(*arguments):
        report = tmp_path / "report.json"
        process = lab.start("stepgate", "check", "--report", report, "--", *PROGRAM, *arguments)
        assert process.wait(800) in (0, 1) and "switched off" not in process.stderr, process.stderr
        return json.loads(report.read_text())["findings"], process.stdout

    return check


@pytest.mark.parametrize("trainer", ["hugging_face", "lightning"])
def test_a_healthy_run_has_no_finding_and_the_same_weights(check, lab, trainer):
    findings, printed = check(trainer)
    alone = lab.start(*PROGRAM, trainer)
    assert alone.wait(800) == 0 and findings == []
    assert alone.stdout.splitlines()[-1].startswith("digest")
    assert alone.stdout.splitlines()[-1] in printed


@pytest.mark.parametrize(
    ("trainer", "step", "phase", "op", "label"),
    [
        ("hugging_face", 2, "forward", "transformer.h.3.mlp/log", "hook"),
        ("lightning", 7, "backward", "backward/sqrt", "sqrt"),
    ],
)
def test_a_nan_is_traced_to_its_line(check, line, trainer, step, phase, op, label):
    (found,), _ = check(trainer, "nan")
    assert (found["kind"], found["step"], found["phase"]) == ("non_finite", step, phase)
    assert found["op"].startswith(op) and found["line"] == line(f"trainers.{label}")


def test_a_head_left_out_of_lightnings_optimizer_is_named(check):
    found = check("lightning", "head")[0][0]
    assert found["kind"] == "not_updated" and "net.head.weight" in found["subject"]


def test_two_corrupt_rows_are_named_from_a_recording_alone(lab, tmp_path):
    report, flags = tmp_path / "report.json", ["--dir", tmp_path / "run"]
    command = ["stepgate", "check", *flags, "--report", report, "--", *PROGRAM, "corrupt_rows"]
    process = lab.start(*command, "corrupt")
    assert process.wait(800) == 0, process.stderr
    rows = next(line for line in process.stdout.splitlines() if line.startswith("rows "))
    found = json.loads(report.read_text())
    (spike,) = found["warnings"]
    assert found["examined"]["steps"] == 6000 and spike["step"] == 200
    assert sorted(spike["rows"]) == list(map(int, rows.split()[1:]))
    with Client.open(tmp_path / "run") as past:
        layers = past.execute("layers step 200")["layers"]
        assert layers[0]["step"] == 200 and layers[0]["bad"] and layers[0]["grad_norm"] > 1
        assert past.tensor("labels").max() > 5
