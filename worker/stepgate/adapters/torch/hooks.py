"""The places where PyTorch is wrapped. Each wrapper only hands over to the session.

Nothing is attached to the user's objects, so they pickle and copy as ever. Code that
torch.compile is tracing passes straight through.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stepgate.adapters.torch import collectives, optimizers
from stepgate.adapters.torch.focus import focus
from stepgate.adapters.torch.following import after_fork, enter, leave, session, taper
from stepgate.adapters.torch.modes import hidden_from_compiler, hide_frames
from stepgate.adapters.torch.recording import call_function, call_module
from stepgate.adapters.torch.wrapping import Function, wrap

_installed = False


def install() -> None:
    """Wrap PyTorch. Nothing connects until the process trains."""
    global _installed
    if _installed:
        return
    _installed = True
    wrap(nn.Module, "__call__", partial(_taped, call_module))
    wrap(torch.autograd.Function, "apply", partial(_taped, call_function))
    wrap(Tensor, "backward", partial(_backward, "gradient"))
    wrap(torch.autograd, "backward", partial(_backward, "grad_tensors"))
    wrap(_BaseDataLoaderIter, "__next__", _fetch)
    for owner in (nn.Module, Optimizer):
        wrap(owner, "zero_grad", _untaped)
    optimizers.install()
    collectives.install()
    wrapt.register_post_import_hook(_notice_compiling, "torch._dynamo.eval_frame")
    sys.modules["torch.multiprocessing.spawn"].sys = _SpawnedSys()  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)
    if "torch._dynamo" in sys.modules:  # Making an optimizer imports it.
        _catch_up()


@contextmanager
def suspended() -> Iterator[None]:
    """Report nothing of what is done inside, since another adapter does."""
    idle, listening = focus.idle, taper.off()
    focus.idle = False
    focus.suspended += 1
    try:
        yield
    finally:
        focus.idle = idle
        focus.suspended -= 1
        if listening:
            taper.on()


def _catch_up() -> None:
    """Find what the script made before it called `connect`."""
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and "param_groups" in vars(each):
            session.optimizer_made(each)
        elif issubclass(type(each), DistributedDataParallel):
            session.steps.replicas.wrappers.add(each)
    if enter(claims=True):
        leave()


def _taped(recorded: Function, original: Function) -> Function:
    """Wrap the call of a module, or the `apply` of a custom autograd function."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        followed = False
        try:
            if not (followed := focus.idle and enter()):
                if focus.recording is None or get_ident() != focus.thread:
                    return original(self, *args, **kwargs)
                return recorded(focus.recording, original, self, args, kwargs)
            entry = session.before_call(self, args, kwargs, sys._getframe(1))
            if entry is None:
                return original(self, *args, **kwargs)
            if (live := session.frame.live) is None:
                result = original(self, *args, **kwargs)
            else:
                with _recording(live):
                    result = recorded(live, original, self, args, kwargs)
            session.after_call(entry, result)
            return result
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                leave()

    return call


@contextmanager
def _recording(live: Any) -> Iterator[None]:
    focus.recording = live
    if not session.frame.compiled:
        live.on()
    try:
        yield
    finally:
        focus.recording = None
        live.off()


def _backward(seeds_name: str, original: Function) -> Function:
    def backward(*args: Any, **kwargs: Any) -> Any:
        followed = not is_dynamo_compiling() and focus.idle and enter(claims=True)
        entry = done = None
        try:
            if followed:
                roots = args[0] if args else kwargs.get("tensors")
                seeds = args[1] if len(args) > 1 else kwargs.get(seeds_name)
                entry = session.before_backward(roots, seeds, sys._getframe(1))
            result = original(*args, **kwargs)
            done = entry
            return result
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                session.after_backward(done)
                leave()

    return backward


def _fetch(original: Function) -> Function:
    def fetch(self: Any) -> Any:
        followed = not is_dynamo_compiling() and enter()
        try:
            if not followed:
                return original(self)
            session.before_fetch()
            began = perf_counter()
            batch = original(self)
            session.after_fetch(self, batch, perf_counter() - began)
            return batch
        except BaseException as error:
            if followed and isinstance(error, StopIteration):
                session.after_fetch(self, None, None)
            hide_frames(error)
            raise
        finally:
            if followed:
                leave()

    return fetch


def _untaped(original: Function) -> Function:
    """Wrap a function that would take the tape's mode many calls, and tell it nothing."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (session.listening and enter()):
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            leave()

    return call


def _notice_compiling(frames: Any) -> None:
    """Take our modes off before compiled code runs, or the compiler would trace them."""
    original = frames._callback_from_stance

    def choose(callback: Any) -> Any:
        if callback and not focus.replaying:
            recording = focus.recording is not None and focus.recording.off()
            session.frame.compiled |= taper.off() or recording or focus.idle
        return original(callback)

    frames._callback_from_stance = hidden_from_compiler(choose)


class _SpawnedSys:
    """`sys` for torch.multiprocessing.spawn, which catches a child's error and calls `exit`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)

    def exit(self, code: Any = None) -> None:
        if isinstance(error := sys.exc_info()[1], Exception):
            with suppress(SystemExit, KeyboardInterrupt):
                session.crashed(error)
        sys.exit(code)
