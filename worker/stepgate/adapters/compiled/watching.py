"""What the watchers of JAX's and TensorFlow's steps have in common."""

from threading import local

from stepgate.adapters.compiled.driver import run_step
from stepgate.adapters.compiled.frame import CompiledFrame
from stepgate.adapters.drops import Drops
from stepgate.agent.agent import Agent
from stepgate.agent.log import warn


class _Nesting(local):
    inside = False


nesting = _Nesting()


class StepWatcher:
    """Reports the calls of one watched function. A fault in here switches the agent off."""

    def __init__(self, agent: Agent, name: str, advice: str) -> None:
        """`advice` says what makes a function a step in this framework."""
        self.agent = agent
        self._name, self._advice = name, advice
        self._drops = Drops()
        self._started = self._warned = False

    def report(self, frame: CompiledFrame) -> None:
        agent, outer, nesting.inside = self.agent, nesting.inside, True
        try:
            if first := not self._started:
                self._started = True
                with agent.containment:
                    frame.foresee()
                    agent.resume_from(frame.restored_steps())
                    for found in frame.faults_of_loss():
                        agent.report(frame, found)
            run_step(agent, frame, self._drops)
            if first and agent.active and not agent.steps_done and not frame.info.training:
                warn(
                    f"{self._name} changed no weight, so it is no training step, and nothing in "
                    f"it is checked. {self._advice}"
                )
        finally:
            nesting.inside = outer
            frame.release()

    def pass_by(self, where: str) -> None:
        """The function has been called where it has no values."""
        if not self._warned and not self._started:
            self._warned = True
            warn(f"a watched step was called {where}")
