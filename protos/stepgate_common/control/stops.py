"""Decide whether a worker stops, and why. The agent and the server's stock workers share this.

Nothing here waits, sends or reads a file. A stop has yet to be given its place, unless at an op.
"""

from collections.abc import Callable, Mapping, Sequence

from stepgate_common.control.triggers import OpTriggers, Progress, summaries_of
from stepgate_common.frame import Frame, Location, Node
from stepgate_common.inspection.inspector import TensorFilter
from stepgate_common.inspection.nodes import CANNOT_STOP
from stepgate_protos.v1 import finding_pb2
from stepgate_protos.v1 import worker_pb2 as pb

Locate = Callable[[Frame, Location], finding_pb2.Location]
"""Gives a line of a frame's source its text."""
_LONG_AGO = -2


class StopDecider:
    """Follows one worker's goal, breakpoints and watches. `follow` may come from another thread."""

    def __init__(self, filters: Mapping[str, TensorFilter], locate: Locate) -> None:
        self.triggers = OpTriggers(pb.Directive())
        self.progress: Progress | None = None
        self.unchecked = False
        """Whether some op is waited for that `blind` has not looked for yet."""
        self._filters = filters
        self._locate = locate

    @property
    def wants_ops(self) -> bool:
        progress = self.progress
        return self.triggers.wants_ops or bool(progress and progress.wants_ops)

    @property
    def hunting(self) -> bool:
        """Whether a console has asked for the next NaN, even one that the job would drop."""
        progress = self.progress
        return bool(progress and progress.hunting)

    def follow(self, directive: pb.Directive) -> None:
        if not self.triggers.serves(directive):
            self.triggers = OpTriggers(directive)
            self.unchecked = self.triggers.wants_ops
        if not directive.HasField("goal"):
            self.progress = None
        elif self.progress is None or self.progress.goal.id != directive.goal.id:
            self.progress = Progress(directive.goal, self._filters)
            self.unchecked |= bool(directive.goal.until)

    def watched(self, frame: Frame, node: Node, step: int) -> list[pb.Watched]:
        if not self.triggers.watches(node):
            return []
        return [pb.Watched(step=step, stats=stats) for stats in summaries_of(frame, node)]

    def after_op(
        self, frame: Frame, node: Node, step: int, *, counts: bool = True
    ) -> pb.Stop | None:
        """A breakpoint outranks the goal. An op that does not count is hidden from the goal."""
        triggers, progress = self.triggers, self.progress
        reached = progress.after_op(frame, node) if progress and counts else None
        if hit := next(triggers.hits(frame, node, step), None):
            stop = pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=hit[0], detail=hit[1])
        elif progress and reached is not None:
            stop = _ending(progress, reached)
        else:
            return None
        stop.place = pb.PLACE_OP
        return self.at_op(stop, frame, node)

    def after_filter(self, frame: Frame) -> pb.Stop | None:
        """Stop for an op that passed the goal's filter. The caller knows when that is safe."""
        if (progress := self.progress) is None or progress.matched is None:
            return None
        (node, detail), progress.matched = progress.matched, None
        return self.at_op(_ending(progress, detail), frame, node)

    def after_run(
        self, frame: Frame, epoch: int | None, *, stepped: bool, ends_run: bool = True
    ) -> pb.Stop | None:
        """Count a run, a step or both towards the goal."""
        if (progress := self.progress) is None:
            return None
        if stepped:
            progress.after_step()
        reached = progress.after_run() if ends_run else None
        if reached is None:
            reached = progress.at_epoch(epoch)
        return self.after_filter(frame) if reached is None else _ending(progress, reached)

    def give_up(self, detail: str) -> pb.Stop:
        """End the goal, if there is one, short of it."""
        return _ending(self.progress, detail)

    def blind(self, nodes: Sequence[Node]) -> pb.Stop | None:
        """Stop once for a breakpoint or a goal that only these compiled ops could meet."""
        self.unchecked, progress = False, self.progress
        if (number := self.triggers.blind(nodes)) is not None:
            detail = f"it can never fire. What it matches {CANNOT_STOP}"
            return pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=number, detail=detail)
        if progress and progress.is_blind(nodes):
            return _ending(progress, f"that op {CANNOT_STOP}")
        return None

    def at_op(self, stop: pb.Stop, frame: Frame, node: Node) -> pb.Stop:
        stop.op = node.name
        if node.stack:
            stop.location.CopyFrom(self._locate(frame, node.stack[0]))
        return stop


class NanStreak:
    """Once a NaN is loose every step has one, so only the first of a streak is news."""

    def __init__(self) -> None:
        self._last_step = _LONG_AGO

    @property
    def begun(self) -> bool:
        return self._last_step != _LONG_AGO

    def goes_on(self, step: int) -> bool:
        """Whether this step or the one before has met a NaN or an Inf."""
        return step - self._last_step <= 1

    def note(self, step: int) -> None:
        self._last_step = step

    def end(self) -> None:
        self._last_step = _LONG_AGO


def fault_stop(finding: finding_pb2.Finding, directive: pb.Directive) -> pb.Stop | None:
    """Return the stop for a numbered finding, if the directive holds a worker for it."""
    if not holds_for(finding, directive):
        return None
    at = finding.location if finding.HasField("location") else None
    return pb.Stop(reason=pb.REASON_FAULT, finding=finding.id, op=finding.op, location=at)


def holds_for(finding: finding_pb2.Finding, directive: pb.Directive) -> bool:
    return directive.stop_on_fault or (directive.stop_on_nan and finding.kind == "non_finite")


def _ending(progress: Progress | None, detail: str) -> pb.Stop:
    return pb.Stop(reason=pb.REASON_GOAL, detail=detail, goal=progress.goal.id if progress else 0)
