"""Notice gradients that an update has applied, and that are then added to and applied again."""

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from torch import Tensor

from stepgate.adapters.torch.tensors import local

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
    gradient: ref[Tensor]
    version: int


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
                _Probe(weight, ref(gradient), gradient._version)
                for weight in chosen
                if (gradient := weight.grad) is not None
            ]
            if not any(each is record for each in self.open):
                self.open.append(record)

    def before_backward(self) -> None:
        for record in self.open:
            first = not record.backwards
            record.probes = [probe for probe in record.probes if _survives(probe, first)]
            record.backwards += 1
        if self.open:
            self.open = [record for record in self.open if record.probes]

    def before_update(self, owner: Any) -> Tensor | None:
        """Return a weight whose gradient is stale, on the one update that confirms it."""
        record = self._records.get(id(owner))
        if record is None or not record.backwards:
            return None
        probes, record.probes = record.probes, []
        for probe in probes:
            added_to = getattr(probe.weight.grad, "_version", probe.version) != probe.version
            if added_to and _survives(probe, first=False):
                record.times += 1
                return probe.weight if record.times == REPEATS else None
        return None


def _survives(probe: _Probe, first: bool) -> bool:
    gradient = probe.weight.grad
    if gradient is None or id(gradient) != id(probe.gradient()):
        return False
    if first and gradient._version != probe.version:
        return False  # Zeroed in place, or decayed on purpose.
    return bool(local(gradient).any())
