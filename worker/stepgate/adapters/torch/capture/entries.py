"""What a tape holds: calls, stand-ins for their tensors, and backward passes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.settings import CallSettings
from stepgate.adapters.torch.devices import Number, all_finite, has_arrived
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.sites import Site


class EntryKind(Enum):
    FUNCTION = "a torch function"
    LAYER = "a module with no weights, a custom autograd function or a compiled function"
    MODEL = "a module with weights"
    RECEIVE = "a collective, whose result is kept so that a replay needs no peer for it"
    BACKWARD = "a backward pass"


@dataclass(slots=True, eq=False)
class Slot:
    """Stands for a tensor that an entry made."""

    entry: int
    storage: Any
    shape: Any
    version: int
    has_history: bool


@dataclass(slots=True, eq=False)
class Leaf:
    """A slot's tensor, which has since been told to require a gradient."""

    slot: Slot


@dataclass(slots=True, eq=False)
class Kept:
    """A tensor from outside the tape."""

    tensor: Tensor
    version: int
    copy: Tensor | None = None
    received_in: int | None = None

    @property
    def has_changed(self) -> bool:
        return _internals.version_of(self.tensor) != self.version


@dataclass(slots=True, eq=False)
class Unreturned:
    """A computed tensor that no entry returned, such as a loss that a layer left on itself."""

    value: Tensor
    entry: int | None
    """The call inside which it was made, if any."""
    mark: tuple[str, int, int]
    """Its backward op's name, which output of that it is, and how far into the call that came."""


@dataclass(slots=True, eq=False)
class Entry:
    """One call, with slots in place of the tensors that earlier entries made."""

    number: int
    kind: EntryKind
    target: Any
    site: Site
    settings: CallSettings
    random_state: Any
    args: Args = ()
    kwargs: Kwargs = field(default_factory=dict)
    noted: list[Any] = field(default_factory=list)
    """Its tensor arguments, in order."""
    names: tuple[str, ...] = ()
    """What the script calls them."""
    size: int = 0
    training: bool = True
    made: list[Slot] | None = None
    """None until the call has returned."""
    sequence: range = range(0)
    """The numbers of the autograd nodes that it added."""
    graph: Any = None
    """For a model, a weak reference that lasts as long as its graph does."""
    fetches: bool = False
    """Whether it took a batch from a loader, which a replay must not do again."""


@dataclass(slots=True, eq=False)
class Pass:
    """One backward pass, and what the monitor has seen of it."""

    entry: Entry | None
    """None once the tape has let it go."""
    accumulates: bool
    """False for `autograd.grad`."""
    roots: list[Number | None]
    """The numbers that it began from, to check a replay against."""
    loss: Number | None
    within: Entry | None = None
    """The call that made the pass, if the script's own loop did not."""
    micro_batch: int = 0
    needs: list[Entry] | None = None
    probe: Number | None = None
    """A total of a few gradients, just after it."""
    gradients: Number | None = None
    """A total of all of them, taken only if the tape has to choose what to keep.

    That may be some passes later, and those then share it.
    """
    applied: list[Number] = field(default_factory=list)
    """A total of what each optimizer that stepped inside it was given."""
    sent: list[Number] = field(default_factory=list)
    """A total of what this rank gave to each reduction."""
    reduced: bool = False
    share_known: bool = True
    """False if `sent` leaves some out."""
    trace: Any = None
    discarded: bool = False
    """Whether its gradients were cleared with no update."""
    judged: bool = False

    def seen(self, test: Callable[[float], bool]) -> Iterator[bool]:
        """Test each figure that has reached the host."""
        for value in (self.loss, self.gradients, *self.sent):
            yield value is not None and has_arrived(value) and test(float(value))

    @property
    def is_bad(self) -> bool:
        return not self.discarded and any(self.seen(lambda value: not math.isfinite(value)))

    @property
    def is_clean(self) -> bool:
        figures = (self.loss, self.gradients, *self.sent)
        return self.gradients is not None and all(map(has_arrived, figures)) and not self.is_bad


def gave_only_finite(passes: Sequence[Pass]) -> bool:
    """Whether gradients were reduced, and all that this rank gave is known to have been finite."""
    known = all(each.share_known and all_finite(each.sent) for each in passes)
    return known and any(each.reduced for each in passes)
