"""Name modules and weights by their path in the model, and loose tensors by their variable."""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any
from weakref import ref

from torch import Tensor, nn

from stepgate.agent.usercode import is_user_file

MAX_FRAMES = 40
MAX_MODELS = 64
MAX_LOOSE = 1024
_MAX_LISTED = 64
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Return the module inside a wrapper such as DDP; None if this is not one."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS:
            return module._modules.get(_WRAPPERS[kind.__name__])
    return None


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
        for name, child in module._modules.items():
            if child is not None:
                yield from walk(child, path if child is inner else join(path, name), seen)
        # Layers in a plain list are no part of `parameters()`, which is a fault worth naming.
        for name, value in vars(module).items():
            if name != "_modules":
                for key, item in _listed(value):
                    if isinstance(item, nn.Module):
                        yield from walk(item, join(path, f"{name}.{key}"), seen)


def _listed(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) not in (list, tuple, dict) or len(value) > _MAX_LISTED:
        return ()
    return list(value.items() if type(value) is dict else enumerate(value))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Names:
    """The models and loose weights met so far. It keeps no model alive."""

    def __init__(self) -> None:
        self._models: list[tuple[str, ref[nn.Module]]] = []
        self._met: dict[int, tuple[ref[nn.Module], list[Tensor]]] = {}
        self._loose: dict[int, tuple[str, Tensor]] = {}
        self._known: set[int] = set()
        self.version = 0
        """Grows when a model or a weight is added."""

    def weights_of(self, module: nn.Module, trained: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Return the parameters that a called module had when it was first met."""
        met = self._met.get(id(module))
        if met is not None and met[0]() is module:
            return met[1]
        weights, key = list(module.parameters()), id(module)
        self._met[key] = ref(module, lambda _: self._met.pop(key, None)), weights
        if weights and not {id(w) for w in weights} <= {id(w) for w in self.weights().values()}:
            self._add(self._owner(weights[0], module), trained())
        return weights

    def add_weights(self, weights: list[Tensor]) -> None:
        """Make sure that each of these has a name."""
        if all(id(weight) in self._known for weight in weights):
            return
        known = {id(weight) for weight in self.weights().values()}
        for weight in weights:
            if id(weight) in known:
                continue
            if (owner := self._owner(weight, None)) is not None:
                self._add(owner, weights)
                known.update(id(each) for each in owner[1].parameters())
            else:
                self._add_loose(weight)
        self._known = known | {id(weight) for weight in weights}

    def modules(self) -> list[tuple[str, nn.Module]]:
        seen: set[int] = set()
        alive = [(prefix, model()) for prefix, model in self._models]
        return [each for prefix, m in alive if m is not None for each in walk(m, prefix, seen)]

    def weights(self, buffers: bool = False) -> dict[str, Tensor]:
        """Return every parameter by name, tied ones once."""
        found: dict[int, tuple[str, Tensor]] = {}
        for path, module in self.modules():
            members = [*module._parameters.items(), *(module._buffers.items() if buffers else ())]
            for name, tensor in members:
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    found.setdefault(id(tensor), (join(path, name), tensor))
        for key, named in self._loose.items():
            found.setdefault(key, named)
        return dict(found.values())

    def _add(self, owner: tuple[str, nn.Module] | None, trained: Iterable[Tensor]) -> None:
        if owner is None:
            return
        variable, model = owner
        mine, inside = {id(w) for w in model.parameters()}, {id(m) for m in model.modules()}
        self._models = [
            (prefix, other)
            for prefix, other in self._models[-MAX_MODELS:]
            if other() is not None and id(other()) not in inside
        ]
        alone = not self._models and not any(
            id(weight) not in mine and self._owner(weight, None) for weight in list(trained)[::-1]
        )
        taken = [prefix for prefix, _ in self._models]
        self._models.append(("" if alone else _free(variable, taken), ref(model)))
        self.version += 1

    def _add_loose(self, weight: Tensor) -> None:
        variable = next((name for name, value in _variables() if value is weight), "weight")
        for key, (name, _) in list(self._loose.items()):
            # A loop that binds `w` anew in each step still has one weight.
            if name == variable != "weight" or len(self._loose) >= MAX_LOOSE:
                del self._loose[key]
        self._loose[id(weight)] = _free(variable, self.weights()), weight
        self.version += 1

    def _owner(self, weight: Tensor, called: nn.Module | None) -> tuple[str, nn.Module] | None:
        """Return the largest module in sight that holds a weight, and the script's name for it."""
        best, most = None, 0
        in_sight = [(name, v) for name, v in _variables() if issubclass(type(v), nn.Module)]
        for name, module in [*in_sight, *([("self", called)] if called is not None else [])]:
            if not hasattr(module, "_parameters"):
                continue
            module = unwrapped(module)
            weights = list(module.parameters())
            if len(weights) > most and any(each is weight for each in weights):
                name = type(module).__name__ if name == "self" else name
                best, most = (name, module), len(weights)
        return best


def _free(name: str, taken: Iterable[str]) -> str:
    used = set(taken)
    numbered = (f"{name}_{count}" if count else name for count in range(len(used) + 1))
    return next(each for each in numbered if each not in used)


def _variables() -> Iterator[tuple[str, Any]]:
    """Yield the variables of the user's code now running, outermost first, and what they list."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(frames) < MAX_FRAMES:
        if is_user_file(frame.f_code.co_filename):
            frames.insert(0, frame)
        frame = frame.f_back
    variables = [
        item
        for frame in frames
        for space in (frame.f_globals, frame.f_locals)
        for item in list(space.items())
    ]
    yield from variables
    for name, value in variables:
        yield from ((f"{name}.{key}", item) for key, item in _listed(value))
        if name == "self":
            yield from list(getattr(value, "__dict__", {}).items())
