"""The agent: the one object that an adapter reports to."""

import threading
import time
from collections.abc import Iterable, Sequence

from stepgate.agent import faults
from stepgate.agent.base import NOT_JUDGED, AgentBase
from stepgate.agent.containment import contained
from stepgate.agent.health import Stops
from stepgate.agent.interface import (
    UNKNOWN,
    LiveFrame,
    MicroBatch,
    Observation,
    Sentinels,
    Verdict,
)
from stepgate.agent.log import warn
from stepgate.agent.signals import signals
from stepgate_common.control.gate import MAX_STEP
from stepgate_common.frame import Location, Node
from stepgate_protos.v1 import worker_pb2 as pb


class Agent(AgentBase):
    """Follows one worker's training, and holds it when the server says so.

    A step is reported as `run`, `op` for each op while `wants_ops`, `before_update`, `step_done`.
    A run that does not end with `step_done` ends with `run_done`. Any call may block for a hold,
    during which the frame is called on the blocked thread; `wants_ops` may have changed after it.
    None raises, except SystemExit after `abort`. Several threads may report at once.
    """

    finds_faults = True
    """False where nobody would hear of one, so that an adapter can spare its checks."""

    @property
    def latest_step(self) -> int:
        """The step in progress, or else the one just ended."""
        return self.step - bool(self.steps_done and not self._activity.in_step)

    @property
    def trip_is_news(self) -> bool:
        """Once a NaN is loose every step trips, so only the first of a streak is explained."""
        return not self._reporter.streak.goes_on(self.step) or self.hunting

    @property
    def has_met_nan(self) -> bool:
        """Whether a NaN or an Inf has been reported, and its update not dropped."""
        return self._reporter.streak.begun

    @property
    def hunting(self) -> bool:
        """Whether a console has asked for the next NaN, even one that the job would drop."""
        return self._stops.hunting

    @property
    def skipping(self) -> bool:
        """Whether a console has asked for this step's update to be dropped."""
        return self._skip_step == self._gate.step

    @property
    def skips_bad_steps(self) -> bool:
        """Whether the next update that is not finite will be dropped."""
        return self._skips_used < self._skips_ordered

    def may_group(self, steps: int, *, ends_epoch: bool) -> bool:
        """Whether that many steps may run as one, since nobody wants to look at any of them."""
        directive, progress, step = self._gate.directive, self._stops.progress, self.step
        held = directive.HasField("hold_at") and step + steps >= directive.hold_at
        goal = progress.goal if progress else pb.Goal()
        counted = goal.runs or goal.HasField("line_move") or (ends_epoch and goal.HasField("epoch"))
        checked = self._health.checks or self._hits.health.checks or self.wants_ops or self.every_op
        kept = self._keep_every and step % self._keep_every + steps > self._keep_every
        skipped = self._skip_step is not None and self._skip_step >= step
        return (
            self.active
            and self.finds_faults
            and not (held or counted or checked or kept or skipped)
        )

    @contained
    def steps_grouped(self, steps: int) -> None:
        """Count all but the last of some steps that ran as one. That one is reported as usual."""
        now = time.perf_counter()
        each = (now - self._step_began) / steps
        for step in range(self.step, self.step + steps - 1):
            self._outbox.add_step(step, each, UNKNOWN, None, {})
        with self._gate.lock:
            self._gate.step += steps - 1
        self._step_began, self._activity.run = now - each, self._activity.run + steps - 1

    def run_undone(self) -> None:
        """The run in progress was taken back, to be made again step by step."""
        self._activity.run -= 1

    def run(self, frame: LiveFrame) -> None:
        """Begin a run. The first connects, and stands at gate 0."""
        gate, activity = self._gate, self._activity
        # Nearly every run needs no more than counting, and a small model would feel a lock.
        plain = gate.stop is None and self._told_step is None and not self._reporter.error
        if plain and gate.step != gate.first_step and not activity.lines_changed:
            activity.run += 1
            activity.training, self._frame = frame.info.training, frame
        else:
            self._run_in_turn(frame)

    @contained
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
                if self._keep_every and frame.info.training:
                    self._protocol.kept.keep(frame, self.step, self._gate.directive)
                if not self._gate.reach(0):
                    self._hold(frame, pb.Stop(place=pb.PLACE_GATE, reason=pb.REASON_GATE))
                self._step_began = time.perf_counter()
            if activity.lines_changed and (stop := self._lines.sync()):
                stop.place = pb.PLACE_RUN
                self._hold(frame, stop)

    @contained
    def op(self, frame: LiveFrame, node: Node) -> None:
        """Report an op that has just run. `frame.read` of its tensors must need no replay."""
        with self._turn:  # A thread that waited its turn must not act on a deleted breakpoint.
            self.watch(frame, node)
            if self._hits.triggers.wants_ops:
                self._hits.after_op(frame, node, self.step)
            if stop := self._stops.after_op(frame, node, self.step):
                self._lines.made_ops[stop.breakpoint] = True
                self._hold(frame, stop)

    @contained
    def watch(self, frame: LiveFrame, node: Node) -> None:
        """Report a tensor that can be watched, but is no op at which to stop."""
        for watched in self._stops.watched(frame, node, self.step):
            self._outbox.add_watched(watched)

    def before_update(self, frame: LiveFrame, sentinels: Sentinels) -> Verdict:
        """Report the sentinels, after every all-reduce and before any weight changes."""
        self._sentinels, self._activity.training = sentinels, True
        self._note_figures(frame, sentinels)
        checks = self._health.checks or self._hits.health.checks
        wanted = self._stops.progress or checks or self._stops.unchecked
        if sentinels.bad or wanted or self._sampler.awaited or self._gate.stop is not None:
            self._judge(frame, sentinels)
        self._updating = True
        if self._gate.step in (self._skip_step, self._own_skip) and self.active:
            self._reporter.streak.end()  # No NaN is let loose, so the next is a new fault.
            return Verdict.SKIP
        return Verdict.APPLY

    @contained
    def _note_figures(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        self.history.before_update(frame, sentinels, stopping=self.may_hold_at_gate)

    @contained
    def take_logged(self) -> None:
        self.history.take_logged(wait=False)

    @contained
    def _judge(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        with self._turn:
            self._updating |= sentinels.applied
            stop = None
            if sentinels.dropped:
                self._reporter.dropped(frame, sentinels)
            elif sentinels.bad and not self._skips(frame, sentinels):
                stop = self._reporter.tripped(frame, sentinels, news=self.trip_is_news)
            stop = self._collect(frame) or stop
            if self._stops.unchecked and not stop:
                stop = self._stops.blind(frame.with_compiled_ops() if self.wants_ops else ())
            if self._hits.health.checks:
                self._hits.before_update(frame, sentinels.loss, self.step)
            if self._health.checks and not stop:
                hits = self._health.before_update(frame, sentinels.loss, self.history.figures)
                stop = self._check_stop(frame, hits)
            # A filter's stop waits until the collectives are over, so that no peer is left in one.
            if stop := stop or self._stops.after_filter(frame):
                stop.place = pb.PLACE_UPDATE
                if sentinels.loss is not UNKNOWN:
                    stop.loss = sentinels.loss
                self._hold(frame, stop)

    def _skips(self, frame: LiveFrame, sentinels: Sentinels) -> bool:
        """Drop the update if `--skip-bad-steps` allows. Replicas see one sum, and so all agree."""
        alone = sentinels.only_loss and self.identity.world_size > 1
        if self._own_skip != self.step:
            if not self.skips_bad_steps or sentinels.applied or alone:
                return False
            self._own_skip, self._skips_used = self.step, self._skips_used + 1
            self._reporter.skipped(frame, sentinels)
            self.history.add_figures(self.step, {"skipped": self._skips_used})
            frame.update_skipped()
        return True

    @contained
    def step_done(
        self, frame: LiveFrame, *, ends_run: bool = True, load_seconds: float = UNKNOWN
    ) -> None:
        """Report that a step's update was applied or dropped, and stand at the next gate."""
        with self._turn:
            step, now = self._gate.step, time.perf_counter()
            if (rate := self.history.highest_rate()) is not None:
                self._reporter.saw_rate(frame, rate)
            times, sentinels = (now - self._step_began, load_seconds), self._sentinels
            if spike := self.history.step_done(frame, step, self.steps_done, times, sentinels):
                self._reporter.spiked(frame, *spike)
            self._step_began, self._sentinels, self._updating = now, NOT_JUDGED, False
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
            if self._hits.health.checks:
                self._hits.after_update(frame, step)
            if self._health.checks and not stop:
                stop = self._check_stop(frame, self._health.after_update(frame))
            due = self._keep_every and not (step + 1) % self._keep_every
            if due and not self._reporter.streak.goes_on(step):
                self._protocol.kept.keep(frame, step + 1, self._gate.directive)
            if self._stops.progress:
                reached = self._stops.after_run(
                    frame, activity.epoch, stepped=True, ends_run=ends_run
                )
                stop = stop or reached
            if not self._gate.reach(1, stop is not None):
                stop = stop or pb.Stop(reason=pb.REASON_GATE)
                stop.place = pb.PLACE_GATE
                self._hold(frame, stop)

    @contained
    def run_done(self, frame: LiveFrame) -> None:
        """End a run that completed no step."""
        if self._stops.progress:
            hunting = self.hunting and not frame.info.training
            stop = self._reporter.hunt(frame) if hunting else None
            if stop := stop or self._stops.after_run(frame, self._activity.epoch, stepped=False):
                stop.place = pb.PLACE_RUN
                self._hold(frame, stop)

    def collective(self, name: str, count: int = 1, peers: Iterable[int] = ()) -> None:
        """Report entering a collective. All ranks are taken to enter the same ones, in order.

        One that only some `peers` enter, or a wait for one begun earlier, has a `count` of 0.
        """
        self._activity.enter_collective(name, count, peers)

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

    @contained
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

    @contained
    def dropped(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        """Report a bad batch that the script has left before any update."""
        self._reporter.dropped(frame, sentinels)

    @contained
    def evaluated_nan(
        self, step: int, batches: Sequence[MicroBatch], stack: Sequence[Location]
    ) -> None:
        """Warn of a NaN that a run which trains nothing has returned."""
        self._reporter.record(faults.in_evaluation(step, batches, stack, warning=True))

    @contained
    def report(self, frame: LiveFrame, observation: Observation) -> None:
        """Record a fault that the adapter saw. It never holds the job."""
        self._reporter.record(faults.observed(observation, self.step))

    @contained
    def last_samples(self, frame: LiveFrame) -> None:
        """Report the samples that were still on a device when training ended."""
        self._collect(frame)
        self.history.flush(self.step)

    def _collect(self, frame: LiveFrame) -> pb.Stop | None:
        awaited = self._sampler.awaited
        sample, spoiled = self._sampler.collect()
        if sample is not None:
            self._outbox.add_sample(sample)
        return self._reporter.spoiled(frame, spoiled, awaited[0]) if awaited and spoiled else None

    def _check_stop(self, frame: LiveFrame, hits: Stops) -> pb.Stop | None:
        if not hits:
            return None
        stop, node = hits[0]
        return self._stops.at_op(stop, frame, node) if node else stop
