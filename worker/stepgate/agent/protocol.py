"""The worker's half of the conversation with the server: status up, directives and queries down."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import grpc

from stepgate.agent.activity import Activity
from stepgate.agent.evidence import Evidence
from stepgate.agent.gate import Gate
from stepgate.agent.identity import Identity
from stepgate.agent.interface import LiveFrame
from stepgate.agent.kept_states import KeptStates
from stepgate.agent.lease import Lease
from stepgate.agent.link import FLUSH_SECONDS, Link
from stepgate.agent.log import warn
from stepgate.agent.monitor import Monitor
from stepgate.agent.outbox import Outbox
from stepgate.agent.progress import ProgressClock
from stepgate.agent.replays import JointReplays
from stepgate.agent.script.answers import describe_values
from stepgate.agent.script.expressions import Readable
from stepgate.agent.script.frames import all_frames, chosen_frame
from stepgate.agent.script.source import check_line
from stepgate.agent.script.statements import refuse_unless_allowed, run_statement
from stepgate.agent.signals import signals
from stepgate.agent.stacks import describe_stack
from stepgate.agent.timeouts import Timeouts
from stepgate.agent.usercode import user_stack
from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_common.frame import Array
from stepgate_common.inspection.inspector import Inspector
from stepgate_common.job_clock import JOB_CLOCK
from stepgate_common.tensors.codec import encode
from stepgate_common.transport.address import Address
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Answer, Query, ScriptAnswer, ScriptQuery

INLINE_BYTES = 2**16
PIECE_BYTES = 2**20
MAX_ANSWER_BYTES = 2**28
ABORT_GRACE_SECONDS = 5.0
SIGNALLED_LEASE_SECONDS = 8.0
MAX_REASON = 300
_URGENT_SECONDS, _BATCH_SECONDS = 0.1, 1.0
_FIRST_REMINDER_SECONDS, _REMINDER_SECONDS = 2.0, 60.0


class WorkerProtocol:
    """Speaks for one worker, and keeps its holds to their lease."""

    def __init__(
        self,
        addresses: Sequence[Address],
        identity: Identity,
        framework: str,
        lease_seconds: float,
        dial: Callable[[Address], grpc.Channel],
        on_directive: Callable[[pb.Directive], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.gate = Gate()
        self.outbox = Outbox()
        self._evidence = Evidence()
        self.kept = KeptStates()
        self.on_rewind: Callable[[], None] = lambda: None
        self.unwatched: Callable[[], AbstractContextManager[None]] = nullcontext
        self.activity = Activity()
        self.monitor = Monitor(self.outbox.collectives)
        self._clock = ProgressClock(self.activity, identity.world_size)
        self.timeouts = Timeouts(self.activity, self._clock)
        self.link = Link(addresses, self, dial)
        self.replays = JointReplays(self.link.wake, lambda: self.link.is_up)
        self._identity = identity
        self._framework = framework
        self._lease = Lease(lease_seconds)
        self._on_directive = on_directive
        self._on_failure = on_failure
        self.attended = False
        self._addresses = addresses
        self._monitored = False
        self._status_lock = threading.Lock()
        self._remind_at = 0.0

    # The link's threads call these.

    def greeting(self) -> pb.LinkRequest:
        who = self._identity
        self.outbox.resend_findings()
        hello = pb.Hello(
            incarnation=who.incarnation,
            job=who.job,
            launch=who.launch,
            rank=who.rank,
            world_size=who.world_size,
            host=socket.gethostname(),
            pid=os.getpid(),
            framework=self._framework,
            program=who.program,
            starting=self.activity.starting,
            master=who.master,
            master_aliases=who.master_aliases,
            launchers=who.launchers,
            restarts=who.restarts,
            monitored=self._monitored,
            lease_seconds=self._lease.seconds,
            offers=[each.value for each in Capability],
        )
        self._check_lease()
        hello.directive.CopyFrom(self.gate.directive)
        return pb.LinkRequest(hello=hello, status=self._status())

    def news(self) -> pb.LinkRequest:
        self._check_lease()
        # The status is taken first, so that the finding behind a stop never arrives after it.
        message = pb.LinkRequest(status=self._status())
        self.outbox.drain(message)
        return message

    def report_seconds(self) -> float:
        """How long news can wait. Near a stop the server needs to know who is blocked."""
        directive = self.gate.directive
        near = directive.HasField("hold_at") and self.gate.step + 1 >= directive.hold_at
        batch = directive.batch_seconds or _BATCH_SECONDS
        return max(_URGENT_SECONDS, batch / 2.5) if near and self.gate.stop is None else batch

    def hear(self, response: pb.LinkResponse) -> None:
        self._lease.renew()
        self.attended = response.attended
        if response.HasField("directive"):
            self._apply(response.directive)
            if not self._will_report_soon():
                self.link.wake()
            if response.directive.abort:
                self._abort()
        if response.HasField("query"):
            self._take(response.query)

    def fail(self, error: Exception) -> None:
        self._on_failure(error)

    # The training thread calls these.

    def start(self, *, monitored: bool) -> None:
        """Start dialling, and do not wait for an answer."""
        signals.listen()
        self._monitored = monitored and self.monitor.start(
            self._addresses, self._identity.incarnation
        )
        self.link.start()

    def hold(self, stop: pb.Stop, inspector: Inspector) -> None:
        """Wait at a stop until the server, or the end of the lease, releases it."""
        self._check_lease()
        if user_stack():  # A backward pass may be held on a device's thread, which shows nothing.
            self.activity.thread, self.activity.hold_frame = threading.get_ident(), sys._getframe()
        self.gate.enter(stop)
        self.link.wake()
        try:
            with JOB_CLOCK.stopped(), signals.listening():
                self.gate.wait(
                    lambda query: self._reply(query, lambda: self._answer(query, inspector)),
                    self._tick,
                )
        finally:
            self.activity.hold_frame = None
        self._clock.moved_at = time.monotonic()

    def _answer(self, query: Query, inspector: Inspector) -> Answer | Array:
        frame, kind = inspector.frame, query.WhichOneof("kind")
        if kind == "script":
            return Answer(script=self._in_script(query.script, inspector))
        if kind not in ("invitation", "rewind", "optimizers") or not isinstance(frame, LiveFrame):
            return inspector.answer(query)
        if kind == "optimizers":
            return Answer(optimizers=frame.optimizers())
        if kind == "rewind":
            self.kept.restore(frame, query.rewind.step)
            inspector.forget()
            self.on_rewind()
        elif (call := query.invitation).round != self.replays.last_round:
            frame.join_replay(call.step, call.micro_batch if call.HasField("micro_batch") else None)
        return Answer()

    def _in_script(self, query: ScriptQuery, inspector: Inspector) -> ScriptAnswer:
        if not query.HasField("statement"):
            return describe_values(self.activity, query, Readable.ALL)
        refuse_unless_allowed(self.link.address)
        frame = chosen_frame(self.activity, query)
        inspector.forget()
        with self.unwatched():
            return ScriptAnswer(output=run_statement(query.statement, frame))

    def keep_evidence(self, finding: Finding, inspector: Inspector, max_bytes: int) -> None:
        self.outbox.number(finding)
        self._evidence.keep(finding, inspector, max_bytes, self.activity.run, self.activity.epoch)

    def finish(self) -> None:
        """Give the server a moment to fetch any evidence, then say goodbye."""
        began = time.monotonic()
        self._evidence.wait_until_fetched(FLUSH_SECONDS * 0.75)
        with self.gate.lock:
            self.activity.done = True
            JOB_CLOCK.hold(self, False)
        self.monitor.dismiss()
        self.link.close(FLUSH_SECONDS - (time.monotonic() - began))

    def switch_off(self, reason: str) -> None:
        """Leave the job for good, and tell the server why."""
        self.activity.switched_off, self.activity.done = reason[:MAX_REASON], True
        self.monitor.dismiss()
        with suppress(Exception):  # What failed may be in here.
            self.timeouts.restore()
        self.disarm()
        self.link.close()

    def _check_lease(self) -> None:
        with self.gate.lock:
            if not self.gate.directive.seq or not self._lease.has_run_out():
                return
            self.disarm()
        warn(
            f"nothing heard from the debug server at {self.link.address} for "
            f"{self._lease.seconds:g} s. Training goes on, and rejoins when it is back."
        )

    def disarm(self) -> None:
        """Drop every hold and breakpoint. A skip stays, since the other ranks will honour it."""
        old = self.gate.directive
        if old.held or old.HasField("hold_at") or self.gate.stop is not None:
            # The other ranks may stay held, and then this one will wait for them.
            self.timeouts.keep_through(self.gate.step + 1, cut_off=True)
        skip_step = old.skip_step if old.HasField("skip_step") else None
        self._apply(pb.Directive(skip_step=skip_step, orders={"skips": old.orders.skips}))

    def _apply(self, directive: pb.Directive) -> None:
        with self.gate.lock:
            self._on_directive(directive)
            if directive.HasField("first_step") and not self.activity.step_told:
                self.gate.count_from(directive.first_step)
            self.timeouts.follow(self.gate.step, directive.held)
            # A rank that is not held itself may be waiting for one that is.
            JOB_CLOCK.hold(self, directive.held and not self.activity.done)
            self.gate.apply(directive)

    def _will_report_soon(self) -> bool:
        """Whether this rank is on its way to the gate that is wanted, and so has no news yet."""
        with self.gate.lock:
            directive, status = self.gate.directive, self.gate.report()
        aligned = directive.HasField("hold_at") and status.next_gate <= directive.hold_at
        awaited = directive.held or directive.HasField("goal")
        return aligned and not status.HasField("stop") and not awaited

    def _tick(self, held_seconds: float) -> None:
        self._count_signals()
        self._check_lease()
        now = time.monotonic()
        if self.attended:
            self._remind_at = now + _REMINDER_SECONDS
        elif held_seconds > _FIRST_REMINDER_SECONDS and now > self._remind_at:
            self._remind_at = now + _REMINDER_SECONDS
            warn(
                f"rank {self._identity.rank} is held at step {self.gate.step}. "
                f"To go on: stepgate attach {self.link.address}"
            )

    def _abort(self) -> None:
        # A rank that waits in a collective never reaches a gate at which to exit in good order.
        self.monitor.dismiss()
        timer = threading.Timer(ABORT_GRACE_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()

    def _status(self) -> pb.Status:
        activity, timeouts = self.activity, self.timeouts
        with self.gate.lock:
            status, step = self.gate.report(), self.gate.step
            status.position.CopyFrom(
                pb.Position(
                    step=step,
                    first_step=self.gate.first_step,
                    step_told=activity.step_told,
                    run=activity.run,
                    step_runs=activity.step_runs,
                    epoch=activity.epoch,
                    training=activity.training,
                    in_step=activity.in_step,
                )
            )
        groups = None if activity.done else timeouts.groups
        with self._status_lock:  # A broken stream's thread may overlap with the next one's.
            busy = status.HasField("stop") or self.replays.running
            self._clock.update(step, groups, busy=busy, look=timeouts.extended)
            self._clock.describe(status)
            if groups is not None:
                timeouts.follow(step)
                timeouts.describe(status, linked=self.link.is_up and bool(status.seq))
        if request := self.replays.request:
            status.replay.CopyFrom(request)
        status.dropped, status.done = self.outbox.dropped, activity.done
        status.signals, status.interrupted = self._count_signals(), activity.interrupted
        status.switched_off = activity.switched_off
        status.kept_steps[:], status.keep_trouble = self.kept.steps, self.kept.trouble
        return status

    def _count_signals(self) -> int:
        """The server ends the hold at a signal. If it is silent, a preempted job cannot wait."""
        if count := signals.count():
            self._lease.shorten(SIGNALLED_LEASE_SECONDS)
        return count

    def _take(self, query: Query) -> None:
        if query.HasField("stacks"):
            self._reply(query, lambda: Answer(stacks=describe_stack(self.activity, query.stacks)))
        elif query.HasField("roster"):
            self.replays.hear(query.roster)
            self._reply(query, Answer)
        elif query.snapshot.finding:
            self._reply(query, lambda: self._evidence.answer(query.snapshot))
        elif query.HasField("line"):
            stack, self.activity.lines_changed = all_frames(self.activity), True
            self._reply(query, lambda: Answer(line=check_line(query.line, stack)))
        elif self.gate.post(query):
            return
        elif query.HasField("script") and not query.script.HasField("statement"):
            wanted, readable = query.script, Readable.HOST if query.script.stuck else Readable.NONE
            self._reply(
                query, lambda: Answer(script=describe_values(self.activity, wanted, readable))
            )
        else:
            busy = f"Rank {self._identity.rank} has moved on, or is busy. Try `wait`, then again."
            self._reply(query, lambda: Answer(error=busy))

    def _reply(self, query: Query, compute: Callable[[], Answer | Array]) -> None:
        try:
            answer = compute()
            if not isinstance(answer, Answer):
                self.link.upload(self._tensor_pieces(query, answer))
                return
            answer.id = query.id
            if answer.ByteSize() > INLINE_BYTES:
                self.link.upload(self._answer_pieces(answer))
                return
        except StepgateError as error:
            refused = isinstance(error, UnsupportedError)
            answer = Answer(id=query.id, error=str(error), unsupported=refused)
        except Exception as error:
            signals.let_through(error)
            answer = Answer(id=query.id, error=f"The worker could not answer: {error!r:.500}")
        self.outbox.add_answer(answer)
        self.link.wake()

    def _opening(self, query_id: int) -> pb.UploadRequest:
        return pb.UploadRequest(incarnation=self._identity.incarnation, query_id=query_id)

    def _answer_pieces(self, answer: Answer) -> list[pb.UploadRequest]:
        data = answer.SerializeToString()
        if len(data) > MAX_ANSWER_BYTES:
            raise StepgateError(f"The answer is over {MAX_ANSWER_BYTES >> 20} MiB. Ask for less.")
        starts = range(0, len(data), PIECE_BYTES)
        pieces = (pb.UploadRequest(answer=data[start : start + PIECE_BYTES]) for start in starts)
        return [self._opening(answer.id), *pieces]

    def _tensor_pieces(self, query: Query, value: Array) -> Iterator[pb.UploadRequest]:
        stop, chunks = self.gate.stop, encode(value)
        first = next(chunks)  # A value that cannot be sent fails here, while we can still say so.

        def pieces() -> Iterator[pb.UploadRequest]:
            yield self._opening(query.id)
            yield pb.UploadRequest(chunk=first)
            for chunk in chunks:
                if self.gate.stop is not stop:  # Training may be changing the value by now.
                    return
                yield pb.UploadRequest(chunk=chunk)

        return pieces()
