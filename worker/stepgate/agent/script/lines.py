"""Stop on the script's lines. Python's tracing is on only while some line is waited for."""

import ast
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stepgate.agent.activity import Activity
from stepgate.agent.script.describing import Description
from stepgate.agent.script.expressions import FrameReader, Readable
from stepgate.agent.script.frames import script_frames
from stepgate.agent.script.source import in_one_statement, may_make_ops
from stepgate.agent.threads import forget_variables
from stepgate.agent.usercode import is_ours, is_user_file, locals_of
from stepgate_common.errors import StepgateError
from stepgate_common.inspection.nodes import same_file
from stepgate_common.language.python import parse_python
from stepgate_protos.v1 import worker_pb2 as pb

MAX_CACHED_CODE = 100_000
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_TRACED = "another debugger or a coverage tool is tracing this thread, so no line can be stopped at"


class _OnLine(NamedTuple):
    wanted: pb.Breakpoint
    condition: ast.expr | None

    def is_in(self, code: CodeType) -> bool:
        file, line = code.co_filename, self.wanted.line.line
        if not same_file(file, self.wanted.line.file) or is_ours(code):
            return False
        if code.co_name in _COMPREHENSIONS and code.co_firstlineno == line:
            return False
        has_line = any(line == each for _, _, each in code.co_lines())
        return has_line and (self.wanted.in_library or is_user_file(file))


@dataclass
class _Move:
    goal: int
    frames: list[FrameType]
    """The frame that it began in, and the script's frames outside that one."""
    finish: bool
    result: str = ""


def is_rerun(frame: FrameType) -> bool:
    """Whether it is we who are running the script's code, to explain a step or for a console."""
    modules = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
    ours = [name for name in modules if name.startswith("stepgate.")]
    return any(name.startswith("stepgate.agent.") or name.endswith(".replay") for name in ours)


class LineStops:
    """`follow` may come from any thread. It takes effect when the training thread calls `sync`."""

    def __init__(
        self,
        activity: Activity,
        rank: int,
        hold: Callable[[FrameType, pb.Stop], object],
        fail: Callable[[Exception], None],
    ) -> None:
        self.made_ops: dict[int, bool] = {}
        """For each breakpoint that may be on either, whether its line has been seen to make ops."""
        self._activity, self._rank, self._hold, self._fail = activity, rank, hold, fail
        self._wanted: list[pb.Breakpoint] = []
        self._breakpoints: list[_OnLine] = []
        self._in_code: dict[tuple[str, CodeType], list[_OnLine]] = {}
        self._goal, self._begun = pb.Goal(), 0
        self._move: _Move | None = None
        self._refused: set[int] = set()
        self._on_call = self._called

    @property
    def armed(self) -> bool:
        return bool(self._breakpoints or self._move)

    def follow(self, directive: pb.Directive) -> None:
        self._goal = directive.goal
        if self._move is not None and self._move.goal != directive.goal.id:
            self._move, self._activity.lines_changed = None, True
        wanted = [
            each
            for each in (() if directive.goal.ignore_breakpoints else directive.breakpoints)
            if each.firing and (each.rank == self._rank or not each.HasField("rank"))
        ]
        if wanted != self._wanted:
            conditions = (parse_python(e.condition) if e.condition else None for e in wanted)
            self._breakpoints = list(map(_OnLine, wanted, conditions))
            self._wanted, self._in_code, self._activity.lines_changed = wanted, {}, True

    def leave(self, stop: pb.Stop) -> pb.Stop | None:
        """A hold has ended. Begin stepping by lines, if that is what ended it."""
        goal, move = self._goal, self._goal.line_move
        here = (move.start.file, move.start.line) == (stop.location.file, stop.location.line)
        if goal.HasField("line_move") and here and goal.id != self._begun:
            frames = script_frames(self._activity, libraries=move.libraries)[move.frame :]
            self._begun = goal.id
            if frames:
                self._move = _Move(goal.id, [e.frame for e in frames], move.finish)
        self._activity.lines_changed = True
        return self._trace() if self.armed else None

    def sync(self) -> pb.Stop | None:
        """Switch tracing on, or tidy up after it. Return a stop if it cannot be on."""
        self._activity.lines_changed = False
        forget_variables()
        if self.armed:
            return self._trace()
        for frame, _ in traceback.walk_stack(None):
            if isinstance(frame.f_trace, _FrameTracer):
                frame.f_trace = None
            if is_user_file(frame.f_code.co_filename):
                locals_of(frame)  # It empties the copy that reading it has left.
        return None

    def _trace(self) -> pb.Stop | None:
        if sys.gettrace() not in (None, self._on_call):
            if (move := self._move) is not None:
                self._move = None
                return pb.Stop(reason=pb.REASON_GOAL, goal=move.goal, detail=_TRACED)
            for number in {each.id for each in self._wanted} - self._refused:
                self._refused.add(number)
                return pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=number, detail=_TRACED)
            return None
        moving = self._move.frames if self._move else ()
        for frame, line in traceback.walk_stack(None):
            if isinstance(frame.f_trace, _FrameTracer):
                frame.f_trace.line = line
            elif frame in moving or self._breakpoints_in(frame.f_code):
                frame.f_trace = _FrameTracer(self, line)
        sys.settrace(self._on_call)
        return None

    def _breakpoints_in(self, code: CodeType) -> list[_OnLine]:
        cache, key = self._in_code, (code.co_filename, code)  # Equal code may be in two files.
        if (found := cache.get(key)) is None:
            if len(cache) >= MAX_CACHED_CODE:
                cache.clear()
            found = cache[key] = [each for each in self._breakpoints if each.is_in(code)]
        return found

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._breakpoints and self._breakpoints_in(frame.f_code):
            return frame.f_trace or _FrameTracer(self, 0)  # A generator has had one.
        if not self.armed:
            sys.settrace(None)
        return None

    def heard(self, tracer: "_FrameTracer", frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "return" and (move := self._move) and frame is move.frames[0]:
                move.result = _returned(frame, argument) if move.finish else ""
            stop = self._after_line(tracer) if event == "return" else None
            if stop := self._stop_at(tracer, frame) if event == "line" else stop:
                self._hold(frame, stop)
                # Python copies `f_locals` back into the frame after this, so it must be fresh.
                frame.f_locals  # noqa: B018
        except Exception as error:
            self._fail(error)

    def _stop_at(self, tracer: "_FrameTracer", frame: FrameType) -> pb.Stop | None:
        line, file, move = frame.f_lineno, frame.f_code.co_filename, self._move
        before, tracer.line = tracer.line, line
        here = [e for e in self._breakpoints_in(frame.f_code) if e.wanted.line.line == line]
        moving = move is not None and frame in move.frames[move.finish :]
        if not (here or moving or tracer.awaited):
            return None
        continues = in_one_statement(file, line, before)
        stop = None if continues else self._after_line(tracer)
        if here and not (continues and before >= line) and not is_rerun(frame):
            hits = [self._hit(each, tracer, frame) for each in here]
            stop = next(filter(None, hits), stop)
        if move is not None and moving and not continues:
            stop = stop or pb.Stop(reason=pb.REASON_GOAL, goal=move.goal, detail=move.result)
            self._move = None
        return stop

    def _hit(self, each: _OnLine, tracer: "_FrameTracer", frame: FrameType) -> pb.Stop | None:
        wanted, detail = each.wanted, each.wanted.condition
        if wanted.firing == pb.FIRING_EITHER:
            if wanted.id not in self.made_ops and may_make_ops(frame):
                tracer.awaited = wanted
            if tracer.awaited is wanted or self.made_ops.get(wanted.id):
                return None
        try:
            if each.condition and not FrameReader(frame, Readable.ALL).holds(each.condition):
                return None
        except StepgateError as error:
            detail = f"its condition failed. {error}"
        return pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=wanted.id, detail=detail)

    def _after_line(self, tracer: "_FrameTracer") -> pb.Stop | None:
        """Make up for the stop that was left to a line's ops, if it then made none."""
        wanted, tracer.awaited = tracer.awaited, None
        if wanted is None or wanted.id in self.made_ops or wanted not in self._wanted:
            return None
        self.made_ops[wanted.id] = False
        detail = f"line {wanted.line.line} has run and made no op. From now on it stops before it"
        return pb.Stop(reason=pb.REASON_BREAKPOINT, breakpoint=wanted.id, detail=detail)


class _FrameTracer:
    """Hears of one frame's lines."""

    def __init__(self, stops: LineStops, line: int) -> None:
        self._stops = stops
        self.line = line
        self.awaited: pb.Breakpoint | None = None
        """A breakpoint on the line in progress, which is expected to fire at one of its ops."""

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_FrameTracer":
        if self._stops.armed:
            self._stops.heard(self, frame, event, argument)
        return self


def _returned(frame: FrameType, value: Any) -> str:
    description = Description(Readable.ALL)
    description.add("", value, 0)
    return f"{frame.f_code.co_name} returned {description.lines[0].value}"
