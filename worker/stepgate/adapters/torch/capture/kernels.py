"""What each of the dispatcher's kernels reads and writes, worked out once from its schema."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.collectives import group_place
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.tensors import tensors_in

_NO_VALUES = frozenset({
    "_unsafe_view", "_wrap_tensor_autograd", "record_stream", "set", "resize", "resize_as",
    "is_pinned", "is_same_size", "_has_compatible_shallow_copy_type", "detach", "unsafe_split",
    "unsafe_split_with_sizes", "unsafe_chunk",
})  # fmt: skip
_OVERWRITES = frozenset({
    "copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential", "geometric",
    "cauchy", "log_normal", "_foreach_copy", "_foreach_zero",
})  # fmt: skip
_SETTINGS = ("other", "ignore_index", "dim", "eps", "exponent")


class Schema(NamedTuple):
    kind: str
    passes: bool
    """Whether it touches no element, as a view does."""
    reads: list[tuple[int, str]]
    writes: list[tuple[int, str]]
    settings: list[tuple[int, str]]
    group: int | None
    """If it is a collective, which argument is its group."""


@cache
def schema_of(kernel: Any) -> Schema | None:
    """Return None for what is no single kernel, such as `torch.cond`."""
    if not isinstance(kernel, _internals.Kernel):
        return None
    kind = kernel.__name__.partition(".")[0].rstrip("_")
    arguments = list(enumerate(_internals.arguments_of(kernel)))
    tensors = [(place, each) for place, each in arguments if "Tensor" in str(each.type)]
    # Batch normalisation does not declare what it writes.
    writes = [
        (place, each.name)
        for place, each in tensors
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]
    shape_only = kind.endswith("_like") or kind.startswith("new_") or kind == "lift_fresh"
    reads = [
        (place, each.name)
        for place, each in tensors
        if not shape_only
        and not ((place, each.name) in writes and (each.kwarg_only or kind in _OVERWRITES))
    ]
    is_view = (kernel.is_view and kind != "lift_fresh") or torch.Tag.inplace_view in kernel.tags
    passes = is_view or kind in _NO_VALUES or kernel.namespace in ("prim", "profiler")
    settings = [(place, each.name) for place, each in arguments if each.name in _SETTINGS]
    shown = kind.lstrip("_").removesuffix("_forward")
    return Schema(shown, passes, reads, writes, settings, group_place(kernel))


def tensors_at(places: list[tuple[int, str]], args: Args, kwargs: Kwargs) -> list[Tensor]:
    found: list[Tensor] = []
    for place, name in places:
        value = args[place] if place < len(args) else kwargs.get(name)
        if isinstance(value, Tensor):
            found.append(value)
        elif value is not None:
            found += tensors_in(value)
    return found


def read_by(schema: Schema, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """In training, batch normalisation's result does not depend on its running statistics."""
    if "batch_norm" in schema.kind and any(arg is True for arg in args):
        places = [each for each in schema.reads if not each[1].startswith("running_")]
        return tensors_at(places, args, kwargs)
    return tensors_at(schema.reads, args, kwargs)


def settings_of(schema: Schema, args: Args) -> dict[str, str] | None:
    given = ((name, args[place]) for place, name in schema.settings if place < len(args))
    return {name: str(value) for name, value in given if type(value) in (int, float)} or None


def constants_of(kernel: Any, args: Args, kwargs: Kwargs) -> tuple[list[tuple[str, str]], bool]:
    """Return the arguments that tune a kernel's arithmetic, and whether it draws random numbers."""
    places, draws = _constant_places(kernel)
    given = ((n, args[at] if at < len(args) else kwargs.get(n, usual)) for at, n, usual in places)
    found = {name: value for name, value in given if type(value) in (float, str)}
    draws = draws and found.get("dropout_p", found.get("dropout")) != 0
    return [(name, str(value)) for name, value in found.items()], draws


@cache
def _constant_places(kernel: Any) -> tuple[list[tuple[int, str, Any]], bool]:
    places = [
        (place, each.name, each.default_value)
        for place, each in enumerate(_internals.arguments_of(kernel))
        if each.name in ("other", "approximate") or re.search("float|number", str(each.type))
    ]
    return places, torch.Tag.nondeterministic_seeded in kernel.tags


def spells_infinity(values: Sequence[Any], *, look_inside: bool = False) -> bool:
    return any(
        (type(value) is float and math.isinf(value))
        or (
            look_inside
            and isinstance(value, list | tuple)
            and spells_infinity(value, look_inside=True)
        )
        for value in values
    )
