"""Reports each call of a watched step to the agent."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from stepgate._connection import connected_agent
from stepgate._watch import wrappers_of
from stepgate.adapters.compiled.watching import StepWatcher, nesting
from stepgate.adapters.tensorflow import _internals
from stepgate.adapters.tensorflow.eager import EagerFrame, EagerStep
from stepgate.adapters.tensorflow.graphs import GraphPlan, TracedFrame
from stepgate.adapters.tensorflow.hooks import watching
from stepgate.agent.agent import Agent

MAX_ITEMS = 1024
"""An argument that holds more, such as a replay buffer, is not searched for inputs."""
_ADVICE = "Watch the function that applies the gradients."
_TRACED = (
    "inside a tf.function or strategy.run, where it has no values to check. "
    "Put stepgate.watch outermost, on the function that the training loop calls."
)


def connect() -> Agent | None:
    return connected_agent("tensorflow")


def watched(agent: Agent, function: Callable[..., Any], copies: bool | None) -> Callable[..., Any]:
    return _TfWatcher(agent, function, copies).call


def _is_small(argument: Any) -> bool:
    items = [argument]
    for each in items:
        if isinstance(each, Sequence | Mapping) and not isinstance(each, str | bytes):
            if len(items) + len(each) > MAX_ITEMS:
                return False
            items += each.values() if isinstance(each, Mapping) else each
    return True


class _TfWatcher(StepWatcher):
    def __init__(self, agent: Agent, function: Callable[..., Any], copies: bool | None) -> None:
        layers = wrappers_of(function)
        name = next((each.__name__ for each in layers if hasattr(each, "__name__")), "the function")
        super().__init__(agent, name, _ADVICE)
        self._function, self._copies = function, copies
        self._is_traced = any(isinstance(e, tf.types.experimental.Callable) for e in layers)
        self._eager = EagerStep(function, agent, copies)
        self._plans = WeakKeyDictionary[Any, GraphPlan]()
        self._parameters: list[str] = []
        with suppress(TypeError, ValueError):
            self._parameters += inspect.signature(function).parameters

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.agent.active or nesting.inside:
            return self._function(*args, **kwargs)
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        if in_replica or not _internals.is_eager():
            self.pass_by(_TRACED)
            return self._function(*args, **kwargs)
        if self._is_traced and not tf.config.functions_run_eagerly():
            with watching(on_call=partial(self._call_graph, (args, kwargs))):
                return self._function(*args, **kwargs)
        self.report(frame := EagerFrame(self._eager, (args, kwargs), self._named(args, kwargs)))
        return frame.result

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        names = [*self._parameters, *(f"arg{n}" for n in range(len(self._parameters), len(args)))]
        found = []
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            with suppress(TypeError, ValueError, AttributeError):
                paths = _internals.with_paths(value) if _is_small(value) else ()
                found += [(f"{name}/{path}".rstrip("/"), each) for path, each in paths]
        return found

    def _call_graph(self, call: tuple[Any, Any], function: Any, inputs: Sequence[Any]) -> Any:
        frame = None
        with self.agent.containment:
            if self.agent.active and function.graph.name != "initialize_variables":
                plan = self._plans.get(function)
                if plan is None or not plan.serves(inputs):
                    names = {id(each): name for name, each in self._named(*call)}
                    plan = self._plans[function] = GraphPlan(function, inputs, names)
                has_peers = self.agent.identity.world_size > 1
                frame = TracedFrame(plan, (function, inputs), self._copies, has_peers=has_peers)
        if frame is None:
            return _internals.call_function(function, *inputs)
        self.report(frame)
        return frame.result
