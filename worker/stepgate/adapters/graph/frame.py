"""One run of a graph session, open to inspection."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepgate.adapters.graph import edits, saving
from stepgate.adapters.graph.history import RunHistory, RunKind
from stepgate.adapters.graph.nodes import NotRunReasons, describe
from stepgate.agent.interface import LiveFrame
from stepgate.graph.base import dtypes
from stepgate.graph.distributed import mpi
from stepgate.graph.framework.default_graph import GraphKeys
from stepgate.graph.framework.flow import loop_of, outermost, outward
from stepgate.graph.framework.graph import Branch, Graph, Operation, Tensor
from stepgate.graph.runtime.executor import MAX_LOOP_RECORDS, PlanRun
from stepgate.graph.runtime.replay import PlanReplay
from stepgate.graph.variables import state_ops
from stepgate_common.errors import NoValueError, StepgateError, UnsupportedError
from stepgate_common.frame import Array, Node

_NOT_YET = "it has not run yet in this run; `until` or `stepi` goes to it"


def _sample(value: Any, limit: int) -> Array:
    array = np.asarray(value)
    return array.flat[:: -(-array.size // limit) or 1]


class GraphFrame(LiveFrame):
    """Reads what the run still holds, and replays it for the rest."""

    error: Exception | None = None
    squares = 0.0
    """The sum of the squares of the gradients."""
    _replay: PlanReplay | None = None
    _replay_at: Any = None

    def __init__(
        self, run: PlanRun, kind: RunKind, step: Callable[[], int], with_stacks: bool = True
    ) -> None:
        self.run = run
        self.step = step
        self.info = kind.info
        self._kind = kind
        self._with_stacks = with_stacks

    @property
    def graph(self) -> Graph:
        return self.run.state.graph

    @property
    def failed_node(self) -> Node | None:
        return None if self.run.failed is None else self.node(self.run.failed)

    def node(self, op: Operation) -> Node:
        """Return an op's node, without what depends on how far the run has come."""
        key, nodes = (op, self._with_stacks), self._kind.nodes
        if key not in nodes:
            nodes[key] = describe(op, self._kind.fed, self._with_stacks)
        return nodes[key]

    def replay(self) -> PlanReplay:
        at = self.run.reached, self.run.failed
        if self._replay is None or self._replay_at != at:
            self._replay, self._replay_at = PlanReplay(self.run), at
        self.replayed = True
        return self._replay

    def nodes(self) -> Sequence[Node]:
        run, kind = self.run, self._kind
        history = run.state.resource(RunHistory, RunHistory)
        counts = history.run_counts()
        absences = NotRunReasons(run.plan.schedule, history, self.graph.variables.values())
        reasons = {feed.op: "" for feed in run.plan.schedule.feeds}
        reasons.update((op, self._why_not(op)) for op in kind.ops if op not in reasons)
        held = (tensor.op for op in kind.ops for tensor in op.inputs[: op.op_def.refs])
        reasons.update((op, "") for op in held if run.state.cell(op).value is not None)
        others = [op for op in self.graph.get_operations() if op not in reasons]
        reasons.update((op, absences.why_not(op)) for op in others)
        return [
            self.node(op).in_run(reason, counts[op] if op.flow is None else 0)
            for op, reason in sorted(reasons.items(), key=lambda item: bool(item[1]))
        ]

    def _why_not(self, op: Operation) -> str:
        """Say why a scheduled op has no value, if it has none."""
        run = self.run
        if op is run.failed:
            return "it failed"
        top = outermost(op)
        if top is op and run.plan.position[op] < run.reached and op.flow is None:
            return "its update was skipped" if run.skipping and op.is_update else ""
        if run.plan.position[top] >= run.reached + (top is not op):
            return f"the run failed first, at {run.failed.name}" if run.failed else _NOT_YET
        for flow in outward(op.flow):
            pivot = self._value(flow.pivot) if isinstance(flow, Branch) else None
            if isinstance(flow, Branch) and pivot is not None and not pivot:
                test = flow.pivot.op
                return (
                    f"on a branch that was not taken; it runs when {test.inputs[0].name} "
                    f"is {str(test.attrs['when']).lower()}"
                )
        if top is op or not op.outputs or self._value(op.outputs[0]) is not None:
            return ""
        if run.plan.position[top] < run.reached:
            return "in a loop that did not reach it; it runs while the loop's condition holds"
        return f"the run failed first, at {run.failed.name}" if run.failed else _NOT_YET

    def _value(self, tensor: Tensor) -> Any:
        run = self.run
        value = run.value(tensor)
        if tensor.op is run.last_op or tensor in self._kind.fed:
            return value
        position = run.plan.position.get(outermost(tensor.op), len(run.plan.steps))
        if (loop := loop_of(tensor.op.flow)) is not None:
            under_way = position == run.reached and loop in run.turns
            return value if under_way or position > run.reached else self.replay().value(tensor)
        if position >= run.reached:
            return None
        if value is None or any(np.may_share_memory(value, undo.array) for undo in run.undo):
            return self.replay().value(tensor)
        return value

    def _tensor(self, name: str) -> Tensor:
        try:
            return self.graph.get_tensor_by_name(name)
        except (KeyError, ValueError):
            raise StepgateError(f"No tensor is named {name!r}. `lt` lists them.") from None

    def _is_variable(self, tensor: Tensor) -> bool:
        return tensor.op.op_def is state_ops.VARIABLE and tensor not in self._kind.fed

    def read(self, tensor: str) -> Array:
        found = self._tensor(tensor)
        if found.dtype is dtypes.variant:
            raise NoValueError("an internal handle")
        if self._is_variable(found):
            value, lack = self.run.state.cell(found.op).value, "uninitialised"
        else:
            value, lack = self._value(found), "it has no value in this run"
        if value is None:
            raise NoValueError(lack)
        return np.asarray(value, object if found.dtype is dtypes.string else None)

    def write(self, tensor: str, value: Array, *, dry_run: bool = False) -> None:
        found = self._tensor(tensor)
        if self._is_variable(found):
            edits.set_variable(self.run, found, np.array(value), dry_run)
        else:
            edits.set_tensor(self.run, found, np.array(value), dry_run)
        if not dry_run:
            self._replay = None

    def profile(self) -> Mapping[str, float]:
        return {op.name: seconds for op, seconds in PlanReplay(self.run).seconds.items()}

    def save(self) -> bytes:
        run = self.run
        if not run.reached and run.failed is None:
            raise UnsupportedError("Nothing has run yet. Save at a later stop, as after `step`.")
        lines = [at for node in self.nodes() if not node.why_not for at in node.stack]
        lines += self.node(run.failed).stack if run.failed else ()
        return saving.save(run, self.replay().recorded, self.error, self.step(), lines)

    def notes(self) -> Sequence[str]:
        notes = []
        if self.run.plan.bodies:
            notes.append("A loop shows its first turn that made a NaN or an Inf, or else its last.")
        if len(self.run.loop_records or ()) >= MAX_LOOP_RECORDS:
            notes.append(f"A replay stops after {MAX_LOOP_RECORDS:,} stateful ops inside loops.")
        return notes

    def results(self) -> Sequence[tuple[str, Array]]:
        fetches = [f for f in self.run.plan.schedule.fetches if isinstance(f, Tensor)]
        values = [(f.name, self.run.value(f)) for f in fetches if f.dtype.is_floating]
        return [(name, np.asarray(value)) for name, value in values if value is not None]

    def weight_names(self) -> Sequence[str]:
        return [v.name for v in self.graph.get_collection_ref(GraphKeys.TRAINABLE_VARIABLES)]

    def sample_weight(self, name: str, limit: int) -> Array:
        return _sample(self.read(name), limit)

    def sample_batch(self, limit: int) -> Sequence[Array]:
        values = map(self.run.value, self._batch())
        return [_sample(v, limit) for v in values if isinstance(v, np.ndarray) and v.ndim]

    def replica_group(self) -> str:
        return "mpi" if self.run.plan.collectives and mpi.size() > 1 else ""

    def figures(self) -> dict[str, float]:
        kind, figures = self._kind, {}
        if kind.quick_slots and not kind.slow_sentinels:
            figures[kind.norm_name] = math.sqrt(self.squares)
        if kind.rate_slot and getattr(rate := self.run.values[kind.rate_slot], "size", 0) == 1:
            figures["learning_rate"] = float(rate.item())
        return figures

    def gradient_norms(self) -> Mapping[str, float]:
        """Only what the update is given is still held, so none are known if that is clipped."""
        gradients = self._kind.gradients if self._kind.norm_name == "grad_norm" else {}
        values = {name: self.run.value(tensor) for name, tensor in gradients.items()}
        return {
            n: float(np.linalg.norm(v.astype(np.float64)))
            for n, v in values.items()
            if v is not None and v.dtype.kind != "c"
        }

    def inputs(self, max_bytes: int) -> Mapping[str, Array]:
        found = {}
        for tensor in self._batch():
            if (
                isinstance(value := self.run.value(tensor), np.ndarray)
                and value.nbytes <= max_bytes
            ):
                found[tensor.name], max_bytes = value, max_bytes - value.nbytes
        return found

    def state_names(self) -> Sequence[str]:
        return [v.name for v in self.graph.get_collection_ref(GraphKeys.GLOBAL_VARIABLES)]

    def _batch(self) -> list[Tensor]:
        sources = [t for op in self._kind.ops if op.op_def.source for t in op.outputs]
        return [*self.run.plan.schedule.feeds, *sources]
