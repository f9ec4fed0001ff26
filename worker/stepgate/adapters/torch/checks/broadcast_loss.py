"""Predictions and targets that broadcast against each other on their way to the loss."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from stepgate.adapters.losses.broadcast_loss import crossed, observation
from stepgate.adapters.torch.capture.scan import ScannedCall, ScanWatcher
from stepgate.adapters.torch.checks.loss_graph import ELEMENTWISE, reached_from
from stepgate.adapters.torch.tensors import storage_of
from stepgate.agent.interface import Observation
from stepgate_common.frame import Location

_OPERATORS = frozenset(
    {
        "sub",
        "rsub",
        "subtract",
        "add",
        "radd",
        "mul",
        "rmul",
        "multiply",
        "div",
        "truediv",
        "rtruediv",
        "rdiv",
    }
)
_LOSSES = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"}
)
_MAX_SUSPECTS = 16


class BroadcastLoss(ScanWatcher):
    """Only one side may need a gradient, since a pairwise loss has predictions on both."""

    def __init__(self, report: Callable[[Observation], None]) -> None:
        self._report = report
        self._suspects: list[tuple[Any, Observation]] = []
        self._given_axes: dict[int, Location | None] = {}
        """By their id, the tensors to which the script has added an axis, and where."""
        self._crossed: WeakKeyDictionary[Any, Observation] = WeakKeyDictionary()
        """Targets that were themselves made by such a broadcast."""

    def after(self, call: ScannedCall, result: Any) -> None:
        if not isinstance(result, Tensor) or not call.args or result.is_nested:
            return
        if call.name in ("unsqueeze", "getitem"):
            if result.dim() > call.args[0].dim() and result.numel() == call.args[0].numel():
                self._given_axes[id(result)] = call.location()
        elif call.name in _OPERATORS or call.name in _LOSSES:
            pair = call.args[0], call.argument(1, "target")
            if all(isinstance(each, Tensor) and not each.is_nested for each in pair):
                made, wanted = sorted(pair, key=lambda each: not each.requires_grad)
                self._pair(call, made, wanted, result)

    def _pair(self, call: ScannedCall, made: Tensor, wanted: Tensor, result: Tensor) -> None:
        if wanted.requires_grad or (made.requires_grad and made.is_leaf):
            return
        found = None
        if crossed(made.shape, wanted.shape):
            at, wider = call.location(), max(made, wanted, key=lambda each: each.dim())
            if call.name in _LOSSES or self._given_axes.get(id(wider), False) != at:
                found = observation(call.name, made.shape, wanted.shape, at)
        elif made.requires_grad:
            found = self._made_so(wanted) if 1 < made.numel() < wanted.numel() else None
        else:
            found = self._made_so(made) or self._made_so(wanted)
        if found is not None and not made.requires_grad:
            if (storage := storage_of(result)) is not None:
                self._crossed[storage] = found
        elif found is not None and len(self._suspects) < _MAX_SUSPECTS:
            self._suspects.append((result.grad_fn, found))

    def _made_so(self, tensor: Tensor) -> Observation | None:
        return self._crossed.get(storage) if (storage := storage_of(tensor)) is not None else None

    def finish(self, roots: Sequence[Tensor]) -> None:
        """Pairs that go through a softmax, a minimum or a product of matrices are meant."""
        summed = reached_from(roots, ELEMENTWISE) if self._suspects else ()
        if found := next((each for node, each in self._suspects if node in summed), None):
            self._report(found)
