"""Reports a session's runs to the agent."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stepgate.adapters.drops import Drops
from stepgate.adapters.graph.frame import GraphFrame
from stepgate.adapters.graph.history import Epochs, RunHistory, RunKind
from stepgate.adapters.graph.tracing import RunWriter
from stepgate.adapters.losses.checks import faults_of_loss
from stepgate.agent.agent import Agent
from stepgate.agent.interface import UNKNOWN, Sentinels, Verdict
from stepgate.graph.base.errors import CancelledError, OpError, OutOfRangeError
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.framework.state import THIS_RUN
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.train.global_step import get_global_step
from stepgate_common.errors import StepgateError
from stepgate_common.tensors.stats import has_non_finite

OpTest = Callable[[Operation], bool]
_epochs: "weakref.WeakKeyDictionary[Agent, Epochs]" = weakref.WeakKeyDictionary()


class GraphObserver:
    """Stands between a session and its runs. A fault in here switches the agent off."""

    def __init__(
        self,
        agent: Agent,
        with_stacks: bool = True,
        choose_ops: Callable[[Any, Any], OpTest] | None = None,
    ) -> None:
        """`choose_ops(fetches, feed_dict)` says which of a run's ops to report."""
        self.agent = agent
        self._step = lambda: agent.step
        self._with_stacks = with_stacks
        self._choose_ops = choose_ops
        self._drops = Drops()
        self._epochs = _epochs.setdefault(agent, Epochs())

    def observe(self, run: PlanRun, fetches: Any, feed_dict: Any) -> None:
        agent = self.agent
        kind: RunKind | None = run.plan.notes
        if agent.active and (kind is None or not kind.listed):
            kind = self._new_kind(run)
        if kind is None or not agent.active or (frame := self._new_frame(run, kind)) is None:
            run.compute()
            run.update()
            return
        run.record()
        THIS_RUN.progress = None
        run.on_collective = self._on_collective
        if kind.info.training and not kind.runs:
            self._resume(frame)
        agent.run(frame)
        if kind.info.loss and kind.info.training and not kind.runs:
            self._check_loss(frame, kind)
        written = None
        try:
            if agent.wants_ops:
                self._trace(frame, fetches, feed_dict)
            elif agent.trace is not None and kind.info.training:
                written = self._write(RunWriter(agent.trace, frame, kind), run)
            run.compute()
            if kind.counts_epochs:
                self._count_epoch(run)
            sentinels, skip = self._sentinels(frame, kind) if kind.info.training else None, False
            if sentinels is not None:
                kind.info.steps_per_epoch = self._epochs.steps_per_epoch
                skip = agent.before_update(frame, sentinels) is Verdict.SKIP
                if agent.wants_ops and run.on_op is None:
                    self._trace(frame, fetches, feed_dict)
            run.update(skip)
        except (OutOfRangeError, CancelledError):
            agent.run_done(frame)
            raise
        except OpError as error:
            frame.error = error
            agent.failed(frame, error, frame.failed_node)
            raise
        finally:
            run.on_op = None  # It refers to the frame, which refers to the run.
        kind.runs += 1
        if sentinels is None:
            agent.run_done(frame)
            return
        if self._epochs.complete is not None:
            agent.set_epoch(self._epochs.complete)
        if written is not None:
            with agent.containment:
                written.finish()
        agent.step_done(frame)

    def _write(self, writer: RunWriter, run: PlanRun) -> RunWriter:
        def write(op: Operation) -> None:
            with self.agent.containment:
                writer.op(op)

        run.on_op = write
        for feed in run.plan.schedule.feeds:
            write(feed.op)
        return writer

    def _new_kind(self, run: PlanRun) -> RunKind | None:
        with self.agent.containment:
            return kind_of(run)
        return None

    def _new_frame(self, run: PlanRun, kind: RunKind) -> GraphFrame | None:
        with self.agent.containment:
            return GraphFrame(run, kind, self._step, self._with_stacks)
        return None

    def _resume(self, frame: GraphFrame) -> None:
        with suppress(ValueError, TypeError, StepgateError):  # The global step is of no use.
            if (global_step := get_global_step(frame.graph)) is not None:
                self.agent.resume_from(int(frame.read(global_step.name)))

    def _check_loss(self, frame: GraphFrame, kind: RunKind) -> None:
        with self.agent.containment:
            ops = [*(feed.op for feed in kind.fed), *kind.ops]
            nodes = [frame.node(op) for op in ops if op.forward is None]
            for found in faults_of_loss(nodes, kind.info.loss):
                self.agent.report(frame, found)

    def _count_epoch(self, run: PlanRun) -> None:
        if (progress := THIS_RUN.progress) is not None:
            self.agent.set_epoch(self._epochs.hand_over(progress, weakref.ref(run.state)))

    def _trace(self, frame: GraphFrame, fetches: Any, feed_dict: Any) -> None:
        """Have the rest of the run reported op by op, starting with its feeds."""
        agent, run = self.agent, frame.run
        wanted = None
        with agent.containment:
            wanted = self._choose_ops(fetches, feed_dict) if self._choose_ops else None
        if not agent.active:
            return

        def report(op: Operation) -> None:
            with agent.containment:
                if agent.wants_ops and (wanted is None or wanted(op)):
                    agent.op(frame, frame.node(op))

        run.on_op = report
        for feed in () if run.reached else run.plan.schedule.feeds:
            report(feed.op)

    def _on_collective(self, op: Operation, inputs: Sequence[Any] | None) -> None:
        if inputs is None:
            self.agent.collective_done()
        else:
            self.agent.collective(op.name)

    def _sentinels(self, frame: GraphFrame, kind: RunKind) -> Sentinels | None:
        """None if the run is no step. One whose update is left out because of a NaN still is."""
        with self.agent.containment:
            frame.squares = squares_of(frame.run, kind)
            sentinels = sentinels_of(frame.run, kind, frame.squares)
            if kind.always_steps or frame.run.will_step():
                self._drops.applied()
                return sentinels
            if not sentinels.bad:
                return None
            return self._drops.judge(sentinels, self.agent.step, hunting=self.agent.hunting)
        return Sentinels()


def kind_of(run: PlanRun) -> RunKind:
    kind = run.plan.notes = run.plan.notes or RunKind(run.plan)
    run.state.resource(RunHistory, RunHistory).add(kind)
    return kind


def squares_of(run: PlanRun, kind: RunKind) -> float:
    values, squares = run.values, 0.0
    for slot in kind.quick_slots:
        if (value := values[slot]) is not None:
            flat = value if value.ndim == 1 else value.ravel("K")
            squares += float(flat.dot(flat))  # One pass, and no temporary.
    return squares


def sentinels_of(run: PlanRun, kind: RunKind, squares: float) -> Sentinels:
    loss = _loss(run.values[kind.loss_slot]) if kind.loss_slot else UNKNOWN
    # The squares of finite values can overflow too, so a trip is confirmed.
    tripped = not math.isfinite(squares + loss if kind.loss_slot else squares)
    suspects = kind.sentinels if tripped else kind.slow_sentinels
    if not suspects:
        return Sentinels(loss)
    bad = [t.name for t in suspects if _is_bad(run.value(t))]
    return Sentinels(loss, bad, bool(bad) and _infected(run), only_loss=bad == [kind.info.loss])


def _is_bad(value: Any) -> bool:
    return value is not None and has_non_finite(value)


def _loss(value: Any) -> float:
    if type(value) is np.float32:
        return float(value)
    if value is None or not value.size or value.dtype.kind == "c":
        return UNKNOWN
    return float(np.mean(value, dtype=np.float64) if value.ndim else value)


def _infected(run: PlanRun) -> bool:
    """Tell whether all that this rank made was finite, until a collective mixed in the others'."""

    def any_bad(tensors: Sequence[Tensor]) -> bool:
        return any(_is_bad(run.value(tensor)) for tensor in tensors)

    collectives = run.plan.collectives
    own = [*run.plan.schedule.losses, *(tensor for op in collectives for tensor in op.inputs)]
    return any_bad([op.outputs[0] for op in collectives]) and not any_bad(own)
