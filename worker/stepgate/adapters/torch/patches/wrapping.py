"""Replace one of PyTorch's functions with a wrapper that is hard to notice, and put it back."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch._internals import hidden_from_compiler
from stepgate.adapters.torch.features import Feature

Function = Callable[..., Any]


def wrap(owner: Any, name: str, make: Callable[[Function], Function]) -> None:
    """`make` is given the original, and returns its wrapper.

    It stays for the life of the process, and passes every call on once the session has ended.
    Taking it off would make the compiler compile everything again.
    """
    own: Any = vars(owner).get(name)
    bound_to_class = isinstance(own, classmethod | ClassMethodDescriptorType)  # The second is C's.
    original = getattr(own, "__func__", own) if bound_to_class else getattr(owner, name)
    wrapper = hidden_from_compiler(make(original), and_callees=False)
    functools.update_wrapper(wrapper, original)
    setattr(owner, name, classmethod(wrapper) if bound_to_class else wrapper)
    home = getattr(original, "__module__", None) or ""
    exported = isinstance(owner, ModuleType) and home.startswith(f"{owner.__name__}.")
    if exported and getattr(sys.modules.get(home), name, None) is original:
        setattr(sys.modules[home], name, wrapper)  # Pickle looks where a function was defined.


@contextmanager
def patched(owner: Any, name: str, make: Callable[[Function], Function]) -> Iterator[None]:
    """The same for a while only."""
    own = vars(owner).get(name)
    setattr(owner, name, make(getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def ending(feature: Feature, fail: Callable[[Exception], None], original: Function) -> Function:
    """Wrap the call by which a job begins to use a feature: if that is lost, the debugging ends."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if name := _internals.missing(feature):
            fail(feature.lost(name))
        return original(*args, **kwargs)

    return call
