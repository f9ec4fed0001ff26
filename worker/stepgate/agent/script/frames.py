"""Find the script's frames: those of the training thread, or those that an error unwound."""

import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

from stepgate.agent.activity import Activity
from stepgate.agent.threads import frames_from, frames_in_thread
from stepgate.agent.usercode import is_ours, is_user_file
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Location
from stepgate_protos.v1.inspect_pb2 import ScriptQuery

MAX_FRAMES = 200


class ScriptFrame(NamedTuple):
    frame: FrameType
    line: int

    @property
    def location(self) -> Location:
        return Location(self.frame.f_code.co_filename, self.line or 0, self.frame.f_code.co_name)


def frames_of(error: BaseException) -> list[ScriptFrame]:
    """Return the frames that it has left, innermost first, and then those that it has yet to."""
    left = [ScriptFrame(*each) for each in traceback.walk_tb(error.__traceback__)]
    outer = frames_from(left[0].frame)[1:] if left else frames_from(sys._getframe())
    return [*left[::-1], *_with_lines(outer)]


def all_frames(activity: Activity) -> list[ScriptFrame]:
    """Innermost first."""
    if (error := activity.error or activity.crash) is not None:
        return frames_of(error)
    if held := activity.line_frame or activity.hold_frame:
        return _with_lines(frames_from(held))
    main = threading.main_thread().ident or 0
    return _with_lines(frames_in_thread(activity.thread) or frames_in_thread(main))


def _with_lines(frames: list[FrameType]) -> list[ScriptFrame]:
    return [ScriptFrame(frame, frame.f_lineno) for frame in frames]


def is_shown(frame: FrameType, activity: Activity, *, libraries: bool) -> bool:
    wanted = libraries or frame is activity.line_frame or is_user_file(frame.f_code.co_filename)
    return wanted and not is_ours(frame.f_code)


def script_frames(activity: Activity, *, libraries: bool) -> list[ScriptFrame]:
    """Return the frames that `bt` numbers."""
    frames = all_frames(activity)
    return [each for each in frames if is_shown(each.frame, activity, libraries=libraries)][
        :MAX_FRAMES
    ]


def chosen_frame(activity: Activity, query: ScriptQuery) -> FrameType:
    frames = script_frames(activity, libraries=query.libraries)
    within = query.within.file, query.within.function
    for each in (*frames[query.frame : query.frame + 1], *frames):
        if each.location[::2] == within:
            return each.frame
    if query.frame >= len(frames):
        raise StepgateError(f"This stack has {len(frames)} frames, numbered from 0. See `bt`.")
    return frames[query.frame].frame
