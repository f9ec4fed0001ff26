"""A job: the workers that train together, and the protocol that stops them all at one step.

To pause, the server asks every rank to hold at its next gate. Each answers with that gate's
number, and the server then raises the hold to the largest. No rank is left in a collective.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import UnsupportedError
from stepgate_common.findings import marked_steps
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.history import History
from stepgate_server.core.holds import EVERY_STOP, HoldPolicy, Mode, Unattended
from stepgate_server.core.plan import Plan
from stepgate_server.core.replays import ReplayRounds
from stepgate_server.core.states import awaits_death, judge_states, may_be_held
from stepgate_server.core.verdict import JobVerdict
from stepgate_server.core.worker import Port, State, Worker

MAX_SKIPS_KNOWN = 100
MAX_INHERITED_FINDINGS = 100
MAX_ATTEMPTS_KEPT = 4
_WORKERS_PER_BATCH_SECOND = 500
_HARMS_WEIGHTS = ("non_finite", "loss_spike")


class Job:
    """Its methods send the workers what they change. `reconcile` acts on what workers report."""

    def __init__(
        self,
        name: str,
        hello: pb.Hello,
        unattended: Unattended = Unattended.NOTHING,
        *,
        attended: bool = False,
        evidence_bytes: int = 0,
        every_op: bool = False,
        orders: pb.StandingOrders | None = None,
    ) -> None:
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
        self._plan = Plan()
        self._holds = HoldPolicy(unattended, attended=attended)
        self.findings: list[Finding] = []
        """The rules' verdict, root cause first."""
        self.warnings: list[Finding] = []
        self.marks: dict[int, None] = {}
        """Their steps, around which every rank's history keeps its detail."""
        self.orders = orders
        self._keep_before: int | None = None
        self.failed_kinds: Sequence[str] = ()
        """The kinds of finding that may have been missed, since their rule failed."""
        self.hung = False
        """Whether the ranks wait for one that is not coming."""
        self.risks_timeout = False
        """Whether some rank may be held, in a job whose collectives can time out."""
        self.signalled_at = 0.0
        self._evidence_bytes, self._every_op = evidence_bytes, every_op
        self._replays = ReplayRounds()
        self.saving = 0
        """How many snapshots are on their way from the workers to a recording."""
        self.saved_in = ""
        """The recording that has evidence which no console saw, as a word for a shell."""
        self._change: asyncio.Task[Any] | None = None
        self._changes_begun = 0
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
        self._seq = self._hold_seq = self._release_seq = 1
        self._commanded = False
        self._adopted_seq = 0
        if unattended is Unattended.START_AND_FAULTS and hello.starting:
            self._plan.target = 0
        self._published = self._common()

    @property
    def complete(self) -> bool:
        """Whether every rank has joined."""
        return len(self.workers) == self.world_size

    @property
    def joining(self) -> bool:
        """Whether ranks are still to come, and no console has gone on without them."""
        return not self.complete and not self._commanded

    @property
    def mode(self) -> Mode:
        return self._holds.mode

    @property
    def aborted(self) -> bool:
        return self.mode is Mode.ABORTED

    @property
    def breakpoints(self) -> Mapping[int, pb.Breakpoint]:
        return self._plan.breakpoints

    @property
    def watches(self) -> Mapping[int, str]:
        return self._plan.watches

    @property
    def step_breakpoint(self) -> pb.Breakpoint | None:
        return self._plan.step_breakpoint

    @property
    def hold_at(self) -> int | None:
        """The gate at which the directive in force holds the ranks."""
        return _hold_of(self._published)[0]

    @property
    def target(self) -> int | None:
        """The gate that the last command asked for; 0 for the nearest, as in a pause."""
        return self._plan.target

    @property
    def skip_step(self) -> int | None:
        return self._plan.skip_step

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def change(self) -> asyncio.Task[Any] | None:
        """The latest `set`, `skip`, `rewind` or `py`. The job may not resume until it is over."""
        return self._change

    @change.setter
    def change(self, task: asyncio.Task[Any]) -> None:
        self._change = task
        self._changes_begun += 1

    @property
    def changing(self) -> bool:
        return self.change is not None and not self.change.done()

    @property
    def changes(self) -> int:
        """How many changes are over. One that failed counts, as it may have reached some ranks."""
        return self._changes_begun - self.changing

    @property
    def seq(self) -> int:
        """The number of the directive in force, which a worker repeats once it has that."""
        return self._seq

    @property
    def stop_number(self) -> int:
        """Names the present stop; 0 while the job runs."""
        return self._release_seq if self.stopped else 0

    @property
    def step(self) -> int:
        """The step of the rank that is furthest behind."""
        workers = self.live() or list(self.workers.values())
        begun = [worker for worker in workers if worker.status.position.run] or workers
        return min(worker.status.position.step for worker in begun)

    @property
    def latest_workers(self) -> Mapping[int, Worker]:
        """The workers as they were last heard of, though a recording may show an earlier stop."""
        return self.workers

    @property
    def steps_seen(self) -> int:
        """How many updates were made under the debugger, in all attempts."""
        done = (worker.steps_done for worker in self.latest_workers.values())
        return self._earlier_steps + max(done, default=0)

    def live(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.live]

    def states(self) -> Mapping[str, int]:
        return Counter(worker.state.value for worker in self.workers.values())

    def require(self, capability: Capability) -> None:
        """Raise UnsupportedError unless every live worker offers it."""
        for worker in self.live():
            if capability not in worker.offers:
                raise UnsupportedError(worker.refusal(capability))

    def attach(self, worker: Worker, port: Port, known: pb.Directive) -> None:
        """Take a worker in, or back. `known` is the directive that it holds already."""
        seated = self.workers.get(worker.rank)
        if seated not in (None, worker):
            self._vacate(worker.rank)
        self.workers[worker.rank] = worker
        worker.history.marks = self.marks
        self.launchers.update(worker.hello.launchers)
        worker.port, worker.state = port, State.RUNNING
        self.stopped, self.ended_at = False, None
        # Only a job that is gathering again may have its orders from a worker.
        if seated is None and not self._commanded and known.seq > self._adopted_seq:
            self._adopted_seq = known.seq
            self._plan.adopt(known, worker.status.position.step)
            self._holds.enter(Mode.DETACHED if known.released == EVERY_STOP else Mode.ATTACHED)
        if known.released != EVERY_STOP:
            worker.released = max(worker.released, known.released)
        # An earlier server's numbers must not pass for answers to ours.
        self._seq = max(self._seq, known.seq)
        worker.status.seq = 0
        if not self._publish():
            self.direct(worker)

    def resume(self, *, steps: int | None = None, goal: pb.Goal | None = None) -> None:
        """Release every rank, until it has done `steps` more or reached `goal`."""
        self._release(Mode.ATTACHED, "", steps, goal)

    def move_on(self, steps: int, note: str) -> None:
        """Move a hold that cannot stay where it is."""
        self._release(Mode.ATTACHED, note, steps)

    def release_error(self) -> None:
        """Let go of an error that nobody is there to see. Only a NaN then waits for a console."""
        self._holds.unattended = Unattended.NAN
        self.resume()

    def pause(self, note: str = "paused") -> None:
        """Hold every rank at the first gate that all can still reach."""
        if not self.stopped or self.hung:
            self._plan.goal, self._commanded = None, True
            self._begin_pause(note)

    def detach(self) -> None:
        """Clear everything and let the job run. Faults are still recorded."""
        self._plan.clear()
        self._release(Mode.DETACHED)

    def suspend(self, note: str) -> None:
        """Let a job that has been told to end run freely. Its breakpoints are kept for later."""
        self.signalled_at = time.monotonic()
        self._release(Mode.SUSPENDED, note)

    def end_suspension(self) -> None:
        self._release(self._holds.running_mode)

    def abort(self) -> None:
        self._holds.enter(Mode.ABORTED)
        self._plan.move(self.step, 0, None)
        self._publish(release=True)

    def set_attended(self, attended: bool) -> None:
        self._holds.attended = attended
        self._publish()

    def add_breakpoint(self, breakpoint: pb.Breakpoint) -> None:
        """Give it a number and set it. A job that was let go can be held again."""
        self._plan.add_breakpoint(breakpoint)
        if self._holds.is_free:
            self._holds.enter(Mode.ATTACHED)
        self._publish()

    def add_watch(self, glob: str) -> int:
        number = self._plan.add_watch(glob)
        self._publish()
        return number

    def delete(self, numbers: Collection[int]) -> None:
        """Delete breakpoints and watches. A job that one of them holds stays held."""
        if self.stopped and not self.hung and self._plan.target != 0:
            self._plan.target = self.hold_at
        for number in numbers:
            self._plan.delete(number)
        self._publish()

    def set_skip(self, step: int | None) -> None:
        """Have every rank drop that step's update, or none."""
        self._plan.skip_step = step
        self._publish()

    def restart(self, hello: pb.Hello, kept: list[Worker]) -> None:
        """Begin the next attempt, with `hello` to come. Only the `kept` workers stay."""
        old = [worker for worker in self.workers.values() if worker not in kept]
        self._inherited = [*self.findings, *self.warnings][:MAX_INHERITED_FINDINGS]
        self.earlier.append({worker.rank: worker.history for worker in old})
        self._earlier_steps, self.attempt = self.steps_seen, self.attempt + 1
        if not self.aborted:
            self._release(self._holds.running_mode)
        self.workers = {worker.rank: worker for worker in kept}
        self.key, self.world_size = (hello.job, hello.launch, hello.world_size), hello.world_size
        self.focus, self.hung, self.risks_timeout = hello.rank, False, False
        self._first_step, self._ranks_disagree, self._replays = 0, False, ReplayRounds()
        self._plan.skip_step = None
        self.skipped.clear()

    def _release(
        self, mode: Mode, note: str = "", steps: int | None = None, goal: pb.Goal | None = None
    ) -> None:
        step = self.step
        for worker in self.workers.values():
            worker.released = max(worker.released, worker.status.stop.number)
            worker.forget_index()
        if goal is not None:
            goal.id = self._seq + 1
        self._plan.move(step, None if steps is None else step + steps, goal)
        self._holds.enter(mode)
        self._commanded, self.note = True, note
        self._publish(release=True)
        self._release_seq = self._seq

    def _publish(self, *, release: bool = False) -> bool:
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

    def reconcile(self, diagnose: Callable[["Job"], JobVerdict | None]) -> None:
        """Pause, align, judge states and run the rules. With no verdict the last one stands."""
        live = self.live()
        self._follow_first_step(live)
        timed = any(worker.status.timeout_seconds for worker in live)
        self.risks_timeout = timed and any(map(may_be_held, self.workers.values()))
        self._publish()
        if self.mode not in (Mode.PAUSING, Mode.ABORTED):
            self._follow_own_stops(live)
        hold_at = self.hold_at
        if hold_at is not None and live and all(map(self.is_current, live)):
            gates = {max(worker.status.next_gate, hold_at) for worker in live}
            if len(gates) > 1:  # Where all are heading for one gate, the hold is right as it is.
                self._plan.floor = max(gates)
                self._publish()
        judge_states(self.workers.values(), list(filter(self.is_current, live)), hung=self.hung)
        was_stopped = self.stopped
        self.stopped = bool(live) and all(worker.state is not State.RUNNING for worker in live)
        if not live and not self.ended and not any(map(awaits_death, self.workers.values())):
            self.ended_at = time.monotonic()
        self._replays.follow(live)
        if verdict := diagnose(self):
            self._act_on(verdict)
        if self.stopped and not was_stopped:
            self.focus = max(live, key=self._claim_to_focus).rank

    def _act_on(self, verdict: JobVerdict) -> None:
        for finding in verdict.findings:
            finding.attempt = self.attempt
        self._set_findings([*self._inherited, *verdict.findings])
        self.hung, self.failed_kinds = verdict.hung, verdict.failed_kinds
        for worker in verdict.stacks_wanted:
            worker.request_stacks()

    def _set_findings(self, verdict: list[Finding]) -> None:
        self.findings = [finding for finding in verdict if not finding.warning]
        self.warnings = [finding for finding in verdict if finding.warning]
        self.marks.clear()
        self.marks.update(marked_steps((*self.findings, *self.warnings)))
        if self.orders is not None and self.orders.keep_every:
            harms = [*self.findings, *(each for each in self.warnings if each.kind == "loss_spike")]
            steps = (
                f.step for f in harms if f.kind in _HARMS_WEIGHTS and f.attempt == self.attempt
            )
            self._keep_before = min(steps, default=None)

    def _vacate(self, rank: int) -> None:
        """Make way for a restarted rank. It counts its steps afresh, and knows of no old fault."""
        self._plan.skip_step = None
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
        if first != self._first_step and self._plan.target:  # `step 10` still means ten more.
            self._plan.target = max(1, self._plan.target + first - self._first_step)
            self._plan.floor = 0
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
                    self._plan.goal = None  # The common gate is now every rank's goal.
                self._begin_pause(stop.detail)
                return

    def _begin_pause(self, note: str) -> None:
        if self.mode is not Mode.PAUSING:
            self._plan.target, self._plan.floor, self.note = 0, 0, note
        self._holds.enter(Mode.PAUSING)
        self._publish()

    def _claim_to_focus(self, worker: Worker) -> tuple[bool, int, bool, bool, int]:
        stop = worker.own_stop
        at_fault = stop is not None and stop.reason == pb.REASON_FAULT
        report = worker.reports.get(stop.finding) if stop else None
        own = [f for f in self.findings if f.HasField("rank") and f.rank == worker.rank]
        blamed = report is not None and any(f.id == report.id for f in own)
        return (
            worker.state is State.HELD,
            stop.reason if stop else 0,
            (at_fault and blamed) or (self.hung and any(f.step >= self.step for f in own)),
            worker.rank == self.focus and self._commanded,
            -worker.rank,
        )

    def _common(self) -> pb.Directive:
        directive = self._plan.directive()
        self._holds.apply_to(directive)
        directive.held = self.risks_timeout
        if self._ranks_disagree:
            directive.first_step = self._first_step
        directive.evidence_bytes, directive.every_op = self._evidence_bytes, self._every_op
        directive.MergeFrom(pb.Directive(orders=self.orders, keep_before=self._keep_before))
        directive.batch_seconds = min(5.0, max(0.25, self.world_size / _WORKERS_PER_BATCH_SECOND))
        return directive

    def direct(self, worker: Worker) -> None:
        """Send one worker the directive in force."""
        directive = pb.Directive()
        directive.CopyFrom(self._published)
        directive.seq, directive.released = self._seq, directive.released or worker.released
        worker.reach().direct(directive)


def _hold_of(directive: pb.Directive) -> tuple[int | None, int]:
    return directive.hold_at if directive.HasField("hold_at") else None, directive.goal.id
