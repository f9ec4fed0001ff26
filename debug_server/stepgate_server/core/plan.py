"""What consoles want of a job: its breakpoints, its watches and where it is to be held."""

from stepgate_common.errors import StepgateError
from stepgate_protos.v1 import worker_pb2 as pb

MAX_BREAKPOINTS = 100


class Plan:
    """The job-wide part of a directive, and the reasons for it."""

    def __init__(self) -> None:
        self.breakpoints: dict[int, pb.Breakpoint] = {}
        self.watches: dict[int, str] = {}
        """Watches share the breakpoints' numbers, so that one `delete` serves both."""
        self.target: int | None = None
        """The gate that the last command, such as `step` or `pause`, asked for."""
        self.floor = 0
        """The furthest gate that any rank was found to be heading for. No hold is before it."""
        self.goal: pb.Goal | None = None
        self.skip_step: int | None = None
        self._due: set[int] = set()
        self._last_id = 0

    @property
    def step_breakpoint(self) -> pb.Breakpoint | None:
        """The nearest breakpoint on a step that the job has not been released from."""
        due = (self.breakpoints[number] for number in self._due)
        return min(due, key=lambda breakpoint: breakpoint.step, default=None)

    @property
    def hold_at(self) -> int | None:
        wanted = [] if self.target is None else [self.target]
        if breakpoint := self.step_breakpoint:
            wanted.append(breakpoint.step)
        return max(min(wanted), self.floor) if wanted else None

    def add_breakpoint(self, breakpoint: pb.Breakpoint) -> None:
        breakpoint.id = self._next_id()
        self.breakpoints[breakpoint.id] = breakpoint
        if breakpoint.HasField("step"):
            self._due.add(breakpoint.id)

    def add_watch(self, glob: str) -> int:
        number = self._next_id()
        self.watches[number] = glob
        return number

    def delete(self, number: int) -> None:
        self.breakpoints.pop(number, None)
        self.watches.pop(number, None)
        self._due.discard(number)

    def clear(self) -> None:
        for number in [*self.breakpoints, *self.watches]:
            self.delete(number)

    def move(self, from_step: int, target: int | None, goal: pb.Goal | None) -> None:
        self._due = {number for number in self._due if self.breakpoints[number].step > from_step}
        self.target, self.floor, self.goal = target, 0, goal

    def directive(self) -> pb.Directive:
        return pb.Directive(
            hold_at=self.hold_at,
            breakpoints=self.breakpoints.values(),
            watches=self.watches.values(),
            goal=self.goal,
            skip_step=self.skip_step,
        )

    def adopt(self, directive: pb.Directive, step: int) -> None:
        """Take over the state that an earlier server left with a worker."""
        self.clear()
        for breakpoint in directive.breakpoints[:MAX_BREAKPOINTS]:
            self.breakpoints[breakpoint.id] = breakpoint
            if breakpoint.HasField("step") and breakpoint.step > step:
                self._due.add(breakpoint.id)
        self._last_id = max(self.breakpoints, default=0)
        for glob in directive.watches[: MAX_BREAKPOINTS - len(self.breakpoints)]:
            self.add_watch(glob)
        self.target = directive.hold_at if directive.HasField("hold_at") else None
        if (due := self.step_breakpoint) and due.step == self.target:
            self.target = None  # The hold is that breakpoint's, and must go if it is deleted.
        self.goal = directive.goal if directive.HasField("goal") else None
        self.skip_step = directive.skip_step if directive.HasField("skip_step") else None

    def _next_id(self) -> int:
        if len(self.breakpoints) + len(self.watches) >= MAX_BREAKPOINTS:
            raise StepgateError(
                f"A job can have {MAX_BREAKPOINTS} breakpoints and watches. `delete` some first."
            )
        self._last_id += 1
        return self._last_id
