"""`--break`: breakpoints whose hits are recorded, and which hold nothing."""

from collections import Counter

from stepgate.agent import rows
from stepgate.agent.health import Health
from stepgate.agent.history import StepHistory
from stepgate.agent.interface import LiveFrame
from stepgate.agent.reporter import FaultReporter
from stepgate.agent.usercode import with_text
from stepgate_common.control.triggers import OpTriggers
from stepgate_common.frame import Node
from stepgate_common.language.breakpoints import target_of
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding

MAX_TOLD = 10
"""Of each breakpoint, this many hits are warnings. Later ones are only counted and marked."""


class Hits:
    """A breakpoint is hit at most once in a step."""

    def __init__(self, reporter: FaultReporter, history: StepHistory) -> None:
        self.triggers, self.health = OpTriggers(pb.Directive()), Health()
        self._reporter, self._history = reporter, history
        self._breakpoints: dict[int, pb.Breakpoint] = {}
        self._counts = Counter[int]()
        self._last: dict[int, tuple[int, Finding]] = {}

    def follow(self, orders: pb.StandingOrders) -> None:
        directive = pb.Directive(breakpoints=orders.breakpoints)
        if not self.triggers.serves(directive):
            self.triggers = OpTriggers(directive)
        self.health.follow(directive)
        self._breakpoints |= {each.id: each for each in directive.breakpoints}

    def after_op(self, frame: LiveFrame, node: Node, step: int) -> None:
        for number, reason in self.triggers.hits(frame, node, step):
            self._record(frame, step, number, reason or f"{node.name} ran", node)

    def before_update(self, frame: LiveFrame, loss: float, step: int) -> None:
        for stop, node in self.health.before_update(frame, loss, self._history.figures):
            self._record(frame, step, stop.breakpoint, stop.detail, node)

    def after_update(self, frame: LiveFrame, step: int) -> None:
        for stop, node in self.health.after_update(frame):
            self._record(frame, step, stop.breakpoint, stop.detail, node)

    def _record(
        self, frame: LiveFrame, step: int, number: int, why: str, node: Node | None
    ) -> None:
        if number in self._last and self._last[number][0] == step:
            return
        self._counts[number] += 1
        self._history.add_figures(step, {f"hits_{number}": self._counts[number]})
        if (more := self._counts[number] - MAX_TOLD) > 0:
            finding = copy_of(self._last[number][1])
            finding.consequences[:] = [
                f"it was hit in {more:,} more, the last being step {step}: `plot hits_{number}`"
            ]
        else:
            subject = _words(self._breakpoints[number])
            finding = Finding(kind="breakpoint", step=step, subject=subject, message=f"{why}.")
            finding.warning, finding.evidence = True, "observed"
            if node is not None:
                finding.op = node.name
                if node.stack:
                    finding.location.CopyFrom(with_text(node.stack[0]))
            rows.name_whole(finding, frame.batches())
        self._reporter.record(finding, urgent=more <= 0)
        self._last[number] = step, finding


def _words(breakpoint: pb.Breakpoint) -> str:
    joint = " if " if breakpoint.WhichOneof("target") in ("op", "line") else " "
    return joint.join(filter(None, (target_of(breakpoint), breakpoint.condition)))
