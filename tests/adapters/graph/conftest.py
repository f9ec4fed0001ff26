import pytest

from stepgate import tf
from stepgate.adapters.graph.observer import GraphObserver
from stepgate.agent.containment import Containment
from stepgate.agent.interface import Verdict
from stepgate_common.inspection.inspector import Inspector


class ScriptedAgent:
    """Records what the adapter reports, and calls `at[event](frame, ...)` where a hold would be."""

    active, wants_ops, hunting, trace = True, False, False, None

    def __init__(self):
        self.step, self.epoch = 0, None
        self.events, self.ops, self.at, self.filters = [], [], {}, {}
        self.frame = self.sentinels = None
        self.containment = Containment(self.fail)

    def _report(self, event, frame, *details):
        self.events.append(event)
        self.frame = frame
        return self.at[event](frame, *details) if event in self.at else None

    def run(self, frame):
        self._report("run", frame)

    def op(self, frame, node):
        self.ops.append(node.name)
        if node.name in self.at:
            self.at[node.name](frame)

    def before_update(self, frame, sentinels):
        self.sentinels = sentinels
        return self._report("before_update", frame) or Verdict.APPLY

    def step_done(self, frame):
        self.step += 1
        self._report("step_done", frame)

    def run_done(self, frame):
        self._report("run_done", frame)

    def failed(self, frame, error, node):
        self._report("failed", frame, node)

    def collective(self, name):
        self.events.append(name)

    def collective_done(self):
        self.events.append("collective_done")

    def resume_from(self, step):
        self.step = step

    def set_epoch(self, epoch):
        self.epoch = epoch

    def fail(self, error):
        raise error

    def inspect(self):
        return Inspector(self.frame, self.step, lambda file: [])


@pytest.fixture
def agent():
    return ScriptedAgent()


@pytest.fixture
def sess(agent):
    """A default session on a fresh graph, which reports to `agent`."""
    with tf.Session(graph=tf.Graph()) as session:
        session.set_observer(GraphObserver(agent))
        yield session
