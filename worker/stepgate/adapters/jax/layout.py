"""Name a step's arguments and results, and find the new state and the loss among the results."""

import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import tree_util

from stepgate.adapters.compiled.frame import LOSS, NEW
from stepgate.adapters.jax import _internals
from stepgate.adapters.jax.arrays import is_float, is_key, is_tensor, shape_of
from stepgate.adapters.jax.program import AutodiffPass, FlatJaxpr, JaxprValue, upstream
from stepgate.adapters.unique_names import UniqueNames

MAX_UPDATE_DEPTH = 48
"""How many primitives may lie between a variable and its new value."""
LEAVES_TRIED = 8


def path_name(path: Sequence[Any]) -> str:
    return str(tree_util.keystr(tuple(path), simple=True, separator="/"))


class Arguments:
    """The leaves of a call's arguments, in the order that the jaxpr takes them, with names."""

    def __init__(
        self, step: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._args, self._kwargs = args, kwargs
        options = _internals.jit_options(step)
        static = options.static.places(args, kwargs) if options else []
        self._positions = [place for place in range(len(args)) if place not in static]
        tree = (
            tuple(args[place] for place in self._positions),
            {key: value for key, value in kwargs.items() if key not in static},
        )
        paths, self.tree = tree_util.tree_flatten_with_path(tree)
        self.leaves = [leaf for _, leaf in paths]
        parameters, names = _parameter_names(step), UniqueNames(reserved=[LOSS])
        self.names = []
        for (kind, key, *path), _ in paths:
            if kind.idx:
                head = key.key
            else:
                place = self._positions[key.idx]
                head = parameters[place] if place < len(parameters) else f"arg{place}"
            self.names.append(names.unique(f"{head}/{path_name(path)}" if path else head))
        self.places = {name: place for place, name in enumerate(self.names)}
        self.parts: Sequence[Subtree] = ()
        self.result = ""

    def rename(self, naming: "Naming") -> None:
        names = UniqueNames(reserved=[LOSS])
        self.names = list(map(names.unique, naming.names))
        self.places = {name: place for place, name in enumerate(self.names)}
        self.parts, self.result = naming.parts, naming.result

    def rebuilt(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the call's arguments, with the present `leaves` in them."""
        dynamic, keywords = tree_util.tree_unflatten(self.tree, self.leaves)
        args = list(self._args)
        for place, value in zip(self._positions, dynamic, strict=True):
            args[place] = value
        return args, {**self._kwargs, **keywords}


def _parameter_names(step: Callable[..., Any]) -> list[str]:
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(step).parameters.values()
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return []


class Subtree(NamedTuple):
    start: int
    size: int
    tree: Any


class Naming(NamedTuple):
    """How the script knows the arrays of a call that a library has made for it."""

    names: list[str]
    parts: list[Subtree]
    """The trees that they came from, where the library has flattened those."""
    result: str
    """The path of the script's own result."""


def subtrees(tree: Any, start: int = 0) -> Iterator[Subtree]:
    if tree.num_leaves:
        yield Subtree(start, tree.num_leaves, tree)
        for child in tree.children():
            yield from subtrees(child, start)
            start += child.num_leaves


@dataclass
class Layout:
    """What each leaf of a step's result is."""

    names: list[str]
    state: dict[str, int]
    """For each variable, the place of its new value."""
    loss: int | None
    training: bool
    checked: list[int]
    """The places of the sentinels: the loss, then each float variable that the step changes."""
    tensors: dict[str, int]
    """The place of each result that is an array or a number, by name."""


class _Matcher:
    """Pairs parts of the result with the parts of the arguments that they replace."""

    def __init__(self, arguments: Arguments, leaves: Sequence[Any], program: FlatJaxpr | None):
        self.pairs: dict[int, int] = {}
        self._old, self._new, self._program = arguments.leaves, leaves, program
        self._olds = [part for half in _halves(arguments.tree) for part in half]
        self._olds += arguments.parts

    def match(self, parts: Sequence[Subtree]) -> None:
        """Take the largest parts first, and among those the most direct updates."""
        by_form: dict[Any, list[Subtree]] = {}
        taken = set(self.pairs.values())
        for old in self._olds:
            if old.start not in taken:
                by_form.setdefault(_form(old, self._old), []).append(old)
        for size in sorted({part.size for part in parts}, reverse=True):
            options = [
                (self._cost(new, old), new.start, old.start)
                for new in parts
                if new.size == size and new.start not in self.pairs
                for old in by_form.get(_form(new, self._new), ())
                if old.start not in taken and new.tree == old.tree
            ]
            for cost, new_start, old_start in sorted(options):
                news, olds = range(new_start, new_start + size), range(old_start, old_start + size)
                if cost < math.inf and taken.isdisjoint(olds) and not self.pairs.keys() & news:
                    self.pairs.update(zip(news, olds, strict=True))
                    taken.update(olds)

    def _cost(self, new: Subtree, old: Subtree) -> float:
        bare = not new.tree.children()
        if self._program is None:
            return 0
        # Running statistics change inside the differentiated function. A lone array that comes
        # from there is a prediction.
        allowed = AutodiffPass.OUTSIDE if bare else AutodiffPass.FORWARD
        results, arguments = self._program.results, self._program.arguments
        distances = [
            _distance(results[new.start + n], arguments[old.start + n], allowed)
            for n in range(0, new.size, -(-new.size // LEAVES_TRIED))
        ]
        if min(distances) == math.inf:
            return math.inf
        return sum(min(distance, MAX_UPDATE_DEPTH) for distance in distances) / len(distances)


def _halves(tree: Any) -> Iterator[list[Subtree]]:
    """Yield the subtrees of the positional and of the keyword arguments, less those two."""
    start = 0
    for half in tree.children():
        yield list(subtrees(half, start))[1:]
        start += half.num_leaves


def _form(part: Subtree, leaves: Sequence[Any]) -> tuple[Any, ...]:
    own = leaves[part.start : part.start + part.size]
    return tuple((shape_of(leaf), is_float(leaf), is_key(leaf)) for leaf in own)


def _distance(result: JaxprValue, argument: JaxprValue, allowed: AutodiffPass) -> float:
    queue, seen = deque([(result, 0)]), {result}
    while queue:
        tensor, depth = queue.popleft()
        if tensor is argument:
            return depth
        if tensor.op and tensor.op.context.within <= allowed and depth < MAX_UPDATE_DEPTH:
            queue.extend((each, depth + 1) for each in tensor.op.inputs if each not in seen)
            seen.update(tensor.op.inputs)
    return math.inf


def _find_loss(candidates: Mapping[int, str], program: FlatJaxpr | None) -> int | None:
    """Go by name, and then by how it is made: by floats from the weights, before any gradient."""
    exact = [place for place, path in candidates.items() if path.lower().split("/")[-1] == LOSS]
    if exact or program is None:
        named = [place for place, path in candidates.items() if LOSS in path.lower()]
        return next(iter(exact or named or candidates), None)
    from_floats = {tensor for tensor in program.arguments if is_float(tensor.aval)}
    for op in program.ops:
        if op.context.within is not AutodiffPass.BACKWARD and not from_floats.isdisjoint(op.inputs):
            from_floats.update(tensor for tensor in op.outputs if is_float(tensor.aval))
    late = program.downstream(AutodiffPass.BACKWARD)
    results = {place: program.results[place] for place in candidates}
    results = {place: t for place, t in results.items() if t.op and t.op not in late}
    # Of the differentiated values, the total is the one that has the most others among its terms.
    sizes = {place: sum(1 for _ in upstream([tensor])) for place, tensor in results.items()}
    forward = program.downstream(AutodiffPass.FORWARD)

    def preference(place: int) -> tuple[Any, ...]:
        op = results[place].op
        inside = op is not None and op.context.within is AutodiffPass.FORWARD
        return LOSS in candidates[place].lower(), inside, sizes[place] if inside else -place

    fit = [p for p, t in results.items() if t in from_floats and (t.op in forward or not forward)]
    return max(fit, key=preference, default=None)


def find_layout(
    arguments: Arguments, tree: Any, leaves: Sequence[Any], program: FlatJaxpr | None
) -> Layout:
    """Work out the layout of a result. Its `leaves` need only shapes and dtypes."""
    flat, _ = tree_util.tree_flatten_with_path(tree.unflatten(range(tree.num_leaves)))
    paths = [path_name(path) for path, _ in flat]
    own = [not arguments.result or path.partition("/")[0] == arguments.result for path in paths]
    paths = [path.partition("/")[2] if arguments.result else path for path in paths]
    matcher, parts = _Matcher(arguments, leaves, program), list(subtrees(tree))
    scalars = {place for place, leaf in enumerate(leaves) if is_float(leaf) and not shape_of(leaf)}
    # A lone scalar may be the loss, which must not be taken for a new learning rate.
    lone = [part for part in parts if part.start in scalars and not part.tree.children()]
    matcher.match([part for part in parts if part.tree.children() or part.start not in scalars])
    loss = _find_loss(
        {p: paths[p] for p in sorted(scalars) if own[p] and p not in matcher.pairs}, program
    )
    matcher.match([part for part in lone if part.start != loss])
    pairs = dict(sorted(matcher.pairs.items()))
    unique = UniqueNames(reserved=[LOSS, *arguments.names])
    names = [
        LOSS
        if place == loss
        else unique.unique(
            NEW + arguments.names[pairs[place]] if place in pairs else f"result/{path}".rstrip("/")
        )
        for place, path in enumerate(paths)
    ]
    changed = [
        new
        for new, old in pairs.items()
        if is_float(leaves[new])
        and (program is None or program.results[new] is not program.arguments[old])
    ]
    return Layout(
        names,
        {arguments.names[old]: new for new, old in pairs.items()},
        loss,
        bool(changed),
        changed if loss is None else [loss, *changed],
        {names[p]: p for p, leaf in enumerate(leaves) if is_tensor(leaf) or program is not None},
    )
