"""Count epochs, and the time that a step waits for its input."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from stepgate.adapters.torch.steps.gaps import Gaps
from stepgate.agent.interface import UNKNOWN


@dataclass(slots=True, eq=False)
class _LoaderPass:
    """One pass of a DataLoader. Trainers fetch ahead, so fetched and trained are counted apart."""

    length: int
    fetched: int = 0
    trained: int = 0
    exhausted: bool = False
    epoch: int | None = None


class Loading:
    """Follows the loaders whose batches lead to a backward pass, and ignores the others."""

    def __init__(self) -> None:
        self.epoch: int | None = None
        self.steps_per_epoch = 0.0
        self.batch: Any = None
        """The last batch fetched for this step."""
        self.fresh = False
        """Whether a batch has been fetched since the last step."""
        self.has_peers = False
        """With no other rank to compare with, the time between runs is of no use."""
        self._passes: WeakKeyDictionary[Any, _LoaderPass] = WeakKeyDictionary()
        self._latest: _LoaderPass | None = None
        self._training: _LoaderPass | None = None
        self._batches = 0
        self._pending = self._in_loader = self._between = self._gap = 0.0
        self._gaps = Gaps()

    def fetched(self, iterator: Any, batch: Any, seconds: float, *, first: bool) -> None:
        known = self._passes.get(iterator)
        if known is None or first:
            if known is not None:  # Persistent workers reuse their iterator.
                known.exhausted = True
            known = self._passes[iterator] = _LoaderPass(_length(iterator))
        known.fetched += 1
        self._latest, self.batch, self.fresh = known, batch, True
        self._pending += seconds

    def exhausted(self, iterator: Any) -> None:
        if (known := self._passes.get(iterator)) is not None:
            known.exhausted = True
            self._count(known)

    def discard(self) -> None:
        """What was fetched so far was for evaluation."""
        self._latest, self.batch, self._pending = None, None, 0.0

    def free(self) -> None:
        """From now until the next run, the script may be making a batch with no DataLoader."""
        if self.has_peers:
            self._gaps.open()

    def run_began(self) -> None:
        if self.has_peers and not self._gap:
            self._gap = self._gaps.close(look_closer=not self.fresh)

    def run_discarded(self) -> None:
        self._gap = 0.0
        self.free()

    def trained(self) -> None:
        """A backward pass has used up a batch."""
        self._in_loader += self._pending
        self._between += self._gap
        self._pending = self._gap = 0.0
        known, earlier = self._latest or self._training, self._training
        self._latest = None
        if known is None:
            return
        if known.epoch is None:
            if earlier is not None and earlier.trained > 1 and not self._goes_on(earlier):
                earlier.exhausted, earlier.trained = True, earlier.fetched
                self._count(earlier)
            known.epoch = self.epoch = self.epoch or 0
        self._training = known
        if known.trained < known.fetched:
            known.trained += 1
            self._batches += 1
            self._count(known)

    def step_done(self) -> float:
        """Return the seconds that the step waited for input."""
        known = self._training
        if known and self._batches and (not self.steps_per_epoch or known.trained < known.length):
            self.steps_per_epoch = float(-(-known.length // self._batches))
        seconds = self._in_loader if self._batches else self._between or UNKNOWN
        self._batches, self._in_loader, self._between, self.fresh = 0, 0.0, 0.0, False
        return seconds

    def _goes_on(self, known: _LoaderPass) -> bool:
        """False for a pass that the script has broken off."""
        return not known.exhausted and known in self._passes.values()

    def _count(self, known: _LoaderPass) -> None:
        complete = known.trained == (known.fetched if known.exhausted else known.length)
        if complete and known.epoch is not None:
            self.epoch = max(self.epoch or 0, known.epoch + 1)


def _length(iterator: Any) -> int:
    try:
        return len(iterator)
    except (TypeError, NotImplementedError):
        return 0
