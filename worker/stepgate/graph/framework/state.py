"""What a session remembers between runs: variables, random streams, queues and iterators."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stepgate.graph.base.errors import FailedPreconditionError
from stepgate.graph.framework.graph import Graph, Operation

T = TypeVar("T")


@dataclass(frozen=True)
class InputProgress:
    """Where an input stands as it hands over a batch."""

    epoch: int  # Passes completed before this batch.
    size: int | None = None  # Examples in one pass.
    batch: int | None = None  # Examples in this batch.


class Undo(NamedTuple):
    """The rows that a sparse write overwrote."""

    array: Any
    indices: Any
    rows: Any


class _ThisRun(threading.local):
    """What kernels may know of the run on their thread."""

    deadline: float | None = None
    undo: list[Undo] | None = None
    progress: InputProgress | None = None


THIS_RUN = _ThisRun()


class Cell:
    """One variable's value in one session."""

    def __init__(self, op: Operation) -> None:
        self.op = op
        self.value: Any = None
        self.lock = threading.RLock()
        self._private = False

    def read(self) -> Any:
        if self.value is None:
            message = f"Attempting to use uninitialized value {self.op.name}"
            raise FailedPreconditionError.of(message)
        return self.value

    def write(self, value: Any) -> Any:
        """Replace the value. The old array stays as it was, for whoever still reads it."""
        self.value = value
        self._private = False
        return value

    def write_rows(self, indices: Any, rows: Any) -> Any:
        """Overwrite some rows in place, at a cost that does not grow with the variable."""
        if not self._private:
            self.value = np.array(self.read())
            self._private = True
        if THIS_RUN.undo is not None:
            THIS_RUN.undo.append(Undo(self.value, np.array(indices), self.value[indices].copy()))
        self.value[indices] = rows
        return self.value


class SessionState:
    """Everything stateful in one session."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._resources: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def resource(self, key: Hashable, factory: Callable[[], T]) -> T:
        """Return the session's one object for `key`, made on first use."""
        found: T | None = self._resources.get(key)
        if found is None:
            with self._lock:
                if key not in self._resources:
                    self._resources[key] = factory()
                return self._resources[key]  # type: ignore[no-any-return]
        return found

    def cell(self, op: Operation) -> Cell:
        return self.resource((Cell, op), lambda: Cell(op))

    def context(self, op: Operation) -> "OpContext":
        return self.resource((OpContext, op), lambda: OpContext(op, self))

    def close(self) -> None:
        """Close each resource that can be closed, which wakes the threads that wait on it."""
        with self._lock:
            resources = list(self._resources.values())
        for resource in resources:
            if hasattr(resource, "close"):
                resource.close()


def generator_for(seeds: Sequence[Any]) -> np.random.Generator:
    """Return a new random stream for the pair that `get_seed` gave."""
    return np.random.default_rng(None if seeds[0] is None else list(seeds))


class OpContext:
    """The first argument of a stateful kernel."""

    def __init__(self, op: Operation, state: SessionState) -> None:
        self.op = op
        self.state = state

    @cached_property
    def rng(self) -> np.random.Generator:
        """This op's own random stream, from its `seeds` attribute."""
        return generator_for(self.op.attrs.get("seeds", (None, None)))

    def deadline(self) -> float | None:
        """Return the `JOB_CLOCK.now()` at which a waiting kernel must give up."""
        return THIS_RUN.deadline

    def report(self, progress: InputProgress) -> None:
        """Say where this input stands."""
        THIS_RUN.progress = progress
