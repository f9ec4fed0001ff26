"""What the adapter knows beyond one run: each kind of run, how often it came, and the epoch."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stepgate.graph.framework.graph import Operation
from stepgate.graph.framework.state import InputProgress
from stepgate.graph.runtime.plan import BoundOps, ExecutionPlan
from stepgate.graph.variables import state_ops
from stepgate_common.frame import Node, RunInfo

MAX_RUN_KINDS = 64


def ops_of(program: BoundOps) -> Iterator[Operation]:
    """Yield a program's ops in order, with each loop's own just before it."""
    for section in program.sections:
        for step in section.steps:
            if body := program.bodies.get(step.op):
                loop = body.loop
                yield from (t.op for t in [*loop.arguments, loop.turn] if t is not None)
                yield from ops_of(body)
            yield step.op


class RunKind:
    """What all runs of one plan have in common."""

    def __init__(self, plan: ExecutionPlan) -> None:
        schedule = plan.schedule
        self.info = RunInfo(
            fetches=[fetch.name for fetch in schedule.fetches],
            feeds=[feed.name for feed in schedule.feeds],
            training=bool(schedule.training),
            loss=schedule.losses[0].name if schedule.losses else "",
        )
        self.ops = list(ops_of(plan))
        self.fed = set(schedule.feeds)
        self.runs = 0
        self.listed = False
        self.nodes: dict[tuple[Operation, bool], Node] = {}
        self.always_steps = any(op.flow is None for op in schedule.training)
        # An evaluation has an input of its own, whose passes are not the training's epochs.
        self.counts_epochs = any(op.op_def.source for op in self.ops) and (
            self.info.training or all(op.op_def is not state_ops.VARIABLE for op in self.ops)
        )
        self.sentinels = list(dict.fromkeys([*schedule.losses, *schedule.sentinels]))
        self.loss_slot = plan.slots[schedule.losses[0]] if schedule.losses else 0
        others = self.sentinels[bool(schedule.losses) :]
        # BLAS has a dot product for float32 and float64 alone.
        self.quick_slots = [plan.slots[t] for t in others if t.dtype.np.char in "fd"]
        self.slow_sentinels = [t for t in others if t.dtype.np.char not in "fd"]
        rules = [op for op in schedule.training if op.type.startswith(("Apply", "SparseApply"))]
        places = {op: op.op_def.gradient_input or 0 for op in rules}
        self.gradients = {op.inputs[0].name: op.inputs[places[op]] for op in rules}
        """What each weight's update is given."""
        rates = [op.inputs[places[op] + 1 + op.type.startswith("Sparse")] for op in rules[:1]]
        self.rate_slot = plan.slots.get(rates[0], 0) if rates else 0
        clipped = any("clip_by" in gradient.name for gradient in self.gradients.values())
        self.norm_name = "clipped_grad_norm" if clipped else "grad_norm"


class RunHistory:
    """The kinds of run that one session has made."""

    def __init__(self) -> None:
        self.kinds: list[RunKind] = []
        self._older: Counter[Operation] = Counter()
        self._lock = threading.Lock()

    def add(self, kind: RunKind) -> None:
        with self._lock:
            kind.listed = True
            self.kinds.append(kind)
            if len(self.kinds) > MAX_RUN_KINDS:
                oldest = self.kinds.pop(0)
                self._older.update(dict.fromkeys(oldest.ops, oldest.runs))
                oldest.runs, oldest.listed = 0, False

    def run_counts(self) -> Counter[Operation]:
        """Return in how many finished runs each op has been scheduled."""
        with self._lock:
            counts = self._older.copy()
            for kind in self.kinds:
                counts.update(dict.fromkeys(kind.ops, kind.runs))
        return counts


class Epochs:
    """Counts complete passes over the data, across inputs that start again from 0."""

    def __init__(self) -> None:
        self.steps_per_epoch = 0.0
        self.complete: int | None = None  # Passes, once the latest batch has been used.
        self._source: Any = None
        self._earlier = self._passes = self._examples = self._batch = 0

    def hand_over(self, progress: InputProgress, source: Any) -> int:
        """Count a batch, and return the epoch that it belongs to."""
        if source != self._source or (progress.epoch == 0 and self._passes):
            self._earlier += self._passes
            self._source, self._examples, self._batch = source, 0, 0
        self._passes = progress.epoch
        if progress.size and progress.batch:
            if self._examples // progress.size != progress.epoch:
                self._examples = progress.epoch * progress.size
            self._examples += progress.batch
            self._passes = self._examples // progress.size
            self._batch = max(self._batch, progress.batch)
            self.steps_per_epoch = progress.size / self._batch
        self.complete = self._earlier + self._passes
        return self._earlier + progress.epoch
