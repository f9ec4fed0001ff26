"""An agent's life: joining the server, following its directives, being held, and leaving."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

import grpc

from stepgate.agent import faults
from stepgate.agent.containment import Containment, contained
from stepgate.agent.health import Health
from stepgate.agent.history import StepHistory
from stepgate.agent.hits import Hits
from stepgate.agent.identity import Identity
from stepgate.agent.interface import (
    LiveFrame,
    NoRun,
    ProcessGroups,
    Sentinels,
)
from stepgate.agent.link import dial_as_worker
from stepgate.agent.log import warn
from stepgate.agent.outbox import batch_to_proto
from stepgate.agent.protocol import WorkerProtocol
from stepgate.agent.reporter import FaultReporter
from stepgate.agent.sampler import Sampler
from stepgate.agent.script.frames import ScriptFrame
from stepgate.agent.script.libraries import paused
from stepgate.agent.script.lines import LineStops, is_rerun
from stepgate.agent.script_values import warn_once
from stepgate.agent.signals import signals
from stepgate.agent.trace_writer import TraceWriter
from stepgate.agent.usercode import user_stack, with_text
from stepgate_common.control.stops import StopDecider
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node
from stepgate_common.inspection.inspector import BUILT_IN_FILTERS, Inspector, TensorFilter
from stepgate_common.transport.address import Address
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import RankStack

LEASE_SECONDS = 30.0
RELEASE_SECONDS = 1.0
"""How long a released rank waits to hear that all are, so that it has its own timeouts back."""
NOT_JUDGED = Sentinels()


class AgentBase:
    """What does not depend on how a framework trains. `Agent` adds the runs and the steps."""

    def __init__(
        self,
        addresses: Sequence[Address],
        identity: Identity,
        framework: str,
        *,
        lease_seconds: float = LEASE_SECONDS,
        dial: Callable[[Address], grpc.Channel] = dial_as_worker,
        monitored: bool = False,
    ) -> None:
        self.identity = identity
        self.active = True
        """False in a forked child, after `close`, and after a fault of ours."""
        self.wants_ops = False
        """Whether to call `op`."""
        self.every_op = False
        """Whether to summarise each op as it runs, so that a fault needs no replay."""
        self.trace: TraceWriter | None = None
        """In a step that `stepgate trace` records, where the adapter is to write its tensors."""
        self.filters: dict[str, TensorFilter] = dict(BUILT_IN_FILTERS)
        """The tensor filters that `run -f` and `lt -f` can name."""
        self.held_seconds = 0.0
        """The time spent in holds so far, for an adapter to leave out of its own timings."""
        self.containment = Containment(self.fail)
        """An adapter does its own work inside `with agent.containment`."""
        self._protocol = WorkerProtocol(
            addresses, identity, framework, lease_seconds, dial, self._rearm, self.fail
        )
        self._gate, self._outbox = self._protocol.gate, self._protocol.outbox
        self._activity = self._protocol.activity
        self.replays, self.collective_log = self._protocol.replays, self._outbox.collectives
        self._turn = threading.RLock()  # Held through a hold, so other threads wait their turn.
        self._stops = StopDecider(self.filters, lambda frame, at: with_text(at))
        self._lines = LineStops(self._activity, identity.rank, self._hold_on_line, self.fail)
        self._sampler = Sampler()
        self._health = Health()
        self._reporter = FaultReporter(self._protocol, identity.rank, self.filters)
        self.history = StepHistory(self._outbox)
        self._hits = Hits(self._reporter, self.history)
        self._protocol.on_rewind = self._reporter.streak.end
        self._protocol.unwatched = self._unwatched
        self._frame: LiveFrame | None = None
        self._sentinels = NOT_JUDGED
        self._keep_every = self._skips_ordered = self._skips_used = 0
        self._own_skip: int | None = None
        self._step_began = 0.0
        self._monitored, self._joined = monitored, False
        self._timeouts, self._monitor = self._protocol.timeouts, self._protocol.monitor
        self._told_step: int | None = None
        self._skip_step: int | None = None
        self._updating = False
        self._epoch_told = False

    @property
    def step(self) -> int:
        """How many updates are complete, those before a resume included."""
        return self._gate.step

    @property
    def steps_done(self) -> int:
        """How many of those this process has made."""
        return self._gate.step - self._gate.first_step

    @property
    def ends_at_nan(self) -> bool:
        """Whether the job would be ended for a NaN, with nobody to ask."""
        directive = self._gate.directive
        return directive.stop_on_nan and not directive.stop_on_fault

    @property
    def aborted(self) -> bool:
        return self._gate.directive.abort

    @property
    def may_hold_at_gate(self) -> bool:
        """Whether a stop is likely just after this step, when the old weights will be wanted."""
        directive, progress = self._gate.directive, self._stops.progress
        if directive.HasField("hold_at") and self._gate.step + 1 >= directive.hold_at:
            return True
        return progress is not None and bool(progress.goal.runs or progress.wants_ops)

    @contained
    def join(
        self,
        groups: ProcessGroups | None = None,
        loader: Callable[[], RankStack | None] | None = None,
    ) -> None:
        """Connect now, and not at the first run, so that a hang before that is seen."""
        self._timeouts.groups = groups or self._timeouts.groups
        self._activity.loader = loader or self._activity.loader
        if not self._joined:
            self._joined, self._activity.thread = True, threading.get_ident()
            self._protocol.start(monitored=self._monitored)
            self._monitor.note(self.step, self._activity.thread)

    @contained
    def break_at(self, python: FrameType) -> None:
        """Stop on a line that asks for it, if a console is attached or awaited."""
        if is_rerun(python):
            return
        self.join()
        self._protocol.link.open()
        if self._gate.directive.stop_on_fault:
            thread, stop = self._activity.thread, pb.Stop(reason=pb.REASON_BREAKPOINT)
            self._hold_on_line(python, stop)
            self._activity.thread = thread
        else:
            warn_once("a breakpoint in the script was passed, since no console holds this job.")

    @contained
    def _hold_on_line(self, python: FrameType, stop: pb.Stop) -> None:
        stop.place = pb.PLACE_LINE
        stop.location.CopyFrom(with_text(ScriptFrame(python, python.f_lineno).location))
        with self._turn, paused(runs_code=False):
            self._activity.line_frame = python
            try:
                self._hold(self._frame or NoRun(), stop)
            finally:
                self._activity.line_frame = None

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """What a console runs in a held script is no part of its training."""
        self.active = False
        try:
            with paused(runs_code=True):
                yield
        finally:
            self.active = not self._activity.done
            self._rearm(self._gate.directive)

    @contained
    def failed(self, frame: LiveFrame, error: BaseException, node: Node | None = None) -> None:
        """Report an error that the adapter is about to let through to the script."""
        with self._turn:
            self._activity.in_collective = False
            inspector = self._reporter.inspect(frame, error)
            if stop := self._reporter.raised(error, node, inspector):
                stop.place = pb.PLACE_ERROR
                self._activity.error = error
                try:
                    self._hold(frame, stop, inspector=inspector)
                finally:
                    self._activity.error = None

    @contained
    def crashed(self, error: BaseException) -> None:
        """Report an error that the script did not catch."""
        self._activity.crash = error
        reporter = self._reporter
        if reporter.error and reporter.error[0] in (error, error.__cause__, error.__context__):
            reporter.error = None
        elif self._frame is not None:
            reporter.mark_handled()
            self.failed(self._frame, error)
            reporter.error = None
        elif self._activity.starting:  # With no run there is nothing to hold, or to inspect.
            self.join()
            self._activity.starting = self._activity.in_collective = False
            self._protocol.link.open()
            reporter.record(reporter.exception(error, None, None))

    def interrupted(self) -> None:
        """Report that Ctrl-C is ending the script."""
        self._activity.interrupted = True

    def fail(self, error: Exception) -> None:
        """Switch off after a fault of ours. `containment` calls this for an adapter's.

        A device's error that surfaces where we wait for it is the job's, and is reported as such.
        """
        signals.let_through(error)
        if self.active and self._frame is not None and faults.is_device_error(error):
            if self._reporter.error is None:
                self.failed(self._frame, error)
        elif self.active:
            reason = str(error) if isinstance(error, StepgateError) else repr(error)
            warn(f"the debugger is switched off, and training goes on without it: {reason}")
            self.active = self.wants_ops = self.every_op = False
            self._protocol.switch_off(reason)

    def abandon(self) -> None:
        """Do nothing more, and touch neither locks nor the link: all that a forked child may do."""
        self.active = self.wants_ops = self.every_op = False
        self._lines.follow(pb.Directive())
        self._monitor.leave_to_parent()

    def close(self) -> None:
        """Tell the server that this worker is done."""
        if self.active:
            self._reporter.mark_handled()
            with suppress(Exception):  # A device may have failed.
                self.history.take_logged(wait=True)
            self.active = self.wants_ops = self.every_op = False
            self._protocol.finish()

    def _rearm(self, directive: pb.Directive) -> None:
        self._skip_step = directive.skip_step if directive.HasField("skip_step") else None
        if not self.active:  # What failed may be in here, and must not keep the gate shut.
            self._lines.follow(pb.Directive())
            return
        self._lines.follow(directive)
        self._health.follow(directive)
        self.every_op = directive.every_op
        self._stops.follow(directive)
        self._hits.follow(orders := directive.orders)
        self._keep_every, self._skips_ordered = orders.keep_every, orders.skips
        self.wants_ops = self.active and (self._stops.wants_ops or self._hits.triggers.wants_ops)

    def _hold(self, frame: LiveFrame, stop: pb.Stop, inspector: Inspector | None = None) -> None:
        with self._turn:
            began = time.perf_counter()
            if not stop.HasField("location") and (stack := user_stack()):
                stop.location.CopyFrom(with_text(stack[0]))
            if stop.place != pb.PLACE_ERROR:
                self.history.flush(self.step)
            if stop.place == pb.PLACE_UPDATE:
                self.history.step_so_far(frame, self.step, self._sentinels)
            if stop.place in (pb.PLACE_OP, pb.PLACE_LINE) and (batches := frame.batches_in_use()):
                stop.batch.CopyFrom(batch_to_proto(self.step, batches))
            stop.filters.extend(self.filters)
            stop.updating = self._updating
            self._protocol.hold(stop, inspector or self._reporter.inspect(frame))
            while again := self._lines.leave(stop):
                again.MergeFrom(pb.Stop(place=stop.place, location=stop.location, batch=stop.batch))
                self._protocol.hold(again, self._reporter.inspect(frame))
            if self._timeouts.groups is not None:
                self._after_hold()
            held = time.perf_counter() - began
            self.held_seconds += held
            self._step_began += held
        if self.aborted:
            warn(
                "the job was "
                + ("ended for a NaN." if self.ends_at_nan else "aborted from a console.")
            )
            raise SystemExit(1)

    def _after_hold(self) -> None:
        # A peer may stop at an op or a line before this rank can hear of it.
        directive = self._gate.directive
        on_lines = directive.goal.HasField("line_move") or any(
            b.firing for b in directive.breakpoints
        )
        if self._stops.wants_ops or on_lines:
            self._timeouts.keep_through(self.step)
            self._timeouts.follow(self.step)
        elif not self.may_hold_at_gate:
            self._gate.wait_for_peers(RELEASE_SECONDS)
