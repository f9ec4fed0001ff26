"""Decide which of a worker's faults are news, record them, and say whether they stop it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from stepgate.agent import batch_frame, faults, rows
from stepgate.agent.interface import LiveFrame, MicroBatch, Observation, Sentinels
from stepgate.agent.protocol import WorkerProtocol
from stepgate.agent.script.answers import failing_frames
from stepgate.agent.script.expressions import Readable
from stepgate.agent.script.frames import all_frames, frames_of
from stepgate.agent.script.inspector import ScriptInspector
from stepgate.agent.spikes import Spike
from stepgate.agent.usercode import source_lines, user_stack, with_text
from stepgate.agent.zero_rate import ZeroRate
from stepgate_common.control.stops import NanStreak, fault_stop, holds_for
from stepgate_common.frame import Node
from stepgate_common.inspection.inspector import Inspector, TensorFilter
from stepgate_common.tensors.stats import has_non_finite
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding

MAX_SPIKES = MAX_VALUED_ERRORS = 8


class FaultReporter:
    """For the training threads alone. A stop that it returns has yet to be given its place."""

    def __init__(
        self, protocol: WorkerProtocol, rank: int, filters: Mapping[str, TensorFilter]
    ) -> None:
        self.error: tuple[BaseException, Finding] | None = None
        """The last error that was reported, until the script has caught it or died of it."""
        self._protocol, self._gate = protocol, protocol.gate
        self._rank = rank
        self._filters = filters
        self.streak = NanStreak()
        self._warning: Finding | None = None
        self._drops = self._errors = 0
        self._zero_rate = ZeroRate()
        self._spikes: list[float] = []

    def inspect(self, frame: LiveFrame, error: BaseException | None = None) -> Inspector:
        activity = self._protocol.activity
        frames = frames_of(error) if error else all_frames(activity)
        files = [at.file for at in user_stack()] + [each.location.file for each in frames]
        return ScriptInspector(activity, frame, self._gate.step, source_lines, self._filters, files)

    def exception(
        self, error: BaseException, node: Node | None, inspector: Inspector | None
    ) -> Finding:
        """A script that catches an error at every step pays for its values only at first."""
        finding = faults.exception(error, self._gate.step, node, inspector)
        self._errors += 1
        readable = Readable.HOST if faults.may_block_device(error) else Readable.ALL
        with suppress(Exception):  # The error is reported whatever its frames hold.
            readable = readable if self._errors <= MAX_VALUED_ERRORS else Readable.NONE
            finding.frames.extend(failing_frames(error, self._protocol.activity, readable))
        return finding

    def record(self, finding: Finding, *, urgent: bool = True) -> None:
        finding.rank = self._rank
        self._protocol.outbox.add_finding(finding)
        if urgent:
            self._protocol.link.wake()

    def tripped(self, frame: LiveFrame, sentinels: Sentinels, *, news: bool) -> pb.Stop | None:
        self.streak.note(self._gate.step)
        if not news:
            return None
        with self._protocol.replays.replaying():  # Or a slow rank would seem to wait for its peers.
            inspector = self.inspect(frame)
            return self._stop(self._non_finite(frame, inspector, sentinels), inspector)

    def skipped(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        """Warn of a bad step whose update `--skip-bad-steps` drops."""
        finding = self._non_finite(frame, inspector := self.inspect(frame), sentinels)
        finding.warning = finding.skipped = True
        if (max_bytes := self._gate.directive.evidence_bytes) and not finding.secondary:
            self._protocol.keep_evidence(finding, inspector, max_bytes)
        self.record(finding)

    def spiked(self, frame: LiveFrame, spike: Spike, batches: Sequence[MicroBatch]) -> None:
        """Warn of the first few spikes, and of any that is far larger than those."""
        if len(self._spikes) >= MAX_SPIKES and spike.loss - spike.usual < 2 * max(self._spikes):
            return
        self._spikes.append(spike.loss - spike.usual)
        finding = faults.loss_spike(spike, batches, self._gate.step)
        max_bytes = min(batch_frame.MAX_BYTES, self._gate.directive.evidence_bytes)
        first = finding.micro_batch if finding.HasField("micro_batch") else None
        frame.info.micro_batch = first
        if max_bytes and (inputs := frame.inputs(max_bytes)):
            kept = batch_frame.BatchFrame(inputs, (first or 0) if len(batches) > 1 else None)
            inspector = Inspector(kept, self._gate.step, source_lines)
            self._protocol.keep_evidence(finding, inspector, max_bytes)
        self.record(finding)

    def saw_rate(self, frame: LiveFrame, rate: float) -> None:
        if (finding := self._zero_rate.add(self._gate.step, rate)) is not None:
            if not finding.id and (at := frame.schedule_line() or next(iter(user_stack()), None)):
                finding.location.CopyFrom(with_text(at))
            self._protocol.outbox.number(finding)
            self.record(copy_of(finding))

    def _non_finite(self, frame: LiveFrame, inspector: Inspector, sentinels: Sentinels) -> Finding:
        finding = faults.non_finite(inspector, sentinels, self._gate.step)
        batches = frame.batches() if sentinels.batches is None else sentinels.batches
        if batches:
            rows.of_non_finite(finding, batches, frame, inspector if finding.path else None)
        return finding

    def dropped(self, frame: LiveFrame, sentinels: Sentinels) -> None:
        """Warn of the first bad step that the job deals with by itself, and count the others."""
        step, self._drops = self._gate.step, self._drops + 1
        if self._warning is None:
            self._warning = self._non_finite(frame, self.inspect(frame), sentinels)
            self._warning.warning, self._warning.spared = True, sentinels.spared
        else:
            self._warning = copy_of(self._warning)
            count = f"it came again in {self._drops - 1:,} more, the last being step {step}"
            self._warning.consequences[:] = [count]
        self.record(self._warning)

    def spoiled(self, frame: LiveFrame, weights: Sequence[str], step: int) -> pb.Stop | None:
        """Explain weights that were sampled after that step's update, and are not finite."""
        if self.streak.goes_on(self._gate.step):
            return None
        self.streak.note(self._gate.step)
        inspector = Inspector(frame, step + 1, source_lines)
        return self._stop(faults.non_finite(inspector, Sentinels(bad=weights), step), inspector)

    def saw(self, frame: LiveFrame, nan: Observation) -> pb.Stop | None:
        """Stop for a NaN that there is nothing to trace in."""
        self.streak.note(self._gate.step)
        return self._stop(faults.observed(nan, self._gate.step), self.inspect(frame))

    def hunt(self, frame: LiveFrame) -> pb.Stop | None:
        """A run that trains nothing has no sentinels, so the hunt looks at what it returned."""
        bad = [(name, value) for name, value in frame.results() if has_non_finite(value)]
        if not bad:
            return None
        inspector, named = self.inspect(frame), [name for name, _ in bad if name]
        if named and (origin := inspector.origin(named)):
            return None if origin.deliberate else self._stop(inspector.finding(origin), inspector)
        if not any((value != value).any() for _, value in bad):
            return None
        finding = faults.in_evaluation(self._gate.step, (), user_stack(), warning=False)
        return self._stop(finding, inspector)

    def raised(
        self, error: BaseException, node: Node | None, inspector: Inspector
    ) -> pb.Stop | None:
        finding = self.exception(error, node, inspector)
        if isinstance(frame := inspector.frame, LiveFrame) and not faults.is_device_error(error):
            rows.name_whole(finding, batches := frame.failed_rows(error))
            finding.whole_batch &= not any(each.at_fault for each in batches)
        self.error = error, finding
        return self._stop(finding, inspector)

    def mark_handled(self) -> None:
        """Withdraw the last error, which the script has outlived."""
        if self.error:
            finding, self.error = self.error[1], None
            finding.handled = True
            self._protocol.outbox.add_finding(finding)

    def _stop(self, finding: Finding, inspector: Inspector) -> pb.Stop | None:
        directive = self._gate.directive
        # With no console there, the server lets an error go on at once.
        awaited = finding.kind == "non_finite" or self._protocol.attended
        stays = awaited and holds_for(finding, directive)
        if directive.evidence_bytes and not stays and not finding.secondary:
            self._protocol.keep_evidence(finding, inspector, directive.evidence_bytes)
        self.record(finding)
        return fault_stop(finding, directive)
