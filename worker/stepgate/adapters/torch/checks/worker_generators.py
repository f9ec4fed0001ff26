"""See, inside a loader's forked workers, whether they draw the same random numbers.

A worker notes each generator that its first batch moved, in memory that it shares with its parent.
"""

import mmap
import random
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

MAX_WORKERS, MAX_GENERATORS = 8, 8
_RECORD = struct.Struct("Q48s")
_DEPTH, _MAX_FIELDS = 4, 64
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def _generators(dataset: Any) -> dict[str, Any]:
    found = {"numpy's global generator": np.random, "Python's global generator": random}
    found["torch's global generator"] = torch.default_generator
    found |= {f"the generator {name}": each for name, each in _held_by(dataset, "dataset", _DEPTH)}
    return dict(list(found.items())[:MAX_GENERATORS])


def _held_by(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _KINDS):
        yield name, value
    elif depth and not isinstance(value, torch.Tensor | np.ndarray | type):
        if type(value) in (list, tuple):
            fields = [(f"{name}[{n}]", each) for n, each in enumerate(value[:8])]
        else:
            own = list(getattr(value, "__dict__", {}).items())[:_MAX_FIELDS]
            fields = [(f"{name}.{key}", each) for key, each in own]
            for function in (
                value,
                *(getattr(type(value), m, None) for m in ("__getitem__", "__call__")),
            ):
                space, code = (
                    getattr(function, "__globals__", {}),
                    getattr(function, "__code__", None),
                )
                named = ((key, space.get(key)) for key in (code.co_names if code else ()))
                fields += [(key, each) for key, each in named if isinstance(each, _KINDS)]
        for key, each in fields:
            yield from _held_by(each, key, depth - 1)


def _state(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return zlib.crc32(bytes(generator.get_state().tolist()))
    if isinstance(generator, np.random.Generator):
        return zlib.crc32(repr(generator.bit_generator.state).encode())
    read = getattr(generator, "get_state", None) or generator.getstate
    return zlib.crc32(repr(read()).encode())


def new_page() -> mmap.mmap:
    """For one set of workers. One made earlier would be shared with ranks forked since."""
    return mmap.mmap(-1, _RECORD.size * MAX_WORKERS * MAX_GENERATORS)


class FirstBatch:
    """In a worker, around its first fetch."""

    def __init__(self, dataset: Any, worker: int, page: mmap.mmap) -> None:
        self._worker, self._page = worker, page
        self._before: dict[str, tuple[Any, int]] = {}
        with suppress(Exception):  # Such as SystemRandom, which has no state.
            generators = _generators(dataset) if worker < MAX_WORKERS else {}
            self._before = {name: (each, _state(each)) for name, each in generators.items()}

    def done(self) -> None:
        with suppress(Exception):
            for place, (name, (generator, before)) in enumerate(self._before.items()):
                if (after := _state(generator)) != before:
                    record = before << 32 | after, name.encode()[-48:]
                    start = (self._worker * MAX_GENERATORS + place) * _RECORD.size
                    _RECORD.pack_into(self._page, start, *record)


def draws_of(page: mmap.mmap) -> dict[str, list[int]]:
    """In the parent: by generator, a hash for each worker of its states around the first batch."""
    found = defaultdict(list)
    for states, name in _RECORD.iter_unpack(page[:]):
        if states:
            words = name.rstrip(b"\0").decode(errors="replace")
            found[words].append(states)
    return found
