"""Patches on the making of process groups, where a rank first waits for the others."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.groups import launch_at_store, launch_at_url
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.patches.following import session
from stepgate.adapters.torch.patches.wrapping import Function, ending, wrap


def install() -> None:
    if not dist.is_available():
        return
    if name := _internals.missing(Feature.GROUPS):
        wrap(dist, "init_process_group", partial(ending, Feature.GROUPS, session.fail))
        if dist.is_initialized():
            session.fail(Feature.GROUPS.lost(name))
        return
    module = dist.distributed_c10d
    wrap(module, _internals.RENDEZVOUS, _rendezvous)
    wrap(module, _internals.NEW_GROUP, _new_group)
    if wrapper := getattr(module, _internals.CHECKING_WRAPPER, None):
        wrap(wrapper, "__init__", _checked)
    if dist.is_initialized():
        session.join()


def _rendezvous(original: Function) -> Function:
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
        meetings = original(url, rank, world_size, **kwargs)
        if launch := launch_at_url(url, rank, world_size):
            session.join(launch)
        with _forming("init_process_group", kwargs.get("timeout")):
            first = next(meetings)
        yield first
        yield from meetings

    return rendezvous


def _new_group(original: Function) -> Function:
    def make(
        size: int, rank: Any, ranks: Any, backend: Any, store: Any, *args: Any, **kw: Any
    ) -> Any:
        first = not dist.is_initialized()
        # MPI tells the rank only once the group is made, and a fake group has no other ranks.
        if first and size > 0 and "fake" not in str(backend):
            session.join(launch_at_store(store, rank, size))
        with _forming("init_process_group" if first else "new_group", kw.get("timeout"), ranks):
            return original(size, rank, ranks, backend, store, *args, **kw)

    return make


@contextmanager
def _forming(name: str, timeout: Any, peers: Iterable[int] = ()) -> Iterator[None]:
    agent = session.joined
    session.waits.forming = timeout or dist.default_pg_timeout
    if agent is not None:
        agent.collective(name, 0, peers)
    try:
        yield
    except BaseException as error:
        hide_frames(error)
        raise
    finally:
        session.waits.forming = None
        if agent is not None:
            agent.collective_done()


def _checked(original: Function) -> Function:
    def init(self: Any, backend: Any, checker: Any) -> None:
        original(self, backend, checker)
        session.waits.add_checker(backend, checker)

    return init
