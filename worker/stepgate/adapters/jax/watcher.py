"""Reports each call of a watched step to the agent."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stepgate._connection import connected_agent
from stepgate._watch import wrappers_of
from stepgate.adapters.compiled.watching import StepWatcher, nesting
from stepgate.adapters.jax import _internals, processes
from stepgate.adapters.jax.frame import JaxFrame
from stepgate.adapters.jax.libraries import LibraryStep
from stepgate.adapters.jax.tracing import WatchedStep
from stepgate.agent.agent import Agent

_ADVICE = "Watch the function that returns the new weights, or that updates an NNX model."
_TRACED = (
    "under jit, scan, vmap or grad, where it has no values to check. "
    "Put stepgate.watch outermost: stepgate.watch(jax.jit(step))."
)


def connect() -> Agent | None:
    return connected_agent("jax", processes.identify)


def watched(agent: Agent, function: Callable[..., Any], copies: bool | None) -> Callable[..., Any]:
    """Return what calls a step. In a partial or a library's wrapper, the `jax.jit` is seen."""
    layers = wrappers_of(function)
    name = next((each.__name__ for each in layers if hasattr(each, "__name__")), "the function")
    if (library := LibraryStep.among(layers)) is not None:
        call = _JitWatcher(agent, WatchedStep(library.jitted, copies, library), name).call
        return partial(library.call, function, call)
    if isinstance(function, partial):
        return partial(watched(agent, function.func, copies), *function.args, **function.keywords)
    return _JitWatcher(agent, WatchedStep(function, copies), name).call


class _JitWatcher(StepWatcher):
    def __init__(self, agent: Agent, step: WatchedStep, name: str) -> None:
        super().__init__(agent, name, _ADVICE)
        self._step = step
        if agent.identity.world_size > 1 and processes.are_several():
            step.replays = agent.replays

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        step = self._step
        if self.agent.active and not nesting.inside:
            if not _internals.is_tracing((args, kwargs)):
                self.report(frame := JaxFrame(step, args, kwargs, self.agent.step))
                return frame.result
            self.pass_by(_TRACED)
        return step.function(*args, **kwargs)
