"""See torch functions and kernels, and leave the user's modes, warnings and stacks alone."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch.overrides import TorchFunctionMode, handle_torch_function

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch._internals import (
    function_modes_on,
    pop_function_mode,
    push_function_mode,
)

MAX_CALL_SITES = 50_000

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_DISPATCHER = handle_torch_function.__code__
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
) | {"__setitem__", "__set__"}
_relays: dict[tuple[int, int], tuple[Callable[..., Any], CodeType]] = {}


class FunctionMode(TorchFunctionMode):  # type: ignore[misc]
    """A mode that may be switched on and off anywhere, since it keeps below the user's own."""

    def on(self) -> None:
        if not function_modes_on():
            push_function_mode(self)
            return
        modes = _pop_all()
        if self not in modes:
            # The mode of `set_default_device` insists on the bottom of the stack.
            modes.insert(int(hasattr(modes[0], "old_device")), self)
        for mode in modes:
            push_function_mode(mode)

    def off(self) -> bool:
        """Return whether it was on."""
        if not function_modes_on():
            return False
        top = pop_function_mode()
        # PyTorch puts a mode back after its handler, so one that was switched on in there is twice.
        found = function_modes_on() > 0 and self.off()
        if top is self:
            return True
        push_function_mode(top)
        return found


class KernelMode(_internals.DispatchMode):  # type: ignore[misc]
    """The same for kernels. It is never entered, since that would set flags that others read."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under it, and skipping would import the compiler.

    def on(self) -> None:
        modes = _pop_dispatch_modes()
        for mode in modes if self in modes else [self, *modes]:
            _internals.push_dispatch_mode(mode)

    def off(self) -> bool:
        modes = _pop_dispatch_modes()
        for mode in modes:
            if mode is not self:
                _internals.push_dispatch_mode(mode)
        return self in modes


def _pop_all() -> list[Any]:
    return [pop_function_mode() for _ in range(function_modes_on())][::-1]


def _pop_dispatch_modes() -> list[Any]:
    return [_internals.pop_dispatch_mode() for _ in range(_internals.dispatch_modes_on())][::-1]


class without_modes:
    """Set aside every function mode, for work of ours in the middle of the user's."""

    __slots__ = ("_kernels", "_modes", "_others")

    def __init__(self, *, kernels: bool = False) -> None:
        self._kernels = kernels

    def __enter__(self) -> None:
        self._modes = _pop_all() if function_modes_on() else ()
        on_kernels = self._kernels and _internals.dispatch_modes_on()
        self._others = _pop_dispatch_modes() if on_kernels else ()

    def __exit__(self, *error: object) -> None:
        if function_modes_on():  # Work that was cut short may have left one on.
            _pop_all()
        for mode in self._modes:
            push_function_mode(mode)
        for mode in self._others:
            _internals.push_dispatch_mode(mode)


def caller() -> FrameType:
    """From a mode's handler, return the frame that called the torch function."""
    frame = sys._getframe(2)
    if frame.f_code is _DISPATCHER and frame.f_back and frame.f_back.f_back:
        return frame.f_back.f_back
    return frame


# Its first argument has the name by which `usercode.is_ours` knows it.
_RELAY = (lambda stepgate_relayed, args, kwargs: stepgate_relayed(*args, **kwargs)).__code__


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
