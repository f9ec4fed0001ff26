"""Notice gradients that an update has applied, and that are then added to and applied again."""

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.devices import Reading
from stepgate.adapters.torch.tensors import inner, local, storage_of

EARLY_UPDATES = 16
STRIDE = 5
"""After the early ones, one update in this many is followed up: an odd number, since the fault
often comes with an even period."""
PROBES = 6
REPEATS = 3
"""How many times it must happen before it is reported."""


@dataclass(slots=True)
class _Probe:
    weight: Tensor
    memory: Any
    """A weak reference to the gradient's storage, or its id if it has none."""
    version: int
    """As the update left it, and then as each backward pass began."""
    added_to: bool = False
    held_any: list[Reading] = field(default_factory=list)
    """Whether it was not all zeros, as each backward pass began."""


@dataclass(slots=True)
class _Record:
    updates: int = 0
    times: int = 0
    backwards: int = 0
    probes: list[_Probe] = field(default_factory=list)


class StaleGradients:
    """Follows a few gradients of each optimizer from one of its updates to the next.

    A GAN's generator adds to the discriminator's old gradients, but they are cleared before they
    are applied. So only what survives the whole way counts.
    """

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self.open: list[_Record] = []

    def after_update(self, owner: Any, weights: list[Tensor]) -> None:
        if (record := self._records.get(id(owner))) is None:
            record = self._records[id(owner)] = _Record()
        record.updates += 1
        due = record.updates <= EARLY_UPDATES or record.times or not record.updates % STRIDE
        if due and record.times < REPEATS:
            spacing = -(-len(weights) // PROBES) or 1
            chosen = weights[record.updates // STRIDE % spacing :: spacing]
            record.backwards = 0
            record.probes = [
                _Probe(weight, _memory(gradient), _version(gradient))
                for weight in chosen
                if (gradient := weight.grad) is not None
            ]
            if not any(each is record for each in self.open):
                self.open.append(record)

    def before_backward(self) -> None:
        for record in self.open:
            first = not record.backwards
            record.probes = [probe for probe in record.probes if _survives(probe, first)]
            for probe in record.probes:
                probe.version = _version(probe.weight.grad)
                if (values := local(probe.weight.grad)) is not None:
                    probe.held_any.append(Reading(values.any()))
            record.probes = [probe for probe in record.probes if _holds_any(probe)]
            record.backwards += 1
        if self.open:
            self.open = [record for record in self.open if record.probes]

    def after_backward(self) -> None:
        """A write outside a pass, as into the gradient of a float32 master weight, is no sum."""
        for record in self.open:
            for probe in record.probes if record.backwards else ():
                if _survives(probe, first=False):
                    unseen = _internals.is_of_fsdp1(probe.weight)  # It adds through `.data`.
                    probe.added_to |= unseen or _version(probe.weight.grad) != probe.version

    def before_update(self, owner: Any) -> Tensor | None:
        """Return a weight whose gradient is stale, on the one update that confirms it.

        Call it after the step's sync.
        """
        record = self._records.get(id(owner))
        if record is None or not record.backwards:
            return None
        probes, record.probes = record.probes, []
        for probe in probes:
            if probe.added_to and _survives(probe, first=False) and _holds_any(probe):
                record.times += 1
                return probe.weight if record.times == REPEATS else None
        return None


def _memory(gradient: Tensor) -> Any:
    storage = storage_of(next(iter(inner(gradient)), gradient))
    return id(gradient) if storage is None else ref(storage)


def _version(gradient: Tensor) -> int:
    """FSDP adds to the tensor inside a DTensor, whose own count does not move."""
    return sum(map(_internals.version_of, (gradient, *inner(gradient))))


def _survives(probe: _Probe, first: bool) -> bool:
    gradient = probe.weight.grad
    if gradient is None or _memory(gradient) != probe.memory:
        return False
    # A change before the first backward pass zeroed it in place, or decayed it on purpose.
    return not first or _version(gradient) == probe.version


def _holds_any(probe: _Probe) -> bool:
    """As far as the readings that have come can tell."""
    probe.held_any = [each for each in probe.held_any if each.arrived is None or not each.arrived]
    return all(each.arrived is None for each in probe.held_any)
