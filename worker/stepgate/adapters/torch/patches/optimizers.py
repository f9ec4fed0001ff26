"""Patches on optimizers and on GradScaler: where an update is judged, dropped and counted."""

import sys
from collections.abc import Callable, Hashable
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch._internals import hidden_from_compiler
from stepgate.adapters.torch.checks.non_finite import PLAIN, Update
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.distributed.peers import ReplayStopped
from stepgate.adapters.torch.modes import Args, Kwargs, hide_frames
from stepgate.adapters.torch.optimizers import weights_of
from stepgate.adapters.torch.patches.calls import open_call
from stepgate.adapters.torch.patches.following import enter, is_replaying, leave, session
from stepgate.adapters.torch.patches.wrapping import Function, wrap
from stepgate.adapters.torch.sites import stack_at

_SCHEDULER_ROOTS = ("LRScheduler", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau")
"""All others call the first one's `__init__`."""


class Stepping:
    """One update: a call of an optimizer's `step`, and any that it makes of others."""

    current: "Stepping | None" = None
    scaler: Any = None
    """The GradScaler that has the say over the update in progress."""
    count = 0

    def __init__(
        self, optimizer: Any, frame: FrameType, describe: Callable[[], Update] | None = None
    ) -> None:
        """With `describe`, it is judged only once it comes to step some other optimizer."""
        self.optimizer = optimizer
        self.code = frame.f_code
        self.describe = describe
        self.nested = 0
        self.judged = self._skipping = False
        self._hidden: list[tuple[Tensor, Tensor]] = []

    def judge(self, caller: FrameType, update: Update | None = None) -> None:
        if update is None:
            update = self.describe() if self.describe else self._under_scaler()
        self.judged = True
        self._skipping = bool(session.before_update(self.optimizer, caller, update))

    def hide_gradients(self, optimizer: Any) -> None:
        """An optimizer leaves a weight with no gradient alone, and its momentum too."""
        for weight in weights_of(optimizer) if self._skipping else ():
            if weight.grad is not None:
                self._hidden.append((weight, weight.grad))
                weight.grad = None

    def show_gradients(self) -> None:
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient

    def _under_scaler(self) -> Update:
        """A fused optimizer is called even on an overflow, and is handed the news as a tensor."""
        if Stepping.scaler is None:
            return PLAIN
        found_inf = getattr(self.optimizer, "found_inf", None)
        scaled = getattr(self.optimizer, "grad_scale", None) is not None
        dropped = False if found_inf is None else found_inf
        return Update(dropped, scale_of(Stepping.scaler), still_scaled=scaled)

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
                    self.hide_gradients(self.optimizer)
                finally:
                    leave()
            return loss

        return hidden_from_compiler(evaluate, and_callees=False)  # type: ignore[no-any-return]

    def finish(self, caller: FrameType, unjudged: Update | None = None) -> None:
        if not self.judged:
            self.judge(caller, unjudged)
        self.show_gradients()
        session.after_update(self.optimizer)


def scale_of(scaler: Any) -> float | Tensor:
    return 1.0 if (scale := _internals.scale_of(scaler)) is None else scale


def install() -> None:
    wrap(Optimizer, "__init__", _made)
    for owner in (nn.Module, Optimizer):
        wrap(owner, "zero_grad", _zero_grad)
    for scheduler in (LRScheduler, *LRScheduler.__subclasses__()):
        if "__init__" in vars(scheduler) and scheduler.__name__ in _SCHEDULER_ROOTS:
            wrap(scheduler, "__init__", _scheduler_made)
    wrap(GradScaler, "scale", _scale)
    wrap(GradScaler, "step", _scaled_step)
    register_optimizer_step_pre_hook(_internals.never_inlined(_before_step))
    register_optimizer_step_post_hook(_internals.never_inlined(_after_step))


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


def _scheduler_made(original: Function) -> Function:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        if not is_dynamo_compiling() and isinstance(self, Hashable):
            session.frame.settings.schedulers.add(self)
            session.frame.settings.schedule_line = next(iter(stack_at(sys._getframe(1))), None)

    return init


def _zero_grad(original: Function) -> Function:
    """It would take the tape's mode many calls, and tell it nothing."""

    def zero_grad(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if not ((session.listening or session.frame.tape.passes) and enter()):
            return original(self, *args, **kwargs)
        try:
            result = original(self, *args, **kwargs)
            if session.frame.tape.passes and Stepping.current is None:
                session.gradients_cleared(self)
            return result
        finally:
            leave()

    return zero_grad


@hidden_from_compiler
def _before_step(optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if context.replay is not None and is_replaying():
        raise ReplayStopped("it steps an optimizer before its backward pass")
    frame = sys._getframe(1)
    if context.entry is not None:
        open_call(frame)
    if not enter(True):
        if _internals.backward_pass() != -1:
            session.update_in_backward(optimizer)
        return None
    try:
        outer = Stepping.current
        # An update that raised never reached the hook that ends it.
        if outer is not None and _is_running(outer.code, frame.f_back):
            outer.nested += 1
            if optimizer is not outer.optimizer:
                session.machine.expected.discard(id(optimizer))  # The outer one stands for it.
            if outer.describe is not None:
                if not outer.judged:
                    outer.judge(frame)
                outer.hide_gradients(optimizer)
            return None
        update = Stepping.current = Stepping(optimizer, frame)
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": update.around(closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], update.around(args[1]), *args[2:]), kwargs
        update.judge(frame)
        update.hide_gradients(optimizer)
        return None
    finally:
        leave()


@hidden_from_compiler
def _after_step(optimizer: Any, args: Args, kwargs: Kwargs) -> None:
    update = Stepping.current
    if update is None or not context.idle or get_ident() != context.thread:
        return
    if update.nested:
        update.nested -= 1
        if update.describe is not None:
            update.show_gradients()
        return
    Stepping.current = None
    Stepping.count += 1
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
        if not is_dynamo_compiling() and self.is_enabled() and enter():
            session.scaling(outputs)
            session.frame.scalers.add(self)
            leave()
        return original(self, outputs)

    return scale


def _scaled_step(original: Function) -> Function:
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self.is_enabled() or not _before_scaled_step():
            return original(self, optimizer, *args, **kwargs)
        Stepping.scaler, count = self, Stepping.count
        try:
            result = original(self, optimizer, *args, **kwargs)
            if Stepping.count == count:
                _dropped(optimizer, self, sys._getframe(1))
            return result
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            Stepping.scaler = None

    return step


@hidden_from_compiler
def _before_scaled_step() -> bool:
    """Return whether this is the outermost step of an update that is followed."""
    frame, outer = sys._getframe(1), Stepping.current
    open_call(frame)
    if (outer and outer.describe and _is_running(outer.code, frame)) or not enter(claims=True):
        return False
    session.listening = False
    leave()
    return True


@hidden_from_compiler
def _dropped(optimizer: Any, scaler: Any, caller: FrameType) -> None:
    """A step that the scaler drops still counts."""
    if enter():
        try:
            # Accelerate and Lightning hand the scaler a stand-in for the optimizer.
            known = session.updates.optimizers.known
            while id(optimizer) not in known and hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            Stepping(optimizer, caller).finish(caller, Update(True, scale_of(scaler)))
        finally:
            leave()
