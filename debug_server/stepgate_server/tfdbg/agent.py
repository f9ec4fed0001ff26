"""Do for a stock worker what the agent does for ours: count, test, explain and hold."""

import asyncio
import math
import time

from stepgate_common.control.stops import NanStreak, StopDecider, fault_stop
from stepgate_common.frame import Array, Frame, Location, Node
from stepgate_common.inspection.inspector import BUILT_IN_FILTERS, Inspector
from stepgate_common.inspection.nodes import location_to_proto
from stepgate_protos.v1 import finding_pb2
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer, Query
from stepgate_server.core.holds import EVERY_STOP
from stepgate_server.tfdbg import faults
from stepgate_server.tfdbg.limits import MAX_OPS, weighing
from stepgate_server.tfdbg.needs import needs
from stepgate_server.tfdbg.port import StockPort
from stepgate_server.tfdbg.run import StockRun

MAX_LINE_TEXT = 300
_TOO_LATE = "held at the end of the run, because the worker did not wait at this op"


class StockAgent:
    """A run is reported as `begin`, `saw` for each tensor, and `end`. Any of them may hold."""

    def __init__(self, port: StockPort) -> None:
        self.port = port
        self._gate = port.gate
        self._directive = pb.Directive()
        self._stops = StopDecider(BUILT_IN_FILTERS, _with_text)
        self._summary = pb.Summary()
        self._late: pb.Stop | None = None
        self._findings = 0
        self._streak = NanStreak()
        self._run_at_gate = 0
        self._step_began = time.monotonic()

    @property
    def free(self) -> bool:
        """Whether the job is detached, or the server has let go of it."""
        directive = self._gate.directive
        return not directive.seq or (directive.released == EVERY_STOP and not directive.watches)

    async def begin(self, run: StockRun) -> None:
        position = self.port.position
        position.run, position.training = position.run + 1, run.info.training
        self.port.moved_at = time.monotonic()
        if position.run == 1 and not self._gate.reach(0):
            stop = pb.Stop(place=pb.PLACE_GATE, reason=pb.REASON_GATE)
            for at in run.code.call[:1]:
                stop.location.CopyFrom(_with_text(run, at))
            await self._hold(run, stop)

    async def needs(self, run: StockRun) -> dict[str, bool]:
        """Return the tensors to ask for now, each with whether the worker must wait after it."""
        self._rearm()
        state = run.step, self._directive, self._stops.triggers, self._stops.progress
        return await weighing(run.program.size // 8, lambda: needs(run.program, *state))

    async def saw(self, run: StockRun, tensor: str, value: Array | str, *, waiting: bool) -> bool:
        """Take a tensor, after which the worker may be `waiting`. Return whether it was held."""
        self._rearm()
        self.port.moved_at = time.monotonic()
        steppable = waiting or not run.program.watches[tensor].gated
        size = 0 if isinstance(value, str) else value.nbytes
        stop = await weighing(size, lambda: self._examine(run, tensor, value, steppable))
        if not waiting:
            if stop and not self._late:
                stop.detail = f"{stop.detail}; {_TOO_LATE}".removeprefix("; ")
                self._late = stop
        elif tensor in run.bad and (fault := await self._judge(run)):
            stop = fault
            stop.place = pb.PLACE_OP if run.updating else pb.PLACE_UPDATE
        if waiting and stop:
            await self._hold(run, stop)
        run.updating |= tensor in run.program.gradients
        return waiting and stop is not None

    async def end(self, run: StockRun, steps: int) -> None:
        """End a stream, in which `steps` runs updated the weights."""
        self._rearm()
        run.finished = True
        now = self.port.moved_at = time.monotonic()
        stop, self._late = await self._judge(run) or self._late, None
        stops, nodes = self._stops, run.program.nodes.values()
        searching = stops.progress is not None and (stops.progress.wants_ops or stops.hunting)
        if run.muted and (searching or any(map(stops.triggers.conditions, nodes))):
            stop = stops.give_up(f"nothing can be tested: {run.obstacle}")
        reached = stops.after_run(run, None, stepped=bool(steps))
        stop = stop or reached
        if steps:
            self._count_step(run, now)
            if not self._gate.reach(steps, stop is not None):
                stop = stop or pb.Stop(reason=pb.REASON_GATE)
        summary, self._summary = self._summary, pb.Summary()
        self.port.report(pb.LinkRequest(summary=summary))
        if stop:
            stop.place = pb.PLACE_GATE if steps else pb.PLACE_RUN
            await self._hold(run, stop)

    def record(self, finding: Finding) -> None:
        self._findings += 1
        finding.id, finding.time = self._findings, time.time()
        self.port.report(pb.LinkRequest(findings=[finding]))

    def _rearm(self) -> None:
        """Follow the newest directive. Between two calls, a thread may use the triggers."""
        if (directive := self._gate.directive) is not self._directive:
            self._directive = directive
            self._stops.follow(directive)

    def _examine(
        self, run: StockRun, tensor: str, value: Array | str, steppable: bool
    ) -> pb.Stop | None:
        stops = [self._after_op(run, node, steppable) for node in run.keep(tensor, value)]
        if tensor in run.program.sentinels and tensor not in run.bad and run.is_bad(tensor):
            run.bad.append(tensor)
        return next(filter(None, stops), None)

    def _after_op(self, run: StockRun, node: Node, steppable: bool) -> pb.Stop | None:
        if len(self._summary.watched) < MAX_OPS:
            self._summary.watched.extend(self._stops.watched(run, node, run.step))
        # A variable and its read come as one tensor, which counts as one op.
        counts = steppable and (node.type != "VarHandleOp" or not self._directive.goal.ops)
        stop = self._stops.after_op(run, node, run.step, counts=counts)
        passed = self._stops.after_filter(run)
        if stop := stop or passed:
            stop.place = pb.PLACE_OP
        return stop

    async def _judge(self, run: StockRun) -> pb.Stop | None:
        """Report the run's NaN, once. When one is loose, only the first step with it is news."""
        hunting = self._stops.hunting
        if run.judged or not run.bad or not (hunting or run.info.training):
            return None
        if not hunting and self._streak.goes_on(run.step):
            self._streak.note(run.step)
            return None
        finding = await asyncio.to_thread(faults.non_finite, run, self._inspect(run))
        if finding is None:
            run.bad.clear()
            return None
        run.judged = True
        self._streak.note(run.step)
        self.record(finding)
        return fault_stop(finding, self._gate.directive)

    def _count_step(self, run: StockRun, now: float) -> None:
        summary, position = self._summary, self.port.position
        summary.steps.append(self._gate.step)
        summary.seconds.append(now - self._step_began)
        summary.load_seconds.append(float("nan"))
        summary.losses.append(math.nan if (loss := run.loss()) is None else loss)
        if loss != loss:
            summary.nan_steps.append(self._gate.step)
        position.step_runs, self._run_at_gate = position.run - self._run_at_gate, position.run
        self._step_began = now

    def _inspect(self, run: StockRun) -> Inspector:
        return Inspector(run, run.step, run.code.lines, stop_files=list(run.code.sources))

    async def _hold(self, run: StockRun, stop: pb.Stop) -> None:
        inspector = self._inspect(run)

        def answer(query: Query) -> Answer | Array:
            found = inspector.answer(query)
            if isinstance(found, Answer) and found.HasField("trace"):
                faults.qualify(found.trace, run)
            return found

        began = time.monotonic()
        stop.filters.extend(BUILT_IN_FILTERS)
        stop.updating = run.updating and not run.finished
        await self.port.hold(stop, answer)
        self._step_began += time.monotonic() - began


def _with_text(run: Frame, at: Location) -> finding_pb2.Location:
    assert isinstance(run, StockRun)
    text = "".join(run.code.lines(at.file)[at.line - 1 : at.line]).strip()[:MAX_LINE_TEXT]
    return location_to_proto(at, text)
