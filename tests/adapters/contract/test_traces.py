"""A step that runs as a whole is compared by its inputs, its loss and its weights."""

import sys
from pathlib import Path

import pytest

from stepgate_client import compare_traces, trace

pytestmark = pytest.mark.frameworks
SCRIPT = Path(__file__).parent / "programs/compared.py"
CAUSES = {
    "spelled_out": {None},
    "tanh": {"compiled"},
    "data": {"data"},
    "seed": {"weights"},
    "rate": {"update", "optimizer_state", "optimizer_settings"},
}


@pytest.mark.parametrize(
    ("framework", "backend", "ways"),
    [
        ("jax", "", CAUSES),
        ("tensorflow", "tensorflow", CAUSES),
        ("keras", "jax", CAUSES),
        ("keras", "tensorflow", ["spelled_out", "rate"]),
        ("keras", "torch", ["spelled_out", "tanh"]),
    ],
)
def test_each_change_is_told_by_its_cause(tmp_path, monkeypatch, framework, backend, ways):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    for way in ("plain", *ways):
        assert trace([sys.executable, SCRIPT, framework, way], tmp_path / way) == [*range(5)]

    for way in ways:
        comparison = compare_traces(tmp_path / "plain", tmp_path / way)

        found = comparison.findings[0] if comparison.findings else {"cause": None, "step": 0}
        assert (found["cause"] in CAUSES[way], found["step"]) == (True, 0), str(comparison)
