"""Tell the user's code from libraries, and read its stacks and source."""

import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import lru_cache
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

import stepgate_common
from stepgate_common.frame import Location
from stepgate_common.inspection.nodes import location_to_proto
from stepgate_protos.v1 import finding_pb2

MAX_FRAMES = 32
MAX_SOURCE_BYTES = 2**21
MAX_LINE_TEXT = 300
STAND_IN = "stepgate_relayed"
"""The first argument of a function of ours that bears the file and line of its caller."""
_OUR_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(stepgate_common.__file__) + os.sep,
)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, *_OUR_FOLDERS)


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether a file is the script or its own modules, and not Python's, a package's or ours."""
    if path == getattr(sys.modules.get("__main__"), "__file__", None):
        return True
    installed = "site-packages" in path or "dist-packages" in path
    installed |= "__autograph_generated_file" in path
    return not (installed or path.startswith(("<frozen", *_LIBRARY_FOLDERS)))


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OUR_FOLDERS) or code.co_varnames[:1] == (STAND_IN,)


def locals_of(frame: FrameType) -> list[tuple[str, Any]]:
    """Return the variables of one of this thread's frames.

    Before Python 3.13, looking leaves a copy of them in the frame. In a training loop that would
    keep one step's tensors for ever, so the copy is emptied. It is not if the script holds it too,
    or if the frame is being traced, when Python would copy it back.
    """
    space, code = frame.f_locals, frame.f_code
    found, is_copy = list(space.items()), type(space) is dict and code.co_flags & CO_OPTIMIZED
    if is_copy and frame.f_trace is None and sys.getrefcount(space) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            space.pop(name, None)
    return found


def user_stack(frame: FrameType | None = None) -> tuple[Location, ...]:
    """Return the user's frames, innermost first, from `frame` or else from the caller."""
    return _user_frames(traceback.walk_stack(frame or sys._getframe(1)))


def raise_stack(error: BaseException) -> tuple[Location, ...]:
    """Return the user's frames that an exception passed through, innermost first."""
    passed = _user_frames(reversed(list(traceback.walk_tb(error.__traceback__))))
    # TensorFlow's AutoGraph runs a rewritten copy of a function, and notes the original's lines.
    noted = getattr(vars(error).get("ag_error_metadata"), "translated_stack", ())
    written = [Location(each.filename, each.lineno, each.function_name) for each in noted]
    return (*(at for at in written if is_user_file(at.file)), *passed)[:MAX_FRAMES]


def _user_frames(frames: Iterable[tuple[FrameType, int]]) -> tuple[Location, ...]:
    found = [
        Location(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in frames
        if is_user_file(frame.f_code.co_filename)
    ]
    return tuple(found[:MAX_FRAMES])


def source_lines(file: str) -> list[str]:
    """Return a file's lines, or none if it is missing or too large."""
    if os.path.isfile(file) and os.path.getsize(file) > MAX_SOURCE_BYTES:
        return []
    return [line.rstrip("\r\n") for line in linecache.getlines(file)]


def with_text(location: Location) -> finding_pb2.Location:
    """Return a location for the wire, with the text of its line."""
    text = linecache.getline(location.file, location.line).strip()
    return location_to_proto(location, text[:MAX_LINE_TEXT])
