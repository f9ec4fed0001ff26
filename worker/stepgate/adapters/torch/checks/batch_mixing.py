"""One example's output depends on another's input.

One pass shows which axis is the batch's. In the next, one example is changed and the change is
followed. If it reaches other examples' outputs, a third pass confirms that, and finds the op.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgate.adapters.torch.capture.perturbation import Perturbation, Spread
from stepgate.adapters.torch.capture.scan import ScannedCall, ScanWatcher
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.tensors import tensors_in
from stepgate.agent.interface import Observation

_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten")
_SEQUENCES = ("lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward")
_ATTENTION = ("scaled_dot_product_attention", "bmm", "matmul", "einsum")
_ALONG_AN_AXIS = (
    "softmax", "log_softmax", "normalize", "layer_norm", "mean", "sum", "std", "var", "norm",
    "cumsum", "logsumexp", "var_mean", "std_mean", "max", "amax", "min", "amin",
)  # fmt: skip
_MEANT_IN = ("batch", "quant", "sinkhorn", "whiten")
"""Modules with these words in their class's name use the batch's statistics on purpose."""


class BatchShapes(ScanWatcher):
    """Notes the shapes of the first model's input and output."""

    def __init__(self) -> None:
        self.given: tuple[int, ...] = ()
        self.made: tuple[int, ...] = ()
        self.is_tokens = False
        self._called = False

    def model_called(self, args: Args, kwargs: Kwargs) -> None:
        if not self._called and (first := _first_input(args, kwargs)) is not None:
            self.given, self.is_tokens = tuple(first.shape), not first.is_floating_point()
        self._called = True

    def model_returned(self, result: Any) -> None:
        self.made = self.made or next((tuple(each.shape) for each in _outputs(result)), ())

    def batch_axes(self, rows: int) -> tuple[list[int], bool]:
        """Return the axes that may be the batch's, and whether a count of rows proves that."""
        given, made = self.given, self.made
        if not given or not made:
            return [], False
        lead = given[: 2 if self.is_tokens or len(given) == 3 else 1]
        if lead.count(rows) == 1:
            return [lead.index(rows)], True
        if len(lead) == 2 and (
            made[:2] == lead or made[0] == lead[0] * lead[1] or lead[0] == lead[1]
        ):
            return ([0, 1] if min(lead) > 1 else []), False
        return [axis for axis, length in enumerate(lead) if length == made[0]], False


def _first_input(args: Args, kwargs: Kwargs) -> Tensor | None:
    plain = (
        each for each in tensors_in((args, kwargs)) if type(each) is Tensor and not each.is_nested
    )
    return next((each for each in plain if each.dim() > 1), None)


def _outputs(result: Any) -> list[Tensor]:
    found = (each for each in tensors_in(result) if type(each) is Tensor and not each.is_nested)
    return [each for each in found if each.requires_grad and each.dim()][:1]


class Mixed(NamedTuple):
    reached: int
    """How many places along the output's first axis changed."""
    of: int
    spread: Spread | None


class RowTrial(Perturbation):
    """Changes one example, in the first model's input or else in its embedding."""

    def __init__(self, axis: int, *, confirming: bool) -> None:
        super().__init__(self._is_one_row if confirming else None)
        self.mixed: Mixed | None = None
        self._axis, self._rows = axis, 0
        self._tokens: tuple[int, ...] = ()
        self._called = self._begun = False

    def model_called(self, args: Args, kwargs: Kwargs) -> None:
        if not self._called and (first := _first_input(args, kwargs)) is not None:
            if first.is_floating_point():
                self._begin(first)
            else:
                self._tokens = tuple(first.shape)
        self._called = True

    def after(self, call: ScannedCall, result: Any) -> None:
        super().after(call, result)
        if (
            call.name == "embedding"
            and not self._begun
            and tuple(result.shape[:-1]) == self._tokens
        ):
            self._begin(result)

    def _begin(self, tensor: Tensor) -> None:
        """The example moves towards its neighbour, so that it stays a likely one."""
        self._begun, self._rows = True, tensor.shape[self._axis]
        if self._rows > 1 and type(tensor) is Tensor:
            row = (self._rows - 1) // 2
            own, other = (tensor.detach().select(self._axis, each) for each in (row, row + 1))
            self.change(tensor, self._axis, row, (other - own) / 2)

    def model_returned(self, result: Any) -> None:
        for output in _outputs(result) if self._rows > 1 and self.mixed is None else ():
            has_rows = any(length % self._rows == 0 for length in output.shape[:2])
            places = self.changed_places(output) if has_rows else None
            if places is not None and not self._is_one_row(places, axes=2):
                reached = int(places.reshape(len(places), -1).any(1).sum())
                self.mixed = Mixed(reached, len(places), self.spread_of(output))

    def _is_one_row(self, places: Tensor, axes: int = 8) -> bool:
        """Whether some axis, perhaps with others flattened into it, shows only one example."""
        for axis, length in enumerate(places.shape[:axes]):
            if length and length % self._rows == 0:
                along = places.movedim(axis, 0).reshape(length, -1).any(1)
                by_row = along.view(self._rows, -1).any(1), along.view(-1, self._rows).any(0)
                if int(torch.minimum(by_row[0].sum(), by_row[1].sum())) <= 1:
                    return True
        return False


class BatchMixing:
    """Decides what each pass tries. `done` is true once it has nothing more to try."""

    def __init__(self, report: Callable[[Observation], None]) -> None:
        self.found = self.done = False
        self._report = report
        self._axes: Sequence[int] = ()
        self._failed = 0
        self._proven = False

    def plan(self, shapes: BatchShapes, rows: int, known_axis: int | None) -> None:
        self._axes, self._proven = shapes.batch_axes(rows)
        if known_axis is not None:
            self._axes, self._proven = [known_axis], True
        self.done = not self._axes

    def trial(self) -> RowTrial:
        """Where either of two axes may be the batch's, it is a fault only if both are mixed."""
        confirming = self._failed == len(self._axes)
        return RowTrial(self._axes[0 if confirming else self._failed], confirming=confirming)

    def judge(self, trial: RowTrial) -> None:
        self._failed += 1
        self.done = trial.mixed is None or self._failed > len(self._axes)
        if (
            trial.mixed is not None
            and (spread := trial.mixed.spread)
            and (fix := self._fix(spread))
        ):
            self.found, (reached, length, _) = True, trial.mixed
            *given, made = (list(shape) for shape in spread.shapes)
            message = (
                f"A change to one example of the batch changed {reached} of the output's {length} "
                f"rows. It first reaches others in {spread.name}, from {given[0]} to {made}."
            )
            self._report(
                Observation(
                    "batch_mixing", spread.name, message, fix, "forward", location=spread.location
                )
            )

    def _fix(self, spread: Spread) -> str:
        """Return "" for an op that mixes rows on purpose, as in a graph or a contrast."""
        name, (first, *_, made) = spread.name, spread.shapes
        if any(word in type(spread.module).__name__.lower() for word in _MEANT_IN):
            return ""
        if name in _RESHAPES:
            return "A view only regroups memory. To swap axes, use transpose or permute."
        if name in _SEQUENCES and (self._proven or len(first) > 2):
            return (
                "It takes the batch's axis for time. Pass batch_first=True, or transpose its input."
            )
        attends = name == _ATTENTION[0] or (len(spread.shapes) > 2 and len(made) > 2)
        if name in _ATTENTION and attends and (self._proven or len(first) > 2):
            return "It attends across the batch. Put the positions on the last axis but one."
        if not spread.has_gradient and math.prod(made) < math.prod(first):
            return ""  # A statistic that is held constant, such as a running mean or a baseline.
        if name in _ALONG_AN_AXIS and (made or name not in ("max", "amax", "min", "amin")):
            return (
                "It runs over the batch's axis. Give it the axis of the features or the positions."
            )
        return ""
