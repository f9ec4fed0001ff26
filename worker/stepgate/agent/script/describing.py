"""Describe Python values in bounded space and time, running no code of theirs."""

import time
import zlib
from collections.abc import Iterable
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from stepgate.agent.script import objects
from stepgate.agent.script.expressions import Readable
from stepgate.agent.script.libraries import ArrayLibrary, library_of
from stepgate.agent.script.objects import is_a, is_plain, type_name
from stepgate_common.errors import NoValueError
from stepgate_common.inspection.display import value_words
from stepgate_common.inspection.trace import is_bad
from stepgate_common.tensors.stats import fingerprint_of
from stepgate_protos.v1.finding_pb2 import ShownValue

MAX_LINES, MAX_CHILDREN, MAX_DEPTH = 500, 100, 10
MAX_TEXT, MAX_WHOLE_TEXT = 120, 4000
MAX_SUMMARISED = 2**26
MAX_COMPARED = 100_000
"""So many items that are not shown go into a fingerprint."""
SECONDS = 1.0
"""After this long, tensors are described by their shapes alone."""
_INLINE, _NESTED_CHILDREN = 8, 30
_NOT_DATA = (ModuleType, type, FunctionType, BuiltinFunctionType, MethodType)
_PRINTABLE = ("builtins.range", "datetime.", "decimal.", "pathlib.", "torch.device", "torch.dtype")


def is_data(value: Any) -> bool:
    return not is_a(value, *_NOT_DATA) and not type_name(value, whole=True).startswith("typing.")


def is_number(value: Any) -> bool:
    return type(value) is bool or type(value) is int or is_a(value, float, np.number)


class Description:
    """Gathers `lines`. With `exact`, a `fingerprint` tells apart values that read alike."""

    def __init__(
        self, readable: Readable, seconds: float = SECONDS, *, exact: bool = False
    ) -> None:
        self.lines: list[ShownValue] = []
        self.fingerprint = 0
        self._tensors, self._exact = readable, exact
        self._deadline = time.monotonic() + seconds
        self._room = MAX_COMPARED
        self._open: list[Any] = []

    def add(self, name: str, value: Any, levels: int, *, whole: bool = False) -> None:
        """Describe a value, and `levels` of what it holds. A `whole` one is shown more fully."""
        line = ShownValue(depth=len(self._open), name=_safe(name))
        self.lines.append(line)
        if (library := library_of(value)) is not None:
            line.value, line.bad = self._tensor(library, value, _INLINE if whole else 0)
        elif any(value is outer for outer in self._open):
            line.value = f"{type_name(value)}, which holds itself"
        elif whole and (numbers := _numbers(value)):
            line.value = numbers
        elif (short := _short(value, MAX_WHOLE_TEXT if whole else MAX_TEXT)) is not None:
            line.value, line.bad = _safe(short), is_number(value) and short[-3:] in ("nan", "inf")
        else:
            line.value, children, count = _contents(
                value, _NESTED_CHILDREN if self._open else MAX_CHILDREN
            )
            if self._exact and (count > len(children) or not levels):
                self._mark_unshown(value)
            if levels and len(self._open) < MAX_DEPTH:
                self._open.append(value)
                self.add_each(children, count, levels - 1)
                self._open.pop()

    def _mark_unshown(self, container: Any) -> None:
        for name, item in _contents(container, self._room)[1]:
            mark = _safe(f"{name}={_short(item, MAX_TEXT)},").encode()
            self.fingerprint, self._room = zlib.crc32(mark, self.fingerprint), self._room - 1

    def add_each(self, named: Iterable[tuple[str, Any]], count: int, levels: int) -> None:
        for name, value in named:
            if len(self.lines) >= MAX_LINES:
                break
            # Near the limit, depth gives way to breadth.
            self.add(name, value, levels if len(self.lines) < MAX_LINES // 2 else 0)
            count -= 1
        if count > 0:
            self.lines.append(ShownValue(depth=len(self._open), name=f"and {count:,} more"))

    def _tensor(self, library: ArrayLibrary, value: Any, listed: int) -> tuple[str, bool]:
        """One with up to `listed` elements is shown by them."""
        form = library.form(value)
        words, bad = "", False
        try:
            if (
                form.size <= MAX_SUMMARISED
                and form.dtype != "object"
                and time.monotonic() < self._deadline
            ):
                self._tensors.check(value)
                stats = library.summary(value)
                words, bad = f" {value_words(stats)}", is_bad(stats)
                if 1 < form.size <= listed and not form.note:
                    elements = np.array2string(library.values(value), separator=", ")
                    words = " " + " ".join(elements.split())
                if self._exact:
                    mark = fingerprint_of(library.values(value)).encode()
                    self.fingerprint = zlib.crc32(mark, self.fingerprint)
        except (NoValueError, RuntimeError) as error:
            words = "" if form.note else f" (not read: {str(error).partition('.')[0][:80]})"
        return f"{form.dtype}{list(form.shape)}{words}{f' · {form.note}' * bool(form.note)}", bad


def _safe(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _numbers(value: Any) -> str:
    """Return a list of plain numbers, such as token ids, on one line; "" for anything else."""
    if type(value) is not list or not _INLINE < len(value) <= MAX_CHILDREN:
        return ""
    plain = all(type(e) is float or (type(e) is int and e.bit_length() < 64) for e in value)
    return f"list of {len(value)}: {value}" if plain else ""


def _short(value: Any, limit: int, levels: int = 1) -> str | None:
    """Return the whole of a value that needs one line at most."""
    if is_a(value, Enum):
        return f"{type_name(value)}.{_short(objects.fields(value).get('_name_'), limit)}".replace(
            "'", ""
        )
    for base in (str, bytes):
        if is_a(value, base):
            length, head = base.__len__(value), repr(base.__getitem__(value, slice(limit)))
            return head + f"... ({length:,} in all)" * (length > limit)
    if is_a(value, int) and (bits := int.bit_length(value)) > 3 * limit:
        return f"an int of {bits:,} bits"
    if (
        is_plain(value)
        or type_name(value, whole=True).startswith(_PRINTABLE)
        or is_a(value, np.dtype)
    ):
        return repr(value)[:limit]
    if is_a(value, np.number, np.bool_):
        return repr(np.generic.item(value))
    if not is_data(value):
        return _name_of_code(value)
    for number in (int, float):
        if is_a(value, number):
            return number.__repr__(value)
    base = objects.base_of(held := objects.unwrapped(value))
    if base is None or objects.field_names(held) or (length := base.__len__(held)) > _INLINE:
        return None
    if not length or not levels or is_a(held, dict):
        return None if length else f"empty {type_name(value)}"
    items = [_short(each, limit, levels - 1) for _, each in objects.entries(held, _INLINE)]
    listed = ", ".join(filter(None, items))
    if None in items or len(listed) > MAX_TEXT:
        return None
    return f"({listed})" if base is tuple else f"[{listed}]" if base is list else f"{{{listed}}}"


def _name_of_code(value: Any) -> str:
    if is_a(value, type):
        return f"class {objects.class_name(value, whole=True)}"
    if is_a(value, ModuleType):
        return f"module {_short(objects.fields(value).get('__name__'), MAX_TEXT)}"
    return f"function {value.__qualname__}" if type(value) is FunctionType else type_name(value)


def _contents(value: Any, limit: int) -> tuple[str, list[tuple[str, Any]], int]:
    """Return what it is, the first things that it holds by name, and how many it holds."""
    base = objects.base_of(held := objects.unwrapped(value))
    if base is None:
        stored = objects.fields(value)
        public = [(name, each) for name, each in stored.items() if not name.startswith("_")]
        listed = public or list(stored.items())
        return type_name(value), listed[:limit], len(listed)
    count, entries = base.__len__(held), objects.entries(held, limit)
    names = objects.field_names(held) or [_key(key) for key, _ in entries]
    children = list(zip(names, (each for _, each in entries), strict=False))
    return f"{type_name(value)} of {count:,}", children, count


def _key(key: Any) -> str:
    return f"[{_short(key, MAX_TEXT) or type_name(key)}]"
