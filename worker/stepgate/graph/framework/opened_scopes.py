"""Which variable scopes have been entered, so that a default name can be given a new number."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager


class OpenedScopes:
    """One scope, and those inside it. It is a tree so that no call has to visit them all."""

    def __init__(self) -> None:
        self._entered = False
        self._inside: dict[str, OpenedScopes] = {}
        self._numbers: dict[str, int] = {}  # For each default name, a number with none free below.

    def at(self, path: str) -> "OpenedScopes":
        scope = self
        for name in filter(None, path.split("/")):
            scope = scope._inside.setdefault(name, OpenedScopes())
        return scope

    def unused_name(self, prefix: str) -> str:
        number = self._numbers.get(prefix, 0)
        while self.at(name := f"{prefix}_{number}" if number else prefix)._entered:
            number += 1
        self._numbers[prefix] = number
        return name

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Default names start afresh each time a scope is entered, so that reuse finds them."""
        self._entered = True
        try:
            yield
        finally:
            self._inside, self._numbers = {}, {}

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Leave everything as it was found."""
        before = copy.deepcopy(vars(self))
        try:
            yield
        finally:
            vars(self).update(before)
