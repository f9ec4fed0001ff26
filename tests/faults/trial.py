"""One seeded trial: a job is put in some state, harmed at random moments, and must end well.

The seed fixes what is done and the waits between. The scheduler still varies what they hit.
"""

import itertools
import random
import resource
import signal
import subprocess
import time
from collections import deque
from contextlib import suppress

import psutil

from stepgate_client import CommandError, ServerError
from tests.faults.proxy import Proxy
from tests.support.processes import BIN, Console, Lab, Server, eventually

HANG_SECONDS = 60
LEASE_SECONDS = 1.5
STATES = {
    "joining": [],
    "held at the start": [],
    "running": ["continue --background"],
    "watched": ["watch loss", "continue --background"],
    "held at a gate": ["step 3"],
    "held inside a step": ["step", "break OP", "continue"],
    "held before the update": ["step", "until loss", "stepi 3"],
}
MOVES = [
    "pause",
    "step 2",
    "stepi",
    "run -t 2",
    "continue --background",
    "lt",
    "pt WEIGHT",
    "stacks",
]
# These harm no worker, so they can follow one another and end in any order.
OUTAGES = ["kill_server", "freeze_server", "cut_link", "stall_link", "kill_console", "fail_store"]


def print_stacks():
    """A trial may never fail the same way again, so say where every process of it stands."""
    for child in psutil.Process().children(recursive=True):
        with suppress(subprocess.TimeoutExpired):
            command = [BIN / "py-spy", "dump", "--pid", str(child.pid)]
            print(subprocess.run(command, capture_output=True, text=True, timeout=10).stdout)


class Rig:
    """What trials share. A process is started again once a trial has spoiled it."""

    def __init__(self, folder):
        self._folders = (folder / str(number) for number in itertools.count())
        self._server, self._shared = None, {}
        self.references = {}

    def folder(self):
        (folder := next(self._folders)).mkdir()
        return folder

    def server(self):
        if self._server is None:
            self._server = Server("--dir", self.folder())
        return self._server

    def shared(self, key, make):
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def drop_server(self):
        if self._server:
            self._server.popen.kill()
            self._server.end()
        self._server = None

    def drop(self, *keys):
        for key in keys or list(self._shared):
            self._shared.pop(key).close()

    def close(self):
        self.drop()
        self.drop_server()


class Trial:
    """`run` raises AssertionError if the job hangs, crashes or ends with other weights.

    A subclass has the job: its SIZE, an OP and a WEIGHT of it, its FAULTS, and the methods that
    launch and finish it.
    """

    def __init__(self, rig, seed):
        self.rig, self.seed, self.random = rig, seed, random.Random(seed)
        self.fault = self.fault_of(seed)
        self.job, self.story, self.lab = f"trial-{seed}-{time.monotonic_ns()}", [], Lab()
        self.proxy = self.lab.own(Proxy(rig.server().address))
        self._console = None
        self._answers = deque(maxlen=8)

    @classmethod
    def fault_of(cls, seed):
        return cls.FAULTS[seed % len(cls.FAULTS)]

    def run(self):
        try:
            self.begin(self.random.choice(list(STATES)))
            if self.fault in OUTAGES:
                self.suffer_outages()
            else:
                getattr(self, self.fault)()
        except BaseException:
            print(f"seed {self.seed}: {self.story}", *self._answers, self.stderr[-3000:], sep="\n")
            print_stacks()
            self.rig.close()
            raise
        finally:
            self.lab.close()

    def begin(self, state):
        self.story.append(state)
        self.launch()
        if state != "joining" or self.fault not in OUTAGES:
            self.until(lambda: len(self.workers()) == self.SIZE)
            self.try_commands("wait", *STATES[state])
            self.idle(0.3)

    def suffer_outages(self):
        for outage in [self.fault, *self.random.sample(OUTAGES, self.random.randint(0, 1))]:
            self.story.append(outage)
            self.idle(0.1)
            mend = getattr(self, outage)()
            self.idle(1.5 * LEASE_SECONDS)
            if outage in OUTAGES[:4] and self.random.random() < 0.3:
                self.story.append("for good")
                self.finish(detach=False)  # Only the lease can free the job now.
                mend()
                return
            mend()
            self.try_commands(self.random.choice(MOVES))
        self.until(self.all_held_at_one_gate)
        self.finish()

    # Each outage returns what ends it.

    def kill_server(self):
        self.rig.drop_server()
        self._console = None

        def restart():
            self.proxy.target = self.rig.server().address

        return restart

    def freeze_server(self):
        server = self.rig.server().popen
        server.send_signal(signal.SIGSTOP)
        return lambda: server.send_signal(signal.SIGCONT)

    def cut_link(self):
        self.proxy.cut()
        return self.proxy.restore

    def stall_link(self):
        self.proxy.stall()
        return self.proxy.restore

    def kill_console(self):
        self.until(self.workers)
        lines = [f"focus {self.job}", "pause", "step 2", f"pt {self.WEIGHT}", "continue"]
        words = [word for line in lines for word in ("-c", line)]
        console = self.lab.start("stepgate", "attach", self.rig.server().address, *words)
        self.until(lambda: console.stdout or console.popen.poll() is not None)
        return console.popen.kill

    def fail_store(self):
        """With a file size limit of 0, every write that the server makes to a file fails."""
        server = psutil.Process(self.rig.server().popen.pid)
        limits = server.rlimit(resource.RLIMIT_FSIZE)
        server.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        self.try_commands("pause", "step")

        def mend():
            server.rlimit(resource.RLIMIT_FSIZE, limits)

        return mend

    def all_held_at_one_gate(self):
        """Whatever happened, the job is whole again and obeys."""
        self.try_commands("delete", "pause", "step")
        held = [row["step"] for row in self.workers() if row["state"] == "held"]
        return len(held) == self.SIZE and len(set(held)) == 1

    def finish(self, *, detach=True):
        self.ask_to_finish()

        def finished():
            if detach:
                self.try_commands("detach")
            return self.has_finished()

        self.until(finished)
        self.compare_weights()

    def idle(self, longest):
        """Lets a random moment pass. Nothing is being waited for."""
        time.sleep(self.random.uniform(0, longest))

    def until(self, probe):
        def while_alive():
            assert self.is_alive(), "a rank crashed"
            return probe() or time.sleep(0.1)

        eventually(while_alive, HANG_SECONDS)

    def console(self):
        self._console = self._console or self.lab.own(Console(self.rig.server().address))
        return self._console

    def workers(self):
        result = self.try_commands("workers")
        return result["workers"] if result else []

    def try_commands(self, *lines):
        """A command may well be refused, or time out, but never for a fault in the server."""
        result = None
        for line in lines:
            try:
                self.console().execute(f"focus {self.job}", timeout=5)
                named = line.replace("OP", self.OP).replace("WEIGHT", self.WEIGHT)
                result = self.console().execute(named, timeout=3)
                self._answers.append(f"> {named}\n{result}")
            except (CommandError, ServerError) as error:
                assert "Stepgate failed" not in str(error)
                self._answers.append(f"> {line}\n{error}")
                result = None
        return result
