"""Put back the Python state that a replay can reach: attributes, containers, closures, generators.

That includes the bookkeeping of FSDP and DeepSpeed, which hangs on the modules' hooks. What another
thread may be changing meanwhile is left alone, since undoing that would lose its work.
"""

import dis
import functools
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.peers import ReplayStopped
from stepgate.adapters.torch.tensors import storage_of
from stepgate.agent.usercode import is_user_file

MAX_OBJECTS = 5_000_000
MAX_ITEMS = 100_000
"""A longer container is put back too, but what it holds is not looked into."""
MAX_ARRAY_BYTES = 2**26
"""Of numpy arrays, the smallest are put back, up to this in all. The rest may be a dataset."""

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype})
_OF_THREADS = ("threading", "queue", "_queue", "concurrent", "multiprocessing", "socket", "asyncio")
_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList")
_OF_DATA = (DataLoader, Dataset, _internals.LoaderIterator)
_NOTHING = object()


class SavedState:
    """All that can be reached from some objects, as it is now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = _of_other_threads()
        self._arrays: list[Any] = []
        pending = list(roots)
        while pending:
            item = pending.pop()
            if type(item) not in _ATOMS and id(item) not in self._seen:
                self._seen[id(item)] = item
                if len(self._seen) > MAX_OBJECTS:
                    raise ReplayStopped(f"its modules reach over {MAX_OBJECTS:,} objects")
                pending += self._save(item)
        room = MAX_ARRAY_BYTES
        for array in sorted(self._arrays, key=lambda each: each.nbytes):
            if (room := room - array.nbytes) >= 0:
                self._later(_refill_array, array, array.copy())
        self._arrays.clear()

    def restore(self) -> None:
        """Each thing is put back, even if another cannot be."""
        failures = []
        for undo in self._undo:
            try:
                undo()
            except Exception as error:
                failures.append(error)
        self._undo.clear()
        self._seen.clear()
        if failures:
            raise failures[0]

    def _later(self, action: Callable[..., object], *args: Any) -> None:
        self._undo.append(functools.partial(action, *args))

    def _save(self, item: Any) -> list[Any]:
        """Arrange to put one object back, and return those that it holds."""
        kind = type(item)
        if issubclass(kind, dict):
            base = OrderedDict if issubclass(kind, OrderedDict) else dict
            items = list(base.items(item))
            self._later(_refill_dict, base, item, items)
            held = [value for _, value in items] if len(items) <= MAX_ITEMS else []
            return held if kind is base else held + self._fields(item)
        for container in (list, deque, set):
            if issubclass(kind, container):
                self._later(_refill, container, item, held := list(container.__iter__(item)))
                return held[:] if len(held) <= MAX_ITEMS else []
        if issubclass(kind, tuple | frozenset):
            return list(item) if len(item) <= MAX_ITEMS else []
        if issubclass(kind, Tensor):
            return self._tensor(item)
        if kind is FunctionType:
            return self._function(item)
        if kind is MethodType:
            return [item.__self__, item.__func__]
        if kind is functools.partial:
            return [item.func, item.args, item.keywords]
        if issubclass(kind, staticmethod | classmethod | property):
            return [getattr(item, "__func__", None), getattr(item, "fget", None)]
        if issubclass(kind, type | ModuleType):
            return self._namespace(item)
        return [] if self._generator(item) else self._instance(item)

    def _tensor(self, tensor: Tensor) -> list[Any]:
        if _internals.is_transformed(tensor):
            return []
        plain = not _internals.is_wrapper(tensor) and tensor.layout is torch.strided
        data = tensor.data if plain and not tensor.is_nested else None
        gradient = tensor.grad if _internals.is_leaf(tensor) else _NOTHING
        self._later(_rebind, tensor, data, gradient, tensor.requires_grad)
        return [gradient, *_internals.gradient_hooks(tensor), *self._fields(tensor)]

    def _function(self, function: FunctionType) -> list[Any]:
        held: list[Any] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            if (content := _content(cell)) is not _NOTHING:
                self._later(setattr, cell, "cell_contents", content)
                held.append(content)
        if is_user_file(function.__code__.co_filename):
            space = function.__globals__
            for name in _globals_in(function.__code__) & space.keys():
                self._later(space.__setitem__, name, space[name])
                held.append(space[name])
            held.append(vars(function))
        return held

    def _namespace(self, owner: type | ModuleType) -> list[Any]:
        """Of classes and modules, only the script's own are looked into."""
        module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        file = vars(module).get("__file__") if module is not None else None
        in_notebook = getattr(module, "__name__", "") == "__main__"
        if not (is_user_file(file) if file else in_notebook):
            return []
        items = [(name, value) for name, value in vars(owner).items() if name != "__builtins__"]
        self._later(_reassign, owner, items)
        return [*(value for _, value in items), *getattr(owner, "__bases__", ())]

    def _generator(self, item: Any) -> bool:
        kind = type(item)
        if kind is random.Random:
            self._later(item.setstate, item.getstate())
        elif issubclass(kind, np.random.RandomState | torch.Generator):
            self._later(item.set_state, item.get_state())
        elif issubclass(kind, np.random.Generator):
            self._later(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif kind is np.ndarray and item.flags.writeable:
            self._arrays.append(item)
        else:
            return False
        return True

    def _instance(self, item: Any) -> list[Any]:
        kind = type(item)
        package = kind.__module__.partition(".")[0] if isinstance(kind.__module__, str) else ""
        standard = package in sys.stdlib_module_names and kind.__name__ not in _NAMESPACES
        if standard or package == "stepgate" or issubclass(kind, _OF_DATA):
            return []
        if not issubclass(kind, nn.Module) and any(map(_is_of_threads, _own(item).values())):
            return []
        return [kind, *self._fields(item)]

    def _fields(self, item: Any) -> list[Any]:
        held: list[Any] = [_own(item)]
        kind: Any = type(item)
        for slot in _slots(kind):
            self._later(_set_slot, slot, item, value := _slot(slot, item))
            held.append(value)
        return held


def _own(item: Any) -> dict[str, Any]:
    try:
        own = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}
    return own if isinstance(own, dict) else {}


def _is_of_threads(value: Any) -> bool:
    kind = type(value)
    shared = str(kind.__module__).partition(".")[0] in _OF_THREADS
    return shared or issubclass(kind, threading.Thread)


def _of_other_threads() -> dict[int, Any]:
    """Return what other threads were handed, and what that holds, other than models and tensors."""
    found: dict[int, Any] = {}
    for thread in threading.enumerate():
        if thread is threading.current_thread():
            continue
        target = _own(thread).get("_target")
        given = [thread, getattr(target, "__self__", None), *_own(thread).get("_args", ())]
        given += map(_content, getattr(target, "__closure__", None) or ())
        given = [each for each in given if not issubclass(type(each), nn.Module | Tensor)]
        for item in (*given, *(value for each in given for value in _own(each).values())):
            if issubclass(type(item), list | deque | set | dict):
                found[id(item)] = item
    return found


@functools.lru_cache(maxsize=4096)
def _slots(kind: type) -> list[Any]:
    owners = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    members = (member for owner in owners for member in vars(owner).values())
    return [member for member in members if type(member).__name__ == "member_descriptor"]


def _slot(slot: Any, item: Any) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return _NOTHING


def _set_slot(slot: Any, item: Any, value: Any) -> None:
    if value is not _NOTHING and _slot(slot, item) is not value:
        slot.__set__(item, value)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _NOTHING


@functools.lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> set[str]:
    inner = (_globals_in(each) for each in code.co_consts if isinstance(each, CodeType))
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    return set(own).union(*inner)


def _reassign(owner: Any, items: list[tuple[str, Any]]) -> None:
    for name, value in items:
        if vars(owner).get(name, _NOTHING) is not value:
            setattr(owner, name, value)


def _refill(base: Any, holder: Any, content: list[Any]) -> None:
    if base.__len__(holder) != len(content) or not all(map(is_, base.__iter__(holder), content)):
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, content)


def _refill_dict(base: Any, holder: Any, items: list[tuple[Any, Any]]) -> None:
    now = list(base.items(holder))
    if len(now) == len(items) and all(
        a[0] is b[0] and a[1] is b[1] for a, b in zip(now, items, strict=True)
    ):
        return
    base.clear(holder)
    for key, value in items:
        base.__setitem__(holder, key, value)


def _refill_array(array: Any, content: Any) -> None:
    if array.shape == content.shape and array.tobytes() != content.tobytes():
        array[...] = content


def _rebind(tensor: Tensor, data: Tensor | None, gradient: Any, requires_grad: bool) -> None:
    """Undo what runs no kernel: `tensor.data = ...`, `tensor.grad = ...` and the like."""
    if gradient is not _NOTHING and not _internals.is_view(tensor) and not tensor.is_leaf:
        tensor.detach_()
    if data is not None and _place(tensor) != _place(data):
        tensor.data = data
    if gradient is not _NOTHING and tensor.is_leaf:
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if tensor.grad is not gradient:
            tensor.grad = gradient


def _place(tensor: Tensor) -> Any:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return id(storage_of(tensor)), layout
