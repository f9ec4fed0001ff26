"""Patches on process groups and on DDP: which collective a rank is in, and what it sends.

The methods of `ProcessGroup` are wrapped, and not the functions of `torch.distributed`: those may
have been imported by name already, and torch.compile knows them by identity.
"""

import sys
from collections.abc import Iterable
from functools import partial
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import wrapt
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch._internals import hidden_from_compiler
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.distributed.collectives import POINT_TO_POINT, kind_of, of_method
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.modes import Args, Kwargs, hide_frames, without_modes
from stepgate.adapters.torch.patches.following import enter, is_replaying, leave, session, untaped
from stepgate.adapters.torch.patches.wrapping import Function, wrap
from stepgate.adapters.torch.steps.machine import Event, Phase
from stepgate.adapters.torch.tensors import rebuilt

_sends: WeakKeyDictionary[Any, tuple[str, Iterable[int]]] = WeakKeyDictionary()
"""What each send or receive is, by its `Work`. Several may be under way, with different ranks."""


def install() -> None:
    if not dist.is_available() or _internals.missing(Feature.GROUPS):
        return
    for method, member in list(vars(dist.ProcessGroup).items()):
        if (kind := kind_of(method)) and callable(member) and "rendezvous" not in method:
            wrap(dist.ProcessGroup, method, partial(_collective, kind))
    wrap(dist.Work, "wait", partial(_waiting, None))
    wrap(DistributedDataParallel, "__init__", _made)
    wrap(DistributedDataParallel, _internals.BEFORE_DDP_FORWARD, _before_forward)
    wrap(DistributedDataParallel, _internals.AFTER_DDP_FORWARD, _after_forward)
    wrapt.register_post_import_hook(_patch_pipelines, "torch.distributed.pipelining.schedules")


def _collective(kind: str, original: Function) -> Function:
    def begin(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or context.suspended or is_replaying():
            return original(group, *args, **kwargs)
        trace = _announce(kind, partial(original, group), group, args, kwargs)
        try:
            if trace is None:
                work = original(group, *args, **kwargs)
                if kind in POINT_TO_POINT and work is not None:
                    _sends[work] = session.exchanges.last
                return work
            with trace.active(functions=False):
                return original(group, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            _left()

    return begin


@hidden_from_compiler
def _announce(kind: str, method: Any, group: Any, args: Args, kwargs: Kwargs) -> Any:
    """Return the live trace, if nothing else has it on for this collective."""
    if not session.active:
        return None
    with without_modes(kernels=True):
        call = method, args, kwargs
        session.exchanges.before(of_method(kind, group, args, kwargs), call, sys._getframe(2))
        traced = session.agent and session.agent.trace and session.updates.traced(session.agent)
        if traced and context.idle and session.machine.phase is Phase.GRADIENTS:
            traced.collective(of_method(kind, group, args, kwargs), sys._getframe(2))
        outside = context.idle and context.trace is None and get_ident() == context.thread
        forward = session.machine.phase is Phase.FORWARD and kind not in POINT_TO_POINT
        return session.frame.live if outside and forward else None


@hidden_from_compiler
def _left() -> None:
    if session.joined is not None:
        session.joined.collective_done()
    if session.agent is not None:
        session.updates.loading.free()
        if session.listening and context.trace is None and enter():
            leave()


def _waiting(name: str | None, original: Function) -> Function:
    """Wrap a call that waits for other ranks, and begins nothing that all of them count."""

    def wait(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or session.joined is None or context.suspended or is_replaying():
            return original(*args, **kwargs)
        kind, peers = (name, ()) if name else _sends.get(args[0], session.exchanges.last)
        session.joined.collective(kind, 0, peers)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            _left()

    return wait


def _made(original: Function) -> Function:
    waiting = _waiting("broadcast", original)

    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        with without_modes():
            waiting(self, *args, **kwargs)
        session.updates.replicas.wrappers.add(self)

    return init


def _before_forward(original: Function) -> Function:
    """DDP broadcasts its buffers and its bucket order here, from C++. A replay needs none of it."""
    waiting = hidden_from_compiler(_waiting("broadcast", original), and_callees=False)

    def before(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or context.suspended:
            return original(self, *args, **kwargs)
        if is_replaying():
            if not self.device_ids:
                return args, kwargs
            device = torch.device(self.device_type, self.device_ids[0])
            return rebuilt((args, kwargs), lambda v: v.to(device) if isinstance(v, Tensor) else v)
        if torch.is_grad_enabled():
            session.exchanges.forward(self)
        return waiting(self, *args, **kwargs)

    return before


def _after_forward(original: Function) -> Function:
    def after(self: Any, output: Any) -> Any:
        return output if not is_dynamo_compiling() and is_replaying() else original(self, output)

    return after


def _patch_pipelines(schedules: Any) -> None:
    """A schedule first runs its stages on made-up inputs, to learn their shapes."""

    def initialising(original: Function) -> Function:
        quiet = untaped(original)

        def initialise(*args: Any, **kwargs: Any) -> Any:
            if session.updates.optimizers.known and enter():
                try:
                    session.block(Event.RECEIVE)
                finally:
                    leave()
            return quiet(*args, **kwargs)

        return initialise

    owner, name = _internals.PIPELINE_SET_UP
    if hasattr(getattr(schedules, owner, None), name):
        wrap(getattr(schedules, owner), name, initialising)
