"""Read the frames of a thread that may be running.

Python 3.11 makes frame objects and their variables' dict on demand. If that starts a collection, or
frees a tensor, the other thread can run and leave the frame, and Python then reads freed memory. A
collection inside `sys._current_frames` can also deadlock. So nothing else reads `f_back` or
`f_locals` of another thread's frame.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from inspect import CO_OPTIMIZED
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

_call = methodcaller("__call__")
_last_read: dict[CodeType, dict[str, Any]] = {}
"""Reading `f_locals` drops the values of the read before. These keep them from being freed then."""


def frames_in_thread(ident: int) -> list[FrameType]:
    """Innermost first; none if there is no such thread."""
    innermost = map(methodcaller("get", ident), map(_call, [sys._current_frames]))
    return _uninterrupted(_outwards(innermost))


def frames_from(frame: FrameType) -> list[FrameType]:
    """Return a frame and its callers."""
    return _uninterrupted(_outwards([frame]))


def variables_in(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's variables. Call `forget_variables` before the next step."""
    variables: dict[str, Any] = _uninterrupted(map(dict, map(attrgetter("f_locals"), [frame])))[0]
    if frame.f_code.co_flags & CO_OPTIMIZED and frame not in frames_from(sys._getframe(1)):
        _last_read[frame.f_code] = variables
    return variables


def forget_variables() -> None:
    _last_read.clear()


def _outwards(innermost: Iterable[Any]) -> Iterator[Any]:
    return takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))


def _uninterrupted(items: Iterable[Any]) -> list[Any]:
    """List what iterators written in C yield, with the collector off.

    It is all one call from C, so no other thread runs meanwhile, or finds the collector off.
    """
    results: list[Any] = []
    switch_off, restore = (gc.isenabled, gc.disable), compress([gc.enable], results)
    try:
        results.extend(chain(map(_call, switch_off), items, map(_call, restore)))
        return results[2:-1] if results[0] else results[2:]
    finally:
        list(map(_call, restore))  # It is spent, unless an error came first.
        results.clear()  # It may hold this very frame, and so every caller's variables.
