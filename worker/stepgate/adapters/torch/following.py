"""The process's one session, and the mode that tapes torch functions for it between hooks."""

import threading
from threading import get_ident
from typing import Any

from torch import Tensor
from torch._C import _len_torch_function_stack as modes_on

from stepgate.adapters.torch.focus import focus
from stepgate.adapters.torch.modes import (
    Args,
    Kwargs,
    Mode,
    caller,
    hidden_from_compiler,
    hide_frames,
    name_of,
    relay,
    written,
)
from stepgate.adapters.torch.session import Session
from stepgate.adapters.torch.tape import draws_numbers, random_state

_GRADIENT = Tensor.grad

session = Session()


class _Taper(Mode):
    """Tapes the torch functions that are called outside any module."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if getattr(func, "__self__", None) is _GRADIENT:
            return func(*args)
        kwargs, frame = kwargs or {}, caller()
        state = target = None
        if followed := focus.idle and session.listening and get_ident() == focus.thread:
            focus.idle = False
        try:
            if followed:
                if session.manual.pending and not name_of(func).startswith("requires_grad"):
                    target = written(func, args, kwargs)
                if target is not None and session.before_write(target, frame):
                    session.after_write()
                    return None if func.__name__.startswith("__set") else target
                state = random_state() if draws_numbers(func) else None
            try:
                result = relay(frame)(func, args, kwargs)
            except BaseException as error:
                if followed:
                    session.function_failed(func, args, kwargs, frame)
                hide_frames(error, 2)
                raise
            if target is not None and session.manual.begun:
                session.after_write()
            elif followed and (type(result) is Tensor or _is_op(func, args, kwargs, result)):
                session.after_function(func, args, kwargs, result, frame, state)
            return result
        finally:
            if followed:
                focus.idle = True


def _is_op(func: Any, args: Args, kwargs: Kwargs, result: Any) -> bool:
    if result is None:
        return written(func, args, kwargs) is not None
    if isinstance(result, tuple | list):
        return any(isinstance(each, Tensor) for each in result[:4])
    return isinstance(result, Tensor)


taper = _Taper()


@hidden_from_compiler
def enter(claims: bool = False) -> bool:
    """Begin following a call, unless it is inside another or on another thread.

    A call that only training makes `claims` the focus for its thread, if no other trains.
    """
    if not focus.idle or session.ended:
        return False
    if get_ident() != focus.thread:
        if not claims or (session.steps.backwards and _is_alive(focus.thread)):
            return False
        focus.thread = get_ident()
    focus.idle = False
    if modes_on():
        taper.off()
    return True


@hidden_from_compiler
def leave() -> None:
    focus.idle = True
    if session.listening and not session.frame.compiled:
        taper.on()


def _is_alive(ident: int) -> bool:
    return any(thread.ident == ident for thread in threading.enumerate())


def after_fork() -> None:
    """A child that loads data must not be slowed, and one of a worker must not speak for it."""
    taper.off()
    focus.reset()
    session.listening = False
    session.ended |= session.agent is not None
