"""A job: the workers that train together, and the protocol that stops them all at one step.

To pause, the server asks every rank to hold at its next gate. Each answers with that gate's
number, and the server then raises the hold to the largest. No rank is left in a collective.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

from stepgate_common.control.gate import CUT_OFF_SECONDS, DEATH_SECONDS
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.history import History
from stepgate_server.core.plan import Plan
from stepgate_server.core.replays import STALLED_SECONDS, ReplayRounds
from stepgate_server.core.worker import Port, State, Worker

EVERY_STOP = 2**63
MAX_SKIPS_KNOWN = 100
MAX_INHERITED_FINDINGS = 100
MAX_ATTEMPTS_KEPT = 4
_WORKERS_PER_BATCH_SECOND = 500


class Job:
    """Changes take effect through `publish`; what workers report, through `reconcile`."""

    def __init__(self, name: str, hello: pb.Hello, *, hold: bool, stops_on_faults: bool) -> None:
        self.name = name
        self.key = (hello.job, hello.launch, hello.world_size)
        self.world_size = hello.world_size
        self.workers: dict[int, Worker] = {}
        self.launchers: set[str] = set()
        self.attempt = 0
        """How often a launcher has started the job again."""
        self.earlier: deque[dict[int, History]] = deque(maxlen=MAX_ATTEMPTS_KEPT)
        """Each rank's history in the latest attempts before this one."""
        self._earlier_steps = 0
        self._first_step = 0
        self._ranks_disagree = False
        self.plan = Plan()
        self.findings: list[Finding] = []
        """The rules' verdict, root cause first."""
        self.warnings: list[Finding] = []
        self.hung = False
        """Set by the hang rule while the ranks wait for one that is not coming."""
        self.stops_on_faults = stops_on_faults
        self.stops_on_nan = False
        """Whether a NaN or an Inf holds the job even where an error does not."""
        self.held = False
        """Whether some rank may be held, in a job whose collectives can time out."""
        self.signalled_at = 0.0
        self.evidence_bytes = 0
        self.every_op = False
        self._replays = ReplayRounds()
        self.saving = 0
        """How many snapshots are on their way from the workers to a recording."""
        self.saved_in = ""
        """The recording that has evidence which no console saw, as a word for a shell."""
        self.change: asyncio.Task[Any] | None = None
        """The latest `set` or `skip`. No move may overtake it on its way to the ranks."""
        self.skipped: deque[int] = deque(maxlen=MAX_SKIPS_KNOWN)
        """The latest steps whose updates were dropped."""
        self._inherited: list[Finding] = []
        self.stopped = False
        self.shown_stop = 0
        """The last stop of which a console was told."""
        self.focus = hello.rank
        """The rank that caused the last stop."""
        self.note = ""
        """Why the job was paused, for when no rank's own stop says so."""
        self.started_at = time.monotonic()
        self.ended_at: float | None = None
        self._seq = self._hold_seq = self._move_seq = 1
        self.commanded = False
        """Whether a console has moved or paused this job yet."""
        self._pausing = False
        self._adopted_seq = 0
        if hold and hello.starting:
            self.plan.target = 0
        self._published = self._common()

    @property
    def complete(self) -> bool:
        """Whether every rank has joined."""
        return len(self.workers) == self.world_size

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def changing(self) -> bool:
        return self.change is not None and not self.change.done()

    @property
    def seq(self) -> int:
        """The number of the directive in force, which a worker repeats once it has that."""
        return self._seq

    @property
    def stop_number(self) -> int:
        """Names the present stop; 0 while the job runs."""
        return self._move_seq if self.stopped else 0

    @property
    def step(self) -> int:
        """The step of the rank that is furthest behind."""
        workers = self.live() or list(self.workers.values())
        begun = [worker for worker in workers if worker.status.position.run] or workers
        return min(worker.status.position.step for worker in begun)

    @property
    def steps_seen(self) -> int:
        """How many updates were made under the debugger, in all attempts."""
        done = (worker.steps_done for worker in self.workers.values())
        return self._earlier_steps + max(done, default=0)

    def live(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.live]

    def states(self) -> Mapping[str, int]:
        return Counter(worker.state.value for worker in self.workers.values())

    def attach(self, worker: Worker, port: Port, known: pb.Directive) -> None:
        """Take a worker in, or back. `known` is the directive that it holds already."""
        seated = self.workers.get(worker.rank)
        if seated not in (None, worker):
            self._vacate(worker.rank)
        self.workers[worker.rank] = worker
        self.launchers.update(worker.hello.launchers)
        worker.port, worker.state = port, State.RUNNING
        self.stopped, self.ended_at = False, None
        # Only a job that is gathering again may have its orders from a worker.
        if seated is None and not self.commanded and known.seq > self._adopted_seq:
            self._adopted_seq = known.seq
            self.plan.adopt(known, worker.status.position.step)
            self.plan.detached = known.released == EVERY_STOP
        if known.released != EVERY_STOP:
            worker.released = max(worker.released, known.released)
        # An earlier server's numbers must not pass for answers to ours.
        self._seq = max(self._seq, known.seq)
        worker.status.seq = 0
        if not self.publish():
            self.direct(worker)

    def resume(self, *, steps: int | None = None, goal: pb.Goal | None = None) -> None:
        """Release every rank, until it has done `steps` more or reached `goal`."""
        step = self.step
        for worker in self.workers.values():
            worker.released = max(worker.released, worker.status.stop.number)
            worker.forget_index()
        if goal is not None:
            goal.id = self._seq + 1
        self.plan.move(step, None if steps is None else step + steps, goal)
        self._pausing, self.commanded, self.note = False, True, ""
        self.publish(release=True)
        self._move_seq = self._seq

    def pause(self, note: str = "paused") -> None:
        """Hold every rank at the first gate that all can still reach."""
        if not self.stopped or self.hung:
            self.plan.goal, self.commanded = None, True
            self._begin_pause(note)

    def detach(self) -> None:
        """Clear everything and let the job run. Faults are still recorded."""
        self.plan.clear()
        self.resume()
        self.plan.detached = True
        self.publish(release=True)

    def suspend(self, note: str) -> None:
        """Let a job that has been told to end run freely. Its breakpoints are kept for later."""
        self._run_on()
        self.plan.suspended, self.signalled_at, self.note = True, time.monotonic(), note
        self.publish(release=True)

    def restart(self, hello: pb.Hello, kept: list[Worker]) -> None:
        """Begin the next attempt, with `hello` to come. Only the `kept` workers stay."""
        old = [worker for worker in self.workers.values() if worker not in kept]
        self._inherited = [*self.findings, *self.warnings][:MAX_INHERITED_FINDINGS]
        self.earlier.append({worker.rank: worker.history for worker in old})
        self._earlier_steps, self.attempt = self.steps_seen, self.attempt + 1
        self._run_on()
        self.workers = {worker.rank: worker for worker in kept}
        self.key, self.world_size = (hello.job, hello.launch, hello.world_size), hello.world_size
        self.focus, self.hung, self.held = hello.rank, False, False
        self._first_step, self._ranks_disagree, self._replays = 0, False, ReplayRounds()
        self.plan.skip_step = None
        self.skipped.clear()

    def _run_on(self) -> None:
        detached = self.plan.detached
        if not self.plan.aborted:
            self.resume()
        self.plan.detached = detached

    def abort(self) -> None:
        self.plan.aborted = True
        self.plan.move(self.step, 0, None)
        self.publish(release=True)

    def publish(self, *, release: bool = False) -> bool:
        """Send the workers a new directive if anything has changed, and return whether it had."""
        before, now = self._published, self._common()
        if not release and now == before:
            return False
        self._seq += 1
        self._published = now
        if release or _hold_of(now) != _hold_of(before):
            self._hold_seq, self.stopped = self._seq, False
        for worker in self.live():
            self.direct(worker)
        return True

    def reconcile(self, diagnose: Callable[["Job"], list[Finding]]) -> None:
        """Act on the workers' latest statuses: pause, align, judge states, and run the rules."""
        live = self.live()
        self._follow_first_step(live)
        timed = any(worker.status.timeout_seconds for worker in live)
        self.held = timed and any(map(_may_be_held, self.workers.values()))
        self.publish()
        if not self._pausing and not self.plan.aborted:
            self._follow_own_stops(live)
        hold_at = self.plan.hold_at
        if hold_at is not None and live and all(map(self.is_current, live)):
            gates = {max(worker.status.next_gate, hold_at) for worker in live}
            if len(gates) > 1:  # Where all are heading for one gate, the hold is right as it is.
                self.plan.floor = max(gates)
                self.publish()
        self._judge_states(live)
        was_stopped = self.stopped
        self.stopped = bool(live) and all(worker.state is not State.RUNNING for worker in live)
        if not live and not self.ended and not any(map(awaits_death, self.workers.values())):
            self.ended_at = time.monotonic()
        self._replays.follow(live)
        verdict = diagnose(self)
        for finding in verdict:
            finding.attempt = self.attempt
        self.take_verdict([*self._inherited, *verdict])
        if self.stopped and not was_stopped:
            self.focus = max(live, key=self._claim_to_focus).rank

    def take_verdict(self, verdict: list[Finding]) -> None:
        self.findings = [finding for finding in verdict if not finding.warning]
        self.warnings = [finding for finding in verdict if finding.warning]

    def _vacate(self, rank: int) -> None:
        """Make way for a restarted rank. It counts its steps afresh, and knows of no old fault."""
        self.plan.skip_step = None
        for finding in self.findings:
            of_process = finding.id or finding.kind == "lost_worker"
            blamed = finding.HasField("rank") and finding.rank == rank
            if of_process and blamed and finding not in self._inherited:
                self._inherited.append(finding)
        del self._inherited[MAX_INHERITED_FINDINGS:]

    def _follow_first_step(self, live: list[Worker]) -> None:
        """Ranks that wait for each other must number their steps alike, to stop at one gate."""
        places = [worker.status.position for worker in live]
        if not places:
            return
        first = max((at.step_told, at.first_step) for at in places)[1]
        if first != self._first_step and self.plan.target:  # `step 10` still means ten more.
            self.plan.target = max(1, self.plan.target + first - self._first_step)
            self.plan.floor = 0
        self._first_step = first
        if any(at.first_step != first for at in places):
            coupled = (w.status.collective.count or w.status.timeout_seconds for w in live)
            self._ranks_disagree |= any(coupled)

    def is_current(self, worker: Worker) -> bool:
        return worker.status.seq >= self._hold_seq

    def _follow_own_stops(self, live: list[Worker]) -> None:
        for worker in live:
            if self.is_current(worker) and (stop := worker.own_stop):
                if stop.place == pb.PLACE_GATE:
                    self.plan.goal = None  # The common gate is now every rank's goal.
                self._begin_pause(stop.detail)
                return

    def _begin_pause(self, note: str) -> None:
        if not self._pausing:
            self.plan.target, self.plan.floor, self.note = 0, 0, note
        self._pausing, self.plan.detached, self.plan.suspended = True, False, False
        self.publish()

    def _judge_states(self, live: list[Worker]) -> None:
        current = [worker for worker in live if self.is_current(worker)]
        held = [worker for worker in current if worker.stop]
        fewest = min((worker.status.collective.count for worker in held), default=0)
        inside_step = any(worker.status.stop.place != pb.PLACE_GATE for worker in held)
        trained = any(worker.steps_done for worker in held)
        for worker in self.workers.values():
            gone = State.DONE if worker.status.done else State.LOST
            worker.state = State.RUNNING if worker.live else gone
        for worker in current:
            if worker.stop:
                worker.state = State.HELD
            elif self.hung or (held and _waits(worker.status, fewest, inside_step, trained)):
                worker.state = State.BLOCKED

    def _claim_to_focus(self, worker: Worker) -> tuple[bool, int, bool, bool, int]:
        stop = worker.own_stop
        at_fault = stop is not None and stop.reason == pb.REASON_FAULT
        report = worker.reports.get(stop.finding) if stop else None
        blamed = any(f.rank == worker.rank and f.id == report.id for f in self.findings if report)
        return (
            worker.state is State.HELD,
            stop.reason if stop else 0,
            at_fault and blamed,
            worker.rank == self.focus and self.commanded,
            -worker.rank,
        )

    def _common(self) -> pb.Directive:
        directive = self.plan.directive()
        hunting = bool(self.plan.goal and self.plan.goal.filter)
        free = self.plan.detached or self.plan.suspended
        directive.stop_on_fault = not free and (self.stops_on_faults or hunting)
        directive.stop_on_nan, directive.held = not free and self.stops_on_nan, self.held
        if self._ranks_disagree:
            directive.first_step = self._first_step
        directive.evidence_bytes, directive.every_op = self.evidence_bytes, self.every_op
        directive.released = EVERY_STOP if free else 0
        directive.batch_seconds = min(5.0, max(0.25, self.world_size / _WORKERS_PER_BATCH_SECOND))
        return directive

    def direct(self, worker: Worker) -> None:
        """Send one worker the directive in force."""
        directive = pb.Directive()
        directive.CopyFrom(self._published)
        directive.seq, directive.released = self._seq, directive.released or worker.released
        worker.reach().direct(directive)


def awaits_death(worker: Worker) -> bool:
    """Whether a lost worker's monitor may be about to say how it died."""
    unexplained = worker.lost and worker.hello.monitored and not worker.status.HasField("death")
    return unexplained and time.monotonic() - worker.left_at < DEATH_SECONDS


def _may_be_held(worker: Worker) -> bool:
    if worker.stop is None or worker.live:
        return worker.stop is not None
    lease = min(worker.hello.lease_seconds, CUT_OFF_SECONDS)
    alive = worker.lost and not worker.status.HasField("death")
    return alive and time.monotonic() - worker.heard_at < lease + STALLED_SECONDS


def _waits(status: pb.Status, held_count: int, held_inside_step: bool, any_trained: bool) -> bool:
    """Whether a rank waits for held peers, which have entered at least `held_count` collectives."""
    collective = status.collective
    if collective.inside and collective.count > held_count:
        return True
    if held_inside_step:
        return status.idle_seconds >= STALLED_SECONDS
    # Peers at the gate have left this collective, so it is far more likely slow than stuck.
    # A rank that has yet to run a model may never do so.
    unlikely = collective.inside or (not status.position.run and any_trained)
    return unlikely and status.idle_seconds >= 4 * STALLED_SECONDS


def _hold_of(directive: pb.Directive) -> tuple[int | None, int]:
    return directive.hold_at if directive.HasField("hold_at") else None, directive.goal.id
