"""Hooks on optimizers and on GradScaler: where an update is judged, dropped and counted."""

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepgate.adapters.torch.focus import focus
from stepgate.adapters.torch.following import enter, leave, session
from stepgate.adapters.torch.modes import Args, Kwargs, hidden_from_compiler, hide_frames
from stepgate.adapters.torch.updates import weights_of
from stepgate.adapters.torch.wrapping import Function, wrap


class _Update:
    """One call of an optimizer's `step`."""

    def __init__(self, optimizer: Any, step_frame: FrameType) -> None:
        self.optimizer = optimizer
        self.code = step_frame.f_code
        self.nested = 0
        self.judged = False
        self._hidden: list[tuple[Tensor, Tensor]] = []

    def judge(self, caller: FrameType) -> None:
        self.judged = True
        if session.before_update(self.optimizer, caller, _state.scaled):
            # An optimizer leaves a weight with no gradient alone, and its momentum too.
            for weight in weights_of(self.optimizer):
                if weight.grad is not None:
                    self._hidden.append((weight, weight.grad))
                    weight.grad = None

    def around(self, closure: Function) -> Function:
        """With a closure, the gradients exist only once the optimizer has called it."""

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            if enter():
                session.before_closure(again=self.judged)
                leave()
            loss = closure(*args, **kwargs)
            if enter():
                try:
                    self.judge(sys._getframe(1))
                finally:
                    leave()
            return loss

        return hidden_from_compiler(evaluate, and_callees=False)  # type: ignore[no-any-return]

    def finish(self, caller: FrameType) -> None:
        if not self.judged:
            session.before_update(self.optimizer, caller, _state.scaled)
        for weight, gradient in self._hidden:
            weight.grad = gradient
        session.after_update(self.optimizer)


class _State:
    update: _Update | None = None
    scaled = False
    """Whether a GradScaler has the say over the update in progress."""
    stepped = False


_state = _State()


def install() -> None:
    wrap(Optimizer, "__init__", _made)
    wrap(GradScaler, "scale", _scale)
    wrap(GradScaler, "step", _scaled_step)
    for hook in (_before_step, _after_step):
        hook._torchdynamo_disable = True  # A compiled optimizer must call these, not inline them.
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _made(original: Function) -> Function:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        followed = not is_dynamo_compiling() and enter(claims=True)
        try:
            original(self, *args, **kwargs)
            if followed:
                session.optimizer_made(self)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                leave()

    return init


@hidden_from_compiler
def _before_step(optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if not enter(True):
        return None
    try:
        frame, outer = sys._getframe(1), _state.update
        # An update that raised never reached the hook that ends it.
        if outer is not None and _is_running(outer.code, frame.f_back):
            outer.nested += 1
            if optimizer is not outer.optimizer:
                session.steps.updates.nested(optimizer)
            return None
        update = _state.update = _Update(optimizer, frame)
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": update.around(closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], update.around(args[1]), *args[2:]), kwargs
        update.judge(frame)
        return None
    finally:
        leave()


@hidden_from_compiler
def _after_step(optimizer: Any, args: Args, kwargs: Kwargs) -> None:
    update = _state.update
    if update is None or not focus.idle or get_ident() != focus.thread:
        return
    if update.nested:
        update.nested -= 1
        return
    _state.update, _state.stepped = None, True
    followed = enter()
    try:
        update.finish(sys._getframe(1))
    finally:
        if followed:
            leave()


def _is_running(code: Any, frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def _scale(original: Function) -> Function:
    def scale(self: Any, outputs: Any) -> Any:
        if not is_dynamo_compiling() and self._enabled and enter():
            session.scaling(outputs)
            leave()
        return original(self, outputs)

    return scale


def _scaled_step(original: Function) -> Function:
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self._enabled or not enter(claims=True):
            return original(self, optimizer, *args, **kwargs)
        session.listening = False
        leave()
        _state.scaled, _state.stepped = True, False
        try:
            result = original(self, optimizer, *args, **kwargs)
            _after_scaled_step(optimizer, sys._getframe(1))
            return result
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            _state.scaled = False

    return step


@hidden_from_compiler
def _after_scaled_step(optimizer: Any, caller: FrameType) -> None:
    """A step that the scaler drops still counts."""
    session.steps.scaler_skips = 0 if _state.stepped else session.steps.scaler_skips + 1
    if not _state.stepped and enter():
        try:
            # Accelerate and Lightning hand the scaler a stand-in for the optimizer.
            while id(optimizer) not in session.steps.updates.known and hasattr(
                optimizer, "optimizer"
            ):
                optimizer = optimizer.optimizer
            _Update(optimizer, caller).finish(caller)
        finally:
            leave()
