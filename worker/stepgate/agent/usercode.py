"""Tell the user's code from libraries, and read its stacks and source."""

import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType

from stepgate_common.frame import Location
from stepgate_common.inspection.nodes import location_to_proto
from stepgate_protos.v1 import finding_pb2

MAX_FRAMES = 32
MAX_SOURCE_BYTES = 2**21
MAX_LINE_TEXT = 300
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether a file is the script or its own modules, and not Python's, a package's or ours."""
    if path == getattr(sys.modules.get("__main__"), "__file__", None):
        return True
    installed = "site-packages" in path or "dist-packages" in path
    return not (installed or path.startswith(("<frozen", *_LIBRARY_FOLDERS)))


def user_stack(frame: FrameType | None = None) -> tuple[Location, ...]:
    """Return the user's frames, innermost first, from `frame` or else from the caller."""
    return _user_frames(traceback.walk_stack(frame or sys._getframe(1)))


def raise_stack(error: BaseException) -> tuple[Location, ...]:
    """Return the user's frames that an exception passed through, innermost first."""
    return _user_frames(reversed(list(traceback.walk_tb(error.__traceback__))))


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
