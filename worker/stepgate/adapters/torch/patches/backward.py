"""Patches on backward passes."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.patches.calls import open_call
from stepgate.adapters.torch.patches.following import enter, is_replaying, leave, session
from stepgate.adapters.torch.patches.wrapping import Function, wrap


def install() -> None:
    wrap(Tensor, "backward", _backward)
    wrap(torch.autograd, "backward", _backward)
    wrap(torch.autograd, _internals.ENGINE_CALL, _engine)
    _internals.follow_saving_hooks(wrap)


def _backward(original: Function) -> Function:
    """This takes the tape's mode off, which `_engine` is too far inside to do."""

    def backward(*args: Any, **kwargs: Any) -> Any:
        followed = False
        try:
            if not is_dynamo_compiling():
                within = context.entry and open_call(sys._getframe(1))
                if followed := context.idle and enter(claims=True):
                    context.awaits_engine = within or True
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                context.awaits_engine = False
                leave()

    return backward


def _engine(original: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        found, failed, entered = None, True, False
        try:
            if is_replaying():
                return context.replay.engine_called(original, args, kwargs)
            accumulates = bool(kwargs.get("accumulate_grad"))
            awaited, context.awaits_engine = context.awaits_engine, False
            if awaited or (entered := not args[3] and context.idle and enter()):
                within = None if isinstance(awaited, bool) else awaited
                found = session.before_backward(args[0], args[1], _caller(), accumulates, within)
            trace = context.trace if found is None else found.trace
            if trace is None or (found is None and _internals.backward_pass() == -1):
                result = original(*args, **kwargs)
            else:
                with trace.active():
                    result = original(*args, **kwargs)
            failed = False
            if found is not None and not accumulates:
                session.handed_on(result)
            return result
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if found is not None:
                session.after_backward(found, failed=failed, retained=bool(args[2]))
            if entered:
                leave()

    return run


@_internals.hidden_from_compiler
def _caller() -> FrameType:
    """Return the frame that asked for the pass."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _ON_THE_WAY:
        frame = frame.f_back
    return frame


_ON_THE_WAY = ("torch.autograd", "torch._tensor", __name__)
