"""The scan: a look at each torch function of an early forward pass, for the checks that need ops.

It is a function mode, and so lies above the dispatcher: PyTorch picks the same kernels under it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.trace import is_opaque
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.modes import (
    Args,
    FunctionMode,
    Kwargs,
    caller,
    hide_frames,
    name_of,
    relay,
)
from stepgate.adapters.torch.sites import stack_at
from stepgate.agent.signals import signals
from stepgate_common.frame import Location

MAX_CALLS = 50_000


class ScannedCall(NamedTuple):
    func: Any
    name: str
    args: Args
    kwargs: Kwargs
    frame: FrameType
    module: nn.Module | None
    """The innermost that it is in."""

    def argument(self, place: int, key: str) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(key)

    def location(self) -> Location | None:
        return next(iter(stack_at(self.frame)), None)


class ScanWatcher:
    """One check's part in a scan. Its methods run where no mode can see them."""

    def before(self, call: ScannedCall) -> None:
        """Only one that must see an argument before it is overwritten needs this."""

    def after(self, call: ScannedCall, result: Any) -> None: ...

    def model_called(self, args: Args, kwargs: Kwargs) -> None: ...

    def model_returned(self, result: Any) -> None: ...

    def finish(self, roots: Sequence[Tensor]) -> None:
        """The backward pass is about to begin."""


class _ScanMode(FunctionMode):
    def __init__(self, scan: "Scan") -> None:
        super().__init__()
        self._scan = ref(scan)

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        scan, frame = self._scan(), caller()
        try:
            if scan is None:
                return relay(frame)(func, args, kwargs or {})
            return scan.function(relay(frame), func, args, kwargs or {}, frame)
        except BaseException as error:
            hide_frames(error, 2 if scan is None else 3)
            raise


class Scan:
    """A watcher that fails is dropped, since the others and the job can do without it."""

    def __init__(
        self, watchers: Sequence[ScanWatcher], on_fault: Callable[[Exception], None]
    ) -> None:
        self._watchers = list(watchers)
        self._on_fault = on_fault
        self._mode = _ScanMode(self)
        self._modules: list[nn.Module] = []
        self._calls = 0

    def close(self) -> None:
        self._watchers, self._modules = [], []
        self._mode.off()

    def tell(self, event: str, *args: Any) -> None:
        with _internals.unseen_by_modes(), torch.no_grad():
            for watcher in list(self._watchers):
                try:
                    getattr(watcher, event)(*args)
                except Exception as error:
                    self._watchers.remove(watcher)
                    signals.let_through(error)
                    self._on_fault(error)

    @contextmanager
    def active(self) -> Iterator[None]:
        context.scan = self
        self._mode.on()
        try:
            yield
        finally:
            self.leave()

    def leave(self) -> None:
        """See no more of the present top-level call."""
        context.scan = None
        self._mode.off()

    @contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        self._modules.append(module)
        try:
            if is_opaque(module):  # It would take another path under a mode.
                self.leave()
            yield
        finally:
            del self._modules[-1:]

    def function(self, run: Any, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        """`run` makes the call itself."""
        self._calls += 1
        name = name_of(func)
        unreal = _internals.transforms_are_on() or _internals.backward_pass() != -1
        if unreal or self._calls > MAX_CALLS or getattr(func, "__name__", "") == "__get__":
            return run(func, args, kwargs)
        call = ScannedCall(
            func, name, args, kwargs, frame, self._modules[-1] if self._modules else None
        )
        self.tell("before", call)
        result = run(func, args, kwargs)
        self.tell("after", call, result)
        return result
