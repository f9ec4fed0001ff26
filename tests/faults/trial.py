"""One seeded trial: a job is put in some state, harmed at random moments, and must end well.

The seed fixes what is done and the waits between. The scheduler still varies what they hit.
"""

import itertools
import random
import resource
import signal
import socket
import time

import psutil

from stepgate_client import CommandError, ServerError
from tests.faults.crew import LEASE_SECONDS, RANKS, Crew
from tests.faults.proxy import Proxy
from tests.support.processes import Console, Lab, Server, eventually

HANG_SECONDS = 60
STATES = {
    "joining": [],
    "held at the start": [],
    "running": ["continue --background"],
    "watched": ["watch loss", "continue --background"],
    "held at a gate": ["step 3"],
    "held inside a step": ["step", "break hidden", "continue"],
    "held before the update": ["step", "until loss", "stepi 3"],
}
MOVES = ["pause", "step 2", "stepi", "run -t 2", "continue --background", "lt", "pt w", "stacks"]
_AGENT, _ADAPTER = "stepgate.agent.", "stepgate.adapters.graph.observer."
# Something that each of the agent's entry points calls, on the training and the link threads.
HOOKS = [
    f"{_ADAPTER}GraphFrame",
    f"{_ADAPTER}_loss",
    f"{_AGENT}agent.OpTriggers.hit",
    f"{_AGENT}agent.OpTriggers.serves",
    f"{_AGENT}agent.Progress.after_run",
    f"{_AGENT}agent._filter_stop",
    f"{_AGENT}agent.Inspector.answer",
    f"{_AGENT}gate.Gate.reach",
    f"{_AGENT}gate.Gate.enter",
    f"{_AGENT}gate.Gate.post",
    f"{_AGENT}gate.Gate.apply",
    f"{_AGENT}outbox.Outbox.add_step",
    f"{_AGENT}outbox.Outbox.drain",
    f"{_AGENT}sampler.Sampler.take",
    f"{_AGENT}liaison.Liaison.greeting",
    f"{_AGENT}liaison.Liaison._tick",
    f"{_AGENT}link.Link.wake",
]
# These harm no worker, so they can follow one another and end in any order.
OUTAGES = ["kill_server", "freeze_server", "cut_link", "stall_link", "kill_console", "fail_store"]
FAULTS = [*OUTAGES, "break_hook", "break_hook", "restart_worker", "kill_worker"]


class Rig:
    """The processes that trials share, each started again once a trial has spoiled it."""

    def __init__(self, folder):
        self._folders = (folder / f"recording-{number}" for number in itertools.count())
        self._server, self._crews = None, {}

    def server(self):
        if self._server is None:
            self._server = Server("--dir", next(self._folders))
        return self._server

    def crew(self, *, mpi):
        if mpi not in self._crews:
            self._crews[mpi] = Crew(mpi=mpi)
        return self._crews[mpi]

    def drop_server(self):
        if self._server:
            self._server.popen.kill()
            self._server.end()
        self._server = None

    def drop_crews(self, *kinds):
        for mpi in kinds or list(self._crews):
            self._crews.pop(mpi).close()

    def close(self):
        self.drop_crews()
        self.drop_server()


class Trial:
    """`run` raises AssertionError if the job hangs, crashes or ends with other weights."""

    def __init__(self, rig, seed, fault=None):
        self.rig, self.seed, self.random = rig, seed, random.Random(seed)
        self.fault = fault or FAULTS[seed % len(FAULTS)]
        self.job, self.story, self.lab = f"trial-{seed}-{time.monotonic_ns()}", [], Lab()
        self.crew = rig.crew(mpi=self.fault != "restart_worker")
        self.proxy = self.lab.own(Proxy(rig.server().address))
        self._console = None

    def run(self):
        said = len(self.crew.stderr)
        try:
            self.begin(self.random.choice(list(STATES)))
            if self.fault in OUTAGES:
                self.suffer_outages()
            else:
                getattr(self, self.fault)()
        except BaseException as error:
            error.add_note(f"seed {self.seed}: {self.story}\n{self.crew.stderr[said:][-3000:]}")
            self.rig.close()
            raise
        finally:
            self.lab.close()

    def begin(self, state):
        self.story.append(state)
        for rank in self.crew.ranks.values():
            rank.replies = {}
            rank.order(job=self.job, address=self.proxy.address)
        if state != "joining" or self.fault not in OUTAGES:
            self.until(lambda: len(self.workers()) == RANKS)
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
        lines = [f"focus {self.job}", "pause", "step 2", "pt w", "continue"]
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

    def break_hook(self, hook=None):
        turn, place = divmod(self.seed, len(FAULTS))
        hook = hook or HOOKS[(2 * turn + place) % len(HOOKS)]
        ranks = self.random.sample(list(self.crew.ranks.values()), self.random.choice([1, RANKS]))
        self.story.append(f"{hook} on {len(ranks)}")
        for rank in ranks:
            rank.order(**{"break": hook})
        provocations = itertools.cycle(
            ["pause", "pt w", "run -t 2", "stepi", "step", "idle", "cut"]
        )

        def raised():
            if (line := next(provocations)) == "cut":
                self.proxy.cut()
                self.proxy.restore()
            elif line == "idle":
                time.sleep(0.6)
            else:
                self.try_commands(line)
            return any("raised" in rank.replies for rank in ranks)

        self.until(raised)
        self.finish()

    def kill_worker(self):
        self.lose_worker()
        self.rig.drop_crews(True)

    def restart_worker(self):
        victim = self.lose_worker()
        again = self.crew.restart(victim.number)
        again.order(job=self.job, address=self.proxy.address)
        self.until(lambda: again.pid in [row["pid"] for row in self.workers()])
        self.finish()

    def lose_worker(self):
        victim = self.random.choice(list(self.crew.ranks.values()))
        self.story.append(f"{self.fault} {victim.number}")
        notices = self.lab.own(self.console().notices(timeout=HANG_SECONDS))
        victim.kill()
        words = f"{self.job} lost rank {victim.number} on {socket.gethostname()}"
        assert any(words in " ".join(str(notice).split()) for notice in notices), "not reported"
        (row,) = [row for row in eventually(self.workers) if row["rank"] == victim.number]
        assert (row["state"], row["host"]) == ("lost", socket.gethostname())
        return victim

    def all_held_at_one_gate(self):
        """Whatever happened, the job is whole again and obeys."""
        self.try_commands("delete", "pause", "step")
        held = [row["step"] for row in self.workers() if row["state"] == "held"]
        return len(held) == RANKS and len(set(held)) == 1

    def finish(self, *, detach=True):
        ranks = self.crew.ranks.values()
        for rank in ranks:
            rank.order(finish=True)

        def finished():
            if detach:
                self.try_commands("detach")
            return all("weights" in rank.replies for rank in ranks)

        self.until(finished)
        for rank in ranks:
            assert rank.replies["weights"] == rank.replies["undebugged"], "other weights"

    def idle(self, longest):
        """Lets a random moment pass. Nothing is being waited for."""
        time.sleep(self.random.uniform(0, longest))

    def until(self, probe):
        def while_alive():
            assert not any(rank.gone for rank in self.crew.ranks.values()), "a rank crashed"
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
                result = self.console().execute(line, timeout=3)
            except (CommandError, ServerError) as error:
                assert "Stepgate failed" not in str(error)
                result = None
        return result
