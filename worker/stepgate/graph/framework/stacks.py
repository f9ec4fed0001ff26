"""Where in the user's program each op was created."""

import os
import sys
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

MAX_STACK_DEPTH = 32
_ENGINE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = ("contextlib.py", "<frozen runpy>")


class Site(NamedTuple):
    """One frame of a creation stack."""

    file: str
    line: int
    function: str


@lru_cache(maxsize=4096)
def _user_path(filename: str) -> str | None:
    if filename.startswith(_ENGINE) or filename.endswith(_PLUMBING):
        return None
    return filename if filename.startswith("<") else os.path.abspath(filename)


@lru_cache(maxsize=4096)
def _shared(sites: tuple[tuple[str, int, str], ...]) -> tuple[Site, ...]:
    return tuple(Site(*site) for site in reversed(sites))


def capture() -> tuple[Site, ...]:
    """Return the caller's stack without the engine's own frames, outermost first."""
    sites: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(sites) < MAX_STACK_DEPTH:
        code = frame.f_code
        path = _user_path(code.co_filename)
        if path is not None:
            sites.append((path, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return _shared(tuple(sites))
