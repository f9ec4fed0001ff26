"""Look inside Python objects without running their code: no property, `__getattr__` or `__len__`.

Even `isinstance` may run some, through `__class__`. A container is read by its base type's methods.
"""

import gc
import inspect
from collections import OrderedDict, deque
from contextlib import suppress
from itertools import islice
from types import GetSetDescriptorType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

from stepgate.agent.usercode import is_user_file
from stepgate_common.errors import ExpressionError

PLAIN = (bool, int, float, complex, str, bytes, type(None))
MISSING: Any = object()
MAX_SCANNED, MAX_SORTED = 1_000_000, 10_000
_SEQUENCES = (list, tuple, deque, set, frozenset)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
# Where well-known wrappers keep what they stand for.
_WRAPPED = {
    "collections.UserDict": "data",
    "collections.UserList": "data",
    "omegaconf.basecontainer.BaseContainer": "_content",
    "omegaconf.nodes.ValueNode": "_val",
    "ml_collections.config_dict.config_dict.ConfigDict": "_fields",
    "flax.core.frozen_dict.FrozenDict": "_dict",
    "torch.nn.modules.container.ModuleDict": "_modules",
    "torch.nn.modules.container.ParameterDict": "_parameters",
}
_NUMBERED = {
    "torch.nn.modules.container.Sequential": "_modules",
    "torch.nn.modules.container.ModuleList": "_modules",
    "torch.nn.modules.container.ParameterList": "_parameters",
}


def is_a(value: Any, *kinds: type) -> bool:
    return any(base is kind for base in _bases(type(value)) for kind in kinds)


def is_plain(value: Any) -> bool:
    return any(type(value) is kind for kind in PLAIN)


def _of_type(kind: type, name: str) -> Any:
    return type.__dict__[name].__get__(kind)


def _bases(kind: type) -> tuple[type, ...]:
    return tuple(_of_type(kind, "__mro__"))


def class_name(kind: type, *, whole: bool = False) -> str:
    name = str(_of_type(kind, "__name__"))
    module = _of_type(kind, "__module__") if whole else None
    return f"{module}.{name}" if type(module) is str else name


def type_name(value: Any, *, whole: bool = False) -> str:
    return class_name(type(value), whole=whole)


def _in_class(value: Any, name: str) -> Any:
    spaces = (_of_type(base, "__dict__") for base in _bases(type(value)))
    return next((space[name] for space in spaces if name in space), MISSING)


def _own_dict(value: Any) -> dict[Any, Any]:
    if is_a(found := _in_class(value, "__dict__"), GetSetDescriptorType, MemberDescriptorType):
        with suppress(AttributeError, TypeError):
            if is_a(space := found.__get__(value), dict):
                return dict.copy(space)
    return {}


def unwrapped(value: Any) -> Any:
    """Return the container or the value that a well-known wrapper keeps; else the value itself."""
    if type(value) is MappingProxyType:
        return gc.get_referents(value)[0]
    for name in (class_name(base, whole=True) for base in _bases(type(value))):
        if name in _WRAPPED:
            return fields(value).get(_WRAPPED[name], value)
        if name in _NUMBERED and is_a(held := _own_dict(value).get(_NUMBERED[name]), dict):
            return [each for _, each in entries(held, MAX_SCANNED)]
    return value


def _leaf(value: Any) -> Any:
    return unwrapped(value) if type_name(value, whole=True).startswith("omegaconf.nodes") else value


def base_of(value: Any) -> Any:
    """Return the built-in container type that a value is, or None."""
    return next((base for base in (OrderedDict, dict, *_SEQUENCES) if is_a(value, base)), None)


def entries(container: Any, limit: int) -> list[tuple[Any, Any]]:
    """Return the first keys and items of a built-in container."""
    base = base_of(container)
    if base in (set, frozenset) and base.__len__(container) <= MAX_SORTED:
        # Each process has its own order for strings, and ranks are compared by what is shown.
        container, base = sorted(base.__iter__(container), key=_order), list
    # OrderedDict's own iterator would call a subclass's `__getitem__`.
    pairs = dict.items(container) if is_a(container, dict) else enumerate(base.__iter__(container))
    return [(key, _leaf(item)) for key, item in list(islice(pairs, limit))]


def _order(item: Any) -> tuple[int, Any]:
    if type(item) is int:
        return 0, item
    if type(item) is tuple:
        return 3, [_order(each) for each in item[:8] if type(each) is not tuple]
    return (1, repr(item)) if is_plain(item) else (2, 0)


def fields(value: Any) -> dict[str, Any]:
    """Return the attributes that an object stores, a module's weights and children included."""
    found = {name: each for name, each in _own_dict(value).items() if type(name) is str}
    for base in _bases(type(value)):
        if "__slots__" in (space := _of_type(base, "__dict__")):
            for name, slot in space.items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):
                        found[name] = slot.__get__(value)
    for part in _MODULE_PARTS:
        if is_a(found.get(part), dict):
            found.update(entries(found[part], MAX_SCANNED))
    return found


def field_names(value: Any) -> tuple[str, ...]:
    """Return those of a named tuple."""
    names = _in_class(value, "_fields")
    return names if is_a(value, tuple) and type(names) is tuple else ()


def attribute(value: Any, name: str, label: str) -> Any:
    """`label` is how the user spelled the value."""
    in_class = _in_class(value, name)
    if is_a(in_class, MemberDescriptorType) or name in field_names(value):
        if is_a(value, tuple) and name in field_names(value):
            return tuple.__getitem__(value, field_names(value).index(name))
        with suppress(AttributeError):
            return in_class.__get__(value)
    elif _in_class(in_class, "__set__") is MISSING:
        if is_a(value, type):
            found = inspect.getattr_static(value, name, MISSING)
        else:
            found = fields(value).get(name, in_class)
        if found is MISSING and _in_class(value, "__getattr__") is not MISSING:
            held = unwrapped(value)
            found = _leaf(dict.get(held, name, MISSING)) if is_a(held, dict) else MISSING
        if found is not MISSING and not (found is in_class and _is_computed(found)):
            return found
    if in_class is not MISSING and not is_a(in_class, MemberDescriptorType):
        stored = f", or try {label}._{name}" * (f"_{name}" in fields(value))
        raise ExpressionError(
            f"{label}.{name} is a property, and reading it would run code. Use `py`{stored}."
        )
    dynamic = _in_class(value, "__getattr__") is not MISSING and not is_a(value, ModuleType)
    hint = "Its __getattr__ may make one, which only `py` runs." if dynamic else ""
    raise ExpressionError(
        f"{label} stores no {name!r}. {hint or f'`p {label}` shows what it has.'}"
    )


def _is_computed(found: Any) -> bool:
    return _in_class(found, "__get__") is not MISSING and _in_class(found, "__call__") is MISSING


def item(value: Any, key: Any, label: str) -> Any:
    getter, held = _in_class(value, "__getitem__"), unwrapped(value)
    code = getattr(getter, "__code__", None) if inspect.isfunction(getter) else None
    bases = (dict, list, tuple, deque, str, bytes, range)
    base: Any = next((base for base in bases if is_a(held, base)), None)
    if base is None or (code is not None and is_user_file(code.co_filename)):
        why = (
            "its __getitem__, which only `py` does" if getter is not MISSING else "it has no items"
        )
        raise ExpressionError(
            f"Cannot index {label}: {'that runs ' * (getter is not MISSING)}{why}."
        )
    if base is not dict:
        if not (type(key) is int or type(key) is slice):
            raise ExpressionError(f"{label} takes a whole number or a slice.")
        try:
            return _leaf(base.__getitem__(held, key))
        except (IndexError, TypeError, ValueError) as error:
            raise ExpressionError(f"{label} has {base.__len__(held):,} items: {error}.") from None
    if (found := lookup(held, key)) is MISSING:
        raise ExpressionError(f"{label} has no such key. `p {label}.keys()` lists them.")
    return found


def lookup(mapping: Any, key: Any) -> Any:
    """A key with code of its own, such as a weight, is found by identity."""
    if is_plain(key) or (type(key) is tuple and all(map(is_plain, key))):
        return _leaf(dict.get(mapping, key, MISSING))
    return next((each for own, each in entries(mapping, MAX_SCANNED) if own is key), MISSING)
