"""The same programs give the numbers, names and errors that real TensorFlow gave."""

import json
from pathlib import Path

import pytest

from stepgate import tf
from tests.graph.training.recorded import record

FOLDER = Path(record.__file__).parent
CASES = [
    pytest.param(case, json.loads((FOLDER / f"{file}.json").read_text())[name], id=name)
    for file in ("training", "estimators", "scripts")
    for name, case in record.cases(FOLDER / f"{file}.py").items()
]


@pytest.mark.parametrize(("case", "expected"), CASES)
def test_answers_match_tensorflows(case, expected):
    actual = record.answers(tf, case)
    assert actual.keys() == expected.keys()
    for path, (dtype, shape, values) in expected.items():
        wanted = pytest.approx(values, 1e-4, 1e-5) if dtype.startswith("float") else values
        assert actual[path] == [dtype, shape, wanted], path
