"""Make a fault of ours end the debugging, and never the training."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from stepgate.adapters.torch._internals import hidden_from_compiler

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def contained(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], _Result | None]:
    """The method's owner has `ended`, after which it does nothing, and `fail`."""

    @functools.wraps(method)
    def call(owner: Any, /, *args: _Arguments.args, **kw: _Arguments.kwargs) -> _Result | None:
        try:
            return None if owner.ended else method(owner, *args, **kw)
        except Exception as error:
            owner.fail(error)
            return None

    hidden_from_compiler(call)
    return call
