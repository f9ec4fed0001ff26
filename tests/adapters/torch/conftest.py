import json
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.adapters.torch.older import lacking
from tests.support.processes import Lab, eventually

JOBS = Path(__file__).parent / "jobs"


def pytest_runtest_setup(item):
    if what := lacking(item.nodeid):
        pytest.skip(f"this PyTorch does not have {what}")


class Job:
    """One function of a module in jobs/, running in a process for each rank."""

    def __init__(self, forker, folder, name, arguments, ranks, address, variables=None):
        self.folder, self.name = folder, f"job-{uuid.uuid4().hex[:8]}"
        request = {"name": name, "arguments": arguments, "ranks": ranks, "address": address}
        request["variables"] = variables or {}
        print(json.dumps({**request, "folder": str(folder), "job": self.name}), file=forker.stdin)
        forker.stdin.flush()
        self._launcher = psutil.Process(int(forker.stdout.readline()))

    def wait(self):
        """Return the error that ended it, or ""."""
        eventually((self.folder / "ended").exists)
        return (self.folder / "ended").read_text()

    def finish(self, rank=0):
        """Wait for a clean end, and return what a rank printed."""
        assert self.wait() == ""
        for errors in self.folder.glob("*.err"):
            assert "stepgate: the debugger is switched off" not in errors.read_text()
            assert "Exception in thread stepgate" not in errors.read_text()
        lines = (self.folder / f"{rank}.out").read_text().splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("[Gloo] Rank"))

    def end(self):
        with suppress(psutil.NoSuchProcess):
            for process in [*self._launcher.children(recursive=True), self._launcher]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.fixture(scope="session")
def forker():
    lab = Lab()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = lab.start(sys.executable, "-B", JOBS / "forker.py", **pipes)
    yield process.popen
    process.popen.stdin.close()
    lab.close()


@pytest.fixture
def start(forker, lab, tmp_path_factory):
    def start(name, *arguments, ranks=1, server=None):
        folder = tmp_path_factory.mktemp("job")
        return lab.own(Job(forker, folder, name, arguments, ranks, server and server.address))

    return start


@pytest.fixture(scope="session")
def recorder():
    """A server that holds nothing, shared by the tests that only want a job's findings."""
    lab = Lab()
    yield lab.server("--no-hold")
    lab.close()


@pytest.fixture
def watched(start, recorder, lab):
    """Runs a job to its end. Returns it, and a console that is focused on it."""

    def watched(name, *arguments, ranks=1):
        job, console = start(name, *arguments, ranks=ranks, server=recorder), lab.console(recorder)
        job.wait()
        console(f"focus {job.name}")
        eventually(lambda: console("wait")["stop"]["state"] == "ended")
        return job, console

    return watched


@pytest.fixture
def held(start, lab):
    """Starts a job, and returns it with a console once it stands at its first gate."""

    def held(name, *arguments, ranks=1, options=()):
        server = lab.server(*options)
        job, console = start(name, *arguments, ranks=ranks, server=server), lab.console(server)
        console("wait")
        return job, console

    return held


@pytest.fixture
def line():
    """The number of a labelled line in jobs/, as in `line("faulty.root")`."""
    from tests.support.fixtures import line_of

    return lambda label: line_of(JOBS / f"{label.split('.')[0]}.py", label.split(".")[1])
