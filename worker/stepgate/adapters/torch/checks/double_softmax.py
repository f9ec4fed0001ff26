"""Probabilities that go to a loss which wants logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.losses.double_softmax import observation
from stepgate.adapters.torch.capture.scan import ScannedCall, ScanWatcher
from stepgate.adapters.torch.checks.loss_graph import ELEMENTWISE, kind_of_node, reached_from
from stepgate.adapters.torch.devices import Reading
from stepgate.adapters.torch.tensors import local, widened
from stepgate.agent.interface import Observation

MAX_ROWS = 64
_OVER_CLASSES = ("cross_entropy", "nll_loss", "log_softmax", "logsumexp")
_BINARY = ("binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
_SAME_VALUES = frozenset({
    "View", "UnsafeView", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Select", "Slice", "Permute",
    "Transpose", "T", "Index", "Alias", "Clamp", "Mean", "Stack", "Cat", "_DDPSink",
    "RegisterPost",
})  # fmt: skip
_PICKING = ELEMENTWISE | {
    "NllLoss",
    "NllLoss2D",
    "Gather",
    "Index",
    "Select",
    "Transpose",
    "Unsqueeze",
}
_MAX_LOOKS = 8

Later = Callable[[Callable[[], Observation | None], Reading], None]


class DoubleSoftmax(ScanWatcher):
    """Rows that sum to 1 are known by their values, and a sigmoid's results by its op."""

    def __init__(self, report: Callable[[Observation], None], later: Later) -> None:
        """`later` takes a verdict that must wait for a reading."""
        self._report, self._later = report, later
        self._suspects: list[tuple[Any, Callable[[], Observation | None], Reading | None]] = []

    def after(self, call: ScannedCall, result: Any) -> None:
        if call.name not in _OVER_CLASSES and call.name not in _BINARY:
            return
        scores, name = call.argument(0, "input"), call.name
        if not (isinstance(result, Tensor) and result.grad_fn) or len(self._suspects) >= _MAX_LOOKS:
            return
        at, wants = call.location(), "log-probabilities" if name == "nll_loss" else "logits"
        if maker := _squashed_by(scores.grad_fn):
            found = observation(name, f"they come from a {maker}", at, wants=wants)
            self._suspects.append((result.grad_fn, lambda: found, None))
        elif name in _OVER_CLASSES and (reading := _extremes(call, scores)) is not None:
            tolerance = max(1e-4, 4 * torch.finfo(scores.dtype).eps)

            def verdict() -> Observation | None:
                lowest, least, most = reading.get().tolist()
                if lowest >= 0 and 1 - tolerance <= least <= most <= 1 + tolerance:
                    evidence = f"none is below {lowest:.3g}, and each row sums to {most:.4g}"
                    return observation(name, evidence, at, wants=wants)
                return None

            self._suspects.append((result.grad_fn, verdict, reading))

    def finish(self, roots: Sequence[Tensor]) -> None:
        summed = reached_from(roots, _PICKING) if self._suspects else ()
        for node, verdict, reading in self._suspects:
            if node in summed and reading is not None:
                self._later(verdict, reading)
            elif node in summed and (found := verdict()) is not None:
                self._report(found)


def _squashed_by(node: Any) -> str:
    """Return "sigmoid" or "softmax" if one made these values. 1 / (1 + exp(x)) is a sigmoid."""
    kinds: list[str] = []
    while node is not None and len(kinds) < _MAX_LOOKS:
        kinds.append(kind_of_node(node))
        node = node.next_functions[0][0] if node.next_functions else None
    while kinds and kinds[0].removesuffix("Function") in _SAME_VALUES:
        del kinds[0]
    if kinds[:4] == ["Mul", "Reciprocal", "Add", "Exp"]:
        return "sigmoid"
    return kinds[0].lower() if kinds[:1] in (["Sigmoid"], ["Softmax"]) else ""


def _extremes(call: ScannedCall, scores: Tensor) -> Reading | None:
    """Read the lowest value, and the lowest and highest sum, of the first rows."""
    axis = min(1, scores.dim() - 1) if call.name in _OVER_CLASSES[:2] else call.argument(1, "dim")
    if type(scores) is not Tensor or type(axis) is not int or (values := local(scores)) is None:
        return None
    rows = values.movedim(axis, -1)
    while rows.dim() > 2:
        rows = rows[0]
    if rows.shape[-1] < 2 or not rows.numel():
        return None
    rows = widened(rows[:MAX_ROWS] if rows.dim() == 2 else rows)
    return Reading(torch.stack([rows.min(), rows.sum(-1).min(), rows.sum(-1).max()]))
