"""Run a replay's collectives with the other ranks that replay, on connections of our own.

The job's groups are never used. So a rank that drops out, or replays something else, can neither
pair up with one of the job's own collectives nor break one of its groups by a timeout. The
connections are gloo's, and a device's tensors go by way of the host.
"""

import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.collectives import POINT_TO_POINT, Collective
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.tensors import rebuilt, tensors_in
from stepgate_protos.v1.inspect_pb2 import ReplayRoster

PEER_SECONDS = 60.0
"""How long a replay waits for its peers at any one collective."""
_LOOK_SECONDS = 0.005


class ReplayStopped(BaseException):
    """A replay can go no further. The script's own `except Exception` must not catch this."""


class Peers:
    """The ranks of one joint replay. `gather` asks the server which they are."""

    def __init__(self, gather: Callable[[], ReplayRoster | None]) -> None:
        self.used = False
        """Whether any collective has been met."""
        self.may_stand_in = False
        """Whether an all-gather that lacks a rank may be given copies of this rank's own part."""
        self.stood_in = False
        self._gather: Callable[[], ReplayRoster | None] | None = gather
        self._roster = ReplayRoster()
        self._groups: dict[tuple[int, ...], Any] = {}
        self._connections = ExitStack()
        self._failure = ""

    def roster(self) -> ReplayRoster:
        """Agree with the other ranks, the first time that this is called."""
        if self._gather is not None:
            gather, self._gather = self._gather, None
            self._roster = gather() or self._roster
        return self._roster

    def give_up(self, reason: str) -> None:
        """Take no more part, or a later collective here could meet a peer's earlier one."""
        self._failure = self._failure or reason
        self.close()

    @property
    def failed(self) -> bool:
        return bool(self._failure)

    def close(self) -> None:
        """Hang up, so that a peer that still waits fails at once."""
        self._groups.clear()
        self._connections.close()
        if len(self._roster.ranks) > 1 and dist.is_initialized():
            with suppress(RuntimeError):  # The store's host may have gone.
                _internals.default_store().set(self._key("left", dist.get_rank()), "")

    def run(self, kernel: Any, place: int, what: Collective, args: Args, kwargs: Kwargs) -> Any:
        """Run a collective's kernel to its end."""
        self.used = True
        if not _internals.has(Feature.JOINT_REPLAYS):
            self._failure = "this PyTorch cannot connect the ranks for it"
        try:
            if not self._failure:
                return self._run(kernel, place, what, args, kwargs)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].rpartition("] ")[2]
            self._failure = f"its {what.kind} failed in the replay ({cause:.120})"
        except ReplayStopped as stop:
            self._failure = str(stop)
        self.close()
        raise ReplayStopped(self._failure)

    def _run(self, kernel: Any, place: int, what: Collective, args: Args, kwargs: Kwargs) -> Any:
        gathers = what.kind == "all_gather" and kernel.namespace == "c10d" and len(what.sent) == 1
        if self.may_stand_in and gathers and self._absent(what):
            return self._stand_in(kernel, what, args)
        group = self._group(what)
        on_host: dict[int, Tensor] = {}

        def to_host(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.is_cpu:
                return value
            return on_host.setdefault(id(value), value.cpu())

        given, named = rebuilt((args, kwargs), to_host)
        self._compare(group, kernel, what, given)
        boxed = kernel.namespace == "c10d"
        given = (*given[:place], group.boxed() if boxed else group.group_name, *given[place + 1 :])
        result = kernel(*given, **named)
        if boxed and (work := result[-1] if isinstance(result, tuple) else result) is not None:
            dist.Work.unbox(work).wait()
        for tensor in () if boxed else tensors_in(result):
            _internals.wait_for(tensor)
        for tensor in what.filled:
            if id(tensor) in on_host:
                tensor.data.copy_(on_host[id(tensor)])
        if not on_host:
            return result
        originals = {id(to_host(tensor)): tensor for tensor in tensors_in((args, kwargs))}
        device = next(iter(originals.values())).device

        def back(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return originals[id(value)] if id(value) in originals else value.to(device)

        return rebuilt(result, back)

    def _absent(self, what: Collective) -> list[int]:
        others = set(_internals.group_ranks(what.group)) - {dist.get_rank()}
        return sorted(others - set(self.roster().ranks)) if others else []

    def _stand_in(self, kernel: Any, what: Collective, args: Args) -> Any:
        own, self.stood_in = what.sent[0].flatten().clone(), True
        for tensor in what.filled:
            tensor.data.view(-1, own.numel()).copy_(own)
        return _internals.finished_result(kernel, args[0])

    def _group(self, what: Collective) -> Any:
        ranks = tuple(_internals.group_ranks(what.group))
        if what.kind in POINT_TO_POINT:
            raise ReplayStopped(f"it has a {what.kind} inside a call of a module")
        if ranks not in self._groups:
            if absent := self._absent(what):
                raise ReplayStopped(
                    f"its {what.kind} needs rank {absent[0]}, which is not stopped in the same step"
                )
            name = self._key(zlib.crc32(repr(ranks).encode()))
            store = _internals.default_store() if len(ranks) > 1 else dist.HashStore()
            store = store.clone() if hasattr(store, "clone") else store
            self._meet(store, name, ranks)
            store = dist.PrefixStore(name, store)
            place, wait = ranks.index(dist.get_rank()), timedelta(seconds=PEER_SECONDS)
            self._groups[ranks] = self._connections.enter_context(
                _internals.private_gloo_group(store, name, place, len(ranks), wait)
            )
        return self._groups[ranks]

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("stepgate", self._roster.round, *parts)))

    def _meet(self, store: Any, name: str, ranks: Sequence[int]) -> None:
        """Connecting cannot be called off, so first wait here for peers that may give up."""
        store.set(f"{name}/here/{dist.get_rank()}", "")
        deadline = time.monotonic() + PEER_SECONDS
        for rank in ranks:
            while not store.check([f"{name}/here/{rank}"]):
                if store.check([self._key("left", rank)]) or time.monotonic() > deadline:
                    raise ReplayStopped(f"rank {rank}'s replay did not come as far")
                time.sleep(_LOOK_SECONDS)

    def _compare(self, group: Any, kernel: Any, what: Collective, args: Args) -> None:
        """Make sure that all ranks mean the same collective: gloo aborts a process if not."""
        size, me = group.size(), group.rank()
        sent, filled = (sum(t.nbytes for t in each) for each in (what.sent, what.filled))
        to, come = [0] * size, [0] * size
        if what.kind == "all_to_all":
            to, come = _splits(kernel, what, args, size)
            sent = filled = 0
        elif what.kind in ("gather", "scatter", "broadcast"):  # The root's arguments differ.
            sent = filled = sent if what.kind == "gather" else filled
        types = {str(tensor.dtype) for tensor in (*what.sent, *what.filled)}
        mark = zlib.crc32(f"{kernel}{sorted(types)}".encode())
        mine = torch.tensor([mark, sent, filled, *to, *come], device="cpu")
        rows = [torch.empty_like(mine) for _ in range(size)]
        group.allgather([rows], [mine]).wait()
        table = torch.stack(rows)
        alike = (table[:, :3] == mine[:3]).all()
        if not (alike and table[:, 3 : 3 + size].equal(table[:, 3 + size :].T)):
            raise ReplayStopped(f"the ranks' replays came apart at rank {me}'s {what.kind}")


def _splits(kernel: Any, what: Collective, args: Args, size: int) -> tuple[list[int], list[int]]:
    """Return the bytes that an all-to-all sends to each rank, and expects from each."""
    if len(what.sent) > 1:
        return [t.nbytes for t in what.sent], [t.nbytes for t in what.filled]
    named = dict(zip((each.name for each in _internals.arguments_of(kernel)), args, strict=False))
    source = what.sent[0]
    row = source.element_size() * source.shape[1:].numel()
    even = [source.nbytes // size] * size
    to, come = (named.get(f"{side}_split_sizes") for side in ("input", "output"))
    return [n * row for n in to] if to else even, [n * row for n in come] if come else even
