"""Each row's share of a loss, taken in the live backward pass, so that no replay is needed.

Near its root, a loss's graph has terms such as a cross entropy or a square. Each has saved its
inputs, and the gradient that reaches it says what weight each element has in the loss.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.checks.loss_graph import kind_of_node
from stepgate.adapters.torch.devices import Reading
from stepgate.adapters.torch.tensors import widened
from stepgate.agent.containment import Containment
from stepgate.agent.signals import signals

MAX_NODES = 48
"""How many autograd nodes from the root are searched for terms."""
MAX_ROUTINE_ELEMENTS = 2**22
"""A term with more elements is worked out only if the loss is known to be unusual."""
_MAX_RESHAPES = 8
_MEAN = 1
_UNKNOWN_IF_IT_FAILS = Containment(signals.let_through)

Saved = Callable[[str], Any]


def _nll(saved: Saved) -> Tensor:
    ignored = saved("ignore_index")
    ignored -= 2**64 * (ignored >= 2**63)
    each = F.nll_loss(saved("self"), saved("target"), saved("weight"), None, ignored, None, "none")
    return each / saved("total_weight") if saved("reduction") == _MEAN else each


def _elementwise(function: Any, *names: str) -> Callable[[Saved], Tensor]:
    def term(saved: Saved) -> Tensor:
        settings = {name: saved(name) for name in names}
        each = function(saved("self"), saved("target"), reduction="none", **settings)
        return each / each.numel() if saved("reduction") == _MEAN else each

    return term


_TERMS: dict[str, Callable[[Saved], Tensor]] = {
    "NllLoss": _nll,
    "NllLoss2D": _nll,
    "MseLoss": _elementwise(F.mse_loss),
    "SmoothL1Loss": _elementwise(F.smooth_l1_loss, "beta"),
    "HuberLoss": _elementwise(F.huber_loss, "delta"),
    "BinaryCrossEntropy": _elementwise(F.binary_cross_entropy, "weight"),
    "BinaryCrossEntropyWithLogits": _elementwise(
        F.binary_cross_entropy_with_logits, "weight", "pos_weight"
    ),
    "CtcLoss": lambda saved: saved("result0"),
    "Pow": lambda saved: saved("self") ** saved("exponent"),
    "Abs": lambda saved: saved("self").abs(),
    "Log": lambda saved: saved("self").log(),
    "LogSigmoid": lambda saved: F.logsigmoid(saved("self")),
    "LogSoftmax": lambda saved: saved("result"),
}
_SAME_PLACES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "ToCopy", "Clone", "Squeeze", "Unsqueeze", "Alias"}
)
_LINEAR = _SAME_PLACES | {
    "Mean", "Sum", "Mul", "Div", "Add", "Sub", "Rsub", "Neg", "Sqrt", "Where", "MaskedFill",
    "Gather", "Stack", "Cat", "Select", "Slice", "Index", "Clamp", "ClampMin", "_DDPSink", "Unbind",
}  # fmt: skip


class RowShares:
    """Those of one backward pass, in the unit of its root."""

    def __init__(self, root: Tensor, rows: int, *, unusual: bool) -> None:
        self._rows, self._unusual = rows, unusual
        self._parts: list[Reading] = []
        self._hooks = []
        for node in _terms_of(root):
            if (layout := _layout(node, rows)) is not None:
                hook = _internals.hidden_from_compiler(self._hook(node, *layout))
                self._hooks.append(node.register_prehook(hook))

    def close(self) -> None:
        """A hook refers to its node, so it must not outlive the pass."""
        while self._hooks:
            self._hooks.pop().remove()

    def values(self, scale: float) -> list[float]:
        """Return them times `scale`; none if some are still on a device."""
        arrived = [part.arrived for part in self._parts if part.arrived is not None]
        if not arrived or len(arrived) < len(self._parts):
            return []
        return [scale * sum(each) for each in zip(*(a.tolist() for a in arrived), strict=True)]

    def _hook(self, node: Any, lead: tuple[int, ...], axis: int) -> Callable[[Any], None]:
        def note(gradients: Any) -> None:
            weights = gradients[0]
            if type(weights) is not Tensor or (
                weights.numel() > MAX_ROUTINE_ELEMENTS and not self._unusual
            ):
                return
            with _UNKNOWN_IF_IT_FAILS, _internals.unobserved(), torch.no_grad():
                term = widened(_TERMS[kind_of_node(node)](partial(_saved, node, self._unusual)))
                parts = torch.where(weights == 0, 0, term * weights)
                by_row = parts.reshape(*lead, -1).movedim(axis, 0).reshape(self._rows, -1)
                self._parts.append(Reading(by_row.sum(1)))

        return note


def _saved(node: Any, unusual: bool, name: str) -> Any:
    value = _internals.saved_by(node, name)
    if isinstance(value, Tensor):
        large = name == "target" and value.numel() > MAX_ROUTINE_ELEMENTS and not unusual
        if large or _internals.is_wrapper(value):
            raise LookupError(name)
    return value


def _terms_of(root: Tensor) -> list[Any]:
    """Label smoothing reads a cross entropy's log-softmax a second time, which is left out."""
    terms, seen, pending = [], set[Any](), deque([root.grad_fn])
    while pending and len(seen) < MAX_NODES:
        if (node := pending.popleft()) is not None and node not in seen:
            seen.add(node)
            if (kind := kind_of_node(node)) in _TERMS:
                terms.append(node)
            elif kind in _LINEAR:
                pending.extend(after for after, _ in node.next_functions)
    has_nll = any(kind_of_node(node).startswith("Nll") for node in terms)
    return [node for node in terms if not (has_nll and kind_of_node(node) == "LogSoftmax")]


def _layout(term: Any, rows: int) -> tuple[tuple[int, ...], int] | None:
    """Return how a term's leading elements are shaped, and which of those axes is the rows'.

    A language model's are flattened first, so the shape from before that is looked for.
    """
    node, place = term.next_functions[0]
    if node is None or hasattr(node, "variable"):  # A penalty on a weight.
        return None
    if kind_of_node(term) == "CtcLoss":
        return (rows,), 0
    shape = first = _internals.shape_made_by(node, place)
    if first[:1] == (rows,):
        return (rows,), 0
    for _ in range(_MAX_RESHAPES if first else 0):
        for count in range(2, len(shape) + 1):
            if math.prod(shape[:count]) == first[0] and rows in shape[:2]:
                return shape[:count], shape.index(rows)
        if kind_of_node(node) not in _SAME_PLACES and kind_of_node(node) not in (
            "LogSoftmax",
            "Sub",
        ):
            break
        if (node := (edge := node.next_functions[0])[0]) is None:
            break
        shape = _internals.shape_made_by(*edge)
    time_major = len(first) > 2 and first[1] == rows and not kind_of_node(term).startswith("Nll")
    return (first[:2], 1) if time_major else None
