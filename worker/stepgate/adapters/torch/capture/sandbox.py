"""Run the script's code again and leave no mark: not in tensors, modules, generators or output."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from threading import get_ident
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture import kernels
from stepgate.adapters.torch.capture.call_sites import RandomState
from stepgate.adapters.torch.capture.settings import AUTOCAST_DEVICES
from stepgate.adapters.torch.capture.state import SavedState
from stepgate.adapters.torch.devices import accelerator
from stepgate.adapters.torch.distributed import collectives
from stepgate.adapters.torch.distributed.peers import Peers, ReplayStopped
from stepgate.adapters.torch.modes import Args, Kwargs, without_modes
from stepgate.adapters.torch.patches.wrapping import Function, patched
from stepgate.adapters.torch.tensors import is_freed, storage_of, tensors_in
from stepgate.agent.signals import signals

REPLAY_SECONDS = 300.0
SIGNALLED_SECONDS = 2.0
"""How long a replay may go on while a signal's handler waits for it to be undone."""
MAX_UNDO_BYTES = 2**32


class Sandbox:
    """Runs a replay's kernels, and notes how to undo each change to what was there before."""

    def __init__(self, peers: Peers, deadline: float | None = None) -> None:
        self.peers = peers
        self._deadline = deadline or time.monotonic() + REPLAY_SECONDS
        self._born: WeakSet[Any] = WeakSet()
        self._protected: set[Any] = set()
        self._undo = ExitStack()
        self._undo_bytes = 0
        self._thread = get_ident()

    def run_kernel(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        schema = kernels.schema_of(func)
        if schema is None or schema.passes:
            return self.run(func, args, kwargs)
        if time.monotonic() > self._deadline:
            raise ReplayStopped(f"it takes over {REPLAY_SECONDS:g} s")
        if signals.waiting and time.monotonic() > signals.waiting_since + SIGNALLED_SECONDS:
            raise ReplayStopped("a signal came for the script")
        what = None
        if schema.group is not None:
            what = collectives.of_kernel(func, schema.group, args, kwargs)
        reads = what.sent if what else kernels.tensors_at(schema.reads, args, kwargs)
        writes = what.filled if what else kernels.tensors_at(schema.writes, args, kwargs)
        if any(map(is_freed, (*reads, *writes))):
            raise ReplayStopped("it reads a weight that only a wrapper outside the call gathers")
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._undo.callback(value.set_state, value.get_state())
        for tensor in writes:
            self.protect(tensor)
        if what is not None and schema.group is not None:
            with _internals.unobserved():
                result = self.run_collective(func, schema.group, what, args, kwargs)
        else:
            result = self.run(func, args, kwargs)
        if not writes and schema.kind not in ("lift_fresh", "wait_tensor"):
            given = [storage_of(tensor) for tensor in reads]
            for tensor in tensors_in(result):
                storage = storage_of(tensor)
                if storage is not None and not any(storage is each for each in given):
                    self._born.add(storage)
        return result

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def run_collective(self, *call: Any) -> Any:
        return self.peers.run(*call)

    def protect(self, tensor: Tensor) -> None:
        """Arrange to put back a tensor that is about to change, unless the replay made it."""
        storage = storage_of(tensor)
        if storage is None or storage in self._born:
            return
        key = id(storage), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._protected:
            self._protected.add(key)
            self._spend(tensor.nbytes)
            with _internals.unobserved():
                version, place = _internals.version_of(tensor), tensor.data
                self._undo.callback(_put_back, tensor, place, place.clone(), version)

    def _spend(self, size: int) -> None:
        self._undo_bytes += size
        if self._undo_bytes > MAX_UNDO_BYTES:
            raise ReplayStopped(f"it changes over {MAX_UNDO_BYTES >> 30} GiB of tensors in place")

    def _resizing(self, original: Function) -> Function:
        """FSDP gathers a weight into its storage and frees that again, with no kernel."""

        def resize(storage: Any, size: int) -> Any:
            if get_ident() == self._thread and storage not in self._born:
                self._spend(storage.nbytes())
                with _internals.unobserved():
                    content = storage.clone() if storage.nbytes() else None
                self._undo.callback(_resize_back, original, storage, content)
                self._born.add(storage)
            return original(storage, size)

        return resize

    def _hooking(self, original: Function) -> Function:
        def init(handle: Any, *args: Any, **kwargs: Any) -> None:
            original(handle, *args, **kwargs)
            if get_ident() == self._thread:
                self._handles.append(handle)

        return init

    @contextmanager
    def isolating(self, roots: Iterable[Any]) -> Iterator[None]:
        """Whatever happens inside, all that `roots` reach is as it was afterwards."""
        self._handles: list[RemovableHandle] = []
        with ExitStack() as stack:
            stack.enter_context(signals.deferred())  # Or a handler's work would be undone too.
            stack.enter_context(without_modes(kernels=True))
            for setting in (_internals.functions_enabled(), _internals.uncompiled()):
                stack.enter_context(setting)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(redirect_stdout(_OtherThreadsOnly(sys.stdout)))
            stack.enter_context(_without_autocast())
            accelerator.synchronize()
            stack.callback(RandomState.now(everything=True).restore)
            stack.callback(_quietly, SavedState(roots).restore)
            stack.callback(_quietly, self._undo.close)
            stack.callback(accelerator.synchronize)
            stack.callback(lambda: [handle.remove() for handle in self._handles])
            stack.enter_context(patched(torch.UntypedStorage, "resize_", self._resizing))
            stack.enter_context(patched(RemovableHandle, "__init__", self._hooking))
            always = partial(patched, torch.autograd, _internals.CHECKPOINT_TEST)
            stack.enter_context(always(lambda original: lambda: True))
            yield


class Stopwatch(Sandbox):
    """Times kernels, so that the cost of tracing them is left out."""

    def __init__(self, peers: Peers) -> None:
        super().__init__(peers)
        self.seconds: dict[str, float] = {}
        self._elapsed = 0.0

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        accelerator.synchronize()
        began = time.perf_counter()
        result = func(*args, **kwargs)
        accelerator.synchronize()
        self._elapsed += time.perf_counter() - began
        return result

    def lap(self, name: str) -> None:
        """Give the time since the last lap to an op."""
        self.seconds[name], self._elapsed = self._elapsed, 0.0


class _OtherThreadsOnly:
    """A stream that drops what the replaying thread prints."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, get_ident()

    def write(self, text: str) -> int:
        return len(text) if get_ident() == self._thread else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in AUTOCAST_DEVICES:
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # A cast that a replay left in the cache would outlive the next update.
        stack.enter_context(patched(torch, "set_autocast_cache_enabled", _on_other_threads))
        # Leaving the outermost autocast clears its cache, which a live step may be using.
        torch.autocast_increment_nesting()
        stack.callback(torch.autocast_decrement_nesting)
        yield


def _on_other_threads(original: Function) -> Function:
    thread = get_ident()
    return lambda *args: None if get_ident() == thread else original(*args)


def _quietly(action: Callable[[], object]) -> None:
    with torch.no_grad(), _internals.functions_disabled():
        action()


def _put_back(tensor: Tensor, place: Tensor, content: Tensor, version: int) -> None:
    with torch.inference_mode(place.is_inference()):
        if not is_freed(place):
            place.copy_(content)
    _internals.set_version(tensor, version)  # A live graph that saved the tensor checks this.


def _resize_back(resize: Function, storage: Any, content: Any) -> None:
    resize(storage, 0 if content is None else content.nbytes())
    if content is not None:
        storage.copy_(content)
