"""What a directive asks a worker to look out for: its goal, breakpoints and watches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepgate_common.errors import NoValueError, StepgateError
from stepgate_common.frame import Array, Frame, Node, Output
from stepgate_common.inspection.inspector import NON_FINITE, TensorFilter, find_filter
from stepgate_common.inspection.nodes import are_compiled, glob_test, made_at
from stepgate_common.language.conditions import Condition, parse_condition
from stepgate_common.language.patterns import compile_regex
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.tensor_pb2 import TensorStats

MAX_WATCHED_OPS = 100
MAX_CACHED_OPS = 200_000
MAX_PREVIOUS_BYTES = 2**30


def values_of(frame: Frame, node: Node) -> list[tuple[Output, Array]]:
    """Return those of an op's tensors that have a value."""
    values = []
    for output in node.outputs:
        try:
            values.append((output, np.asarray(frame.read(output.name))))
        except NoValueError:
            continue
    return values


def summaries_of(frame: Frame, node: Node) -> list[TensorStats]:
    """Return a summary of each of an op's tensors that was seen."""
    summaries = []
    for output in node.outputs:
        with suppress(NoValueError):
            summaries.append(frame.summary(output.name))
    return summaries


class Progress:
    """How far a worker has come towards one goal. Each method says why it is reached, if it is."""

    def __init__(self, goal: pb.Goal, filters: Mapping[str, TensorFilter]) -> None:
        self.goal = goal
        self.matched: tuple[Node, str] | None = None
        """The first op of this run whose tensor passed the filter, and that in words."""
        patterns = (goal.name_pattern, goal.exclude_pattern, goal.type_pattern, goal.dtype_pattern)
        # A NaN needs no test at each op: the sentinels find it, and a replay explains it.
        self.hunting = goal.filter == NON_FINITE and not any(patterns)
        self._filtering = bool(goal.filter) and not self.hunting
        self.wants_ops = bool(goal.ops or goal.until or self._filtering)
        self._filters = filters
        self._until = glob_test(goal.until) if goal.until else None
        self._runs = self._ops = self._idle_runs = 0
        self._names, self._excluded, self._types, self._dtypes = (
            compile_regex(pattern) if pattern else None for pattern in patterns
        )

    @property
    def may_end_next_run(self) -> bool:
        """Whether the end of the next run can reach the goal, by a count of runs."""
        return self._runs + 1 == self.goal.runs or 0 < self.goal.idle_runs == self._idle_runs + 1

    def looks_at(self, node: Node) -> bool:
        """Whether the goal's patterns let its filter see this op."""
        return not (
            (self._names and not self._names(node.name))
            or (self._excluded and self._excluded(node.name))
            or (self._types and not self._types(node.type))
        )

    def is_blind(self, nodes: Sequence[Node]) -> bool:
        """Whether the op that it waits for runs only inside compiled code."""
        return self._until is not None and are_compiled(list(filter(self._until, nodes)))

    def after_op(self, frame: Frame, node: Node) -> str | None:
        self._ops += 1
        if self._ops == self.goal.ops or (self._until and self._until(node)):
            return ""
        if self._filtering and not self.matched:
            try:
                self._filter(frame, node)
            except StepgateError as error:
                self.matched = node, str(error)
        return None

    def after_run(self) -> str | None:
        self._runs += 1
        self._idle_runs += 1
        if self._runs == self.goal.runs:
            return ""
        if self.goal.idle_runs and self._idle_runs == self.goal.idle_runs:
            return (
                f"gave up after {self._idle_runs} runs that updated no weight. A step needs a run "
                "of the optimizer: `ri` shows what these runs fetch"
            )
        return None

    def after_step(self) -> None:
        self._idle_runs = -1  # The run that made the update may be counted after it.

    def at_epoch(self, epoch: int | None) -> str | None:
        if epoch is not None and self.goal.HasField("epoch") and epoch >= self.goal.epoch:
            return f"epoch {epoch - 1} is complete"
        return None

    def _filter(self, frame: Frame, node: Node) -> None:
        if not self.looks_at(node):
            return
        test = find_filter(self._filters, self.goal.filter)
        for output, value in values_of(frame, node):
            if (not self._dtypes or self._dtypes(output.dtype)) and test(node, output, value):
                self.matched = node, f"{output.name} is the first to pass {self.goal.filter}"
                return


@dataclass(frozen=True)
class _Breakpoint:
    id: int
    matches: Callable[[Node], bool]
    condition: Condition | None


class _Interest(NamedTuple):
    breakpoints: list[_Breakpoint]
    watched: bool


class OpTriggers:
    """A directive's breakpoints and watches, matched once for each op."""

    def __init__(self, directive: pb.Directive) -> None:
        self._wanted = _wanted(directive)
        breakpoints, watches = self._wanted
        self._breakpoints = [_compile(breakpoint) for breakpoint in breakpoints]
        self._watches = [glob_test(glob) for glob in watches]
        self.wants_ops = bool(self._breakpoints or self._watches)
        self._interest: dict[object, _Interest] = {}
        self._watched_names: set[str] = set()
        self._previous: dict[str, tuple[int, Array, Array | None]] = {}
        self._previous_bytes = 0

    def serves(self, directive: pb.Directive) -> bool:
        """Whether a later directive asks for the same, so that the values kept stay useful."""
        return self._wanted == _wanted(directive)

    def watches(self, node: Node) -> bool:
        return self._interest_in(node).watched

    def conditions(self, node: Node) -> list[Condition | None]:
        """Return the condition of each breakpoint on this op; None for one that always fires."""
        return [breakpoint.condition for breakpoint in self._interest_in(node).breakpoints]

    def hits(self, frame: Frame, node: Node, step: int) -> Iterator[tuple[int, str]]:
        """Yield the breakpoints that this op fires, each with the reason in words."""
        for breakpoint in self._interest_in(node).breakpoints:
            if (condition := breakpoint.condition) is None:
                yield breakpoint.id, ""
                continue
            for name, reason in self._tests(condition, frame, node, step):
                if reason is not None:
                    yield breakpoint.id, f"{name}: {reason}"
                    break

    def blind(self, nodes: Sequence[Node]) -> int | None:
        """Return a breakpoint that matches only ops inside compiled code, and so cannot fire."""
        blind = (b.id for b in self._breakpoints if are_compiled(list(filter(b.matches, nodes))))
        return next(blind, None)

    def _tests(
        self, condition: Condition, frame: Frame, node: Node, step: int
    ) -> Iterator[tuple[str, str | None]]:
        if condition.needs_previous:
            for output, value in values_of(frame, node):
                yield output.name, condition.test(value, self._swap(output.name, value, step))
        else:
            for stats in summaries_of(frame, node):
                whose = " (this rank's shard)" * stats.HasField("shard")
                yield stats.name + whose, condition.test_summary(stats)

    def _interest_in(self, node: Node) -> _Interest:
        # Eager frameworks may make one name on different lines.
        key = node.name, node.repeats, node.stack
        if (interest := self._interest.get(key)) is None:
            if len(self._interest) >= MAX_CACHED_OPS:
                self._interest.clear()
            if len(self._watched_names) < MAX_WATCHED_OPS and any(w(node) for w in self._watches):
                self._watched_names.add(node.name)
            breakpoints = [each for each in self._breakpoints if each.matches(node)]
            interest = self._interest[key] = _Interest(
                breakpoints, node.name in self._watched_names
            )
        return interest

    def _swap(self, name: str, value: Array, step: int) -> Array | None:
        """Keep a copy of this step's value, and return the one kept from the step before."""
        if name not in self._previous:
            if self._previous_bytes + 2 * value.nbytes > MAX_PREVIOUS_BYTES:
                return None
            self._previous_bytes += 2 * value.nbytes
            self._previous[name] = step, value.copy(), None
            return None
        kept_at, latest, earlier = self._previous[name]
        before = earlier if kept_at == step else latest
        self._previous[name] = step, value.copy(), before
        return before


def _wanted(directive: pb.Directive) -> tuple[list[pb.Breakpoint], list[str]]:
    on_ops = [
        each
        for each in directive.breakpoints
        if each.WhichOneof("target") in ("op", "line") and each.firing != pb.FIRING_BEFORE_LINE
    ]
    return [] if directive.goal.ignore_breakpoints else on_ops, list(directive.watches)


def _compile(breakpoint: pb.Breakpoint) -> _Breakpoint:
    condition = parse_condition(breakpoint.condition) if breakpoint.condition else None
    if breakpoint.HasField("op"):
        return _Breakpoint(breakpoint.id, glob_test(breakpoint.op), condition)
    file, line = breakpoint.line.file, breakpoint.line.line
    return _Breakpoint(breakpoint.id, lambda node: made_at(node, file, line), condition)
