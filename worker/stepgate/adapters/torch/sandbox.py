"""Run the user's code again and leave no trace: not in tensors, modules, generators or output."""

import io
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from stepgate.adapters.torch.modes import Args, Kwargs, without_modes
from stepgate.adapters.torch.tape import random_state, set_random_state
from stepgate.adapters.torch.tensors import storage_of, tensors_in

MAX_RESTORED_ITEMS = 100_000


class CollectiveInReplay(RuntimeError):
    """The other ranks are not replaying, so nobody would answer."""

    def __init__(self) -> None:
        super().__init__("it calls a collective")


def changed_by(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Return the tensors that a kernel writes to. Batch normalisation does not declare its own."""
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return [
        tensor
        for each in arguments
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
        for tensor in tensors_in(given.get(each.name))
    ]


class Sandbox(TorchDispatchMode):  # type: ignore[misc]
    """Sees every kernel, and notes how to undo each change to what was there before."""

    def __init__(self) -> None:
        super().__init__()
        self._born: set[int] = set()
        self._tensors: list[tuple[Tensor, Tensor, int | None]] = []
        self._generators: list[tuple[Any, Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and skipping would import the compiler.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace or any(kind.__name__ == "DTensor" for kind in types):
            raise CollectiveInReplay
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._generators.append((value, value.get_state()))
        for tensor in changed_by(func, args, kwargs):
            self.protect(tensor)
        before = {storage_of(tensor) for tensor in tensors_in((args, kwargs))}
        result = self.run(func, args, kwargs)
        self._born |= {storage_of(tensor) for tensor in tensors_in(result)} - before
        return result

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def owns(self, tensor: Tensor) -> bool:
        """Whether a tensor's memory was made inside the sandbox."""
        return storage_of(tensor) in self._born

    def protect(self, tensor: Tensor) -> None:
        if not self.owns(tensor):
            version = None if tensor.is_inference() else tensor._version
            self._tensors.append((tensor, tensor.detach().clone(), version))

    def undo(self) -> None:
        for tensor, value, version in reversed(self._tensors):
            with torch.inference_mode(version is None):
                if tensor.shape == value.shape:
                    tensor.data.copy_(value)
                else:
                    tensor.data = value
            if version is not None:  # A live graph that saved the tensor checks this.
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
        for generator, state in reversed(self._generators):
            generator.set_state(state)


class Stopwatch(Sandbox):
    """Times kernels, so that the cost of recording them is left out."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = {}
        self._elapsed = 0.0

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        began = perf_counter()
        result = func(*args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._elapsed += perf_counter() - began
        return result

    def lap(self, name: str | None) -> None:
        """Give the time since the last lap to an op, or to none."""
        if name is not None:
            self.seconds[name] = self._elapsed
        self._elapsed = 0.0


@contextmanager
def isolated(
    sandbox: Sandbox, modules: Iterable[nn.Module], earlier: Mapping[Tensor, Tensor]
) -> Iterator[None]:
    """Enter a sandbox. `earlier` gives some weights the values that they had during the run."""
    with ExitStack() as stack:
        for context in (
            without_modes(),
            torch._C._EnableTorchFunction(),
            torch.inference_mode(False),
        ):
            stack.enter_context(context)
        stack.enter_context(redirect_stdout(io.StringIO()))
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(set_random_state, random_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for module in modules:
            _keep_attributes(module, stack)
        for weight, value in earlier.items():
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = value
        stack.callback(sandbox.undo)
        stack.enter_context(sandbox)
        yield


def _keep_attributes(module: nn.Module, stack: ExitStack) -> None:
    """Arrange to put back a module's attributes, and what its lists, dicts and sets hold."""
    for holder in (vars(module), *vars(module).values()):
        if isinstance(holder, list | dict | set) and len(holder) <= MAX_RESTORED_ITEMS:
            stack.callback(_refill, holder, holder.copy())
        elif isinstance(holder, random.Random):
            stack.callback(holder.setstate, holder.getstate())
        elif isinstance(holder, np.random.RandomState):
            stack.callback(holder.set_state, holder.get_state())
        elif isinstance(holder, np.random.Generator):
            stack.callback(setattr, holder.bit_generator, "state", holder.bit_generator.state)
    for tensor in (*module._buffers.values(), *module._parameters.values()):
        if tensor is not None and type(tensor) in (Tensor, nn.Parameter):
            stack.callback(_rebind, tensor, tensor.data)


def _refill(holder: Any, content: Any) -> None:
    holder.clear()
    (holder.extend if isinstance(holder, list) else holder.update)(content)


def _rebind(tensor: Tensor, data: Tensor) -> None:
    """Undo `tensor.data = ...`, which runs no kernel."""
    if storage_of(tensor) != storage_of(data):
        tensor.data = data
