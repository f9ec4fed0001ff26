"""Replace one of PyTorch's functions with a wrapper that is hard to notice."""

import functools
from collections.abc import Callable
from typing import Any

from stepgate.adapters.torch.modes import hidden_from_compiler

Function = Callable[..., Any]


def wrap(owner: Any, name: str, make: Callable[[Function], Function]) -> None:
    """`make` is given the original, and returns its wrapper."""
    original = getattr(owner, name)
    bound_to_class = isinstance(vars(owner).get(name), classmethod)
    original = original.__func__ if bound_to_class else original
    wrapper = hidden_from_compiler(make(original), and_callees=False)
    functools.update_wrapper(wrapper, original)
    setattr(owner, name, classmethod(wrapper) if bound_to_class else wrapper)
