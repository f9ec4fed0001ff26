"""Flax's `nnx.jit` and Equinox's `filter_jit`, with the private names of both.

Each takes its arguments apart, calls a `jax.jit` of its own, and puts the results back together.
That inner call is the one that is watched, so whatever a console changes in it reaches the model.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
from jax import tree_util

from stepgate.adapters.jax.layout import Arguments, Naming, path_name, subtrees

# By class: the attribute that has the `jax.jit`, and which of its results is the script's own.
_WRAPPERS = {
    "flax.JitWrapped": ("jitted_fn", "2"),
    "flax.SimpleJitWrapped": ("jitted_fn", "0"),
    "flax.SimpleJitPartialWrapped": ("jitted_fn", "0"),
    "equinox._JitWrapper": ("_cached", "1"),
}
MAX_NAMINGS = 16


class LibraryStep:
    def __init__(self, layers: Sequence[Any], attribute: str, result: str) -> None:
        self._layers, self._attribute, self._result = layers, attribute, result
        self.jitted = getattr(layers[-1], attribute)
        self._given: tuple[Sequence[Any], dict[str, Any]] = (), {}
        self._namings: list[tuple[Any, Naming]] = []

    @classmethod
    def among(cls, layers: Sequence[Any]) -> "LibraryStep | None":
        """`layers` are a callable, and each that it wraps."""
        for place, each in enumerate(layers):
            kind = f"{type(each).__module__.partition('.')[0]}.{type(each).__name__}"
            if kind in _WRAPPERS and hasattr(each, _WRAPPERS[kind][0]):
                return cls(layers[: place + 1], *_WRAPPERS[kind])
        return None

    def call(self, outer: Callable[..., Any], inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the script's step, with `inner` in the place of the library's `jax.jit`."""
        holder, self._given = self._layers[-1], (args, kwargs)
        object.__setattr__(holder, self._attribute, inner)
        try:
            return outer(*args, **kwargs)
        finally:
            object.__setattr__(holder, self._attribute, self.jitted)
            self._given = (), {}

    def naming(self, inner: Arguments) -> Naming:
        """Name the inner call's arrays as they stand in the script's own arguments."""
        for tree, naming in self._namings:
            if tree == inner.tree:
                return naming
        naming = Naming(list(inner.names), [], self._result)
        places = defaultdict(list)
        for place, leaf in enumerate(inner.leaves):
            places[id(leaf)].append(place)
        for name, value in self._arguments():
            with suppress(Exception):  # A model that refers to itself is no tree.
                self._name(name, value, places, naming)
        self._namings = [(inner.tree, naming), *self._namings][:MAX_NAMINGS]
        return naming

    def _arguments(self) -> list[tuple[str, Any]]:
        args, kwargs = self._given
        for each in self._layers[:-1]:
            if getattr(getattr(each, "__code__", None), "co_name", "") == "cache_args_wrapper":
                args = (*inspect.getclosurevars(each).nonlocals.get("cached_args", ()), *args)
            args = (*getattr(each, "args", ()), *args)
            kwargs = {**getattr(each, "keywords", {}), **kwargs}
        try:
            return list(inspect.signature(self._layers[-1]).bind(*args, **kwargs).arguments.items())
        except (TypeError, ValueError):
            return [*((f"arg{n}", value) for n, value in enumerate(args)), *kwargs.items()]

    def _name(self, name: str, value: Any, places: dict[int, list[int]], into: Naming) -> None:
        found = []
        for path, leaf in tree_util.tree_flatten_with_path(value)[0]:
            if places.get(id(leaf)):
                found.append(places[id(leaf)].pop(0))
                into.names[found[-1]] = f"{name}/{path_name(path)}".removesuffix("/value").rstrip(
                    "/"
                )
        if self._attribute == "_cached" and found == list(range(found[0], found[-1] + 1)):
            # Equinox passes flat lists in, and gives trees back.
            arrays = jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else None, value)
            if (tree := jax.tree.structure(arrays)).num_leaves == len(found):
                into.parts.extend(subtrees(tree, found[0]))
