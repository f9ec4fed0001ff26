"""`stepgate.watch`. It imports a framework only when a step is called with a server to tell."""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload
from weakref import WeakKeyDictionary

from stepgate import _unwatched
from stepgate._connection import is_connected

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
MAX_WRAPPERS = 16


@overload
def watch(
    step: Callable[_Arguments, _Result],
    *,
    copy_state: bool | None = None,
    copy_donated: bool | None = None,
) -> Callable[_Arguments, _Result]: ...
@overload
def watch(
    *, copy_state: bool | None = None, copy_donated: bool | None = None
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...
def watch(
    step: Any = None, *, copy_state: bool | None = None, copy_donated: bool | None = None
) -> Any:
    """Debug a JAX or TensorFlow training step: `step = stepgate.watch(step)`, or as a decorator.

    The step returns what it always did. So that one that goes wrong can be replayed and skipped,
    what it overwrites is copied first: JAX's donated arguments (`copy_donated`), or TensorFlow's
    variables (`copy_state`). By default they are copied if they take 256 MiB or less.
    """
    if step is None:
        return functools.partial(watch, copy_state=copy_state, copy_donated=copy_donated)
    if not callable(step):
        raise TypeError(
            f"stepgate.watch takes the training step itself, not a {type(step).__name__}. "
            "Write `step = stepgate.watch(step)`."
        )
    _unwatched.advice.settle()
    copies = copy_state if copy_donated is None else copy_donated
    return _Watched(step.__wrapped__ if isinstance(step, _Watched) else step, copies)


def wrappers_of(function: Any) -> list[Any]:
    """Return a callable, and then each that a partial, a method or a decorator holds."""
    found = [function]
    while len(found) < MAX_WRAPPERS:
        held = (getattr(found[-1], name, None) for name in ("func", "__func__", "__wrapped__"))
        if (inner := next(filter(callable, held), None)) is None:
            break
        found.append(inner)
    return found


def _framework_of(step: Any, arguments: Any) -> str:
    """TensorFlow imports JAX where it finds it, so that both are there says nothing."""
    for each in wrappers_of(step):
        package = type(each).__module__.partition(".")[0]
        if package in ("tensorflow", "jax", "jaxlib", "flax", "equinox"):
            return "tensorflow" if package == "tensorflow" else "jax"
    jax = sys.modules.get("jax")
    has_arrays = jax and any(isinstance(each, jax.Array) for each in jax.tree.leaves(arguments))
    return "tensorflow" if "tensorflow" in sys.modules and not has_arrays else "jax"


class _Watched:
    """Stands in for a step, and forwards what it does not define, such as `lower`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, step: Callable[..., Any], copies: bool | None) -> None:
        functools.update_wrapper(self, step, updated=())
        self._copies = copies
        self._call: Callable[..., Any] | None = None
        self._bound = WeakKeyDictionary[Any, "_Watched"]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._call is None:
            if not is_connected():
                return self.__wrapped__(*args, **kwargs)
            self._call = self._attach((args, kwargs))
        return self._call(*args, **kwargs)

    def _attach(self, arguments: Any) -> Callable[..., Any]:
        framework = "its framework"
        try:
            framework = _framework_of(self.__wrapped__, arguments)
            adapter = importlib.import_module(f"stepgate.adapters.{framework}.watcher")
            if agent := adapter.connect():
                return adapter.watched(agent, self.__wrapped__, self._copies)  # type: ignore[no-any-return]
        except Exception as error:
            from stepgate.agent.log import warn

            warn(f"cannot attach to {framework}, so it trains undebugged: {error!r}")
        return self.__wrapped__

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None or not hasattr(type(self.__wrapped__), "__get__"):
            return self
        if not type(self.__wrapped__).__module__.startswith("tensorflow"):
            return types.MethodType(self, owner)
        if (bound := self._bound.get(owner)) is None:  # A tf.function is made anew for each.
            bound = self._bound[owner] = _Watched(
                self.__wrapped__.__get__(owner, kind), self._copies
            )
        return bound

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watched, (self.__wrapped__, self._copies)
