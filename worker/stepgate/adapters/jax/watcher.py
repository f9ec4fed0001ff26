"""Reports each call of a watched step to the agent."""

from collections.abc import Callable
from threading import local
from typing import Any

from stepgate.adapters.compiled.driver import run_step
from stepgate.adapters.drops import Drops
from stepgate.adapters.jax import _internals
from stepgate.adapters.jax.frame import JaxFrame
from stepgate.adapters.jax.tracing import WatchedStep
from stepgate.agent.agent import Agent
from stepgate.agent.log import warn


class _Nesting(local):
    inside = False


_nesting = _Nesting()


class Watcher:
    """Calls a script's step for it. A fault in here switches the agent off."""

    def __init__(self, agent: Agent, function: Callable[..., Any], copy_donated: bool) -> None:
        self._agent = agent
        self._step = WatchedStep(function, copy_donated)
        self._drops = Drops()
        self._started = self._warned = False

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        agent, step = self._agent, self._step
        if not agent.active or _nesting.inside or self._is_traced((args, kwargs)):
            return step.function(*args, **kwargs)
        frame = JaxFrame(step, args, kwargs)
        _nesting.inside = True
        try:
            if not self._started:
                self._start(frame)
            run_step(agent, frame, self._drops)
            return frame.result
        finally:
            _nesting.inside = False
            frame.release()

    def _start(self, frame: JaxFrame) -> None:
        self._started = True
        with self._agent.containment:
            frame.foresee()
            self._agent.resume_from(frame.restored_steps())
            for found in frame.faults_of_loss():
                self._agent.report(frame, found)

    def _is_traced(self, arguments: Any) -> bool:
        if not _internals.is_tracing(arguments):
            return False
        if not self._warned and not self._started:
            self._warned = True
            warn(
                "a watched step was called under jit, scan, vmap or grad, where it has no values "
                "to check. Put stepgate.watch outermost: stepgate.watch(jax.jit(step))."
            )
        return True
