"""Durations, and the findings to ignore."""

import pytest
import typer

from stepgate_client.cli._quantities import duration
from stepgate_client.launch.ignoring import check_kinds, read_ignores
from stepgate_common.errors import StepgateError

FINDING = {
    "kind": "not_updated",
    "subject": "head[0].bias",
    "op": None,
    "file": "/a/b.py",
    "line": 7,
}


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    return tmp_path / "pyproject.toml"


def test_durations():
    read = {"90": 90, "0.5": 0.5, "2m": 120, "30 min": 1800, "1h30m": 5400, "1.5H": 5400}
    assert {text: duration(text) for text in read} == read
    for text in ("1h30", "1:30", "0", "-5", "-5m", "nan", "inf", "1e99", "9" * 5000 + "s", "", "m"):
        with pytest.raises(typer.BadParameter):
            duration(text)


def test_what_a_glob_matches():
    def matches(text):
        return read_ignores([text])[0].matches(FINDING)

    for glob in ("", ":head*", ":head[0].bias", ":b.py", ":a/*.py", ":b.py:7"):
        assert matches(f"not_updated{glob}")
    assert not any(map(matches, ["hang", "not_updated:body*", "not_updated:b.py:8"]))


def test_the_nearest_pyproject_adds_to_the_flags(settings):
    settings.write_text('[tool.stepgate]\nignore = ["straggler"]')
    assert [each.kind for each in read_ignores(["hang"])] == ["hang", "straggler"]
    (settings.parent / "inner" / settings.name).write_text("[project]")
    assert read_ignores([]) == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.stepgate", "Cannot read"),
        ('[tool.stepgate]\nignore = "hang"', "a list of strings"),
        ("[tool.stepgate]\nignore = [1]", "a list of strings"),
        ('[tool.stepgate]\nignores = ["hang"]', "takes one setting"),
        ('[tool.stepgate]\nignore = ["stragler"]', "Did you mean straggler"),
    ],
)
def test_bad_settings(settings, text, words):
    settings.write_text(text)
    with pytest.raises(StepgateError, match=words) as caught:
        check_kinds(read_ignores([]), ["hang", "straggler"])
    assert str(settings) in str(caught.value)
