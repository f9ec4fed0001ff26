"""The process's one session, and the mode that tapes torch functions for it between patches."""

import threading
from contextlib import nullcontext
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from stepgate.adapters.torch._internals import (
    backward_pass,
    function_modes_on,
    hidden_from_compiler,
    jit_is_tracing,
    transforms_are_on,
)
from stepgate.adapters.torch.capture.call_sites import RandomState, draws_numbers
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.devices import accelerator
from stepgate.adapters.torch.modes import (
    Args,
    FunctionMode,
    Kwargs,
    caller,
    hide_frames,
    name_of,
    relay,
    written,
)
from stepgate.adapters.torch.patches.wrapping import Function
from stepgate.adapters.torch.session import TorchSession

_GRADIENT = Tensor.grad
_TESTS = {Tensor.item, Tensor.__float__} | {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("isnan", "isinf", "isfinite")
}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.tolist}

session = TorchSession()


class _Taper(FunctionMode):
    """Tapes the torch functions that are called outside any module."""

    silenced = False
    """Set for good once the compiler runs where we cannot take the mode off in time."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if getattr(func, "__self__", None) is _GRADIENT:
            return func(*args)
        kwargs, frame = kwargs or {}, caller()
        state = trace = weight = None
        followed = context.idle and session.listening and get_ident() == context.thread
        if followed := followed and _is_real():
            context.idle = False
        try:
            if followed and func is torch.autograd.grad and not kwargs.get("create_graph"):
                context.awaits_engine, taped = True, False
            elif taped := followed:
                writes = session.manual.pending and not name_of(func).startswith("requires_grad")
                if writes and (target := written(func, args, kwargs)) is not None:
                    if weight := session.before_write(target, frame):
                        session.after_write()
                        return None if func.__name__.startswith("__set") else target
                    taped = weight is None
                state = RandomState.now(everything=False) if draws_numbers(func) else None
                agent = session.agent
                if taped and agent and (agent.wants_ops or agent.every_op or session.frame.live):
                    trace = session.before_function(args, kwargs, frame)
            try:
                if taped and (scan := session.checks.early.scan) is not None:
                    with nullcontext() if trace is None else trace.active(functions=False):
                        run = (
                            relay(frame) if trace is None else partial(trace.function, frame=frame)
                        )
                        result = scan.function(run, func, args, kwargs, frame)
                elif trace is None:
                    result = relay(frame)(func, args, kwargs)
                else:
                    with trace.active(functions=False):
                        result = trace.function(func, args, kwargs, frame)
            except BaseException as error:
                if taped:
                    session.function_failed(func, args, kwargs, frame)
                hide_frames(error, (2 if trace is None else 4) + (taped and scan is not None))
                raise
            if weight is not None:
                session.after_write()
            elif taped:
                if func in _TESTS and args:
                    session.after_test(args[0], result)
                fresh = type(result) is Tensor and not kwargs and not (args and result is args[0])
                target = None if fresh else written(func, args, kwargs)
                if fresh or target is not None or _has_tensor(result):
                    session.after_function(func, (args, kwargs), result, frame, (state, target))
                elif func in _EXPORTS and args:
                    session.after_export(args[0])
            return result
        finally:
            if followed:
                context.idle, context.awaits_engine = True, False


def _has_tensor(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return any(isinstance(each, Tensor) for each in result[:4])
    return isinstance(result, Tensor)


def _is_real() -> bool:
    """False inside `torch.func` and `jit.trace`, and while a CUDA graph is captured."""
    if transforms_are_on() or jit_is_tracing():
        return False
    return not (accelerator.module and accelerator.is_capturing())


taper = _Taper()


@hidden_from_compiler
def enter(claims: bool = False) -> bool:
    """Begin following a call, unless it is inside another or on another thread.

    A call that only training makes `claims` the context for its thread, if no other trains.
    """
    if not context.idle or not session.active or not _is_real():
        return False
    if get_ident() != context.thread:
        trains = session.updates.backwards and _is_alive(context.thread)
        if not claims or trains or backward_pass() != -1:
            return False
        context.thread = get_ident()
    context.idle = False
    if function_modes_on():
        taper.off()
    return True


@hidden_from_compiler
def leave() -> None:
    context.idle = True
    if session.listening and not (context.compiled or taper.silenced):
        taper.on()


def is_replaying() -> bool:
    return context.replay is not None and get_ident() == context.thread


def untaped(original: Function) -> Function:
    """Wrap a function whose calls of torch functions and modules are no part of any step."""

    def call(*args: Any, **kwargs: Any) -> Any:
        followed = not is_dynamo_compiling() and enter()
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                leave()

    return call


def _is_alive(ident: int) -> bool:
    return any(thread.ident == ident for thread in threading.enumerate())


def after_fork() -> None:
    """A child that loads data must not be slowed, and one of a worker must not speak for it."""
    taper.off()
    context.reset()
    session.listening = False
    session.active &= session.joined is None
