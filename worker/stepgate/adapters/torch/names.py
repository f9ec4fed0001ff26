"""Name modules and weights by their path in the model, and loose tensors by their variable."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any
from weakref import WeakSet, ref

from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.shards import Weight, is_whole, variables_of
from stepgate.adapters.torch.sites import listed, user_frames
from stepgate.adapters.unique_names import UniqueNames
from stepgate.agent.usercode import locals_of

MAX_FRAMES = 40
MAX_MODELS = 64
MAX_LOOSE = 16_384
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    **_internals.WRAPPED_MODULES,
}


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Return the module inside a wrapper such as DDP; None if this is not one."""
    name = wrapper_attribute(type(module))
    return None if name is None else _internals.children_of(module).get(name)


def _wrapper_attribute(kind: type) -> str | None:
    return next((_WRAPPERS[k.__name__] for k in kind.__mro__ if k.__name__ in _WRAPPERS), None)


wrapper_attribute: Callable[[type], str | None] = lru_cache(maxsize=4096)(_wrapper_attribute)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once with its path, to which wrappers add nothing."""
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        inner = wrapped_by(module)
        for name, child in _internals.children_of(module).items():
            if child is not None:
                yield from walk(child, path if child is inner else join(path, name), seen)
        # Layers in a plain list are no part of `parameters()`, which is a fault worth naming.
        for name, value in vars(module).items() if inner is None else ():
            if name != "_modules" and type(value) in (list, tuple, dict) and value:
                for key, item in listed(value):
                    if isinstance(item, nn.Module):
                        yield from walk(item, join(path, f"{name}.{key}"), seen)


def parameters_in(module: nn.Module) -> list[Tensor]:
    """Ask the class, since a script may keep something of its own in `self.parameters`.

    PyTorch hashes a module to list these. A dataclass cannot be, and so is one that has none.
    """
    kind = type(module)
    return list(kind.parameters(module)) if kind.__hash__ is not None else []


def modules_in(module: nn.Module) -> list[nn.Module]:
    """Ask the class, since a script may keep a list in `self.modules`."""
    return list(type(module).modules(module))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class ModelNames:
    """The models and loose weights met so far. It keeps no model alive."""

    def __init__(self) -> None:
        self.version = 0
        """Grows when a model or a weight is added."""
        self._left_empty: dict[int, tuple[ref[nn.Module], dict[str, int]]] = {}
        """For each module that went through `to_empty`, its tensors' versions just after."""
        self.gradients: WeakSet[Any] = WeakSet()
        """The storages of gradients that the script has taken from one pass, for another."""
        self._updated: dict[int, tuple[list[Tensor], list[int]]] = {}
        """For each optimizer, its weights and their versions just after its last update."""
        self.rewritten: set[int] = set()
        """The ids of weights that the script was seen to change between its first updates."""
        self._versions: dict[int, int] | None = None
        self._models: list[tuple[str, ref[nn.Module]]] = []
        self._met: dict[int, tuple[ref[nn.Module], list[Tensor]]] = {}
        self._placed: dict[int, ref[nn.Module]] = {}
        self._loose: dict[str, Tensor] = {}
        self._known: set[int] = set()

    def weights_of(self, module: nn.Module, trained: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Return the parameters of a called module, as they were since `forget_parameters`."""
        met = self._met.get(id(module))
        if met is not None and met[0]() is module:
            return met[1]
        weights, key = parameters_in(module), id(module)
        if weights and all(weight.is_meta for weight in weights):
            return []  # It computes only shapes, and may get real weights later.
        self._met[key] = ref(module, lambda _: self._met.pop(key, None)), weights
        if weights and not self._is_placed(module):
            visible = _VisibleModules(module)
            self._add(visible.owner(weights[0]), trained(), visible)
        return weights

    def forget_parameters(self) -> None:
        """Other weights are to be trained, so a model may have had a layer replaced."""
        self._met.clear()

    def forget_update(self, owner: int) -> None:
        self._updated.pop(owner, None)
        self._versions = None

    def add_weights(self, weights: list[Tensor]) -> None:
        """Make sure that each of these has a name."""
        if all(id(weight) in self._known for weight in weights):
            return
        known, visible = {id(each.tensor) for each in self.variables()}, _VisibleModules(None)
        for weight in weights:
            if id(weight) in known:
                continue
            if (owner := visible.owner(weight)) is not None:
                self._add(owner, weights, visible)
                known.update(id(each) for each in parameters_in(owner[1]))
            else:
                self._add_loose(weight, visible.variables.get(id(weight), "weight"))
        self._known = known | {id(weight) for weight in weights}

    def modules(self) -> list[tuple[str, nn.Module]]:
        seen: set[int] = set()
        alive = [(prefix, model()) for prefix, model in self._models]
        return [each for prefix, m in alive if m is not None for each in walk(m, prefix, seen)]

    def variables(self, modules: list[tuple[str, nn.Module]] | None = None) -> list[Weight]:
        """Return every parameter and buffer, tied ones once."""
        found: dict[str, Weight] = {}
        seen: set[int] = set()
        loose = (Weight(name, weight) for name, weight in self._loose.items())
        for each in (*variables_of(self.modules() if modules is None else modules), *loose):
            if each.is_gathered or id(each.tensor) not in seen:
                seen.add(id(each.tensor))
                found.setdefault(each.name, each)
        return list(found.values())

    def left_empty(self, module: nn.Module) -> None:
        """Note that `to_empty` has just given a module's own tensors their memory."""
        own, key = {**_internals.parameters_of(module), **_internals.buffers_of(module)}, id(module)
        versions = {name: _internals.version_of(t) for name, t in own.items() if t is not None}
        self._left_empty[key] = ref(module, lambda _: self._left_empty.pop(key, None)), versions

    def was_left_empty(self, variable: Weight) -> bool:
        """Whether nothing has been seen to write to a variable since `to_empty`."""
        module = variable.owner and variable.owner()
        owner, versions = self._left_empty.get(id(module), (None, {}))
        same = owner is not None and owner() is module
        return same and versions.get(variable.attribute) == _internals.version_of(variable.tensor)

    def updated(self, owner: int, weights: list[Tensor]) -> None:
        self._updated.pop(owner, None)
        if len(self._updated) >= MAX_MODELS:
            del self._updated[next(iter(self._updated))]
        self._updated[owner], self._versions = (weights, _internals.versions_of(weights)), None

    def was_rewritten(self, variable: Weight) -> bool:
        """Whether the script has changed a weight since its last update, or is known to do so."""
        if id(variable.tensor) in self.rewritten:
            return True
        if self._versions is None:
            pairs = (zip(map(id, ws), vs, strict=True) for ws, vs in self._updated.values())
            self._versions = {key: version for each in pairs for key, version in each}
        now = _internals.version_of(tensor := variable.tensor)
        return is_whole(tensor) and self._versions.get(id(tensor), now) != now

    def _is_placed(self, module: nn.Module) -> bool:
        def placed() -> bool:
            return (known := self._placed.get(id(module))) is not None and known() is module

        if not placed():  # It may have joined a known model since that was last looked at.
            self._placed = {id(each): ref(each) for _, each in self.modules()}
        return placed()

    def _add(
        self,
        owner: tuple[str, nn.Module] | None,
        trained: Iterable[Tensor],
        visible: "_VisibleModules",
    ) -> None:
        if owner is None:
            return
        variable, model = owner
        mine, inside = {id(w) for w in parameters_in(model)}, {id(m) for m in modules_in(model)}
        same = [prefix for prefix, other in self._models if _holds_same(other(), model)]
        self._models = [
            (prefix, other)
            for prefix, other in self._models[-MAX_MODELS:]
            if other() is not None and id(other()) not in inside
        ]
        if any(prefix in same for prefix, _ in self._models):
            return
        alone = not self._models and not any(
            id(w) not in mine and visible.owner(w) for w in trained
        )
        taken = [prefix for prefix, _ in self._models]
        prefix = same[0] if same else "" if alone else UniqueNames(taken).unique(variable)
        self._models.append((prefix, ref(model)))
        self.version += 1

    def _add_loose(self, weight: Tensor, variable: str) -> None:
        if len(self._loose) >= MAX_LOOSE:
            del self._loose[next(iter(self._loose))]
        # A loop that binds `w` anew in each step still has one weight.
        unnamed = variable == "weight" and variable in self._loose
        self._loose[f"weight_{self.version}" if unnamed else variable] = weight
        self.version += 1


def _holds_same(one: nn.Module | None, other: nn.Module) -> bool:
    return one is not None and unwrapped(one) is unwrapped(other)


class _VisibleModules:
    """The modules that the script's running code can see, and its names for them."""

    def __init__(self, called: nn.Module | None) -> None:
        found = list(_script_variables())
        self.variables = {id(value): name for name, value in reversed(found)}
        self._owners: dict[int, tuple[int, str, nn.Module]] = {}
        modules = [(name, value) for name, value in found if issubclass(type(value), nn.Module)]
        seen: set[int] = set()
        for name, module in [*modules, *([("self", called)] if called is not None else [])]:
            if id(module) in seen or not _internals.is_built(module):
                continue
            seen.add(id(module))
            weights = parameters_in(module)
            name = type(unwrapped(module)).__name__ if name == "self" else name
            for weight in weights:
                if len(weights) > self._owners.get(id(weight), (0,))[0]:
                    self._owners[id(weight)] = len(weights), name, _kept(module)

    def owner(self, weight: Tensor) -> tuple[str, nn.Module] | None:
        """Return the largest module that holds a weight, and the script's name for it."""
        return self._owners[id(weight)][1:] if id(weight) in self._owners else None


def _kept(module: nn.Module) -> nn.Module:
    """Leave off wrappers, which may come and go, but not FSDP's, which knows the shards."""
    while not _internals.is_fsdp1(module) and (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def _script_variables() -> Iterator[tuple[str, Any]]:
    """Yield the variables of the script's running code, outermost first, and what they list."""
    variables = [
        item
        for frame in reversed(list(user_frames(sys._getframe(1), MAX_FRAMES)))
        for item in (*list(frame.f_globals.items()), *locals_of(frame))
    ]
    yield from variables
    for name, value in variables:
        yield from ((f"{name}.{key}", item) for key, item in listed(value))
        if name == "self":
            yield from list(getattr(value, "__dict__", {}).items())
