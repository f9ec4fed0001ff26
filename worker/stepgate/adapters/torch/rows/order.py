"""Whether a batch's tensors have its rows in the order in which they were drawn."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from stepgate.agent.usercode import is_user_file

_SORTING = frozenset(
    {
        "sort",
        "sorted",
        "argsort",
        "lexsort",
        "shuffle",
        "randperm",
        "permutation",
        "reversed",
        "reverse",
    }
)
REORDERING = _SORTING | {"getitem", "index_select", "gather", "take", "flip", "roll"}
"""Torch functions whose result, if it is no view, may have the rows in another order."""
_DEPTH = 3
_MAX_FIELDS = 32


def places_rows(name: str, args: Sequence[Any]) -> bool:
    """Whether a call that writes to its first argument chooses which rows go where."""
    if name != "setitem":
        return name.startswith(("index_", "scatter"))
    rows = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
    return not (rows is Ellipsis or (type(rows) is slice and rows == slice(None)))


def keeps_order(collate: Any) -> bool:
    """False if the script's collate function names one that sorts, as many do by length."""
    return not any(_SORTING.intersection(code.co_names) for code in _code_of(collate, _DEPTH))


def _code_of(value: Any, depth: int) -> Iterator[CodeType]:
    """Yield the script's code that calling `value` may run. It runs none."""
    inner: list[Any] = []
    if isinstance(value, CodeType):
        yield value
        inner = list(value.co_consts)
    elif isinstance(value, FunctionType):
        if is_user_file(value.__code__.co_filename):
            yield from _code_of(value.__code__, depth)
            inner = [value.__globals__.get(name) for name in value.__code__.co_names]
    elif isinstance(value, MethodType):
        inner = [value.__func__]
    elif isinstance(value, partial):
        inner = [value.func]
    elif callable(value) and not isinstance(value, type):
        fields = list(getattr(value, "__dict__", {}).values())[:_MAX_FIELDS]
        inner = [*vars(type(value)).values(), *fields]
    for each in inner if depth else ():
        yield from _code_of(each, depth - 1)
