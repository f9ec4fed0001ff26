"""Real servers and training processes, on ports that the OS picks, ended when a test ends."""

import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stepgate_client import Client
from stepgate_client.cli.serve import LISTENING

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
STEPGATE = str(BIN / "stepgate")
DEADLINE = 120
GRACE_SECONDS = 3.0

# What a server keeps by default must not land in the home folder of the person who runs the tests.
_STATE = tempfile.TemporaryDirectory(prefix="stepgate-state-", ignore_cleanup_errors=True)
os.environ["XDG_STATE_HOME"] = _STATE.name


def environment(**extra):
    """The test's environment, less any Stepgate setting of the person who runs it."""
    clean = {key: value for key, value in os.environ.items() if not key.startswith("STEPGATE_")}
    path = f"{BIN}{os.pathsep}{clean.get('PATH', '')}"
    return {**clean, "PATH": path, "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in extra.items()}}


def eventually(probe, seconds=DEADLINE):
    """Return the probe's first true value. For states that no call waits for."""
    deadline, pause = time.monotonic() + seconds, threading.Event()
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        pause.wait(0.02)
    return value


def end_process_tree(process):
    """Ends a child and its descendants, which a launcher may have put in sessions of their own."""
    if process.poll() is not None:
        return
    family = []
    with suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


class Process:
    """A child whose stdout and stderr go to files, so that it never blocks on a pipe."""

    def __init__(self, command, env=None, **popen):
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(2)]  # noqa: SIM115
        popen = {"stdin": subprocess.DEVNULL, "stdout": self._files[0], **popen}
        command = [str(word) for word in command]
        self.popen = subprocess.Popen(
            command, env=environment(**(env or {})), stderr=self._files[1], **popen
        )

    def _read(self, which):
        return os.pread(self._files[which].fileno(), 2**24, 0).decode(errors="replace")

    @property
    def stdout(self):
        return self._read(0)

    @property
    def stderr(self):
        return self._read(1)

    def wait(self, seconds=DEADLINE):
        return self.popen.wait(seconds)

    def finish(self):
        """Wait for a clean exit, and return what it printed."""
        assert self.wait() == 0, self.stderr
        return self.stdout

    def end(self):
        end_process_tree(self.popen)
        for file in (*self._files, self.popen.stdout):
            if file:
                file.close()


class Server(Process):
    """`stepgate serve`."""

    def __init__(self, *arguments, listen="127.0.0.1:0", env=None):
        command = [STEPGATE, "serve", "--listen", listen, *arguments]
        super().__init__(command, env, stdout=subprocess.PIPE, text=True)
        assert select.select([self.popen.stdout], [], [], DEADLINE)[0], "the server did not start"
        line = self.popen.stdout.readline()
        assert line.startswith(LISTENING), line + self.stderr
        self.address = line.removeprefix(LISTENING).split()[0]


class Console(Client):
    """A client whose every command has a deadline: `console("step")["stop"]["step"]`."""

    def __call__(self, line):
        return self.execute(line, timeout=DEADLINE)


class Lab:
    """Starts things for one test, and ends them after it. The `lab` fixture gives one."""

    def __init__(self):
        self._endings = []

    def own(self, thing):
        self._endings.append(getattr(thing, "end", None) or thing.close)
        return thing

    def server(self, *arguments, **options):
        return self.own(Server(*arguments, **options))

    def console(self, server):
        return self.own(Console(server.address))

    def start(self, *command, env=None, **popen):
        return self.own(Process(command, env, **popen))

    def python(self, *arguments, ranks=1, env=None, **popen):
        """Run a script, under mpiexec if it has several ranks."""
        launcher = [BIN / "mpiexec", "-n", ranks] if ranks > 1 else []
        return self.start(*launcher, sys.executable, *arguments, env=env, **popen)

    def close(self):
        for ending in reversed(self._endings):
            ending()
