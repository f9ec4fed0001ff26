"""Process groups: who this rank is, and who its peers are."""

import os
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist

from stepgate.adapters.torch import _internals
from stepgate.agent.identity import Identity, Launch, discover, rendezvous


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def world_size() -> int:
    return int(dist.get_world_size()) if is_distributed() else 0


def ranks_of(group: Any) -> list[int]:
    return sorted(_internals.group_ranks(group))


def identify(launch: Launch | None = None) -> Identity:
    """Go by the process group, if there is one: under `spawn`, nothing else was told the rank."""
    if launch is None and is_distributed():
        launch = launch_at_store(_internals.default_store(), dist.get_rank(), world_size())
    return discover(group=launch if launch and launch.world_size > 1 else None)


def launch_at_url(url: str, rank: int, size: int) -> Launch | None:
    """Describe a group that is about to be made from `init_method`."""
    parts, env = urlsplit(url), dict(os.environ)
    given = {"rank": env.get("RANK", ""), "world_size": env.get("WORLD_SIZE", "")}
    given |= dict(parse_qsl(parts.query))
    rank_text = str(rank) if rank >= 0 else given["rank"]
    size_text = str(size) if size >= 0 else given["world_size"]
    if not (rank_text.isdecimal() and size_text.isdecimal() and int(rank_text) < int(size_text)):
        return None
    if parts.scheme == "file":
        return Launch(int(rank_text), int(size_text), f"file:{parts.path}")
    if parts.scheme != "env":
        env |= {"MASTER_ADDR": parts.hostname or "", "MASTER_PORT": parts.netloc.rpartition(":")[2]}
    return rendezvous(int(rank_text), int(size_text), env)


def launch_at_store(store: Any, rank: int, size: int) -> Launch:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.FileStore):
        return Launch(rank, size, f"file:{store.path}")
    if isinstance(store, dist.TCPStore):
        place = {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}
        return rendezvous(rank, size, {**os.environ, **place})
    return Launch(rank, size, "")
