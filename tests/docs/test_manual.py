"""The manual is true: its code runs, its transcripts are real, and what it names exists."""

import re
import shlex
import shutil

import pytest
import typer

from stepgate_client.cli import app
from stepgate_common.language.command_line import split
from stepgate_server.commands.parsing import parse
from stepgate_server.commands.table import find_command
from tests.docs.pages import PAGES, blocks, exchanges, pointed_at
from tests.support.processes import ROOT

PRELUDES = ROOT / "tests" / "docs" / "preludes"
FRAMEWORK_PAGES = ("jax.md", "keras.md", "tensorflow.md", "tensorflow2.md")
SPECIAL_PAGES = ("first-hunt.md", "python-client.md")


def test_the_first_hunt_goes_exactly_as_written(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = lab.server()
    (tmp_path / "train.py").write_text(pointed_at(blocks("first-hunt.md", "python")[0], server))
    job, console = lab.python("train.py"), lab.console(server)
    for line, shown in exchanges("first-hunt.md"):
        assert str(console(line)).strip() == shown
    assert "nan" not in job.finish()


def test_the_readme_shows_the_real_demo(lab):
    printed = lab.start("stepgate", "demo", cwd=ROOT).finish()
    ((_, shown),) = exchanges("README.md")
    # The last digits of a float32 sum may differ between processors.
    assert re.sub(r"mean \S+", "", shown) in re.sub(r"mean \S+", "", printed)


def test_the_page_on_nans_shows_the_real_torch_demo(lab):
    def without_floats(text):
        return re.sub(r"\d+\.\d+|^step .*\n", "", text, flags=re.M)

    printed = without_floats(lab.start("stepgate", "demo", "torch", cwd=ROOT).finish())
    for line, shown in exchanges("nan.md"):
        assert f"stepgate> {line}\n{without_floats(shown)}" in printed
    assert "data.prompts[333]  list of 20" in printed


def test_the_python_clients_examples_run(lab):
    server = lab.server()
    lab.python(ROOT / "examples" / "digits.py", "--debugger", server.address)
    session, notices = blocks("python-client.md", "python")
    again = 'client = Client("host:6064")\n' + notices.replace("3600", "0.5")
    assert "loss/Log" in lab.python("-c", pointed_at(session + again, server)).finish()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.frameworks] * (page in FRAMEWORK_PAGES))
        for page in PAGES
        if blocks(page, "python") and page not in SPECIAL_PAGES
    ],
)
def test_a_pages_python_runs(lab, tmp_path, page):
    """A page's blocks run in order, after a prelude that makes what they take for granted.

    Where a page only defines something, its prelude's `afterwards` uses it.
    """
    prelude = PRELUDES / page.replace(".md", ".py").replace("-", "_")
    shutil.copytree(ROOT / "tests" / "formats" / "recording_v1", tmp_path / "runs" / "tonight")
    code = "\n".join([prelude.read_text() if prelude.exists() else "", *blocks(page, "python")])
    code += "\nafterwards()" * ("def afterwards" in code)
    (tmp_path / "page.py").write_text(pointed_at(code, lab.server("--no-hold")))
    script = lab.python("page.py", cwd=tmp_path)
    script.finish()
    assert "stepgate:" not in script.stderr


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_flags_and_make_targets_exist(page):
    text = PAGES[page].read_text()
    for line, _ in exchanges(page):
        name, *tokens = split(line)
        parse(find_command(name), tokens)
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)(?=[`\n]| +[#A-Z])", text, re.M)) <= set(targets)
    programs = typer.main.get_command(app).commands
    for line in re.findall(r"(?:^|`|\| )stepgate ([a-z]+[^`\n]*)", text, re.M):
        name, *words = shlex.split(re.split(r" --(?: |$)", line)[0].rstrip("\\"), comments=True)
        flags = {flag for parameter in programs[name].params for flag in parameter.opts}
        assert {word.strip("[]") for word in words if word.lstrip("[")[:2] == "--"} <= flags


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert {f"docs/{page}" for page in PAGES if page != "README.md"} <= set(
        re.findall(r"docs/[\w-]+\.md", PAGES["README.md"].read_text())
    )
