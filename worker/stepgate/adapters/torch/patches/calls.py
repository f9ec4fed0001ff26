"""Patches on calls of modules, of custom autograd functions and of compiled functions."""

import functools
import sys
from contextlib import ExitStack
from threading import get_ident
from traceback import walk_stack
from types import FrameType, FunctionType
from typing import Any
from weakref import ref

import torch
import wrapt
from torch import nn
from torch.compiler import is_dynamo_compiling

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.entries import Entry
from stepgate.adapters.torch.capture.scan import Scan
from stepgate.adapters.torch.capture.trace import Trace
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.names import unwrapped, wrapper_attribute
from stepgate.adapters.torch.patches.following import enter, is_replaying, leave, session, taper
from stepgate.adapters.torch.patches.wrapping import Function, ending, wrap

_loops: dict[int, ref[nn.Module]] = {}
"""The modules that have been seen to make a backward pass or an update inside their `forward`."""


def install() -> None:
    wrap(nn.Module, "__call__", functools.partial(_taped, of_module=True))
    wrap(torch.autograd.Function, "apply", functools.partial(_taped, of_module=False))
    wrap(nn.Module, "to_empty", _to_empty)
    wrap(nn.Module, "train", _train)
    _internals.keep_hiding_callees()
    wrapt.register_post_import_hook(_patch_compiler, _internals.COMPILER_FRAMES)


@_internals.hidden_from_compiler
def _is_see_through(module: nn.Module) -> bool:
    """Whether a module is a part of the training loop, so that the calls inside it are taped.

    Lightning sends a wrapper's `forward` to `training_step`. DeepSpeed's engine does its own
    bookkeeping around the model's.
    """
    if _loops and id(module) in _loops:
        return True
    if wrapper_attribute(type(module)) is not None:
        if hasattr(type(module), "_take_model_step"):
            return True
        module = unwrapped(module)
    return getattr(module.__dict__.get("forward"), "__name__", "") == "wrapped_forward"


def _trace_here() -> Any:
    """Return the trace that this thread works for, which may be a device's own in backward."""
    trace = context.trace
    own = get_ident() == context.thread or _internals.backward_pass() != -1
    return trace if trace is not None and own else None


@_internals.hidden_from_compiler
def _looking(scan: Scan | None, module: nn.Module | None, trace: Trace | None) -> ExitStack:
    """Switch both on. The scan lies above the trace, which so never sees its extra calls."""
    with ExitStack() as stack:
        if scan is not None:
            stack.enter_context(scan.active())
            if module is not None:
                stack.enter_context(scan.inside(module))
        if trace is not None:
            stack.enter_context(trace.active())
        return stack.pop_all()


@_internals.hidden_from_compiler
def _leave_scan() -> None:
    """It does not look inside compiled code, or at a training loop inside a module."""
    if context.scan is not None and get_ident() == context.thread:
        context.scan.leave()


def _taped(original: Function, *, of_module: bool) -> Function:
    """Wrap the call of a module, or the `apply` of a custom autograd function."""
    traced = Trace.module if of_module else Trace.custom

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (context.compiled and context.replay is None):
            return original(self, *args, **kwargs)  # The compiler would take up any call of ours.
        if not of_module and self.__name__ == _internals.DDP_SINK and is_replaying():
            return args[1:]  # Its backward op would start DDP's reducer.
        followed = False
        try:
            wanted = context.idle and not (
                context.compiled or (of_module and _is_see_through(self))
            )
            if not (followed := wanted and enter()):
                trace = None if context.trace is None else _trace_here()
                if context.scan is None or not of_module or get_ident() != context.thread:
                    if trace is None:
                        return original(self, *args, **kwargs)
                    return traced(trace, original, self, args, kwargs)
                with context.scan.inside(self):
                    if trace is None:
                        return original(self, *args, **kwargs)
                    return traced(trace, original, self, args, kwargs)
            if (entry := session.before_call(self, args, kwargs, sys._getframe(1))) is None:
                return original(self, *args, **kwargs)
            context.entry = entry
            live, scan = session.frame.live, session.checks.early.scan
            if live is None and scan is None:
                result = original(self, *args, **kwargs)
            else:
                with _looking(scan, self if of_module else None, live):
                    if live is None:
                        result = original(self, *args, **kwargs)
                    else:
                        result = traced(live, original, self, args, kwargs)
            _returned(entry, result)
            return result
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                context.entry = None
                leave()

    return call


def _compiled(compiled: Function) -> Function:
    """Wrap what torch.compile returns. Our modes must be off inside, or it would trace them."""

    def counted(*args: Any, **kwargs: Any) -> Any:
        context.compiled += 1
        try:
            return compiled(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            context.compiled -= 1

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        own = get_ident() == context.thread or _internals.backward_pass() != -1
        if is_dynamo_compiling() or context.compiled or not own:
            return compiled(*args, **kwargs)
        followed, silenced = context.idle and enter(), False
        try:
            silenced = not followed and taper.off()
            _leave_scan()
            entry = session.before_call(call, args, kwargs, sys._getframe(1)) if followed else None
            trace = context.trace
            if entry is not None:
                context.entry, trace = entry, session.frame.live
            if trace is None:
                result = counted(*args, **kwargs)
            else:
                with trace.active():
                    result = trace.compiled(counted, args, kwargs)
            if entry is not None:
                _returned(entry, result)
            return result
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                context.entry = None
                leave()
            elif silenced:
                taper.on()

    _internals.stand_for_compiled(call, compiled)
    _internals.hidden_from_compiler(counted, and_callees=False)
    return _internals.hidden_from_compiler(call, and_callees=False)  # type: ignore[no-any-return]


@_internals.hidden_from_compiler
def _returned(entry: Entry, result: Any) -> None:
    if context.entry is entry:
        context.entry = None
        session.after_call(entry, result)


@_internals.hidden_from_compiler
def open_call(frame: FrameType | None) -> Entry | None:
    """A backward pass or an update has come inside a taped call, so that call is part of the loop.

    What it calls from here on is followed, and so is all that it calls next time. Return its entry.
    """
    entry = context.entry
    if entry is None or get_ident() != context.thread or _internals.backward_pass() != -1:
        return None
    _leave_scan()
    if context.trace is not None:
        context.trace.off()
        context.trace.is_whole = False
    context.entry, context.trace, context.idle, entry.made = None, None, True, []
    while frame is not None:
        if frame.f_code is nn.Module.__call__.__code__ and frame.f_locals["of_module"]:
            key = id(module := frame.f_locals["self"])
            _loops[key] = ref(module, lambda _, key=key: _loops.pop(key, None))  # type: ignore[misc]
        frame = frame.f_back
    return entry  # type: ignore[no-any-return]


def _patch_compiler(frames: Any) -> None:
    def optimizing(original: Function) -> Function:
        def optimize(self: Any, function: Any) -> Any:
            made = original(self, function)
            return _compiled(made) if isinstance(made, FunctionType) else made

        return optimize

    def choosing(original: Function) -> Function:
        def choose(callback: Any) -> Any:
            # Only a function that was compiled before `connect` gets here with no wrapper of ours.
            if callback and not context.compiled and not is_replaying():
                taper.silenced |= taper.off() or context.idle
                _leave_scan()
                if context.trace is not None:
                    context.trace.off()
                    context.trace.is_whole, context.trace.has_compiled = False, True
            return original(callback)

        return _internals.hidden_from_compiler(choose)  # type: ignore[no-any-return]

    if name := _internals.missing(Feature.COMPILED):
        # The job's first call of `compile` may be what is importing the compiler.
        if any(frame.f_code is torch.compile.__code__ for frame, _ in walk_stack(sys._getframe())):
            session.fail(Feature.COMPILED.lost(name))
        wrap(torch, "compile", functools.partial(ending, Feature.COMPILED, session.fail))
        return
    wrap(getattr(frames, _internals.COMPILING_CONTEXT), "__call__", optimizing)
    setattr(frames, _internals.COMPILER_ENTRY, choosing(getattr(frames, _internals.COMPILER_ENTRY)))


def _to_empty(original: Function) -> Function:
    def to_empty(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        session.left_empty(self, recurse=kwargs.get("recurse", True))
        return result

    return to_empty


def _train(original: Function) -> Function:
    def train(self: Any, mode: bool = True) -> Any:
        if not is_dynamo_compiling() and context.replay is None:
            session.mode_set(self, mode, sys._getframe(1))
        try:
            return original(self, mode)
        except BaseException as error:
            hide_frames(error)
            raise

    return train
