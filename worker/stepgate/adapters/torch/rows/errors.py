"""Find the rows behind an error in the frames that it passed through. Nothing is run again."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from traceback import walk_tb
from types import TracebackType
from typing import Any

from torch import Tensor

from stepgate.adapters.torch import _internals

_FUNCTIONAL = "torch.nn.functional"


def index_being_read(traceback: TracebackType | None) -> Any:
    """Return the index that a loader's dataset was asked for; None if it was asked for many."""
    for caller, frame in pairwise(frame for frame, _ in walk_tb(traceback)):
        code, module = frame.f_code, caller.f_globals.get("__name__")
        if module in _internals.FETCHERS and code.co_name == "__getitem__":
            return caller.f_locals.get("idx")
    return None


def _bad_classes(given: Mapping[str, Any]) -> tuple[Tensor, Tensor] | None:
    scores, target = given["input"], given["target"]
    if target.is_floating_point():
        return None
    classes = scores.shape[min(1, scores.dim() - 1)]
    return target, ((target < 0) | (target >= classes)) & (target != given["ignore_index"])


def _outside(tensor: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return tensor, ~((tensor >= low) & (tensor <= high))


_TESTS: dict[str, Callable[[Mapping[str, Any]], tuple[Tensor, Tensor] | None]] = {
    "embedding": lambda given: _outside(given["input"], 0, len(given["weight"]) - 1),
    "cross_entropy": _bad_classes,
    "nll_loss": _bad_classes,
    "binary_cross_entropy": lambda given: _outside(given["target"], 0, 1),
}


def places_out_of_range(error: BaseException, rows: int) -> list[int]:
    """Return the places in the batch of the indices or targets that an op refused."""
    with _internals.unobserved():
        for tensor, bad in _refused(error):
            base = _internals.base_of(tensor)
            flattened = tensor.dim() == 1 and base is not None and base.numel() == tensor.numel()
            if (base if flattened and base is not None else tensor).shape[:1] == (rows,):
                return list(bad.reshape(rows, -1).any(1).nonzero().flatten().tolist())
    return []


def _refused(error: BaseException) -> Iterator[tuple[Tensor, Tensor]]:
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        test = _TESTS.get(frame.f_code.co_name)
        if test is not None and frame.f_globals.get("__name__") == _FUNCTIONAL:
            given = frame.f_locals
            on_host = all(
                type(t) is Tensor and t.is_cpu
                for t in (given["input"], given.get("target", given["input"]))
            )
            if on_host and (found := test(given)) is not None:
                yield found
