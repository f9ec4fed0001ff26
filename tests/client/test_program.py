"""The `stepgate` program with no terminal."""

import json
import os
import signal
import socket
import subprocess
import sys
import uuid

import numpy as np
import psutil
import pytest

from stepgate_client import Client
from stepgate_client.api.embedded import embedded_server
from tests.client.programs import LINEAR, SECONDS, STEPGATE, run, serving, started, survivors


@pytest.fixture(scope="module")
def address():
    """A server with one job, held after its first step."""
    with embedded_server() as address, started(*LINEAR, "--debugger", address):
        with Client(address) as client:
            client.execute("wait", timeout=SECONDS)
            client.execute("step", timeout=SECONDS)
        yield address


def test_json_gives_one_object_per_command_and_a_failure_sets_the_status(address):
    done = run(*STEPGATE, "attach", address, "--json", "-c", "jbos", "-c", "jobs")
    typo, jobs = map(json.loads, done.stdout.splitlines())
    assert not typo["ok"] and "jobs" in typo["error"]
    assert (jobs["command"], jobs["ok"], len(jobs["jobs"])) == ("jobs", True, 1)
    assert (done.returncode, done.stderr) == (1, "")


def test_piped_input_may_have_a_bom_crlf_comments_and_redirects(address, tmp_path):
    script = "\ufeff# look\r\n\r\npt bias > bias\r\npt weights -w w.npy\r\nEXIT\r\nnonsense"
    done = run(*STEPGATE, "attach", address, input=script, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert done.stdout.startswith((tmp_path / "bias").read_text())
    with Client(address) as client:
        np.testing.assert_array_equal(np.load(tmp_path / "w.npy"), client.tensor("weights"))


def test_a_file_that_cannot_be_written_fails_the_command(address, tmp_path):
    done = run(*STEPGATE, "attach", address, "-c", "jobs > missing/out", cwd=tmp_path)
    assert done.returncode == 1 and "Cannot write missing/out" in done.stderr
    assert "linear" in done.stdout


def test_attach_names_the_address_where_nothing_answers():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        done = run(*STEPGATE, "attach", address, "-c", "jobs")
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and address in done.stderr


def test_a_second_server_names_the_used_port(address):
    done = run(*STEPGATE, "serve", "--listen", address)
    assert done.returncode == 1
    assert address.split(":")[1] in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_server_and_releases_the_job(number):
    with serving() as (server, address), started(*LINEAR, "--debugger", address) as job:
        with Client(address) as client:
            client.execute("wait", timeout=SECONDS)
        server.send_signal(number)
        assert server.wait(SECONDS) == 0
        assert "Learned y = 2.00" in job.communicate(timeout=SECONDS)[0]


def test_the_program_starts_without_its_heavy_libraries():
    code = "import sys, stepgate_client.cli; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).stdout.split())
    assert "typer" in loaded
    assert not loaded & {"numpy", "prompt_toolkit", "plotext", "stepgate_server", "stepgate"}


def test_the_local_console_reads_piped_commands_then_detaches():
    done = run(*LINEAR, "--debug", input="step 3\npt bias\n")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.index("step 3 ·") < done.stdout.index("Learned y = 2.00")


def test_the_local_console_ends_with_a_script_that_is_killed():
    with started(*LINEAR, "--debug", stdin=subprocess.PIPE) as script:
        assert script.stdout.readline().startswith("Held")
        children = psutil.Process(script.pid).children(recursive=True)
        script.kill()
        assert len(children) == 2 and not survivors(children)


def test_the_local_console_sends_several_ranks_to_a_server():
    ranks = {"STEPGATE_RANK": "0", "STEPGATE_WORLD_SIZE": "2"}
    assert "stepgate serve" in run(*LINEAR, "--debug", env=os.environ | ranks).stderr


def test_the_demo_finds_the_bug_and_leaves_no_process(tmp_path):
    mark = uuid.uuid4().hex
    done = run(*STEPGATE, "demo", cwd=tmp_path, env=os.environ | {"DEMO_MARK": mark})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rank 2 · step 37" in done.stdout
    assert "labels * tf.log(probabilities)" in done.stdout
    assert "step 50: loss nan" in done.stdout
    marked = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("DEMO_MARK") == mark
    ]
    assert not survivors(marked)


def test_the_demo_ends_when_its_job_never_joins():
    code = (
        "import importlib, sys; demo = importlib.import_module('stepgate_client.cli.demo');"
        "vars(demo._DEMOS['graph'])['launch'] = lambda _: ([sys.executable, '-c', 'pass'], {});"
        "import stepgate_client.__main__"
    )
    done = run(sys.executable, "-c", code, "demo")
    assert done.returncode == 1 and "ended before the hunt" in done.stderr


@pytest.mark.parametrize(
    ("demo", "module", "advice"),
    [("graph", "mpi4py", ".[demo]"), ("torch", "torch", "pip install")],
)
def test_the_demo_says_what_to_install(demo, module, advice):
    code = f"import sys; sys.modules[{module!r}] = None; import stepgate_client.__main__"
    done = run(sys.executable, "-c", code, "demo", demo)
    assert done.returncode == 1 and advice in done.stderr
