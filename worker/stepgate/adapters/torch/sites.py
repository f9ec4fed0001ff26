"""Where a call was made: the script's lines, and its variables for what it passed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from stepgate.agent.usercode import MAX_FRAMES, is_user_file, locals_of
from stepgate_common.frame import Location

NEAR_FRAMES, FAR_FRAMES = 10, 200
"""How far up the stack the monitor looks for the script's lines, and how far a trace does."""
MAX_LISTED = 64
"""Longer lists and dicts are not searched for a name."""

Site = list[tuple[CodeType, int]]
"""A stack, innermost first, as cheaply as it can be noted: code, and the offset in it."""
Stack = tuple[Location, ...]

_SHARDING = tuple(
    os.path.join(*path.split("/"))
    for path in (
        "torch/distributed/fsdp/",
        "torch/distributed/_composable/",
        "torch/nn/parallel/distributed.py",
        "deepspeed/runtime/zero/",
    )
)
_ZERO_LINEAR = os.path.join("zero", "linear.py")
_PATCHES = os.path.join(os.path.dirname(__file__), "patches")


def site_of(frame: FrameType | None, depth: int = NEAR_FRAMES) -> Site:
    site = []
    while frame is not None and depth:
        site.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
        depth -= 1
    return site


def stack_of(site: Site) -> Stack:
    """Return the script's lines in a site."""
    return _without_repeats(
        Location(code.co_filename, _line_at(code, offset), code.co_name)
        for code, offset in site
        if is_user_file(code.co_filename)
    )


@lru_cache(maxsize=4096)
def _line_at(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), 0) or 0


def stack_at(frame: FrameType | None, limit: FrameType | None = None) -> Stack:
    """Return the script's lines from a frame up to `limit`."""
    found = []
    for _ in range(FAR_FRAMES):
        if frame is None or frame is limit:
            break
        if is_user_file(file := frame.f_code.co_filename):
            found.append(Location(file, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return _without_repeats(found)


def _without_repeats(lines: Iterable[Location]) -> Stack:
    stack: list[Location] = []
    for at in lines:
        if at not in stack[-1:]:  # A relay repeats its caller.
            stack.append(at)
    return tuple(stack[:MAX_FRAMES])


def is_sharding_code(frame: FrameType | None) -> bool:
    """Whether a call is FSDP's, DDP's or ZeRO's own work, and not that of a module in them."""
    while frame is not None:
        if (verdict := _sharding(frame.f_code.co_filename)) is not None:
            return verdict
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _sharding(file: str) -> bool | None:
    if any(part in file for part in _SHARDING):
        return not file.endswith(_ZERO_LINEAR)
    ends_search = file.startswith(_PATCHES) and not file.endswith("collectives.py")
    return False if ends_search or is_user_file(file) else None


def user_frames(frame: FrameType | None, depth: int) -> Iterator[FrameType]:
    while frame is not None and depth:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame, depth = frame.f_back, depth - 1


def listed(value: Any) -> Sequence[tuple[Any, Any]]:
    """Return the keys and items of a short list, tuple or dict."""
    if type(value) not in (list, tuple, dict) or len(value) > MAX_LISTED:
        return ()
    return list(value.items() if type(value) is dict else enumerate(value))


def script_names(things: Sequence[Any], frame: FrameType | None) -> tuple[str, ...]:
    """Return what the nearest of the script's frames call each of these; "" where none does."""
    names = dict.fromkeys(map(id, things), "")
    for each in user_frames(frame, NEAR_FRAMES):
        variables = locals_of(each)
        held = [item for _, value in variables for item in listed(value)]
        own = [item for name, value in variables if name == "self" for item in _fields(value)]
        for name, value in (*variables, *held, *own, *list(each.f_globals.items())):
            if (
                names.get(id(value)) == ""
                and isinstance(name, str)
                and name.strip("_").isidentifier()
            ):
                names[id(value)] = name
        if all(names.values()):
            break
    return tuple(names[id(thing)] for thing in things)


def _fields(value: Any) -> list[tuple[str, Any]]:
    return list(getattr(value, "__dict__", {}).items())
