"""Follow a DataLoader's indices to the batch that it returns, and that batch to a model.

Trainers fetch ahead, and scripts skip batches, so order proves little. A batch is known by the
storage of its tensors, and of those that the script makes from them.
"""

from array import array
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.data import Subset

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.rows.order import REORDERING, keeps_order, places_rows
from stepgate.adapters.torch.tensors import storage_of, tensors_in
from stepgate.agent.script_values import as_rows
from stepgate_common.history.rows import RowIds

MAX_AHEAD = 4096
"""How many batches of one loader may be drawn or fetched, and not yet used."""
_TAGGED = 4
"""How many of a batch's tensors, or of a call's, are looked at."""


@dataclass(slots=True, eq=False)
class _LoaderRows:
    in_order: bool
    dataset: int
    """Its id."""
    drawn: dict[int, Any] = field(default_factory=dict)
    """The indices of the batches that are being made, by the loader's own number for each."""
    waiting: deque["Fetched"] = field(default_factory=lambda: deque(maxlen=MAX_AHEAD))
    """The batches that it has returned, and that no model has had."""
    received: int = 0


@dataclass(slots=True, eq=False)
class Fetched:
    rows: RowIds
    loader: _LoaderRows
    used: bool = False
    exported: bool = False
    """Whether its values have left PyTorch, where no change to their order is seen."""


class BatchRows(NamedTuple):
    """The rows of a batch, or of a slice of it."""

    rows: RowIds
    in_order: bool
    source: tuple[Fetched, int]
    """With the place in it at which the slice begins."""


class _Tag(NamedTuple):
    batch: BatchRows
    offset: int
    stride: int
    """From one row to the next; 0 if the first axis is not the rows'."""


class FetchedRows:
    """Any thread may fetch."""

    def __init__(self) -> None:
        self.failed: tuple[int, RowIds, bool] | None = None
        """The id of a loader's last error, its rows, and whether they are the very ones."""
        self.is_ahead = False
        """Whether batches wait. They may be moved to a device at any time, which must be seen."""
        self._passes: WeakKeyDictionary[Any, _LoaderRows] = WeakKeyDictionary()
        self._tags: WeakKeyDictionary[Any, _Tag | None] = WeakKeyDictionary()
        self._fresh: dict[_LoaderRows, None] = {}
        """The loaders that have given a batch since a model last had one."""

    def drawn(self, iterator: Any, indices: Any) -> None:
        """A sampler has given the indices of a batch. Those of a stream are None."""
        if indices is None or (type(indices) is list and indices[:1] == [None]):
            return
        if (known := self._passes.get(iterator)) is None:
            known = self._passes[iterator] = _LoaderRows(
                keeps_order(_internals.collate_of(iterator)), id(_internals.dataset_of(iterator))
            )
        if len(known.drawn) < MAX_AHEAD:
            known.drawn[_internals.batch_being_drawn(iterator)] = (
                indices[:] if type(indices) is list else indices
            )

    def received(self, iterator: Any, number: Any) -> None:
        """A worker has delivered that batch."""
        if (known := self._passes.get(iterator)) is not None and type(number) is int:
            known.received = number

    def fetched(self, iterator: Any, batch: Any) -> RowIds | None:
        self.failed = None
        if (known := self._passes.get(iterator)) is None:
            return None
        if _internals.batches_given(iterator) == 1:
            known.waiting.clear()
        if (rows := self._rows(iterator, known)) is None:
            return None
        known.waiting.append(fetched := Fetched(rows, known))
        if len(self._fresh) < _TAGGED:
            self._fresh[known] = None
        whole = BatchRows(rows, known.in_order, (fetched, 0))
        for tensor in islice(tensors_in(batch), _TAGGED):
            self._tag(tensor, whole, fetching=True)
        return rows

    def fetch_failed(self, iterator: Any, error: BaseException, index: Any) -> None:
        """`index` is the one that the dataset was being asked for, if that is known."""
        if (known := self._passes.get(iterator)) and (rows := self._rows(iterator, known)):
            one = None if index is None else _in_dataset(iterator, as_rows(index))
            exact = one if one and len(one) == 1 and one[0] in list(rows) else None
            self.failed = id(error), exact or rows, exact is not None

    def derived(self, source: Tensor, result: Tensor, name: str) -> None:
        """A torch function has made one tensor from another, outside autograd."""
        found = self._find(source) if self._tags else None
        if found is not None and storage_of(result) is not storage_of(source):
            self._tag(result, found._replace(in_order=False) if name in REORDERING else found)

    def written(self, target: Tensor, args: Any, name: str) -> None:
        """A torch function has written to a tensor, perhaps with other rows of a batch."""
        if not self._tags or (own := self._find(target)) is None or not own.in_order:
            return
        values = args[2:] if name == "setitem" else args  # A mask for an index brings no rows.
        for tensor in islice(tensors_in(values), _TAGGED):
            if tensor is target or (other := self._find(tensor)) is None:
                continue
            if not other.in_order or other.source != own.source or places_rows(name, args):
                storage = storage_of(target)
                if (tag := self._tags.get(storage)) is not None:
                    self._tags[storage] = tag._replace(batch=tag.batch._replace(in_order=False))

    def exported(self, tensor: Tensor) -> None:
        if self._tags and (found := self._find(tensor)) is not None:
            found.source[0].exported = True

    def identify(self, arguments: Any) -> BatchRows | None:
        """Return the batch that a model is being given, if its tensors show that."""
        for tensor in islice(tensors_in(arguments), _TAGGED) if self._tags else ():
            if (found := self._find(tensor)) is not None:
                return self._use(found)
        return None

    def only_one(self) -> BatchRows | None:
        """Return the one batch that has been fetched and not used, if there is just one."""
        fresh, self._fresh = self._fresh, {}
        waiting = [batch for known in list(fresh) for batch in known.waiting.copy()]
        if len(waiting) != 1:
            return None
        (batch,) = waiting
        in_order = batch.loader.in_order and not batch.exported
        return self._use(BatchRows(batch.rows, in_order, (batch, 0)))

    def _use(self, found: BatchRows) -> BatchRows:
        """Batches from before this one were skipped."""
        if not (fetched := found.source[0]).used:
            waiting = fetched.loader.waiting
            with suppress(IndexError):  # Another thread may begin the next pass, and empty it.
                while not fetched.used:
                    waiting.popleft().used = True
            fetched.used, self._fresh, self.is_ahead = True, {}, bool(waiting)
        return found

    def _rows(self, iterator: Any, known: _LoaderRows) -> RowIds | None:
        number = _internals.batch_just_given(iterator)
        indices = known.drawn.pop(known.received if number is None else number, None)
        return None if indices is None else _in_dataset(iterator, as_rows(indices))

    def _tag(self, tensor: Tensor, batch: BatchRows, *, fetching: bool = False) -> None:
        if (
            type(tensor) is not Tensor
            or tensor.is_nested
            or (storage := storage_of(tensor)) is None
        ):
            return
        if fetching and storage in self._tags:
            old = self._tags[storage]
            if old is None or not (old.batch.source[0].used or old.batch is batch):
                self._tags[storage] = None  # Batches that wait together share it.
                return
        by_row = tensor.dim() and tensor.shape[0] == len(batch.rows)
        self._tags[storage] = _Tag(
            batch, tensor.storage_offset(), tensor.stride(0) if by_row else 0
        )

    def _find(self, tensor: Tensor) -> BatchRows | None:
        if type(tensor) is not Tensor or (storage := storage_of(tensor)) is None:
            return None
        if (tag := self._tags.get(storage)) is None:
            return None
        rows, in_order, (fetched, first) = tag.batch
        if tensor.layout is not torch.strided or not tensor.dim() or tensor.shape[0] >= len(rows):
            return tag.batch
        if not (in_order and tag.stride and tensor.stride(0) == tag.stride):
            return tag.batch
        start = max(0, tensor.storage_offset() - tag.offset) // tag.stride
        part = rows[start : start + tensor.shape[0]]
        return BatchRows(part, True, (fetched, first + start)) if part else tag.batch


def _in_dataset(iterator: Any, rows: RowIds | None) -> RowIds | None:
    """An index into a `Subset`, as `random_split` makes, is of no use in finding the row."""
    dataset = _internals.dataset_of(iterator)
    while type(dataset) is Subset and isinstance(rows, array):
        try:
            rows, dataset = as_rows([dataset.indices[row] for row in rows]), dataset.dataset
        except (LookupError, TypeError):
            return None
    return rows
