"""Do for a stock worker what the agent does for ours: count, test, explain and hold."""

import asyncio
import time
from collections.abc import Sequence

from stepgate_common.control.triggers import OpTriggers, Progress, summaries_of
from stepgate_common.frame import Array, Location, Node
from stepgate_common.inspection.inspector import BUILT_IN_FILTERS, Inspector
from stepgate_common.inspection.nodes import location_to_proto
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer, Query
from stepgate_server.core.job import EVERY_STOP
from stepgate_server.tfdbg import faults
from stepgate_server.tfdbg.limits import MAX_OPS, weighing
from stepgate_server.tfdbg.needs import needs
from stepgate_server.tfdbg.port import StockPort
from stepgate_server.tfdbg.run import Run

MAX_LINE_TEXT = 300
_TOO_LATE = "held at the end of the run, because the worker did not wait at this op"


class StandIn:
    """A run is reported as `begin`, `saw` for each tensor, and `end`. Any of them may hold."""

    def __init__(self, port: StockPort) -> None:
        self.port = port
        self._gate = port.gate
        self._directive = pb.Directive()
        self._triggers = OpTriggers(self._directive)
        self._progress: Progress | None = None
        self._summary = pb.Summary()
        self._late: pb.Stop | None = None
        self._findings = 0
        self._last_bad_step = -2
        self._run_at_gate = 0
        self._step_began = time.monotonic()

    @property
    def free(self) -> bool:
        """Whether the job is detached, or the server has let go of it."""
        directive = self._gate.directive
        return not directive.seq or (directive.released == EVERY_STOP and not directive.watches)

    async def begin(self, run: Run) -> None:
        position = self.port.position
        position.run, position.training = position.run + 1, run.info.training
        self.port.moved_at = time.monotonic()
        if position.run == 1 and not self._gate.reach(0):
            stop = pb.Stop(place=pb.PLACE_GATE, reason=pb.REASON_GATE)
            await self._hold(run, _locate(stop, run, run.code.call))

    async def needs(self, run: Run) -> dict[str, bool]:
        """Return the tensors to ask for now, each with whether the worker must wait after it."""
        self._rearm()
        state = run.step, self._directive, self._triggers, self._progress
        return await weighing(run.program.size // 8, lambda: needs(run.program, *state))

    async def saw(self, run: Run, tensor: str, value: Array | str, *, waiting: bool) -> bool:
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

    async def end(self, run: Run, steps: int) -> None:
        """End a stream, in which `steps` runs updated the weights."""
        self._rearm()
        run.finished = True
        now = self.port.moved_at = time.monotonic()
        stop, self._late = await self._judge(run) or self._late, None
        progress = self._progress
        searching = progress is not None and (progress.wants_ops or progress.hunting)
        if run.muted and (
            searching or any(map(self._triggers.conditions, run.program.nodes.values()))
        ):
            stop = pb.Stop(reason=pb.REASON_GOAL, detail=f"nothing can be tested: {run.obstacle}")
        if progress:
            if steps:
                progress.after_step()
            if (reached := progress.after_run()) is not None:
                stop = stop or pb.Stop(reason=pb.REASON_GOAL, detail=reached)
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
        directive = self._gate.directive
        if directive is self._directive:
            return
        self._directive = directive
        if not self._triggers.serves(directive):
            self._triggers = OpTriggers(directive)
        if not directive.HasField("goal"):
            self._progress = None
        elif self._progress is None or self._progress.goal.id != directive.goal.id:
            self._progress = Progress(directive.goal, BUILT_IN_FILTERS)

    def _examine(
        self, run: Run, tensor: str, value: Array | str, steppable: bool
    ) -> pb.Stop | None:
        stops = [self._after_op(run, node, steppable) for node in run.keep(tensor, value)]
        if tensor in run.program.sentinels and tensor not in run.bad and run.is_bad(tensor):
            run.bad.append(tensor)
        return next(filter(None, stops), None)

    def _after_op(self, run: Run, node: Node, steppable: bool) -> pb.Stop | None:
        triggers, progress = self._triggers, self._progress
        if triggers.watches(node) and len(self._summary.watched) < MAX_OPS:
            for stats in summaries_of(run, node):
                self._summary.watched.add(step=run.step, stats=stats)
        # A variable and its read come as one tensor, which counts as one op.
        counted = steppable and (node.type != "VarHandleOp" or not self._directive.goal.ops)
        reached = progress.after_op(run, node) if progress and counted else None
        if progress and progress.matched:
            reached, progress.matched = progress.matched[1], None
        if hit := triggers.hit(run, node, run.step):
            stop = pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=hit[0], detail=hit[1])
        elif reached is not None:
            stop = pb.Stop(reason=pb.REASON_GOAL, detail=reached)
        else:
            return None
        stop.place, stop.op = pb.PLACE_OP, node.name
        return _locate(stop, run, node.stack)

    async def _judge(self, run: Run) -> pb.Stop | None:
        """Report the run's NaN, once. When one is loose, only the first step with it is news."""
        hunting = self._progress is not None and self._progress.hunting
        if run.judged or not run.bad or not (hunting or run.info.training):
            return None
        if not hunting and run.step - self._last_bad_step <= 1:
            self._last_bad_step = run.step
            return None
        finding = await asyncio.to_thread(faults.non_finite, run, self._inspect(run))
        if finding is None:
            run.bad.clear()
            return None
        run.judged, self._last_bad_step = True, run.step
        self.record(finding)
        if not self._gate.directive.stop_on_fault:
            return None
        at = finding.location if finding.HasField("location") else None
        return pb.Stop(reason=pb.REASON_FAULT, finding=finding.id, op=finding.op, location=at)

    def _count_step(self, run: Run, now: float) -> None:
        summary, position = self._summary, self.port.position
        summary.steps.append(self._gate.step)
        summary.seconds.append(now - self._step_began)
        summary.load_seconds.append(float("nan"))
        summary.losses.append(run.loss())
        position.step_runs, self._run_at_gate = position.run - self._run_at_gate, position.run
        self._step_began = now

    def _inspect(self, run: Run) -> Inspector:
        return Inspector(run, run.step, run.code.lines, stop_files=list(run.code.sources))

    async def _hold(self, run: Run, stop: pb.Stop) -> None:
        inspector = self._inspect(run)

        def answer(query: Query) -> Answer | Array:
            found = inspector.answer(query)
            if isinstance(found, Answer) and found.HasField("trace"):
                faults.qualify(found.trace, run)
            return found

        began = time.monotonic()
        stop.filters.extend(BUILT_IN_FILTERS)
        stop.updating = run.updating and not run.finished
        await self.port.hold(stop, self._directive.goal.id, answer)
        self._step_began += time.monotonic() - began


def _locate(stop: pb.Stop, run: Run, stack: Sequence[Location]) -> pb.Stop:
    if stack:
        at = stack[0]
        text = "".join(run.code.lines(at.file)[at.line - 1 : at.line]).strip()[:MAX_LINE_TEXT]
        stop.location.CopyFrom(location_to_proto(at, text))
    return stop
