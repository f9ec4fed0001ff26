"""Starting the programs under test, with pipes or in a pseudo-terminal."""

import os
import re
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import pexpect
import psutil
import pyte

SECONDS = 60
STEPGATE = [sys.executable, "-m", "stepgate_client"]
LINEAR = [sys.executable, str(Path(__file__).parents[2] / "examples" / "linear.py")]
ENDLESS = ["--steps", "1000000000"]


def run(*command, **options):
    options.setdefault("input", "")
    return subprocess.run(command, capture_output=True, text=True, timeout=SECONDS, **options)


@contextmanager
def started(*command, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | options
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(listen="127.0.0.1:0"):
    with started(*STEPGATE, "serve", "--listen", listen) as server:
        yield server, server.stdout.readline().removeprefix("Stepgate is listening on ").strip()


def survivors(processes):
    """Those that are still alive after a deadline. An orphan may stay a zombie in a container."""
    deadline = time.monotonic() + SECONDS
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        psutil.wait_procs(alive, timeout=0.1)
    return alive


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Terminal:
    """A program in a pseudo-terminal, and the screen that a user would see."""

    def __init__(self, *command, columns=100, **environment):
        rows = 200
        self.child = pexpect.spawn(
            command[0],
            list(command[1:]),
            dimensions=(rows, columns),
            env=os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment,
        )
        self.child.delaybeforesend = None
        self.send = self.child.send
        self.screen = pyte.Screen(columns, rows)
        self.screen.write_process_input = self.send
        self._stream = pyte.ByteStream(self.screen)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.child.close(force=True)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    @property
    def history(self):
        """What stands above the line being typed."""
        return "\n".join(line.rstrip() for line in self.screen.display[: self.screen.cursor.y])

    def until(self, condition):
        deadline = time.monotonic() + SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.text
            assert self._read() or condition(), self.text

    def _read(self):
        try:
            self._stream.feed(self.child.read_nonblocking(1 << 16, timeout=0.1))
        except pexpect.TIMEOUT:
            pass
        except pexpect.EOF:
            return False
        return True

    def shows(self, pattern):
        self.until(lambda: re.search(pattern, self.text))

    def prompts(self, typed="", prompt="stepgate>"):
        line = f"{prompt} {typed}".strip()
        self.until(lambda: self.screen.display[self.screen.cursor.y].strip() == line)

    def enter(self, line):
        """Types a line, and returns once the console has taken it."""
        self.prompts()
        row = self.screen.cursor.y
        self.send(f"{line}\r")
        self.until(lambda: line in "\n".join(self.history.split("\n")[row:]))

    def is_cooked(self):
        wanted = termios.ECHO | termios.ICANON | termios.ISIG
        return termios.tcgetattr(self.child.child_fd)[3] & wanted == wanted

    def exit_status(self):
        self.until(lambda: not self._read())
        return self.child.wait()
