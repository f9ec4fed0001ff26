"""Hooks on process groups and on DDP: which collective a rank is in, and what it sends.

The methods of `ProcessGroup` are wrapped, and not the functions of `torch.distributed`: those may
have been imported by name already, and torch.compile knows them by identity.
"""

from functools import partial
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from stepgate.adapters.torch.focus import focus
from stepgate.adapters.torch.following import session
from stepgate.adapters.torch.modes import hidden_from_compiler, hide_frames, without_modes
from stepgate.adapters.torch.sandbox import CollectiveInReplay
from stepgate.adapters.torch.tensors import tensors_in
from stepgate.adapters.torch.wrapping import Function, wrap

_METHODS = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        "allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "_allgather_base",
        "all_gather_single", "all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        "reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced", "_reduce_scatter_base",
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "barrier": ("barrier", "monitored_barrier"),
    "recv": ("recv", "recv_anysource"),
    **{name: (name,) for name in ("broadcast", "gather", "reduce", "scatter", "send")},
}  # fmt: skip


class _State:
    last = "collective"
    """The name of the last collective begun, which is what a `wait` most likely waits for."""


def install() -> None:
    if not dist.is_available():
        return
    for name, methods in _METHODS.items():
        for method in methods:
            if hasattr(dist.ProcessGroup, method):
                wrap(dist.ProcessGroup, method, partial(_collective, name))
    wrap(dist.Work, "wait", partial(_waiting, None))
    wrap(DistributedDataParallel, "__init__", _made)
    wrap(DistributedDataParallel, "_pre_forward", _before_forward)


def _collective(name: str, original: Function) -> Function:
    def begin(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or focus.suspended:
            return original(group, *args, **kwargs)
        if focus.replaying and get_ident() == focus.thread:
            raise CollectiveInReplay
        _announce(group, name, (args, kwargs))
        try:
            return original(group, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            _left()

    return begin


@hidden_from_compiler
def _announce(group: Any, name: str, arguments: Any) -> None:
    _State.last = name
    with without_modes():
        session.exchanges.before(group, name, list(tensors_in(arguments)))


@hidden_from_compiler
def _left() -> None:
    if session.agent is not None:
        session.agent.collective_done()
        session.steps.loading.free()


def _waiting(name: str | None, original: Function) -> Function:
    """Wrap a call that waits for other ranks, and begins nothing that all of them count."""

    def wait(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or session.agent is None or focus.suspended:
            return original(*args, **kwargs)
        session.agent.collective(name or _State.last, count=0)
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
        session.steps.replicas.wrappers.add(self)

    return init


def _before_forward(original: Function) -> Function:
    """DDP broadcasts its buffers and its bucket order here, from C++."""
    waiting = hidden_from_compiler(_waiting("broadcast", original), and_callees=False)

    def before(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or focus.suspended:
            return original(self, *args, **kwargs)
        if focus.replaying:
            return args, kwargs
        if torch.is_grad_enabled():
            session.exchanges.forward(self)
        return waiting(self, *args, **kwargs)

    return before
