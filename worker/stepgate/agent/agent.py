"""The agent: the one object that an adapter reports to."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import grpc

from stepgate.agent import faults
from stepgate.agent.health import Health
from stepgate.agent.identity import Identity
from stepgate.agent.interface import (
    UNKNOWN,
    LiveFrame,
    Observation,
    ProcessGroups,
    Sentinels,
    Verdict,
)
from stepgate.agent.link import dial_as_worker
from stepgate.agent.log import warn
from stepgate.agent.protocol import WorkerProtocol
from stepgate.agent.reporter import FaultReporter
from stepgate.agent.sampler import Sampler
from stepgate.agent.signals import signals
from stepgate.agent.usercode import user_stack, with_text
from stepgate_common.control.gate import MAX_STEP
from stepgate_common.control.triggers import OpTriggers, Progress, summaries_of
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node
from stepgate_common.inspection.inspector import BUILT_IN_FILTERS, Inspector, TensorFilter
from stepgate_common.inspection.nodes import CANNOT_STOP
from stepgate_common.transport.address import Address
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import RankStack

LEASE_SECONDS = 30.0
RELEASE_SECONDS = 1.0
"""How long a released rank waits to hear that all are, so that it has its own timeouts back."""
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _contained(
    method: Callable[Concatenate["Agent", _Arguments], _Result],
) -> Callable[Concatenate["Agent", _Arguments], _Result | None]:
    """Make a fault of ours switch the agent off, and never reach the training loop."""

    @functools.wraps(method)
    def call(agent: "Agent", /, *args: _Arguments.args, **kw: _Arguments.kwargs) -> _Result | None:
        if agent.active:
            try:
                return method(agent, *args, **kw)
            except Exception as error:
                agent.fail(error)
        return None

    return call


class Agent:
    """Follows one worker's training, and holds it when the server says so.

    A step is reported as `run`, `op` for each op while `wants_ops`, `before_update`, `step_done`.
    A run that does not end with `step_done` ends with `run_done`. Any call may block for a hold,
    during which the frame is called on the blocked thread; `wants_ops` may have changed after it.
    None raises, except SystemExit after `abort`. Several threads may report at once.
    """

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
        self.filters: dict[str, TensorFilter] = dict(BUILT_IN_FILTERS)
        """The tensor filters that `run -f` and `lt -f` can name."""
        self.held_seconds = 0.0
        """The time spent in holds so far, for an adapter to leave out of its own timings."""
        self._protocol = WorkerProtocol(
            addresses, identity, framework, lease_seconds, dial, self._rearm, self.fail
        )
        self._gate, self._outbox = self._protocol.gate, self._protocol.outbox
        self._activity = self._protocol.activity
        self.replays = self._protocol.replays
        self._turn = threading.RLock()  # Held through a hold, so other threads wait their turn.
        self._triggers = OpTriggers(pb.Directive())
        self._progress: Progress | None = None
        self._sampler = Sampler()
        self._health = Health()
        self._reporter = FaultReporter(self._protocol, identity.rank, self.filters)
        self._frame: LiveFrame | None = None
        self._loss = UNKNOWN
        self._step_began = 0.0
        self._monitored, self._joined = monitored, False
        self._timeouts, self._monitor = self._protocol.timeouts, self._protocol.monitor
        self._told_step: int | None = None
        self._skip_step: int | None = None
        self._updating = False
        self._epoch_told = False
        self._ops_unchecked = False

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
        directive, progress = self._gate.directive, self._progress
        if directive.HasField("hold_at") and self._gate.step + 1 >= directive.hold_at:
            return True
        return progress is not None and bool(progress.goal.runs or progress.wants_ops)

    @property
    def trip_is_news(self) -> bool:
        """Once a NaN is loose every step trips, so only the first of a streak is explained."""
        return not self._reporter.nan_is_loose or self.hunting

    @property
    def has_met_nan(self) -> bool:
        """Whether a NaN or an Inf has been reported, and its update not dropped."""
        return self._reporter.has_met_nan

    @property
    def hunting(self) -> bool:
        """Whether a console has asked for the next NaN, even one that the job would drop."""
        return bool(self._progress and self._progress.hunting)

    @property
    def skipping(self) -> bool:
        """Whether a console has asked for this step's update to be dropped."""
        return self._skip_step == self._gate.step

    @_contained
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

    def run(self, frame: LiveFrame) -> None:
        """Begin a run. The first connects, and stands at gate 0."""
        gate, activity = self._gate, self._activity
        # Nearly every run needs no more than counting, and a small model would feel a lock.
        plain = gate.stop is None and self._told_step is None and not self._reporter.error
        if plain and gate.step != gate.first_step:
            activity.run += 1
            activity.training, self._frame = frame.info.training, frame
        else:
            self._run_in_turn(frame)

    @_contained
    def _run_in_turn(self, frame: LiveFrame) -> None:
        with self._turn:
            activity = self._activity
            activity.run += 1
            activity.training, self._frame = frame.info.training, frame
            if self._reporter.error:
                self._reporter.mark_handled()
            if self._told_step is not None:
                self._count_from(self._told_step)
            if not self.steps_done and activity.run_at_gate == activity.run - 1:
                activity.run_at_gate += not activity.training  # Set-up is no part of a step.
                activity.note_loop()
            if activity.starting:
                self.join()
                signals.listen()
                activity.thread = threading.get_ident()
                self._monitor.note(self.step, activity.thread)
                self._protocol.link.open()
                activity.starting = False
                if not self._gate.reach(0):
                    self._hold(frame, pb.Stop(place=pb.PLACE_GATE, reason=pb.REASON_GATE))
                self._step_began = time.perf_counter()

    @_contained
    def op(self, frame: LiveFrame, node: Node) -> None:
        """Report an op that has just run. `frame.read` of its tensors must need no replay."""
        with self._turn:  # A thread that waited its turn must not act on a deleted breakpoint.
            triggers, progress = self._triggers, self._progress
            if triggers.watches(node):
                for stats in summaries_of(frame, node):
                    self._outbox.add_watched(pb.Watched(step=self.step, stats=stats))
            reached = progress.after_op(frame, node) if progress else None
            if hit := triggers.hit(frame, node, self.step):
                stop = pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=hit[0], detail=hit[1])
            elif reached is not None:
                stop = pb.Stop(reason=pb.REASON_GOAL, detail=reached)
            else:
                return
            stop.place = pb.PLACE_OP
            self._hold(frame, _at_op(stop, node), progress)

    def before_update(self, frame: LiveFrame, sentinels: Sentinels) -> Verdict:
        """Report the sentinels, after every all-reduce and before any weight changes."""
        self._loss, self._activity.training = sentinels.loss, True
        wanted = self._progress or self._health.checks or self._ops_unchecked
        if sentinels.bad or wanted or self._sampler.awaited or self._gate.stop is not None:
            self._judge(frame, sentinels)
        self._updating = True
        if self._skip_step == self._gate.step and self.active:
            self._reporter.update_dropped()
            return Verdict.SKIP
        return Verdict.APPLY

    @_contained
    def _judge(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        with self._turn:
            self._updating |= sentinels.applied
            stop = None
            if sentinels.dropped:
                self._reporter.dropped(frame, sentinels)
            elif sentinels.bad:
                stop = self._reporter.tripped(frame, sentinels, news=self.trip_is_news)
            stop = self._collect(frame) or stop
            if self._ops_unchecked and not stop:
                stop = self._blind_stop(frame)
            if self._health.checks and not stop:
                stop = _check_stop(self._health.before_update(frame, sentinels.loss))
            progress = self._progress
            if stop := stop or (_filter_stop(progress) if progress else None):
                stop.place = pb.PLACE_UPDATE
                if sentinels.loss is not UNKNOWN:
                    stop.loss = sentinels.loss
                self._hold(frame, stop, progress)

    @_contained
    def step_done(
        self, frame: LiveFrame, *, ends_run: bool = True, load_seconds: float = UNKNOWN
    ) -> None:
        """Report that a step's update was applied or dropped, and stand at the next gate."""
        with self._turn:
            step, now = self._gate.step, time.perf_counter()
            self._outbox.add_step(step, now - self._step_began, load_seconds, self._loss)
            self._step_began, self._loss, self._updating = now, UNKNOWN, False
            activity, run = self._activity, self._activity.run
            activity.step_runs, activity.run_at_gate = run - activity.run_at_gate, run
            self._monitor.note(step + 1, activity.thread)
            if self._timeouts.extended:
                self._timeouts.follow(step + 1)
            stop = None
            if not step % self._sampler.stride:
                activity.note_loop()
                self._sampler.request(frame, step, self.steps_done)
                stop = self._collect(frame)
            if self._health.checks and not stop:
                stop = _check_stop(self._health.after_update(frame))
            if progress := self._progress:
                progress.after_step()
                stop = stop or self._goal_stop(progress, ends_run)
            if not self._gate.reach(1, stop is not None):
                stop = stop or pb.Stop(reason=pb.REASON_GATE)
                stop.place = pb.PLACE_GATE
                self._hold(frame, stop, progress)

    @_contained
    def run_done(self, frame: LiveFrame) -> None:
        """End a run that completed no step."""
        if progress := self._progress:
            hunting = progress.hunting and not frame.info.training
            stop = self._reporter.hunt(frame) if hunting else None
            if stop := stop or self._goal_stop(progress, ends_run=True):
                stop.place = pb.PLACE_RUN
                self._hold(frame, stop, progress)

    def collective(self, name: str, count: int = 1, peers: Iterable[int] = ()) -> None:
        """Report entering a collective. All ranks are taken to enter the same ones, in order.

        One that only some `peers` enter, or a wait for one begun earlier, has a `count` of 0.
        """
        activity = self._activity
        activity.collective, activity.peers, activity.in_collective = name, peers, True
        activity.collectives += count
        activity.waits += 1

    def collective_done(self) -> None:
        self._activity.in_collective = False

    def set_epoch(self, epoch: int, *, told: bool = False) -> None:
        """Say how many passes over the data are complete, best just before `step_done`.

        Once the user has `told` us, an adapter's own count is ignored.
        """
        self._epoch_told |= told
        if told or not self._epoch_told:
            self._activity.epoch = epoch

    def set_step(self, step: int) -> None:
        """Take the script's word on how many updates are complete."""
        self._activity.step_told = True
        if self._activity.in_step and not self._updating:
            self._count_from(step)
        else:  # The last step may not have been counted yet.
            self._told_step = step

    def resume_from(self, step: int) -> None:
        """Before the first update, say how many the restored state has had."""
        if not self._activity.step_told and not self.steps_done and self.step < step < MAX_STEP:
            self._count_from(step)

    def _count_from(self, step: int) -> None:
        self._told_step = None
        with self._gate.lock:
            self._gate.count_from(step - self.steps_done)
        self._monitor.note(step, self._activity.thread)

    @_contained
    def weights_are_bad(
        self, frame: LiveFrame, names: Sequence[str], seen: Observation | None = None
    ) -> None:
        """Report weights with a NaN that are about to be saved. `seen` is for one of no update."""
        if self.aborted:
            warn(f"a checkpoint was not written, since {names[0]} holds a NaN.")
            raise SystemExit(1)
        with self._turn:
            reporter, step = self._reporter, self.step - 1
            if stop := reporter.saw(frame, seen) if seen else reporter.spoiled(frame, names, step):
                stop.place = pb.PLACE_RUN
                self._hold(frame, stop)

    def saving(self) -> None:
        """Report that a checkpoint is being written. What follows may be its upload."""
        self._activity.saved_after_run = self._activity.run

    @_contained
    def dropped(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        """Report a bad batch that the script has left before any update."""
        self._reporter.dropped(frame, sentinels)

    @_contained
    def report(self, frame: LiveFrame, observation: Observation) -> None:
        """Record a fault that the adapter saw. It never holds the job."""
        self._reporter.record(faults.observed(observation, self.step))

    @_contained
    def failed(self, frame: LiveFrame, error: BaseException, node: Node | None = None) -> None:
        """Report an error that the adapter is about to let through to the script."""
        with self._turn:
            self._activity.in_collective = False
            inspector = self._reporter.inspect(frame, error)
            if stop := self._reporter.raised(error, node, inspector):
                stop.place = pb.PLACE_ERROR
                self._hold(frame, stop, inspector=inspector)

    @_contained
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
            reporter.record(faults.exception(error, self.step, None, None))

    def interrupted(self) -> None:
        """Report that Ctrl-C is ending the script."""
        self._activity.interrupted = True

    def fail(self, error: Exception) -> None:
        """Switch off after a fault of ours. An adapter calls this for faults in its own hooks.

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
        self._monitor.leave_to_parent()

    @_contained
    def last_samples(self, frame: LiveFrame) -> None:
        """Report the samples that were still on a device when training ended."""
        self._collect(frame)

    def close(self) -> None:
        """Tell the server that this worker is done."""
        if self.active:
            self._reporter.mark_handled()
            self.active = self.wants_ops = self.every_op = False
            self._protocol.finish()

    def _rearm(self, directive: pb.Directive) -> None:
        self._skip_step = directive.skip_step if directive.HasField("skip_step") else None
        if not self.active:  # What failed may be in here, and must not keep the gate shut.
            return
        self._health.follow(directive)
        self.every_op = directive.every_op
        if not self._triggers.serves(directive):
            self._triggers = OpTriggers(directive)
            self._ops_unchecked = self._triggers.wants_ops
        if not directive.HasField("goal"):
            self._progress = None
        elif self._progress is None or self._progress.goal.id != directive.goal.id:
            self._progress = Progress(directive.goal, self.filters)
            self._ops_unchecked |= bool(directive.goal.until)
        wanted = self._triggers.wants_ops or bool(self._progress and self._progress.wants_ops)
        self.wants_ops = self.active and wanted

    def _hold(
        self,
        frame: LiveFrame,
        stop: pb.Stop,
        progress: Progress | None = None,
        inspector: Inspector | None = None,
    ) -> None:
        with self._turn:
            began = time.perf_counter()
            if not stop.HasField("location") and (stack := user_stack()):
                stop.location.CopyFrom(with_text(stack[0]))
            stop.filters.extend(self.filters)
            stop.updating = self._updating
            goal = progress.goal.id if progress else 0
            self._protocol.hold(stop, goal, inspector or self._reporter.inspect(frame))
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
        if self.wants_ops:  # A peer may stop at an op before this rank can hear of it.
            self._timeouts.keep_through(self.step)
            self._timeouts.follow(self.step)
        elif not self.may_hold_at_gate:
            self._gate.wait_for_peers(RELEASE_SECONDS)

    def _collect(self, frame: LiveFrame) -> pb.Stop | None:
        awaited = self._sampler.awaited
        sample, spoiled = self._sampler.collect()
        if sample is not None:
            self._outbox.add_sample(sample)
        return self._reporter.spoiled(frame, spoiled, awaited[0]) if awaited and spoiled else None

    def _blind_stop(self, frame: LiveFrame) -> pb.Stop | None:
        """Stop once for a breakpoint or a move that could never stop the job, and say so."""
        self._ops_unchecked = False
        nodes = frame.with_compiled_ops() if self.wants_ops else ()
        if (number := self._triggers.blind(nodes)) is not None:
            detail = f"it can never fire. What it matches {CANNOT_STOP}"
            return pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=number, detail=detail)
        if self._progress and self._progress.is_blind(nodes):
            return pb.Stop(reason=pb.REASON_GOAL, detail=f"that op {CANNOT_STOP}")
        return None

    def _goal_stop(self, progress: Progress, ends_run: bool) -> pb.Stop | None:
        reached = progress.after_run() if ends_run else None
        if reached is None:
            reached = progress.at_epoch(self._activity.epoch)
        if reached is not None:
            return pb.Stop(reason=pb.REASON_GOAL, detail=reached)
        return _filter_stop(progress)


def _at_op(stop: pb.Stop, node: Node) -> pb.Stop:
    stop.op = node.name
    if node.stack:
        stop.location.CopyFrom(with_text(node.stack[0]))
    return stop


def _check_stop(hit: tuple[pb.Stop, Node | None] | None) -> pb.Stop | None:
    if hit is None:
        return None
    stop, node = hit
    return _at_op(stop, node) if node else stop


def _filter_stop(progress: Progress) -> pb.Stop | None:
    """A filter's stop waits until the collectives are over, so that no peer is left in one."""
    if progress.matched is None:
        return None
    (node, detail), progress.matched = progress.matched, None
    return _at_op(pb.Stop(reason=pb.REASON_GOAL, detail=detail), node)
