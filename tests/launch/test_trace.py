"""`stepgate trace` and `stepgate compare` as programs, on the graph engine."""

import json
import shutil
import subprocess
import sys

import pytest

import stepgate_client
from stepgate_common.errors import StepgateError
from stepgate_protos.v1.trace_pb2 import TracedStep
from tests.support.fixtures import line_of
from tests.support.processes import DEADLINE, ROOT, STEPGATE, environment

SCRIPT = ROOT / "tests/graph/training/compared.py"


def stepgate(*words):
    words = [STEPGATE, *map(str, words)]
    return subprocess.run(
        words, env=environment(), capture_output=True, text=True, timeout=DEADLINE
    )


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    root = tmp_path_factory.mktemp("traces")

    def traced(way="plain"):
        if not (root / way).exists():
            assert stepgate_client.trace([sys.executable, SCRIPT, way], root / way) == [*range(5)]
        return root / way

    return traced


def test_trace_ends_the_job_after_the_steps_asked_for(tmp_path):
    done = stepgate("trace", "--dir", tmp_path, "--steps", " 7 : 9", "--", sys.executable, SCRIPT)

    assert (done.returncode, done.stdout) == (0, "")
    assert "traced steps 7 to 8" in done.stderr
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["step-000007.rank-0.trace", "step-000008.rank-0.trace"]


def test_a_refactor_agrees(traced):
    done = stepgate("compare", traced(), traced("spelled_out"))

    assert done.returncode == 0, done.stdout
    assert "The runs agree within rounding in steps 0 to 4" in done.stdout


@pytest.mark.parametrize(
    ("way", "cause", "subject", "label"),
    [
        ("epsilon", "op", "norm/add:0", "epsilon"),
        ("rate", "optimizer_settings", "hidden/w:0", "train"),
        ("data", "data", "x:0", None),
    ],
)
def test_a_fault_is_named_in_the_terminal_and_the_report(
    traced, tmp_path, way, cause, subject, label
):
    done = stepgate("compare", traced(), traced(way), "--report", tmp_path / "report.json")

    assert done.returncode == 1, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    (found,) = report["findings"]
    assert (found["kind"], found["cause"], found["subject"]) == ("runs_differ", cause, subject)
    assert label is None or found["line"] == line_of(SCRIPT, label)
    assert f"runs_differ  step 0 · {found['phase']} · {subject}" in done.stdout
    assert {"hidden", "head"} <= {cell["layer"] for cell in report["differences"]}


def test_the_page_has_the_picture_and_shows_names_as_text(traced, tmp_path):
    folder = shutil.copytree(traced("epsilon"), tmp_path / "<b>new")

    stepgate("compare", traced(), folder, "--report", tmp_path / "report.html")

    page = (tmp_path / "report.html").read_text()
    assert page.count('class="number first"') == 1
    assert "&lt;b&gt;new" in page and "<b>new" not in page


def test_a_trace_of_the_first_format_still_compares(traced):
    reference = ROOT / "tests/formats/trace_v1"

    assert stepgate_client.compare_traces(reference, traced()).agree
    assert not stepgate_client.compare_traces(reference, traced("rate")).agree


def spoil(change):
    def spoiled(folder):
        path = folder / "step-000002.rank-0.trace"
        path.write_bytes(change(path.read_bytes()))

    return spoiled


def edited(**fields):
    return spoil(lambda data: data + TracedStep(**fields).SerializeToString())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "Cannot read the folder"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "holds no trace"),
        (spoil(lambda data: data[: len(data) // 2]), "damaged or cut short"),
        (spoil(lambda data: b"not a trace"), "damaged or cut short"),
        (edited(tensors=[{"role": 5, "inputs": [10**6]}]), "is damaged"),
        (
            edited(tensors=[{"role": 5, "sketch": {"shape": [3], "projections": b"1"}}]),
            "is damaged",
        ),
        (edited(version=2), "later release"),
        (edited(world_size=3), "mixes the files"),
    ],
)
def test_a_trace_that_cannot_be_read_gets_the_reason_and_status_2(traced, tmp_path, damage, words):
    damage(shutil.copytree(traced(), tmp_path / "copy"))

    done = stepgate("compare", traced(), tmp_path / "copy", "--report", tmp_path / "r.json")

    assert done.returncode == 2
    assert words in done.stderr and "Traceback" not in done.stderr
    assert words in json.loads((tmp_path / "r.json").read_text())["examined"]["unseen"][0]


def test_an_older_trace_is_replaced_only_when_asked(traced, tmp_path):
    folder = shutil.copytree(traced(), tmp_path / "copy")
    (folder / "notes.txt").write_text("mine")
    command = ["--dir", folder, "--steps", ":1", "--", sys.executable, SCRIPT]

    refused = stepgate("trace", *command)
    assert (refused.returncode, len(list(folder.iterdir()))) == (2, 6)
    assert "--overwrite" in refused.stderr

    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    for failing in ("no-such-program", "false"):
        with pytest.raises(StepgateError, match=r"Cannot run|No step was traced"):
            stepgate_client.trace([failing], folder, overwrite=True)
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == before

    assert stepgate("trace", "--overwrite", *command).returncode == 0
    assert sorted(p.name for p in folder.iterdir()) == ["notes.txt", "step-000000.rank-0.trace"]


@pytest.mark.parametrize(
    ("options", "command", "words"),
    [
        (["--steps", "5"], [SCRIPT], "Give FIRST:END"),
        (["--steps", "5:5"], [SCRIPT], "give 5:6"),
        (["--steps", "0:5000"], [SCRIPT], "1 to 1,000 steps"),
        (["--steps", "200:205"], [SCRIPT], "made none of the steps 200:205"),
        ([], ["-c", "pass"], "No step was traced"),
        ([], [SCRIPT, "crash"], "exited with status 1. Steps 0 to 0 are in"),
    ],
)
def test_a_trace_that_cannot_be_made_gets_the_reason(tmp_path, options, command, words):
    done = stepgate("trace", "--dir", tmp_path, *options, "--", sys.executable, *command)

    assert done.returncode == 2
    assert words in done.stderr
