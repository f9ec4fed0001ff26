"""Trials on four ranks of the graph engine, in processes that one trial leaves to the next."""

import itertools
import socket
import time

from tests.faults.crew import RANKS, Crew
from tests.faults.trial import HANG_SECONDS, OUTAGES, Trial
from tests.support.processes import eventually

_AGENT, _ADAPTER = "stepgate.agent.", "stepgate.adapters.graph.observer."
_CONTROL = "stepgate_common.control."
# Something that each of the agent's entry points calls, on the training and the link threads.
HOOKS = [
    f"{_ADAPTER}GraphFrame",
    f"{_ADAPTER}_loss",
    f"{_CONTROL}triggers.OpTriggers.hits",
    f"{_CONTROL}triggers.OpTriggers.serves",
    f"{_CONTROL}triggers.Progress.after_run",
    f"{_CONTROL}stops.StopDecider.after_filter",
    f"{_AGENT}base.Inspector.answer",
    f"{_AGENT}history.StepHistory.before_update",
    f"{_AGENT}gate.Gate.reach",
    f"{_AGENT}gate.Gate.enter",
    f"{_AGENT}gate.Gate.post",
    f"{_AGENT}gate.Gate.apply",
    f"{_AGENT}outbox.Outbox.add_step",
    f"{_AGENT}outbox.Outbox.drain",
    f"{_AGENT}sampler.Sampler.request",
    f"{_AGENT}protocol.WorkerProtocol.greeting",
    f"{_AGENT}protocol.WorkerProtocol._tick",
    f"{_AGENT}link.Link.wake",
]


class GraphTrial(Trial):
    FAULTS = (*OUTAGES, "break_hook", "break_hook", "restart_worker", "kill_worker")
    SIZE, OP, WEIGHT = RANKS, "hidden", "w"

    def __init__(self, rig, seed):
        super().__init__(rig, seed)
        mpi = self.fault != "restart_worker"
        self.crew = rig.shared(("crew", mpi), lambda: Crew(mpi=mpi))
        self._said = len(self.crew.stderr)

    @property
    def stderr(self):
        return self.crew.stderr[self._said :]

    def launch(self):
        for rank in self.crew.ranks.values():
            rank.replies = {}
            rank.order(job=self.job, address=self.proxy.address)

    def is_alive(self):
        return not any(rank.gone for rank in self.crew.ranks.values())

    def ask_to_finish(self):
        for rank in self.crew.ranks.values():
            rank.order(finish=True)

    def has_finished(self):
        return all("weights" in rank.replies for rank in self.crew.ranks.values())

    def compare_weights(self):
        for rank in self.crew.ranks.values():
            assert rank.replies["weights"] == rank.replies["undebugged"], "other weights"

    def break_hook(self, hook=None):
        turn, place = divmod(self.seed, len(self.FAULTS))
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
        self.rig.drop(("crew", True))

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
