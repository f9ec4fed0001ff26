"""What a collective sends and what it fills, whether seen as a group's method or as a kernel."""

from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.tensors import tensors_in

POINT_TO_POINT = ("send", "recv")
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    **{
        word: word
        for word in ("barrier", "broadcast", "gather", "reduce", "scatter", "send", "recv")
    },
}
_OUTPUT_THEN_INPUT = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
_GROUP_ARGUMENTS = ("process_group", "group_name")


class Collective(NamedTuple):
    kind: str
    group: Any
    sent: list[Tensor]
    filled: list[Tensor]
    """Those of its arguments that it writes to."""
    sender: str = ""
    """In words, if all that it fills comes from one other rank."""


def kind_of(name: str) -> str | None:
    """Return our name for a method of ProcessGroup or a kernel; None if it is no collective."""
    squeezed = name.replace("_", "")
    return next((kind for word, kind in _KINDS.items() if word in squeezed), None)


def of_method(kind: str, group: Any, args: Args, kwargs: Kwargs) -> Collective:
    given = [*args, *kwargs.values(), None, None]
    first, second = ([t] if type(t) is Tensor else list(tensors_in(t)) for t in given[:2])
    if kind in _OUTPUT_THEN_INPUT:
        return Collective(kind, group, second, first)
    if kind in ("send", "barrier"):
        return Collective(kind, group, first if kind == "send" else [], [])
    if kind in ("recv", "broadcast"):
        root: Any = getattr(given[1], "rootRank", given[1])
        if kind == "recv" or root != group.rank():
            ranks = _internals.group_ranks(group)
            known = isinstance(root, int) and 0 <= root < len(ranks)
            return Collective(kind, group, [], first, f"rank {ranks[root]}" if known else "a peer")
    return Collective(kind, group, first, first)


def peers_of(what: Collective, args: Args) -> Iterable[int]:
    """Return the ranks that a call of a group's method needs."""
    ranks: Iterable[int] = _internals.members_of(what.group)
    if what.kind in POINT_TO_POINT and len(args) == 3 and isinstance(args[1], int):
        return list(islice(ranks, max(args[1], 0), args[1] + 1))
    return ranks


@cache
def group_place(kernel: Any) -> int | None:
    """Return which of a kernel's arguments is its group; None if it is no collective."""
    if not isinstance(kernel, _internals.Kernel):
        return None
    if "c10d" not in kernel.namespace and kernel.namespace != "_dtensor":
        return None
    names = [each.name for each in _internals.arguments_of(kernel)]
    return next((place for place, name in enumerate(names) if name in _GROUP_ARGUMENTS), None)


def of_kernel(kernel: Any, place: int, args: Args, kwargs: Kwargs) -> Collective:
    """A functional collective also fills whatever it returns."""
    kind, group = kind_of(kernel.__name__) or "send", _internals.group_named(args[place])
    if kernel.namespace == "c10d":
        rest = args[:place] + args[place + 1 :]
        return of_method(kind, group, rest[:1] if "any_source" in kernel.__name__ else rest, {})
    given = list(tensors_in(args))
    in_place = kernel.__name__.partition(".")[0].endswith("_") or kind == "recv"
    filled = list(tensors_in(kwargs.get("out"))) + (given if in_place else [])
    return Collective(kind, group, [] if kind == "recv" else given, filled)
