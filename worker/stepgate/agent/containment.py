"""Make a fault of ours end the debugging, and never the training."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def contained(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], _Result | None]:
    """For a method whose owner has `fail`, and `active`, without which the method does nothing."""

    @functools.wraps(method)
    def call(owner: Any, /, *args: _Arguments.args, **kw: _Arguments.kwargs) -> _Result | None:
        try:
            return method(owner, *args, **kw) if owner.active else None
        except Exception as error:
            owner.fail(error)
            return None

    return call


class Containment:
    """The same for a block: an error ends it, and goes to `fail`. One serves any number."""

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self._fail = fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._fail(error)
        return True
