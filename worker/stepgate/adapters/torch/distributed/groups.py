"""Process groups: who this rank is, and how long it waits for the others."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from stepgate.adapters.torch import _internals
from stepgate.agent.identity import Identity, discover

HELD_TIMEOUT = timedelta(days=7)


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def world_size() -> int:
    return int(dist.get_world_size()) if is_distributed() else 0


def ranks_of(group: Any) -> list[int]:
    return sorted(_internals.group_ranks(group))


def identify() -> Identity:
    """Prefer the launcher's word. Under `spawn`, only `init_process_group` was told the rank."""
    found = discover()
    if not is_distributed() or "STEPGATE_RANK" in os.environ:
        return found
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1 or (rank, size) == (found.rank, found.world_size):
        return found
    env = {**os.environ, "STEPGATE_RANK": str(rank), "STEPGATE_WORLD_SIZE": str(size)}
    store = _internals.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        env |= {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}
    elif isinstance(store, dist.FileStore):
        env |= {"MASTER_ADDR": f"file:{store.path}", "MASTER_PORT": ""}
    return discover(env)


class Timeouts:
    """Raises every group's timeout while a rank may be held, and then puts it back."""

    def __init__(self) -> None:
        self._original: dict[str, list[timedelta | None]] = {}
        self._raised_for = 0

    def follow(self, armed: bool) -> None:
        groups = _internals.all_groups() if dist.is_available() else {}
        wanted = id(next(reversed(groups))) + len(groups) if armed and groups else 0
        if wanted == self._raised_for:
            return
        self._raised_for = wanted
        before, self._original = self._original, {}
        for group in list(groups):
            backends = _internals.backends_of(group)
            originals = before.get(group.group_name) or [None] * len(backends)
            if armed:
                self._original[group.group_name] = originals
            for place, backend in enumerate(backends):
                with suppress(AttributeError, RuntimeError):  # MPI has no timeout.
                    present = _internals.timeout_of(backend)
                    if armed and present < HELD_TIMEOUT:
                        originals[place] = present
                        _internals.set_timeout(backend, HELD_TIMEOUT)
                    elif not armed and present == HELD_TIMEOUT and originals[place]:
                        _internals.set_timeout(backend, originals[place])
