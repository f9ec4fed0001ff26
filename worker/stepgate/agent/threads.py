"""Read the frames of other threads."""

import gc
import sys
from operator import methodcaller
from types import FrameType


def innermost_frames() -> dict[int, FrameType]:
    """Return each thread's, by its ident.

    Python 3.11 deadlocks if a collection starts inside `_current_frames` and frees, for instance, a
    `threading.local`. The three calls run in one from C, so no thread finds the collector off.
    """
    if not gc.isenabled():
        return sys._current_frames()
    calls = map(methodcaller("__call__"), (gc.disable, sys._current_frames, gc.enable))
    frames: dict[int, FrameType] = list(calls)[1]
    return frames
