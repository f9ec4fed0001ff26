"""In a next-token model, an output depends on a later position.

One pass shows that the targets are the tokens, one place on. In the next, one token's embedding is
changed and the change is followed to the loss. A third confirms a leak, and finds the op.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgate.adapters.torch.capture.perturbation import Perturbation, Spread
from stepgate.adapters.torch.capture.scan import ScannedCall, ScanWatcher
from stepgate.agent.interface import Observation

MAX_EMBEDDINGS = 6
FEWEST_TARGETS, FEWEST_POSITIONS = 8, 4
_LOSSES = ("cross_entropy", "nll_loss")
_NEXT, _SAME = 0.95, 0.8
"""The least share of targets that are the next token, and the most that are the token itself."""


class TokenInput(NamedTuple):
    embedding: int
    """Which of the pass's embeddings reads them."""
    time_axis: int


def _by_position(values: Tensor, shape: tuple[int, ...], time_axis: int) -> Tensor | None:
    """Return one value for each target as [row, position]. The last position may have none."""
    rows, length = shape[1 - time_axis], shape[time_axis]
    if values.numel() not in (rows * length, rows * (length - 1)):
        return None
    return values.reshape(rows, -1) if time_axis else values.reshape(-1, rows).T


def _targets(call: ScannedCall) -> tuple[Tensor, Tensor] | None:
    """Return a loss's class indices, and which of them count."""
    target = call.argument(1, "target") if call.name in _LOSSES else None
    if target is None or type(target) is not Tensor or target.is_floating_point():
        return None
    return target, target != call.kwargs.get("ignore_index", -100)


def _is_embedding(call: ScannedCall) -> bool:
    return call.name == "embedding" and type(call.args[0]) is Tensor and call.args[0].dim() == 2


class NextTokens(ScanWatcher):
    """Finds out whether a pass predicts next tokens."""

    def __init__(self) -> None:
        self.tokens: TokenInput | None = None
        self._read: list[Tensor] = []

    def after(self, call: ScannedCall, result: Any) -> None:
        if _is_embedding(call) and len(self._read) < MAX_EMBEDDINGS:
            self._read.append(call.args[0])
        elif self._read and self.tokens is None and (targets := _targets(call)):
            found = (TokenInput(n, axis) for n in range(len(self._read)) for axis in (1, 0))
            fitting = [each for each in found if self._fits(each, *targets)]
            # An autoencoder embeds the tokens twice, and its encoder rightly sees them all.
            if len({each.embedding for each in fitting}) == 1:
                self.tokens = fitting[0]

    def _fits(self, tokens: TokenInput, target: Tensor, counts: Tensor) -> bool:
        read, axis = self._read[tokens.embedding], tokens.time_axis
        wanted, scored = (_by_position(each, read.shape, axis) for each in (target, counts))
        given, length = read if axis else read.T, read.shape[axis]
        if (
            wanted is None
            or scored is None
            or length < FEWEST_POSITIONS
            or read.device != target.device
        ):
            return False
        wanted, scored = wanted[:, : length - 1], scored[:, : length - 1]
        tests = scored, scored & (wanted == given[:, 1:]), scored & (wanted == given[:, :-1])
        count, following, same = torch.stack([each.sum() for each in tests]).tolist()
        return bool(
            count >= FEWEST_TARGETS and following >= _NEXT * count and same <= _SAME * count
        )


class Leak(NamedTuple):
    changed: int
    reached: int
    """How many earlier positions that count in the loss it reached."""
    spread: Spread | None


class TokenTrial(Perturbation):
    """Changes one position of the first row. Earlier ones that no loss counts may see it."""

    def __init__(self, tokens: TokenInput, *, confirming: bool) -> None:
        super().__init__(self._is_causal if confirming else None)
        self.leak: Leak | None = None
        self.was_tested = False
        self._tokens, self._embeddings = tokens, 0
        self._shape: tuple[int, ...] = ()
        self._position = 0

    def after(self, call: ScannedCall, result: Any) -> None:
        if self._shape and (targets := _targets(call)):
            self._at_loss(call.args[0], targets[1])
            return
        super().after(call, result)
        if _is_embedding(call):
            self._embeddings += 1
            if self._embeddings == self._tokens.embedding + 1 and type(result) is Tensor:
                self._begin(call.args[0], result)

    def _begin(self, tokens: Tensor, vectors: Tensor) -> None:
        """It is the last token that differs from the one before, so that it is no padding."""
        self._shape, axis = tuple(tokens.shape), self._tokens.time_axis
        row = tokens.select(1 - axis, 0)[:-1]
        places = (row[1:] != row[:-1]).nonzero().flatten().tolist()
        self._position = max(1, places[-1] if places else 0)
        own = vectors.select(1 - axis, 0)
        self.change(own, 0, self._position, own[self._position].roll(1) - own[self._position] / 2)

    def _at_loss(self, scores: Tensor, counts: Tensor) -> None:
        places = self.changed_places(scores) if type(scores) is Tensor else None
        axis = self._tokens.time_axis
        if places is None or (changed := _by_position(places.any(1), self._shape, axis)) is None:
            return
        scored = _by_position(counts, self._shape, axis)
        assert scored is not None
        self.was_tested |= bool(scored[0, : self._position].any())
        if reached := int((changed & scored)[0, : self._position].sum()):
            self.leak = Leak(self._position, reached, self.spread_of(scores))

    def _is_causal(self, places: Tensor) -> bool:
        """Whether some axis, perhaps flattened with the rows', shows no earlier position."""
        rows, length = self._shape[1 - self._tokens.time_axis], self._shape[self._tokens.time_axis]
        for axis, size in enumerate(places.shape):
            if size in (length, length - 1, rows * length, rows * (length - 1)):
                first = int(
                    places.movedim(axis, 0).reshape(size, -1).any(1).to(torch.uint8).argmax()
                )
                if first >= self._position:
                    return True
        return False


class FutureLeak:
    """Decides what each pass tries. `done` is true once it has nothing more to try."""

    def __init__(self, report: Callable[[Observation], None]) -> None:
        self.done = True
        self._report = report
        self._tokens = TokenInput(0, 1)
        self._suspected = False

    def plan(self, tokens: TokenInput | None) -> None:
        if tokens is not None:
            self._tokens, self.done = tokens, False

    def trial(self) -> TokenTrial:
        return TokenTrial(self._tokens, confirming=self._suspected)

    def judge(self, trial: TokenTrial) -> None:
        """A row whose loss counts no earlier position proves nothing, so the next is tried."""
        if (leak := trial.leak) is None:
            self.done = trial.was_tested or not trial.followed
        elif not self._suspected:
            self._suspected = True
        else:
            self.done, spread = True, leak.spread
            message = (
                f"The model predicts the next token, and a change to position {leak.changed} "
                f"moved its predictions at {leak.reached} earlier ones, so it can read the answer."
            ) + (f" The change first goes backwards in {spread.name}." if spread else "")
            fix = (
                "Mask later positions: is_causal=True, or a mask that hides what is above the "
                "diagonal. Pad a convolution on the left only, and use no bidirectional layer."
            )
            subject, at = (spread.name, spread.location) if spread else ("logits", None)
            self._report(Observation("future_leak", subject, message, fix, "forward", location=at))
