"""See each call of a torch function, and leave the user's modes, warnings and stacks alone."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch._C import _len_torch_function_stack, _pop_torch_function_stack
from torch._C import _push_on_torch_function_stack as _push
from torch.overrides import TorchFunctionMode, handle_torch_function

from stepgate.agent.usercode import is_user_file
from stepgate_protos.frame import Location

MAX_CALL_SITES = 50_000
NEAR_FRAMES = 10
"""How far up the stack the cheap path looks for the user's lines."""

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Site = list[tuple[CodeType, int]]
"""A stack, innermost first, as cheaply as it can be noted: code, and the offset in it."""

_DISPATCHER = handle_torch_function.__code__
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
) | {"__setitem__", "__set__"}
_relays: dict[tuple[int, int], tuple[Callable[..., Any], CodeType]] = {}


class Mode(TorchFunctionMode):  # type: ignore[misc]
    """A mode that may be switched on and off anywhere, since it keeps below the user's own."""

    def on(self) -> None:
        if not _len_torch_function_stack():
            _push(self)
            return
        modes = _pop_all()
        if self not in modes:
            # The mode of `set_default_device` insists on the bottom of the stack.
            modes.insert(int(hasattr(modes[0], "old_device")), self)
        for mode in modes:
            _push(mode)

    def off(self) -> bool:
        """Return whether it was on."""
        if not _len_torch_function_stack():
            return False
        top = _pop_torch_function_stack()
        if top is self:
            return True
        found = self.off()
        _push(top)
        return found


def _pop_all() -> list[Any]:
    return [_pop_torch_function_stack() for _ in range(_len_torch_function_stack())][::-1]


@contextmanager
def without_modes() -> Iterator[None]:
    """Set aside every function mode, for work of ours in the middle of the user's."""
    modes = _pop_all()
    try:
        yield
    finally:
        for mode in modes:
            _push(mode)


def caller() -> FrameType:
    """From a mode's handler, return the frame that called the torch function."""
    frame = sys._getframe(2)
    if frame.f_code is _DISPATCHER and frame.f_back and frame.f_back.f_back:
        return frame.f_back.f_back
    return frame


_RELAY = (lambda func, args, kwargs: func(*args, **kwargs)).__code__


def relay(frame: FrameType) -> Callable[..., Any]:
    """Return `call(func, args, kwargs)`, which seems to be on the line that `frame` is on.

    A warning names the caller's line, and is filtered by its module. That must not become ours.
    """
    code = frame.f_code
    key = id(code), frame.f_lasti
    if (found := _relays.get(key)) is None:
        if len(_relays) >= MAX_CALL_SITES:
            _relays.clear()
        there = _RELAY.replace(
            co_filename=code.co_filename, co_firstlineno=frame.f_lineno or 1, co_name=code.co_name
        )
        found = _relays[key] = FunctionType(there, frame.f_globals), code
    return found[0]


def hide_frames(error: BaseException, count: int = 1) -> None:
    """Drop our frames from a traceback. Follow it with a bare `raise`, which adds none."""
    for _ in range(count):
        if error.__traceback__ is not None:
            error.__traceback__ = error.__traceback__.tb_next


def site_of(frame: FrameType | None, depth: int = NEAR_FRAMES) -> Site:
    site = []
    while frame is not None and depth:
        site.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
        depth -= 1
    return site


def stack_of(site: Site) -> tuple[Location, ...]:
    """Return the user's lines in a site."""
    stack: list[Location] = []
    for code, offset in site:
        if is_user_file(code.co_filename):
            lines = (line for start, end, line in code.co_lines() if start <= offset < end)
            at = Location(code.co_filename, next(lines, None) or 0, code.co_name)
            if at not in stack[-1:]:  # A relay repeats its caller.
                stack.append(at)
    return tuple(stack)


def name_of(func: Any) -> str:
    """Return a torch function's name, a property's, or a module's class's."""
    name = getattr(func, "__name__", None) or type(func).__name__
    if name in ("__get__", "__set__"):
        return str(getattr(func.__self__, "__name__", "attribute"))
    return name.strip("_") if name.startswith("__") else name


def written(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Return what a call changes in place: a tensor, a list of them, or None."""
    name = getattr(func, "__name__", "")
    if (name[-1:] == "_" != name[-2:-1]) or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        return args[0] if args else None
    return kwargs.get("out")


def hidden_from_compiler(function: Any, *, and_callees: bool = True) -> Any:
    """Keep torch.compile from compiling one of our functions after a graph break."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if and_callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function
