"""`stepgate.watch`. It imports JAX only when a watched step is called with a server to tell."""

import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from stepgate._connection import connected_agent, is_connected

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@overload
def watch(
    step: Callable[_Arguments, _Result], *, copy_donated: bool = False
) -> Callable[_Arguments, _Result]: ...
@overload
def watch(
    *, copy_donated: bool = False
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...
def watch(step: Any = None, *, copy_donated: bool = False) -> Any:
    """Debug a jitted JAX training step: `step = stepgate.watch(step)`, or as a decorator.

    The step returns what it always did. With `copy_donated`, arguments that it donates are
    copied before each call, so that a step that goes wrong can be replayed and skipped.
    """
    if step is None:
        return functools.partial(watch, copy_donated=copy_donated)
    if not callable(step):
        raise TypeError(
            f"stepgate.watch takes the jitted training step itself, not a {type(step).__name__}. "
            "Write `step = stepgate.watch(jax.jit(step))`."
        )
    return _Watched(step.__wrapped__ if isinstance(step, _Watched) else step, copy_donated)


class _Watched:
    """Stands in for a step, and forwards what it does not define, such as `lower`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, step: Callable[..., Any], copy_donated: bool) -> None:
        functools.update_wrapper(self, step, updated=())
        self._copy_donated = copy_donated
        self._call: Callable[..., Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._call is None:
            if not is_connected():
                return self.__wrapped__(*args, **kwargs)
            self._call = self._attach()
        return self._call(*args, **kwargs)

    def _attach(self) -> Callable[..., Any]:
        try:
            from stepgate.adapters.jax.watcher import Watcher

            if agent := connected_agent("jax"):
                return Watcher(agent, self.__wrapped__, self._copy_donated).call
        except Exception as error:
            from stepgate.agent.log import warn

            warn(f"cannot attach to jax, so it trains undebugged: {error!r}")
        return self.__wrapped__

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        binds = owner is not None and hasattr(type(self.__wrapped__), "__get__")
        return types.MethodType(self, owner) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watched, (self.__wrapped__, self._copy_donated)
