"""Describe each collective that a rank begins, so that the server can compare the ranks."""

from __future__ import annotations

import ast
import linecache
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.collectives import POINT_TO_POINT, REDUCTIONS, Collective
from stepgate.adapters.torch.modes import Args
from stepgate.adapters.torch.sites import Site, site_of, stack_of
from stepgate.adapters.torch.tensors import dtype_name
from stepgate.agent.usercode import MAX_SOURCE_BYTES, with_text
from stepgate_protos.v1.worker_pb2 import CollectiveCall

if TYPE_CHECKING:
    from stepgate.agent.agent import Agent

MAX_FRAMES, MAX_LISTED_FRAMES = 64, 6
MAX_KNOWN = 4096
_UNEVEN = ("all_to_all", "gather", "scatter", "barrier")
"""Their sizes rightly differ between ranks."""
_LIBRARIES = tuple(
    os.path.join("torch", *path.split("/"))
    for path in (
        "distributed/algorithms",
        "distributed/fsdp",
        "distributed/pipelining",
        "nn/parallel",
        "autograd",
    )
)


@dataclass(slots=True)
class _Counts:
    group: int
    """A hash of the name of the group and its backend."""
    logged: int = 0
    sends: int = 0


class CollectiveCalls:
    """Places are counted here, and checked against the backend's own count.

    That also has what is not seen here, such as DDP's buckets, so it proves two calls to be a pair.
    """

    def __init__(self) -> None:
        self._counts: dict[str, _Counts] = {}
        self._of_groups: WeakKeyDictionary[Any, dict[type, _Counts]] = WeakKeyDictionary()
        self._known: dict[Any, CollectiveCall] = {}

    def begin(self, agent: Agent, what: Collective, args: Args, caller: FrameType) -> None:
        first = (what.sent or what.filled or [None])[0]
        if (backend := _internals.backend_for(what.group, first)) is None:
            return
        counts = self._counts_of(what.group, type(backend))
        if what.kind in POINT_TO_POINT:
            counts.sends += isinstance(backend, dist.ProcessGroupGloo)  # NCCL counts them apart.
            return
        place, counts.logged = counts.logged, counts.logged + 1
        path, layer = _path_to(caller)
        payload = _payload(what, args)
        key = what.kind, payload, layer, path
        if (call := self._known.get(key)) is None:
            if len(self._known) >= MAX_KNOWN:
                self._known.clear()
            site = site_of(caller, MAX_FRAMES)
            call = self._known[key] = _described(what.kind, payload, layer, site)
        log = agent.collective_log
        if call.id not in log.described:
            log.describe(call)
        unseen = _internals.sequence_of(backend) - place - counts.sends
        log.add((call.id, counts.group, place, unseen, agent.step))

    def _counts_of(self, group: Any, backend: type) -> _Counts:
        known = self._of_groups.setdefault(group, {})
        if (found := known.get(backend)) is None:
            lowest = min(_internals.members_of(group), default=0)
            name = f"{group.group_name}:{backend.__name__}:{lowest}"
            found = self._counts.setdefault(name, _Counts(zlib.crc32(name.encode())))
            known[backend] = found
        return found


def _payload(what: Collective, args: Args) -> str:
    if what.kind in _UNEVEN:
        return ""
    tensors = what.filled if what.kind in ("all_gather", "broadcast") else what.sent
    if not tensors:
        return ""
    words = f"{sum(each.numel() for each in tensors):,} {dtype_name(tensors[0].dtype)}"
    root = (
        getattr(args[-1], "rootRank", None)
        if what.kind in ("broadcast", "reduce") and args
        else None
    )
    return words if root is None else f"{words} with root {root}"


def _path_to(frame: FrameType | None) -> tuple[tuple[int, ...], str]:
    """Return what tells one stack from another, and the part of a sharded model that it is in."""
    path: list[int] = []
    layer, units = "", _internals.SHARDING_UNITS
    for _ in range(MAX_FRAMES):
        if frame is None:
            break
        code = frame.f_code
        path += id(code), frame.f_lasti
        if not layer and code.co_name in units:
            layer = _internals.sharding_unit(frame.f_locals.get("self"))
        frame = frame.f_back
    return tuple(path), layer


def _described(kind: str, payload: str, layer: str, site: Site) -> CollectiveCall:
    stack = stack_of(site)[:MAX_LISTED_FRAMES]
    call = CollectiveCall(kind=kind, payload=payload, layer=layer, frames=map(with_text, stack))
    of_library = any(part in code.co_filename for code, _ in site for part in _LIBRARIES)
    if kind in REDUCTIONS and stack and not of_library:
        call.own_reduction = True
        call.branches.extend(" ".join(_branches(at.file, at.line)) for at in stack)
    path = [(os.path.basename(at.file), at.line) for at in stack]
    call.id = zlib.crc32(repr((kind, payload, layer, path, of_library)).encode())
    return call


@lru_cache(maxsize=8)
def _syntax(file: str) -> ast.AST | None:
    try:
        source = "".join(linecache.getlines(file))
        return ast.parse(source) if len(source) <= MAX_SOURCE_BYTES else None
    except (SyntaxError, ValueError, RecursionError):
        return None


@lru_cache(maxsize=1024)
def _branches(file: str, line: int) -> tuple[str, ...]:
    """Return the arm that a line is in, of each choice around it."""
    tree = _syntax(file)
    return tuple(
        f"{choice}:{number}"
        for node in (ast.walk(tree) if tree else ())
        for choice, arms in _choices(node)
        for number, arm in enumerate(arms)
        if arm and arm[0].lineno <= line <= (arm[-1].end_lineno or 0)
    )


def _choices(node: ast.AST) -> Iterator[tuple[int, list[list[Any]]]]:
    """What follows an `if` that leaves its block is that `if`'s other arm."""
    if isinstance(node, ast.Try):
        yield node.lineno, [node.body + node.orelse, *(each.body for each in node.handlers)]
    elif isinstance(node, ast.Match):
        yield node.lineno, [each.body for each in node.cases]
    for found in (getattr(node, name, None) for name in ("body", "orelse")):
        block = found if isinstance(found, list) else []
        for place, each in enumerate(block):
            if isinstance(each, ast.If):
                leaves = isinstance(each.body[-1], ast.Return | ast.Continue | ast.Break)
                yield each.lineno, [each.body, each.orelse or block[place + 1 :] * leaves]
