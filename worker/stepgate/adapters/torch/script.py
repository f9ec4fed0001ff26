"""PyTorch's part in reading the script's own values, and in stops on its lines."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.summaries import Summaries, Summary
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.patches.following import session
from stepgate.adapters.torch.tensors import dtype_name, has_values, inner, to_numpy
from stepgate.agent.script.libraries import MAX_ELEMENTS, ArrayLibrary, Form
from stepgate.agent.script.objects import is_a
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Array
from stepgate_protos.v1.tensor_pb2 import TensorStats

_MAX_MADE_DENSE = 2**24


class TorchArrays(ArrayLibrary):
    """No mode and no subclass's `__torch_function__` sees what is done here."""

    attributes = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "grad", "data"})

    def owns(self, value: Any) -> bool:
        return is_a(value, Tensor)

    def form(self, value: Any) -> Form:
        with _internals.unobserved():
            held = self._held(value)
            shape = () if held.is_nested else tuple(map(int, held.shape))
            notes = [str(held.device)] * (not held.is_cpu)
            if held is not value and not held.is_nested and held.shape != value.shape:
                notes.append(f"this rank's shard of {list(value.shape)}")
            if any(each.is_partial() for each in self._placements(value)):
                notes.append("this rank's term of a sum")
            return Form(dtype_name(held.dtype), shape, ", ".join(notes))

    def _placements(self, value: Any) -> Any:
        return value.placements if type(value).__name__ == "DTensor" else ()

    def _held(self, value: Any) -> Any:
        """A wrapper that is the script's own is never asked what it holds."""
        ours = type(value).__module__.startswith("torch.")
        return next(iter(inner(value)), value) if ours else value

    def attribute(self, value: Any, name: str) -> Any:
        with _internals.unobserved():
            if name == "grad" and not (_internals.is_leaf(value) or value.retains_grad):
                return None  # Asking would warn.
            return value if name == "data" else getattr(Tensor, name).__get__(value)

    def _readable(self, value: Any) -> Tensor:
        with _internals.unobserved():
            if _internals.awaited_in(value) is not None and not value.completed:
                raise NoValueError("a collective has yet to fill it")
            if not has_values(held := self._held(value)) or held.is_nested:
                raise NoValueError("it has no values here")
            plain = Tensor.detach(held)
            if plain.layout is torch.strided:
                return plain
            if plain.numel() > _MAX_MADE_DENSE:
                raise NoValueError(f"it is sparse, with over {_MAX_MADE_DENSE:,} elements")
            return plain.to_dense()

    def item(self, value: Any, key: Any) -> Any:
        """An index that is out of range would be an assert on a device, so numpy takes lists."""
        if all(each is ... or each is None or type(each) in (int, slice) for each in key):
            backwards = any(type(each) is slice and (each.step or 1) < 0 for each in key)
            if not backwards:
                with _internals.unobserved():
                    return self._readable(value)[key]
        return self.values(value)[key]

    def on_host(self, value: Any) -> bool:
        with _internals.unobserved():
            return bool(self._held(value).is_cpu)

    def values(self, value: Any) -> Array:
        with _internals.unobserved():
            if (plain := self._readable(value)).numel() > MAX_ELEMENTS:
                raise NoValueError(f"it has over {MAX_ELEMENTS:,} elements. Take a plain slice")
            return to_numpy(plain)

    def summary(self, value: Any) -> TensorStats:
        with _internals.unobserved():
            plain = self._readable(value)
            plain = plain.dequantize() if plain.is_quantized else plain
            return Summaries().fill(Summary(), plain).stats("", plain.dtype, plain.shape, None)

    def computes(self, value: Any) -> bool:
        if is_a(value, ModuleType):
            return value.__name__ in ("torch", "torch.nn.functional", "torch.linalg")
        if is_a(value, FunctionType, BuiltinFunctionType):
            return value.__module__ in ("torch", "torch.nn.functional", "torch._C._nn")
        return is_a(value, Tensor, nn.Module)

    @contextmanager
    def paused(self, *, runs_code: bool) -> Iterator[None]:
        frame, before = session.frame, (context.idle, context.trace, context.scan, context.entry)
        with ExitStack() as stack:
            stack.enter_context(without_modes(kernels=True))
            stack.enter_context(_internals.uncompiled())
            if get_ident() != context.thread:
                yield
                return
            flags = frame.at_op, frame.mid_call
            if not runs_code:
                frame.at_op, frame.mid_call = frame.live is not None, not context.idle
            context.idle, context.trace, context.scan, context.entry = False, None, None, None
            context.suspended += runs_code
            try:
                yield
            finally:
                context.suspended -= runs_code
                context.idle, context.trace, context.scan, context.entry = before
                frame.at_op, frame.mid_call = flags
                frame.release()
