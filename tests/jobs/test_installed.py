"""The main job runs from an installed copy, outside the checkout."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.processes import ROOT

PACKAGES = {"stepgate", "stepgate_client", "stepgate_common", "stepgate_protos", "stepgate_server"}


def run(*command):
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True, timeout=600)


def environment(folder):
    """Make an empty environment; return its Python and where its `stepgate` will be."""
    run("venv", folder / "venv")
    return (folder / "venv" / "bin" / name for name in ("python", "stepgate"))


def install(python, requirement):
    run("pip", "--python", python, "install", "--quiet", requirement)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_wheel_without_extras_debugs_one_worker_and_with_them_runs_the_demo(lab, tmp_path):
    run("build", "--wheel", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {
            name.split("/")[0] for name in archive.namelist() if "-info" not in name
        } == PACKAGES
    python, stepgate = environment(tmp_path)
    install(python, wheel)
    plain = {"cwd": tmp_path, "env": {"PATH": "/usr/bin:/bin"}}

    demo = lab.start(stepgate, "demo", **plain)
    assert demo.wait() == 1 and "pip install" in demo.stderr
    script = ROOT / "tests" / "fixtures" / "parallel_mlp.py"
    check = lab.start(stepgate, "check", "--", python, script, "--bad", 0, 5, 1e6, **plain)
    assert check.wait() == 1 and "loss/Log" in check.stdout

    install(python, f"{wheel}[demo]")
    assert "rank 2 · step 37" in lab.start(stepgate, "demo", **plain).finish()
    assert list(tmp_path.rglob("stepgate_client/examples/torch_fsdp.py"))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_git_url_installs_a_copy_that_runs_the_demo(lab, tmp_path):
    python, stepgate = environment(tmp_path)
    install(python, f"stepgate[demo] @ git+file://localhost{ROOT}")
    demo = lab.start(stepgate, "demo", cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})
    assert "rank 2 · step 37" in demo.finish()
