"""Durations, the findings to ignore, and secrets."""

import pytest
import typer

from stepgate_client.api.report import Examined, Report
from stepgate_client.cli._quantities import duration
from stepgate_client.launch.ignoring import check_kinds, read_ignores
from stepgate_client.launch.redaction import Secrets
from stepgate_common.errors import StepgateError
from stepgate_protos.v1.finding_pb2 import Finding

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
        [ignore], at = read_ignores([text]), {"file": "/a/b.py", "line": 7}
        message = Finding(kind="not_updated", subject=FINDING["subject"], location=at)
        assert ignore.matches(message) == ignore.matches(FINDING)
        return ignore.matches(FINDING)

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
        ('[tool.stepgate]\nignore = ["hang:\\u0000"]', "no NUL"),
        ('[tool.stepgate]\nignore = ["stragler"]', "Did you mean straggler"),
    ],
)
def test_bad_settings(settings, text, words):
    settings.write_text(text)
    with pytest.raises(StepgateError, match=words) as caught:
        check_kinds(read_ignores([]), ["hang", "straggler"])
    assert str(settings) in str(caught.value)


@pytest.mark.parametrize(
    ("words", "value", "is_secret"),
    [
        ("--use_auth_token --hub_token", "hf_abcdef123456", True),
        ("--use_auth_token --api_key", "weight", True),
        ("--wandb_key", "0123456789abcdef", True),
        ("--sort_key", "weight", False),
        ("--use_auth_token", "--resume", False),
        ("--token_file", "/src/token", False),
    ],
)
def test_what_a_report_hides(words, value, is_secret):
    def report(text):
        return Report(text, Examined(unseen=[text]), [{"subject": text}], [{"path": [text]}])

    secrets = Secrets(["train.py", *words.split(), value], {})
    shown = "[secret]" if is_secret else value
    assert secrets.removed_from(report(f"fc.{value}")) == report(f"fc.{shown}")
