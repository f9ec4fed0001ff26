"""The micro-batches of one step: their rows, their losses, and each row's share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepgate.adapters.torch.capture.entries import Pass
from stepgate.adapters.torch.devices import Number, has_arrived
from stepgate.adapters.torch.rows.errors import places_out_of_range
from stepgate.adapters.torch.rows.fetched import BatchRows, FetchedRows
from stepgate.adapters.torch.rows.shares import RowShares
from stepgate.agent.interface import MicroBatch
from stepgate.agent.script_values import Later, as_rows, told
from stepgate_common.history.rows import RowIds

if TYPE_CHECKING:
    from stepgate.agent.history import StepHistory

MAX_MICRO_BATCHES = 4096


@dataclass(slots=True, eq=False)
class _Input:
    found: BatchRows | None
    told: RowIds | Later | None = None
    """What `set_rows` said, which outranks the loader."""
    losses: list[tuple[Number | None, Number | None, RowShares | None]] = field(
        default_factory=list
    )
    """For each backward pass: its loss, its root, which may be scaled, and its shares."""

    @property
    def size(self) -> int:
        """0 if the rows are unknown, or their order is."""
        if self.told is not None:
            return int(getattr(self.told, "size", 0) if callable(self.told) else len(self.told))
        return len(self.found.rows) if self.found and self.found.in_order else 0

    def described(self) -> MicroBatch:
        rows = as_rows(self.told()) if callable(self.told) else self.told
        rows = rows or (self.found.rows if self.found else None)
        total, shares = None, list[float]()
        for loss, root, by_row in self.losses:
            if loss is not None and has_arrived(loss):
                total = (total or 0.0) + (value := float(loss))
                if by_row is not None and root is not None and has_arrived(root):
                    own = by_row.values(
                        1.0 if root is loss or not float(root) else value / float(root)
                    )
                    shares = (
                        [a + b for a, b in zip(shares, own, strict=True)]
                        if shares and own
                        else own or shares
                    )
        return MicroBatch(rows, total, shares, bool(self.size))


def _described(inputs: list[_Input]) -> list[MicroBatch]:
    """None are returned if no rows are known at all."""
    known = any(each.found or each.told for each in inputs)
    return [each.described() for each in inputs] if known else []


class StepBatches:
    """A micro-batch begins with a model's call on other rows, or any after a backward pass."""

    def __init__(self) -> None:
        self.fetched = FetchedRows()
        self.evaluated: BatchRows | None = None
        """What the last call that trains nothing was given."""
        self._inputs: list[_Input] = []
        self._open = 0
        """How many of the last have had no backward pass."""
        self._count_before = 1
        self._trained_on: set[int] = set()
        self._hooked: RowShares | None = None

    def clear(self) -> None:
        self._count_before = len(self._inputs) - self._open or self._count_before
        self._inputs, self._open = [], 0

    def forget_done(self) -> None:
        """Their update has been made, or their gradients cleared."""
        del self._inputs[: len(self._inputs) - self._open]

    def model_called(self, arguments: Any, *, training: bool) -> None:
        found = self.fetched.identify(arguments)
        if not training:
            self.evaluated = found
            return
        last = self._inputs[-1] if self._inputs else None
        if self._open and last is not None and (found is None or last.found is None):
            last.found = last.found or found
        elif (
            (found := found or self.fetched.only_one()) is None
            or last is None
            or last.found is None
            or last.found.source != found.source
        ):
            self._begin(found)

    def _begin(self, found: BatchRows | None) -> None:
        if len(self._inputs) < MAX_MICRO_BATCHES:
            self._inputs.append(_Input(found))
            self._open += 1
        if found is not None and len(self._trained_on) < MAX_MICRO_BATCHES:
            self._trained_on.add(found.source[0].loader.dataset)

    @property
    def evaluates_other_loader(self) -> bool:
        """Whether the last evaluation read a dataset that is not trained on."""
        found = self.evaluated
        return found is not None and found.source[0].loader.dataset not in self._trained_on

    @property
    def size(self) -> int:
        """How many rows the last micro-batch has; 0 if unknown."""
        return self._inputs[-1].size if self._inputs else 0

    def before_backward(
        self, done: Pass, root: Tensor | None, history: "StepHistory", *, stopping: bool
    ) -> None:
        """Overlapping micro-batches, as in a pipeline, are taken to end in the order they began."""
        if not self._open and (found := self.fetched.only_one()) is not None:
            self._begin(found)
        if told.rows is not None and not self._open:
            self._begin(None)
        if not self._inputs:
            return
        alone = self._open <= 1
        current = self._inputs[-max(1, self._open)]
        self._open = max(0, self._open - 1)
        current.told = told.take_rows() or current.told
        loss, shares = done.loss, None
        if (
            alone
            and current.size > 1
            and root is not None
            and root.numel() == 1
            and loss is not None
        ):
            on_host = isinstance(loss, float)
            whole = float(loss) * self._count_before if on_host else 0.0
            if not on_host or stopping or history.wants_shares(whole):
                unusual = on_host and history.is_unusual(whole)
                shares = self._hooked = RowShares(root, current.size, unusual=unusual)
        current.losses.append((loss, done.roots[0] if done.roots else None, shares))

    def after_backward(self) -> None:
        if self._hooked is not None:
            self._hooked.close()
            self._hooked = None

    def described(self) -> list[MicroBatch]:
        if told.rows is not None:  # It was called after the backward pass, or there is none yet.
            if not self._inputs:
                self._begin(None)
            self._inputs[-1].told = self._inputs[-1].told or told.rows
        return _described(self._inputs)

    def in_progress(self) -> list[MicroBatch]:
        """Return the one whose forward pass is under way. It never waits for a device."""
        if told.rows is not None:
            return [] if callable(told.rows) else [MicroBatch(told.rows)]
        found = self._inputs[-1].found if self._open else None
        return [] if found is None else [MicroBatch(found.rows)]

    def in_use(self, *, evaluating: bool) -> list[MicroBatch]:
        """For a stop inside a step. Unlike `described`, it settles nothing."""
        if evaluating:
            return _described([_Input(self.evaluated, told.rows)])
        if told.rows is None:
            return _described(self._inputs)
        earlier = self._inputs[: len(self._inputs) - bool(self._open)]
        return _described([*earlier, _Input(None, told.rows)])

    def failed_rows(
        self, error: BaseException, *, running: bool, evaluating: bool
    ) -> list[MicroBatch]:
        """An error between runs, as in writing a checkpoint, is no batch's."""
        if (failed := self.fetched.failed) is not None and failed[0] == id(error):
            return [MicroBatch(failed[1], at_fault=failed[2])]
        if evaluating:
            batches = self.in_use(evaluating=True)
        else:
            batches = self.described()[-max(1, self._open) :] if running else []
        if len(batches) == 1 and (rows := batches[0].rows) and batches[0].in_order:
            places = places_out_of_range(error, len(rows))
            if 0 < len(places) < len(rows):
                picked: Any = [rows[place] for place in places]
                return [MicroBatch(picked, at_fault=True)]
        return batches
