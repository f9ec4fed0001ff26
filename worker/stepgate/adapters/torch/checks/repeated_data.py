"""A loader that gives the same samples again, when it is meant to give new ones."""

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from mmap import mmap
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils import data

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.checks.worker_generators import draws_of, new_page
from stepgate.adapters.torch.sites import stack_at
from stepgate.adapters.torch.tensors import tensors_in
from stepgate.agent.interface import Observation
from stepgate_common.frame import Location

MAX_PASSES = 4
"""How many passes of a loader are looked at."""
HASHED_BATCHES, HASHED_ROWS, ELEMENTS = 64, 64, 256
"""Of the first pass, this many batches are hashed, each by some elements of some rows."""
COMPARED_BATCHES = 4
FEWEST_ROWS = 16
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_MAX_LOADERS = 64


@dataclass(slots=True)
class _LoaderUse:
    """One pass."""

    at: Location | None
    page: mmap | None
    """Where its workers note their generators, if it has workers of its own."""
    batches: int = 0
    trained: bool = False
    indices: list[Any] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    """Of the rows of its first batches, in order."""
    by_worker: dict[int, Counter[int]] = field(default_factory=dict)
    draws: dict[str, set[int]] = field(default_factory=dict)


@dataclass(slots=True)
class _LoaderHistory:
    shuffles: Any = None
    """The class of what is meant to give each pass another order, if anything is."""
    passes: int = 0
    last: _LoaderUse | None = None
    present: _LoaderUse | None = None


class RepeatedData:
    """Only passes whose batches are trained on count. A loader goes by its dataset."""

    def __init__(self, report: Callable[[Observation], None]) -> None:
        self.page: mmap | None = None
        """That of the latest set of workers, who inherit it."""
        self.latest: _LoaderUse | None = None
        self._report = report
        self._loaders: dict[int, _LoaderHistory] = {}
        self._pages: WeakKeyDictionary[Any, mmap] = WeakKeyDictionary()
        self._reported = False

    def forget(self) -> None:
        self._loaders.clear()

    def starting_workers(self, iterator: Any) -> None:
        self.page = self._pages[iterator] = new_page()

    def fetched(self, iterator: Any, batch: Any, indices: Any, caller: FrameType) -> None:
        """`indices` are the batch's, or None for a stream."""
        dataset, self.latest = _internals.dataset_of(iterator), None
        if (known := self._loaders.get(id(dataset))) is None:
            if len(self._loaders) >= _MAX_LOADERS:
                del self._loaders[next(iter(self._loaders))]
            known = self._loaders[id(dataset)] = _LoaderHistory()
        if _internals.batches_given(iterator) == 1:
            if known.present is not None and known.present.trained:
                known.last, known.passes = known.present, known.passes + 1
            known.present = None
            if known.passes < MAX_PASSES and not self._reported:
                known.shuffles = _shuffler(_internals.sampler_of(iterator), dataset)
                known.present = _LoaderUse(
                    next(iter(stack_at(caller)), None), self._pages.pop(iterator, None)
                )
        if (use := known.present) is not None and use.batches < HASHED_BATCHES:
            self.latest = use
            with _internals.unobserved():
                self._note(known, use, iterator, batch, indices)

    def _note(
        self, known: _LoaderHistory, use: _LoaderUse, iterator: Any, batch: Any, indices: Any
    ) -> None:
        workers, is_early = _internals.workers_of(iterator), use.batches < COMPARED_BATCHES
        across = workers > 1 and indices is None and not known.passes
        hashes = _row_hashes(batch) if across or (is_early and known.shuffles) else []
        if is_early:
            use.indices += indices or ()
            use.hashes += hashes
        if across:
            use.by_worker.setdefault(use.batches % workers, Counter()).update(hashes)
        use.batches += 1
        if not use.trained or self._reported:
            return
        found = _streamed_twice(use, workers) if across and use.batches % workers == 0 else None
        if use.batches <= max(2, min(workers, 8)) + 1 and indices is not None:
            found = found or _same_draws(use, known.last)
        if known.last is not None and use.batches == min(COMPARED_BATCHES, known.last.batches):
            found = found or _same_order(known, use, known.last)
        if found is not None:
            self._reported = True
            self._report(Observation("repeated_data", "batches", *found, "input", location=use.at))


def _shuffler(sampler: Any, dataset: Any) -> type | None:
    """A wrapper such as accelerate's holds the sampler that it wraps."""
    for _ in range(4):
        if (
            isinstance(sampler, _SHUFFLING)
            or getattr(sampler, "__dict__", {}).get("shuffle") is True
        ):
            return type(sampler)
        fields = getattr(sampler, "__dict__", {})
        sampler = fields.get("sampler", fields.get("batch_sampler"))
    fields = getattr(dataset, "__dict__", {})
    is_stream = isinstance(dataset, data.IterableDataset)
    own = hasattr(type(dataset), "set_epoch") and not type(dataset).__module__.startswith(
        ("datasets", "accelerate")
    )
    if fields.get("shuffle") is not False and (
        own or (is_stream and fields.get("shuffle") is True)
    ):
        return type(dataset)
    return None


def _row_hashes(batch: Any) -> list[int]:
    tensors = [
        t for t in tensors_in(batch) if type(t) is Tensor and t.is_cpu and t.layout is torch.strided
    ]
    tensors = [each for each in tensors if not each.is_nested and each.dim() and each.numel()]
    hashes = [0] * min(len(tensors[0]), HASHED_ROWS) if tensors else []
    for tensor in (each for each in tensors[:4] if len(each) == len(tensors[0])):
        rows = tensor.detach()[:HASHED_ROWS].reshape(len(hashes), -1)
        picked = rows[:, :: rows.shape[1] // ELEMENTS | 1].clone(
            memory_format=torch.contiguous_format
        )
        for place, row in enumerate(
            picked.view(-1).view(torch.uint8).view(len(hashes), -1).numpy()
        ):
            hashes[place] = zlib.crc32(row, hashes[place])
    return hashes


def _streamed_twice(use: _LoaderUse, workers: int) -> tuple[str, str] | None:
    """Data with few distinct rows repeats within one worker as much as between two."""
    first, second = use.by_worker[0], use.by_worker[1]
    shared = len(first.keys() & second.keys())
    within = sum(each.total() - len(each) for each in (first, second))
    if shared < FEWEST_ROWS or shared < 8 * within:
        return None
    message = (
        f"{shared} of the first {first.total()} rows from loader worker 0 also came from worker 1, "
        f"in the same pass. Each of the {workers} workers has its own copy of the stream."
    )
    fix = (
        "Split the stream by torch.utils.data.get_worker_info(), or give each worker its own seed."
    )
    return message, fix


def _same_draws(use: _LoaderUse, last: _LoaderUse | None) -> tuple[str, str] | None:
    for name, draws in draws_of(use.page).items() if use.page is not None else ():
        states = use.draws[name] = set(draws)
        if len(states) < len(draws):
            whom = f"{len(draws)} loader workers draw"
        elif last is not None and not states.isdisjoint(last.draws.get(name, ())):
            whom = "Each epoch's loader workers draw"
        else:
            continue
        message = (
            f"{whom} the same random numbers: {name} had one state before their first batches, "
            "and one after."
        )
        fix = (
            "Seed it in each worker from torch.utils.data.get_worker_info().seed, which differs "
            "by worker and by epoch."
        )
        return message, fix
    return None


def _same_order(known: _LoaderHistory, use: _LoaderUse, last: _LoaderUse) -> tuple[str, str] | None:
    """A dataset with its own order may vary its rows, and leave the indices alone."""
    by_content = known.shuffles and issubclass(known.shuffles, data.Dataset)
    now, before = (
        (use.hashes, last.hashes) if by_content or not use.indices else (use.indices, last.indices)
    )
    if not known.shuffles or len(set(now)) < FEWEST_ROWS // 2 or now != before or last.batches < 2:
        return None
    message = (
        f"Pass {known.passes + 1} of the loader began with the same {len(now)} rows, in the same "
        f"order, as the pass before, though {known.shuffles.__name__} should shuffle anew."
    )
    fix = (
        "Call set_epoch(epoch) before each pass, and do not seed again between passes. With "
        "persistent_workers, a dataset's set_epoch does not reach the workers' copies."
    )
    return message, fix
