"""The engine's ops as the debugger's nodes, with the reason why each one did not run."""

from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from stepgate.adapters.graph.history import RunHistory
from stepgate.agent.usercode import is_user_file
from stepgate.graph.framework.flow import loop_of, needed_ops, outermost
from stepgate.graph.framework.graph import Operation, Tensor, WhileLoop
from stepgate.graph.framework.stacks import Site
from stepgate.graph.runtime.schedule import Schedule
from stepgate.graph.variables import state_ops
from stepgate_common.frame import Location, Node, Output, Role

MAX_ATTRIBUTE_TEXT = 120
MAX_NAMED_FETCHES = 3


@lru_cache(maxsize=4096)
def _locations(stack: tuple[Site, ...]) -> tuple[Location, ...]:
    return tuple(Location(*site) for site in reversed(stack) if is_user_file(site.file))


def _role(op: Operation, fed: Collection[Tensor]) -> Role:
    op_def = op.op_def
    if op_def.source or op.type == "Placeholder" or any(t in fed for t in op.outputs):
        return Role.INPUT
    if op_def is state_ops.VARIABLE:
        return Role.VARIABLE
    if op_def.collective:
        return Role.COLLECTIVE
    if op.is_update:
        return Role.UPDATE
    if op.type == "Const":
        return Role.CONSTANT
    return Role.FORWARD if op.forward is None else Role.BACKWARD


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = str(value.tolist()) if value.size <= 8 else f"{value.dtype}{list(value.shape)}"
    elif callable(value) or repr(value) == object.__repr__(value):
        text = getattr(value, "__name__", type(value).__name__)
    else:
        text = str(getattr(value, "name", value))
    return text[:MAX_ATTRIBUTE_TEXT]


def _inputs(op: Operation) -> list[str]:
    """A loop's outputs come from its body, and its variables from outside or the turn before."""
    inputs = list(op.inputs)
    if isinstance(loop := op.attrs.get("loop"), WhileLoop):
        inputs += loop.results
    elif (loop := loop_of(op.flow)) and loop.op and op.type == "LoopVariable":
        inputs += [t for a, t in zip(loop.arguments, loop.op.inputs, strict=False) if a.op is op]
    return [tensor.name for tensor in inputs]


def describe(op: Operation, fed: Collection[Tensor], with_stack: bool) -> Node:
    """Return what is true of an op in every run with these feeds."""
    origin = op
    while origin.forward is not None:
        origin = origin.forward
    return Node(
        name=op.name,
        type=op.type,
        role=_role(op, fed),
        inputs=_inputs(op),
        outputs=[Output(t.name, t.dtype.name, t.shape.sizes) for t in op.outputs],
        control_inputs=[other.name for other in op.control_inputs],
        stack=_locations(origin.stack) if with_stack else (),
        attributes={name: _attribute(value) for name, value in op.attrs.items()},
    )


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = ", ..." if len(names) > MAX_NAMED_FETCHES else ""
    return ", ".join(names[:MAX_NAMED_FETCHES]) + more


class NotRunReasons:
    """Says why an op is no part of a schedule, and which fetch would run it."""

    def __init__(self, schedule: Schedule, history: RunHistory, variables: Iterable[Any]) -> None:
        self._schedule = schedule
        self._history = history
        self._initializers = set(needed_ops(v.initializer for v in variables))

    @cached_property
    def _cut_off(self) -> dict[Operation, Tensor]:
        feeds = [feed for feed in self._schedule.feeds if feed.op.inputs]
        return {op: feed for feed in feeds for op in needed_ops([feed.op])}

    @cached_property
    def _run_by(self) -> dict[Operation, str]:
        found: dict[Operation, str] = {}
        for kind in list(self._history.kinds):
            found.update(dict.fromkeys(kind.ops, _listed(kind.info.fetches)))
        return found

    def why_not(self, op: Operation) -> str:
        op = outermost(op)
        if (feed := self._cut_off.get(op)) is not None:
            return f"cut off by the feed of {feed.name}; without that feed it would run"
        if op in self._initializers and op.op_def is not state_ops.VARIABLE:
            return "an initializer: it runs when tf.global_variables_initializer() is fetched"
        if op.type == "Placeholder":
            return "not fed, and not needed by these fetches"
        fetch = self._run_by.get(op) or (op.outputs[0].name if op.outputs else op.name)
        return f"not needed by these fetches; fetching {fetch} runs it"
