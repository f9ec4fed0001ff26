"""Nested lists, tuples, namedtuples and dicts, taken apart and put together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_NESTS = (list, tuple, dict)


def flatten(structure: Any) -> list[Any]:
    """Return the leaves, with a dict's values in the order of its sorted keys."""
    if isinstance(structure, (list, tuple)):
        parts = structure
    elif isinstance(structure, dict):
        parts = [structure[key] for key in _keys(structure)]
    else:
        return [structure]
    leaves = []
    for part in parts:
        if isinstance(part, _NESTS):
            leaves += flatten(part)
        else:
            leaves.append(part)
    return leaves


def pack_as(structure: Any, flat: Iterable[Any]) -> Any:
    """Return `structure` with its leaves replaced, in the order of `flatten`."""
    leaves = iter(flat)
    return map_structure(lambda _: next(leaves), structure)


def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
    """Return `structure` with `function` applied to each leaf."""
    kind: Any = type(structure)
    if isinstance(structure, (list, tuple)):
        parts = [map_structure(function, part) for part in structure]
        return kind(*parts) if hasattr(structure, "_fields") else kind(parts)
    if isinstance(structure, dict):
        mapped = {key: map_structure(function, structure[key]) for key in _keys(structure)}
        ordered = {key: mapped[key] for key in structure}
        if isinstance(structure, defaultdict):
            return kind(structure.default_factory, ordered)
        return kind(ordered)
    return function(structure)


def map_together(func: Callable[..., Any], *structure: Any) -> Any:
    """As `map_structure`, for a function of one leaf from each of several structures."""
    others = [flatten(pack_exactly(structure[0], flatten(each))) for each in structure]
    return pack_as(structure[0], map(func, *others))


def pack_exactly(structure: Any, flat_sequence: Sequence[Any]) -> Any:
    """As `pack_as`, but refuse too many leaves or too few."""
    if (count := len(flatten(structure))) != len(flat_sequence):
        raise ValueError(f"Expected {count} values for {structure}, but got {len(flat_sequence)}.")
    return pack_as(structure, flat_sequence)


def _keys(mapping: Mapping[Any, Any]) -> list[Any]:
    try:
        return sorted(mapping)
    except TypeError:
        return list(mapping)
