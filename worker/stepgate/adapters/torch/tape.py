"""The tape: what it takes to run a step again.

A call of a module is one entry, and so is each torch function called outside any module. The tape
keeps alive only what came from outside it. What the step itself made is known by number.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from stepgate.adapters.torch.modes import Args, Kwargs, Site
from stepgate.adapters.torch.tensors import rebuilt, tensors_in

MAX_ENTRIES = 4096
MAX_MODEL_CALLS = 256

_RANDOM_WORDS = (
    "rand", "drop", "normal", "uniform", "bernoulli", "multinomial", "poisson", "gumbel", "rrelu",
    "exponential", "gamma", "dirichlet", "binomial", "cauchy", "geometric", "attention",
)  # fmt: skip
_SCALARS = frozenset({int, float, bool, str, type(None), slice})
_draws: dict[Any, bool] = {}


class Kind(Enum):
    FUNCTION = "a torch function"
    LAYER = "a module with no weights, or a custom autograd function"
    MODEL = "a module with weights"
    BACKWARD = "a backward pass"


class Slot(ref):  # type: ignore[type-arg]
    """Stands for a tensor that an entry made. It is known by its `id`."""

    __slots__ = ()


@dataclass(slots=True)
class Entry:
    """One call, with slots in place of the tensors that earlier entries made."""

    kind: Kind
    target: Any
    args: Args
    kwargs: Kwargs
    site: Site
    grad_enabled: bool
    autocast: list[tuple[str, Any]] | None
    random_state: list[Tensor] | None
    training: bool = True
    made: list[Slot] | None = None
    """None until the call has returned."""


class Tape:
    """The calls since the last update."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.model_calls = 0
        self.backwards = 0
        self.roots: list[Any] = []
        """The numbers that backward passes began from, to check a replay against."""
        self.gaps = False
        """Whether some tensor's history is not on the tape."""
        self.lost_start = False
        """Whether the step's first backward passes were let go, for want of room."""
        self.full = False
        self.received: set[int] = set()
        """The ids of the tensors that collectives filled."""
        self._slots: dict[int, Slot] = {}

    def begin(
        self, kind: Kind, target: Any, args: Args, kwargs: Kwargs, site: Site, state: Any = None
    ) -> Entry:
        """Add a call. `state` is the random state before it, if it may draw numbers."""
        note = self._note
        if not _SCALARS.issuperset(map(type, kwargs.values())):
            kwargs = {key: note(arg) for key, arg in kwargs.items()}
        entry = Entry(
            kind,
            target,
            tuple(map(note, args)),
            kwargs,
            site,
            torch.is_grad_enabled(),
            _autocast() if torch._C._is_any_autocast_enabled() else None,
            state,
        )
        self.entries.append(entry)
        self.full = len(self.entries) >= MAX_ENTRIES or self.model_calls >= MAX_MODEL_CALLS
        return entry

    def end(self, entry: Entry, result: Any) -> None:
        """Note what a call returned."""
        made = entry.made = []
        for tensor in (result,) if type(result) is Tensor else results_in(result):
            slot = self._slots[id(tensor)] = Slot(tensor)
            made.append(slot)

    def forget(self, tensor: Tensor) -> None:
        """A replay cannot make this again, so later entries must keep it."""
        self._slots.pop(id(tensor), None)

    def receive(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.requires_grad and len(self.received) < MAX_ENTRIES:
                self.forget(tensor)
                self.received.add(id(tensor))

    def awaits_backward(self) -> bool:
        """Whether the step has begun: gradients were taken, or a graph is alive."""
        alive = (slot() for slot in self._slots.values())
        return bool(self.backwards) or any(t is not None and t.requires_grad for t in alive)

    def needed(self) -> list[Entry]:
        """Return the entries linked to a backward pass, or with none to the last call."""
        leader = list(range(len(self.entries)))

        def find(place: int) -> int:
            while leader[place] != place:
                leader[place] = leader[leader[place]]
                place = leader[place]
            return place

        maker: dict[int, int] = {}
        for place, entry in enumerate(self.entries):
            for slot in slots_in(entry):
                if id(slot) in maker:
                    leader[find(maker[id(slot)])] = find(place)
            maker.update((id(slot), place) for slot in entry.made or ())
        places = list(enumerate(self.entries))
        ends = [place for place, entry in places if entry.kind is Kind.BACKWARD]
        models = [place for place, entry in places if entry.kind is Kind.MODEL]
        if self.gaps:
            ends += [place for place in models if self.entries[place].grad_enabled]
        wanted = {find(place) for place in ends + models[-1:] or leader[-1:]}
        return [entry for place, entry in places if find(place) in wanted]

    def _note(self, value: Any) -> Any:
        if type(value) is not Tensor:
            if type(value) in _SCALARS:
                return value
            if isinstance(value, list | tuple | dict):
                return rebuilt(value, self._note_item)
            if not isinstance(value, Tensor):
                return value
        slot = self._slots.get(id(value))
        if slot is not None and slot() is value:
            return slot
        if value.grad_fn is None:
            return value
        self.gaps = True
        return Untaped(value.detach())

    def _note_item(self, value: Any) -> Any:
        return self._note(value) if isinstance(value, Tensor) else value


@dataclass(slots=True)
class Untaped:
    """A computed tensor whose history the tape lacks. It is kept without its graph."""

    value: Tensor


def results_in(result: Any) -> list[Tensor]:
    """A parameter that a call hands back is still the parameter."""
    return [each for each in tensors_in(result) if not isinstance(each, torch.nn.Parameter)]


def slots_in(entry: Entry) -> list[Slot]:
    found: list[Slot] = []
    rebuilt((entry.args, entry.kwargs), lambda v: found.append(v) if type(v) is Slot else None)
    return found


def draws_numbers(func: Any) -> bool:
    """Whether a torch function may use a random generator."""
    name = getattr(func, "__name__", "")
    if (found := _draws.get(name)) is None:
        found = _draws[name] = any(word in name for word in _RANDOM_WORDS)
    return found


def _autocast() -> list[tuple[str, Any]]:
    devices = ("cpu", "cuda", "xpu", "mps")
    return [(d, torch.get_autocast_dtype(d)) for d in devices if torch.is_autocast_enabled(d)]


def random_state() -> list[Tensor]:
    """Return the state of the CPU's generator, and of the current GPU's if one is in use."""
    state = [torch.default_generator.get_state()]
    if torch.cuda.is_initialized():
        state.append(torch.cuda.get_rng_state())
    return state


def set_random_state(state: list[Tensor]) -> None:
    torch.default_generator.set_state(state[0])
    if len(state) > 1:
        torch.cuda.set_rng_state(state[1])
