"""`stepgate check`, on real processes."""

import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.client.programs import survivors
from tests.support.processes import BIN, STEPGATE, eventually

HERE = Path(__file__).parent
JOB = [sys.executable, HERE / "job.py"]


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def check(lab, report):
    return lambda *command: lab.start(
        STEPGATE, "check", "--report", report, "--hang-after", "1", "--", *command
    )


def findings(report):
    return json.loads(report.read_text())["findings"]


def test_an_error_that_the_script_catches_holds_nothing_and_is_no_finding(check, report):
    process = check(*JOB, "caught")
    assert process.finish().endswith("trained\n")
    assert findings(report) == []
    assert "no findings in 8 steps on 1 rank" in process.stderr
    examined = json.loads(report.read_text())["examined"]
    assert examined == {"jobs": 1, "ranks": 1, "steps": 8, "restarts": 0, "unseen": []}


def test_a_nan_ends_the_job_and_the_report_keeps_its_form(check, report):
    process = check(*JOB, "nan")
    assert process.wait() == 1
    assert "non_finite" in process.stdout
    written, kept = (json.loads(file.read_text()) for file in (report, HERE / "report-v1.json"))
    [finding], [expected] = written["findings"], kept["findings"]
    assert written["version"] == kept["version"] and finding.keys() >= expected.keys()
    for key in ("kind", "rank", "step", "phase", "source", "consequences"):
        assert finding[key] == expected[key]


def test_a_hang_under_mpiexec_is_named_and_nothing_is_left_running(check, report):
    process = check(BIN / "mpiexec", "-n", 2, *JOB, "hang")
    eventually(lambda: process.stdout.count("at step 3") == 2)
    family = psutil.Process(process.popen.pid).children(recursive=True)
    assert process.wait() == 1
    [finding] = findings(report)
    assert (finding["kind"], finding["rank"], finding["step"]) == ("hang", 1, 3)
    assert finding["source"] == "threading.Event().wait()"
    assert survivors(family) == []


def test_findings_of_several_jobs_in_turn(check, report):
    script = '"$0" "$1" raise; "$0" "$1"'
    assert check("sh", "-c", script, *JOB).wait() == 1
    assert [(each["kind"], each["step"]) for each in findings(report)] == [("exception", 3)]


def test_a_failure_with_no_finding_and_no_worker(check, report):
    process = check(sys.executable, "-c", "raise SystemExit(5)")
    assert process.wait() == 2
    assert findings(report) == []
    assert "nothing was examined. The command exited with status 5" in process.stderr
    written = json.loads(report.read_text())
    assert written["outcome"] == "exited with status 5"
    assert "No worker attached" in written["examined"]["unseen"][0]


def test_a_command_that_trains_nothing_passes_only_if_allowed(lab):
    script = "from stepgate import tf; tf.Session().run(tf.constant(1))"
    no_step = lab.start(STEPGATE, "check", sys.executable, "-c", script)
    assert no_step.wait() == 2 and "No training step was seen" in no_step.stderr
    assert lab.start(STEPGATE, "check", "true").wait() == 2
    assert lab.start(STEPGATE, "check", "--allow-unwatched", "true").wait() == 0


@pytest.mark.parametrize(("flags", "status"), [([], 2), (["--allow-unwatched"], 0)])
def test_a_job_that_was_seen_only_in_part_passes_only_if_allowed(lab, flags, status):
    half = ["env", "STEPGATE_RANK=0", "STEPGATE_WORLD_SIZE=2", *JOB]
    process = lab.start(STEPGATE, "check", *flags, "--", *half)
    assert process.wait() == status and "Rank 1 did not attach" in process.stderr


def test_the_job_inherits_its_descriptors(lab):
    script = '"$0" check --allow-unwatched -- cat <(echo given)'
    assert lab.start("bash", "-c", script, STEPGATE).finish() == "given\n"


def test_a_secret_that_an_error_repeats_is_left_out_of_the_report(lab, report):
    script = (
        "import os, sys; from stepgate import tf; tf.Session().run(tf.constant(1))\n"
        "raise OSError(sys.argv[1:], os.environ['HF_TOKEN'])"
    )
    given = [
        "--api-key=hidden-1",
        "--password",
        "hidden-2",
        "s3://me:hidden-3@b",
        "--tokenizer=shown-1",
    ]
    command = ["--report", report, "--", sys.executable, "-c", script, *given]
    assert lab.start(STEPGATE, "check", *command, env={"HF_TOKEN": "hidden-4"}).wait() == 1
    (found,) = findings(report)
    assert "hidden" not in report.read_text() and found["message"].count("[secret]") == 4
    assert "shown-1" in found["message"]


def test_an_ignored_nan_lets_the_job_go_on_and_is_counted(lab, report):
    flags = ["--report", report, "--ignore", "non_finite:Log*"]
    process = lab.start(STEPGATE, "check", *flags, *JOB, "brief-nan")
    assert process.finish().endswith("trained\n")
    assert "no findings, 1 ignored in 8 steps" in process.stderr
    assert findings(report) == [] and json.loads(report.read_text())["ignored"] == 1


def test_an_ignored_nan_does_not_hide_the_error_that_follows_it(lab, report):
    script = "import runpy; runpy.run_path(__import__('sys').argv.pop(1)); raise KeyError"
    command = [sys.executable, "-c", script, JOB[1], "brief-nan"]
    flags = ["--report", report, "--ignore", "non_finite"]
    assert lab.start(STEPGATE, "check", *flags, "--", *command).wait() == 1
    assert [each["kind"] for each in findings(report)] == ["exception"]


def test_a_warning_fails_a_strict_check(lab, report):
    script = (
        "import torch\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for step in range(8):\n"
        "    optimizer.zero_grad()\n"
        "    loss = model(torch.ones(2) / (step != 3)).sum()\n"
        "    loss.backward()\n"
        "    if loss.isfinite():\n"
        "        optimizer.step()\n"
    )
    flags = ["--report", report, "--strict"]
    assert lab.start(STEPGATE, "check", *flags, sys.executable, "-c", script).wait() == 1
    assert findings(report) == [] and len(json.loads(report.read_text())["warnings"]) == 1


def test_an_interrupted_check_reports_and_ends_the_job(check, report):
    process = check(*JOB, "endless")
    eventually(lambda: "at step 3" in process.stdout)
    family = psutil.Process(process.popen.pid).children(recursive=True)
    process.popen.send_signal(signal.SIGINT)
    assert process.wait() == 128 + signal.SIGINT
    assert findings(report) == []
    assert survivors(family) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--report", "no/such/folder/report.json", "--", "echo", "ran"], "Cannot write"),
        (["--hang-after", "nan", "--", "echo", "ran"], "a time above 0"),
        (["--ignore", "nan", "--", "echo", "ran"], "no kind of finding"),
        (["--", "no-such-program"], "Cannot run 'no-such-program'"),
    ],
)
def test_bad_arguments(lab, arguments, words):
    process = lab.start(STEPGATE, "check", *arguments)
    assert process.wait() == 2
    assert words in process.stderr and "Traceback" not in process.stderr and not process.stdout


@pytest.mark.parametrize("flags", [["--break", "exploding"], ["--hang-after", "soon"], []])
def test_a_failure_at_the_start_leaves_no_older_report(lab, report, tmp_path, flags):
    (tmp_path / "pyproject.toml").write_text("" if flags else "[tool")
    report.write_text('{"outcome": "exited with status 0"}')
    assert (
        lab.start(STEPGATE, "check", *flags, "--report", report, "true", cwd=tmp_path).wait() == 2
    )
    assert json.loads(report.read_text())["outcome"] == "could not be started"
