"""The tape: what it takes to run a step again.

A call of a module is one entry, and so is each torch function called outside any module. The tape
keeps alive only what came from outside it. What the step itself made is known by its storage, since
`swap_tensors` refuses a tensor that has a weak reference.
"""

from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.call_sites import CallSites
from stepgate.adapters.torch.capture.entries import (
    Entry,
    EntryKind,
    Kept,
    Leaf,
    Pass,
    Slot,
    Unreturned,
    gave_only_finite,
)
from stepgate.adapters.torch.capture.settings import CallSettings
from stepgate.adapters.torch.devices import all_finite
from stepgate.adapters.torch.distributed.collectives import Collective
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.sites import site_of
from stepgate.adapters.torch.tensors import has_values, inner, rebuilt, storage_of, tensors_in

BUDGET_BYTES = 2**24
"""Past this, the tape lets go of each micro-batch that is seen to be finite."""
MAX_BYTES = 2**30
"""Past this, it lets go of the oldest even if their figures are still on a device."""
FEW_ENTRIES, MAX_ENTRIES = 4096, 200_000
MAX_PASSES = 4096

_SCALARS = frozenset({int, float, bool, str, type(None), slice})


class _NodeMarker:
    """Lives in an autograd node, and so tells when that has gone."""


class Tape:
    """The calls since the last step."""

    def __init__(self, call_sites: CallSites) -> None:
        self.entries: dict[int, Entry] = {}
        self.passes: list[Pass] = []
        """Those of the present update, or of the last if no backward pass has come since."""
        self.last_model: Entry | None = None
        self.gaps = False
        """Whether some tensor's history is not on the tape."""
        self.bytes = 0
        self._call_sites = call_sites
        self._count = 0
        self._limits = BUDGET_BYTES, FEW_ENTRIES
        self._slots: dict[int, Slot] = {}
        self._writers: dict[int, list[int]] = {}
        self._received: dict[int, tuple[Any, int, list[Kept]]] = {}
        self._finished: dict[int, int] = {}
        """The micro-batch of each call of a model that a backward pass has gone through."""
        self._calls: dict[int, int] = {}

    # Adding to it.

    def begin(
        self,
        kind: EntryKind,
        target: Any,
        args: Args,
        kwargs: Kwargs,
        caller: FrameType,
        state: Any = None,
        *,
        wrote: bool = False,
    ) -> Entry:
        """Add a call. `state` is the random state before it, if it may draw numbers."""
        self._count += 1
        settings = CallSettings.now(
            of_model=kind is EntryKind.MODEL, has_peers=self._call_sites.has_peers
        )
        entry = Entry(self._count, kind, target, site := site_of(caller), settings, state)
        note = self._note
        entry.args = tuple([a if type(a) in _SCALARS else note(a, entry, wrote) for a in args])
        for key, arg in kwargs.items():
            entry.kwargs[key] = arg if type(arg) in _SCALARS else note(arg, entry, wrote)
        if entry.noted and kind is not EntryKind.RECEIVE:
            entry.names = self._call_sites.names(site[0], (args, kwargs), len(entry.noted), caller)
        self.entries[entry.number] = entry
        self.bytes += entry.size
        if kind is EntryKind.MODEL:
            self.last_model = entry
        if kind is not EntryKind.FUNCTION:
            entry.sequence = range(_internals.next_sequence_number(), 2**63)
        return entry

    def end(self, entry: Entry, result: Any) -> None:
        """Note what a call returned."""
        made = entry.made = []
        for tensor in (result,) if type(result) is Tensor else results_in(result):
            history, storage = tensor.grad_fn, storage_of(tensor)
            version = 0 if history else _internals.version_of(tensor)
            weak = None if storage is None else ref(storage)
            shape = None if tensor.is_nested else tensor.shape
            made.append(Slot(entry.number, weak, shape, version, history is not None))
            self._slots[id(tensor)] = made[-1]
            if history is not None and entry.kind is EntryKind.MODEL and entry.graph is None:
                entry.graph = ref(history.metadata.setdefault("stepgate", _NodeMarker()))
        if entry.kind is not EntryKind.FUNCTION:
            entry.sequence = range(entry.sequence.start, _internals.next_sequence_number())

    def made(self, tensor: Tensor) -> Slot | None:
        """Return the slot of a tensor that an entry made."""
        if (slot := self._slots.get(id(tensor))) is None:
            return None
        same = (None if slot.storage is None else slot.storage()) is storage_of(tensor)
        return slot if same and (slot.shape is None or slot.shape == tensor.shape) else None

    def wrote(self, entry: Entry, slots: Iterable[Slot]) -> None:
        """Note that an entry changed these in place, and so all their views."""
        for slot in slots:
            self._writers.setdefault(id(slot.storage), []).append(entry.number)

    def forget(self, tensor: Tensor) -> None:
        """A replay cannot make this again, so later entries must keep it."""
        self._slots.pop(id(tensor), None)

    def receive(self, what: Collective, caller: FrameType) -> None:
        """Note a collective that is about to fill tensors, outside any module."""
        shares = [t for t in what.sent if self.made(t) or not any(t is f for f in what.filled)]
        known = len(shares) == len(what.sent)
        entry = self.begin(
            EntryKind.RECEIVE, (what.kind, what.sender, known), (*shares,), {}, caller
        )
        entry.made = []
        for tensor in what.filled:
            self.forget(tensor)
            if (storage := storage_of(tensor)) is not None:
                for kept in self._received.get(id(storage), (None, 0, ()))[2]:
                    if kept.copy is None and not kept.has_changed:
                        kept.copy = kept.tensor.detach().clone()
                    kept.version = -1  # A collective writes without moving the version.
                self._received[id(storage)] = ref(storage), entry.number, []

    def receipt(self, tensor: Tensor) -> Entry | None:
        """Return the collective that last filled a tensor."""
        source = self._received.get(id(storage := storage_of(tensor)))
        return self.entries.get(source[1]) if source and source[0]() is storage else None

    def add_pass(self, found: Pass) -> None:
        if self.passes and self.passes[-1].judged:
            self.passes, self._calls = [], {}
        if len(self.passes) >= MAX_PASSES:
            del self.passes[self.passes[0].is_bad]
        self.passes.append(found)

    def _note(self, value: Any, entry: Entry, wrote: bool) -> Any:
        if type(value) is not Tensor:
            if type(value) is tuple and len(value) == 1 and type(value[0]) is Tensor:
                return (self._note(value[0], entry, wrote),)
            if not isinstance(value, Tensor):
                return rebuilt(value, lambda item: self._note_item(item, entry, wrote))
        entry.noted.append(noted := self._stand_in(value, entry, wrote))
        return noted

    def _note_item(self, value: Any, entry: Entry, wrote: bool) -> Any:
        return self._note(value, entry, wrote) if isinstance(value, Tensor) else value

    def _stand_in(self, tensor: Tensor, entry: Entry, wrote: bool) -> Any:
        slot, history = self.made(tensor) if id(tensor) in self._slots else None, tensor.grad_fn
        if slot is None and history is None and type(tensor) is not Tensor:
            awaited = _internals.awaited_in(tensor)
            if awaited is not None and (filled := self.made(awaited)) is not None:
                return filled  # An older PyTorch wraps a collective's result in no call of its own.
        if history is not None:
            return slot or self._unreturned(tensor, history, entry)
        if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
            return tensor
        version = _internals.version_of(tensor)
        if slot is not None and not slot.has_history and (wrote or slot.version == version):
            return Leaf(slot) if tensor.requires_grad and not wrote else slot
        kept, size = Kept(tensor, version), _size(tensor)
        entry.size += size
        if self._received:
            storage = storage_of(tensor)
            if (source := self._received.get(id(storage))) and source[0]() is storage:
                kept.received_in = source[1]
                source[2].append(kept)
        wanted = self.bytes + entry.size < self._call_sites.copy_limit(entry.site[0])
        if wanted and not tensor.requires_grad and all(map(has_values, inner(tensor))):
            kept.copy = tensor.clone()
        return kept

    def _unreturned(self, tensor: Tensor, history: Any, entry: Entry) -> Unreturned:
        number = _internals.sequence_number(history)
        maker = next((e for e in reversed(self.entries.values()) if number in e.sequence), None)
        self.gaps |= maker is None
        entry.size += _size(tensor)
        mark = history.name(), tensor.output_nr, number - (maker.sequence.start if maker else 0)
        return Unreturned(tensor.detach(), maker.number if maker else None, mark)

    # Reading it.

    def in_flight(self) -> bool:
        """Whether some model's graph still waits for its backward pass."""
        self._resolve()
        return any(self._is_in_flight(entry) for entry in self.entries.values() if entry.graph)

    def _is_in_flight(self, model: Entry) -> bool:
        return model.number not in self._finished and model.graph() is not None

    @property
    def ends_in_backward(self) -> bool:
        """Whether no model has been called since the last backward pass."""
        last = self.passes[-1].entry if self.passes else None
        return last is not None and (
            self.last_model is None or self.last_model.number < last.number
        )

    def needed(self) -> list[Entry]:
        """Return the entries that the first kept pass needs."""
        self._resolve()
        return next((found.needs for found in self.passes if found.needs), [])

    def micro_batches(self) -> int:
        self._resolve()
        return max((each.micro_batch + 1 for each in self.passes if not each.discarded), default=0)

    def passes_of(self, micro_batch: int) -> list[Pass]:
        """Return a micro-batch's passes, if the tape still has them."""
        self._resolve()
        kept = (each for each in self.passes if each.entry and not each.discarded)
        return [each for each in kept if each.micro_batch == micro_batch]

    def suspect(self) -> int | None:
        """Return the micro-batch in which a NaN first came, if the monitor can tell.

        Gradients add up, so bad ones point to a pass only if they were finite just before it.
        """
        self._resolve()
        passes = [each for each in self.passes if not each.discarded]
        first = next((each for each in passes if each.is_bad), None)
        if first is None or not all_finite([first.loss]):
            return first.micro_batch if first else None
        others = (each for each in passes if each.micro_batch != first.micro_batch)
        before = (
            each for each in passes[: passes.index(first)] if each.micro_batch != first.micro_batch
        )
        unclear = any(not (each.is_clean or gave_only_finite([each])) for each in before)
        shared = first.gradients is not None and any(_go_together(each, first) for each in others)
        return None if unclear or (shared and all_finite(first.sent)) else first.micro_batch

    def is_known_finite(self, micro_batch: int) -> bool:
        own = (each for each in self.passes if each.micro_batch == micro_batch)
        return all(each.is_clean or each.discarded for each in own)

    def unfinished(self) -> list[Entry]:
        """Return the last call of a model and what came of it, if no backward pass has."""
        self._resolve()
        last = self.last_model
        if last is None or last.number not in self.entries:
            last = None if self.passes else next(reversed(self.entries.values()), None)
        if last is None or last.number in self._finished:
            return []
        later = {last.number}
        for entry in self.entries.values():
            if entry.number > last.number and not later.isdisjoint(self._sources(entry)):
                later.add(entry.number)
        return self._closure(later)

    def _resolve(self) -> None:
        """Work out what each new pass needs, and which micro-batch it is of."""
        for found in self.passes:
            if found.entry is not None and found.needs is None:
                found.needs = self._closure([(found.within or found.entry).number])
                models = [entry for entry in found.needs if entry.graph or entry is found.within]
                shared = [self._finished[m.number] for m in models if m.number in self._finished]
                if shared and self._calls:
                    found.micro_batch = shared[0]
                else:
                    first = id(models[0].target) if models else 0
                    found.micro_batch = self._calls[first] = self._calls.get(first, -1) + 1
                self._finished |= dict.fromkeys((m.number for m in models), found.micro_batch)

    def _sources(self, entry: Entry) -> Iterator[int]:
        for noted in entry.noted:
            noted = noted.slot if type(noted) is Leaf else noted
            if type(noted) is Slot:
                yield noted.entry
                yield from (n for n in self._writers.get(id(noted.storage), ()) if n < entry.number)
            elif type(noted) is Kept and noted.received_in is not None:
                yield noted.received_in
            elif type(noted) is Unreturned and noted.entry is not None:
                yield noted.entry

    def _closure(self, ends: Iterable[int]) -> list[Entry]:
        found, pending = set(), list(ends)
        while pending:
            if (number := pending.pop()) not in found and number in self.entries:
                found.add(number)
                pending += self._sources(self.entries[number])
        return [self.entries[number] for number in sorted(found)]

    # Keeping it small.

    @property
    def is_heavy(self) -> bool:
        return self.bytes > self._limits[0] or len(self.entries) > self._limits[1]

    def discard(self) -> None:
        """The gradients have been cleared, so what came before can spoil no update."""
        self._resolve()
        self._calls = {}
        for found in self.passes:
            if not found.judged:
                found.discarded, found.entry, found.needs, found.trace = True, None, None, None

    def let_go_of_finite(self) -> None:
        """Keep, of the finished micro-batches, those in which the first NaN may have been born."""
        self._resolve()
        first_bad, room = None, self.bytes - MAX_BYTES
        for found in self.passes:
            if first_bad is None and found.is_bad:
                first_bad = found
            elif first_bad and _go_together(found, first_bad):
                continue
            elif found.needs and (first_bad or found.is_clean or room > 0):
                room -= sum(entry.size for entry in found.needs)
                found.entry = found.needs = found.within = found.trace = None

    def prune(self) -> None:
        """Drop the entries that neither a kept pass nor one still to come can need."""
        self._resolve()
        ends = [found.entry.number for found in self.passes if found.entry]
        ends += [found.within.number for found in self.passes if found.within]
        ends += [entry.number for entry in (self.last_model,) if entry and not entry.graph]
        over: set[int] = set()
        for entry in self.entries.values():
            if entry.graph is not None:
                (ends.append if self._is_in_flight(entry) else over.add)(entry.number)
            elif any(slot.has_history for slot in entry.made or ()):
                if not over.isdisjoint(self._sources(entry)):
                    over.add(entry.number)
                elif any(
                    not slot.storage or slot.storage() is not None for slot in entry.made or ()
                ):
                    ends.append(entry.number)
        ends += [number for storage, number, _ in self._received.values() if storage() is not None]
        kept = self._closure(ends)
        self.entries = {e.number: e for e in kept} if len(kept) < MAX_ENTRIES else {}
        if self.last_model and self.last_model.number not in self.entries:
            self.last_model = None
        self._slots = {k: slot for k, slot in self._slots.items() if slot.entry in self.entries}
        self._finished = {n: batch for n, batch in self._finished.items() if n in self.entries}
        writers = ((k, [n for n in ns if n in self.entries]) for k, ns in self._writers.items())
        self._writers = {key: numbers for key, numbers in writers if numbers}
        used = {id(noted) for entry in self.entries.values() for noted in entry.noted}
        self._received = {
            key: (storage, number, [each for each in readers if id(each) in used])
            for key, (storage, number, readers) in self._received.items()
            if number in self.entries
        }
        self.bytes = sum(entry.size for entry in self.entries.values())
        self._limits = self.bytes + BUDGET_BYTES, max(FEW_ENTRIES, 2 * len(self.entries))

    def note_changed_inputs(self) -> None:
        """At the end of a step, record which calls had an input changed under them."""
        for entry in self.entries.values():
            for noted in entry.noted:
                changed = type(noted) is Kept and noted.has_changed
                if (
                    changed
                    and not noted.tensor.requires_grad
                    and self._call_sites.is_news(entry.site[0])
                ):
                    self._resolve()
                    needed = any(entry in (found.needs or ()) for found in self.passes)
                    self._call_sites.input_changed(entry.site[0], needed=needed)
        self._call_sites.step_done()


def _go_together(one: Pass, other: Pass) -> bool:
    shared = one.gradients is not None and one.gradients is other.gradients
    return shared or one.micro_batch == other.micro_batch


def results_in(result: Any) -> list[Tensor]:
    """A parameter that a call hands back is still the parameter."""
    return [each for each in tensors_in(result) if not isinstance(each, nn.Parameter)]


def _size(tensor: Tensor) -> int:
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return int(tensor.nbytes)
    return sum(each.nbytes for each in inner(tensor) if each.layout is torch.strided)
