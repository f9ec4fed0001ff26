"""Every adapter does what docs/frameworks.md says of it, and nothing that it says it does not."""

from pathlib import Path

import pytest

from stepgate_client import CommandError
from tests.adapters.contract.features import TRIALS, Absent, Job
from tests.support.processes import ROOT, eventually

PROGRAMS = Path(__file__).parent / "programs"
COLUMNS = ["graph", "PyTorch", "JAX", "Keras", "TensorFlow 2", "stock TensorFlow"]


def case(column, program, variant, weight="w", log="log", default=False):
    marks = [] if default else [pytest.mark.frameworks]
    name = f"{column.split()[0].lower()}-{variant}".rstrip("-")
    return pytest.param(column, PROGRAMS / program, variant, weight, log, id=name, marks=marks)


CASES = [
    case("graph", "with_sessions.py", "", default=True),
    case("PyTorch", "with_torch.py", "", default=True),
    case("JAX", "with_jax.py", "", log="model/log"),
    *(case("Keras", "with_keras.py", b, "linear/kernel") for b in ("jax", "tensorflow", "torch")),
    case("JAX", "with_flax.py", "nnx", "model/w", "loss_of/log"),
    case("TensorFlow 2", "with_tensorflow.py", ""),
    case("TensorFlow 2", "with_tensorflow.py", "eager", log="update/Log"),
    case("stock TensorFlow", "with_sessions.py", "stock"),
]


def table():
    """Return the page's cells, by feature and then by column."""
    section = (
        (ROOT / "docs" / "frameworks.md").read_text().split("## Features")[1].split("\n## ")[0]
    )
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    head, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


def test_the_table_has_a_row_for_each_trial_and_a_verdict_in_each_cell():
    rows = table()
    assert list(rows) == list(TRIALS)
    for cells in rows.values():
        assert list(cells) == COLUMNS
        assert {cell.split(",")[0] for cell in cells.values()} <= {"yes", "no"}


def verdict(job, trial):
    """Return "yes", "no" if the server marks its error as a refusal, or else what went wrong."""
    try:
        trial(job)
    except Absent:
        return "no"
    except CommandError as error:
        return "no" if error.result is not None and error.result.unsupported else f"error: {error}"
    return "yes"


def test_an_error_that_is_no_refusal_fails_a_trial(lab, tmp_path):
    job = Job(lab, lab.console(lab.server()), None, PROGRAMS, "w", "log", tmp_path)
    assert verdict(job, TRIALS["`stacks`"]).startswith("error: ")


@pytest.mark.parametrize(("column", "program", "variant", "weight", "log"), CASES)
def test_the_column_is_true(lab, tmp_path, column, program, variant, weight, log):
    server = lab.server("--keep-weights=1:2")
    env = {"KERAS_BACKEND": variant if column == "Keras" else "tensorflow"}
    process = lab.python(program, server.address, variant, env=env)
    job = Job(lab, lab.console(server), process, program, weight, log, tmp_path)
    eventually(lambda: job("jobs").get("jobs") or process.popen.poll() is not None)
    assert process.popen.poll() is None, process.stderr
    job("wait")
    for feature, cells in table().items():
        job("delete")
        assert verdict(job, TRIALS[feature]) == cells[column].split(",")[0], feature
    assert "switched off" not in process.stderr
    assert len(job("jobs")["jobs"]) == 1
