"""Run a micro-batch again under a trace, with no effect on the job."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture import ends
from stepgate.adapters.torch.capture.entries import (
    Entry,
    EntryKind,
    Kept,
    Leaf,
    Pass,
    Slot,
    Unreturned,
)
from stepgate.adapters.torch.capture.recorder import dense
from stepgate.adapters.torch.capture.sandbox import Sandbox, Stopwatch
from stepgate.adapters.torch.capture.tape import results_in
from stepgate.adapters.torch.capture.trace import Trace
from stepgate.adapters.torch.capture.values import Values
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.distributed.peers import ReplayStopped
from stepgate.adapters.torch.distributed.shards import Weight, resharders
from stepgate.adapters.torch.modes import Args, Kwargs, without_modes, written
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.sites import stack_of
from stepgate.adapters.torch.tensors import local, rebuilt
from stepgate_common.frame import Node

_MAX_REASON = 200
_OUT_OF_SIGHT = "some of it was computed out of sight"


class _PassDone(BaseException):
    """Ends a call at the backward pass that it makes, before the update that would follow."""


class Replay:
    """One replay. It goes as far as it can, and `obstacle` says why it got no further."""

    def __init__(
        self, names: ModelNames, sandbox: Sandbox, values: Values, entries: Sequence[Entry]
    ) -> None:
        self.trace = Trace(names, values, run_kernel=sandbox.run_kernel)
        self.trace.on_op = self._on_op
        self.obstacle = ""
        self.error: Exception | None = None
        """What the last call raised, if it did so again."""
        self.differs = False
        """Whether it came to another loss than the step did."""
        self._names, self._sandbox, self._entries = names, sandbox, entries
        self._made: dict[Slot | Unreturned, Tensor] = {}
        self._distances: dict[Unreturned, int] = {}
        self._sought: list[Unreturned] = []
        self._shares: dict[int, tuple[str, str, Any]] = {}
        self._passes: dict[int, Pass] = {}
        self._enclosed: Pass | None = None
        self._first_node = 0

    def run(self, passes: Iterable[Pass], earlier: Mapping[Weight, Tensor]) -> None:
        """`earlier` holds the weights from before an update that has since been applied."""
        self._passes = {each.number: p for p in passes if (each := p.within or p.entry)}
        variables = self.trace.records.variables.values()
        roots = [(e.target, e.args, e.kwargs, _kept_in(e)) for e in self._entries]
        modules = self._names.modules()
        self._resharders = resharders(modules)
        try:
            with ExitStack() as stack:
                stack.enter_context(
                    self._sandbox.isolating([roots, modules, [v.tensor for v in variables]])
                )
                stack.callback(self.trace.close)
                inside = {"idle": False, "replay": self, "thread": get_ident(), "compiled": 0}
                for name, value in {**inside, "entry": None, "trace": None, "scan": None}.items():
                    stack.callback(setattr, context, name, getattr(context, name))
                    setattr(context, name, value)
                self._turn_back(earlier)
                try:
                    self._run_entries()
                finally:
                    for value in self.trace.records.variables_read():
                        assert value.variable is not None
                        now = value.variable.in_use()
                        value.overwritten |= (
                            value.variable.is_buffer and now is not value.variable.tensor
                        )
        except ReplayStopped as stop:
            self.obstacle = str(stop)
            self._sandbox.peers.give_up(self.obstacle)
        finally:
            self.trace.close()
            self.trace.on_op = None
            self._made, self._shares, self._entries, self._passes = {}, {}, (), {}

    def _turn_back(self, earlier: Mapping[Weight, Tensor]) -> None:
        for variable, old in earlier.items():
            if (part := variable.value()) is not None and part.values.shape == old.shape:
                self._sandbox.protect(part.values)
                part.values.data.copy_(old)

    def _run_entries(self) -> None:
        last_read: dict[Any, int] = {}
        sought = defaultdict(list)
        for entry in self._entries:
            for noted in entry.noted:
                if isinstance(noted, Slot | Leaf):
                    last_read[noted.slot if isinstance(noted, Leaf) else noted] = entry.number
                elif isinstance(noted, Unreturned):
                    sought[noted.entry].append(noted)
        for entry in self._entries:
            self._sought = sought[entry.number]
            try:
                self._enter(entry)
            except _PassDone:
                pass
            except Exception as error:
                if entry.made is not None:
                    reason = f"{error!s:.{_MAX_REASON}}".strip().partition("\n")[0].rstrip(".")
                    raise ReplayStopped(f"it raised {type(error).__name__} ({reason})") from None
                self.error = error.with_traceback(None) if entry is not self._entries[-1] else error
            for noted in (*entry.noted, *(entry.made or ())):
                slot = noted.slot if isinstance(noted, Leaf) else noted
                if isinstance(slot, Slot) and last_read.get(slot, 0) <= entry.number:
                    self._made.pop(slot, None)

    def _enter(self, entry: Entry) -> None:
        trace = self.trace
        trace.outer_stack, trace.stack_limit = stack_of(entry.site), sys._getframe()
        args, kwargs = rebuilt((entry.args, entry.kwargs), partial(self._tensor, entry), depth=8)
        if entry.kind is EntryKind.RECEIVE:
            kind, sender, known = entry.target
            self._shares[entry.number] = kind, sender, args if known else None
            return
        if entry.fetches:
            raise ReplayStopped("one call both loads its batch and trains on it")
        with entry.settings.applied():
            if entry.random_state:
                entry.random_state.restore()
            if entry.kind is EntryKind.BACKWARD:
                self._name_inputs(
                    tuple(s for s in args[1] if s is not None and s.numel() > 1), {}, entry
                )
                with trace.active():
                    self._pass(self._passes.get(entry.number), *args)
                return
            self._name_inputs(args, kwargs, entry)
            self._enclosed = self._passes.get(entry.number)
            self._first_node = _internals.next_sequence_number()
            target = entry.target
            if isinstance(target, nn.Module) and target.training != entry.training:
                target.train(entry.training)
            with trace.active():
                result = (entry.target.apply if isinstance(target, type) else target)(
                    *args, **kwargs
                )
        changed = written(target, args, kwargs) if entry.kind is EntryKind.FUNCTION else None
        made = results_in(result if changed is None else changed)
        self._made.update(zip(entry.made or (), made, strict=False))
        if entry.kind is EntryKind.MODEL:
            ends.note_outputs(trace, made)

    def _name_inputs(self, args: Args, kwargs: Kwargs, entry: Entry) -> None:
        names = ("gradient",) * len(args) if entry.kind is EntryKind.BACKWARD else entry.names
        kept = {
            id(plain.untyped_storage()) for t in _kept_in(entry) if (plain := dense(t)) is not None
        }
        for value, plain in ends.name_inputs(
            self.trace, args, kwargs, names, entry.target if entry.kind is EntryKind.MODEL else None
        ):
            if id(plain.untyped_storage()) in kept:
                self.trace.records.values.refer(value, plain)

    def _unseen(self, entry: Entry, noted: Unreturned) -> Tensor:
        """Go on from the value. That is exact if no gradient went into it, as with `detach`."""
        if entry.made and not any(slot.has_history for slot in entry.made):
            return noted.value
        self.obstacle = _OUT_OF_SIGHT
        with torch.enable_grad():  # With a history, it is not taken for an input.
            return noted.value.detach().requires_grad_().clone()

    def _tensor(self, entry: Entry, noted: Any) -> Any:
        """Return the replay's own tensor for one that the tape noted."""
        if isinstance(noted, Leaf):
            return self._tensor(entry, noted.slot).requires_grad_()
        if isinstance(noted, Unreturned) and noted not in self._made:
            return self._unseen(entry, noted)
        if isinstance(noted, Slot | Unreturned):
            if noted not in self._made:
                raise ReplayStopped(_OUT_OF_SIGHT)
            return self._made[noted]
        if not isinstance(noted, Kept):
            return noted
        tensor = noted.tensor
        stale = noted.has_changed or noted.copy is not None  # numpy writes unseen.
        if stale and not self.trace.records.is_variable(tensor):
            if noted.copy is None:
                raise ReplayStopped("one of its inputs has been changed in place since")
            tensor = noted.copy.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        if noted.received_in in self._shares:
            ends.add_received(self.trace, *self._shares[noted.received_in], tensor)
        return tensor

    def _on_op(self, node: Node, made: Sequence[Tensor]) -> None:
        if isinstance(self._sandbox, Stopwatch):
            self._sandbox.lap(node.name)
        for sought in self._sought:
            for tensor in made:
                history = tensor.grad_fn
                if history is None or tensor.shape != sought.value.shape:
                    continue
                distance = abs(
                    _internals.sequence_number(history) - self._first_node - sought.mark[2]
                )
                same = (history.name(), tensor.output_nr) == sought.mark[:2]
                if same and distance < self._distances.get(sought, math.inf):
                    self._made[sought], self._distances[sought] = tensor, distance

    # The backward pass.

    def engine_called(self, engine: Any, args: Args, kwargs: Kwargs) -> Any:
        """Stand in for autograd's engine, when the replayed code calls it."""
        if not kwargs.get("accumulate_grad"):
            return engine(*args, **kwargs)
        roots, seeds = args[:2]
        if self.trace.in_backward or self._enclosed is None:  # As a reentrant checkpoint does.
            return self._backward(roots, seeds, fills=True)
        self._pass(self._enclosed, roots, seeds)
        raise _PassDone

    def _pass(self, live: Pass | None, roots: Sequence[Tensor], seeds: Sequence[Any]) -> None:
        for root, ran in zip(roots, live.roots if live else [None] * len(roots), strict=False):
            ends.add_loss(self.trace, root, self.trace.outer_stack)
            with without_modes(kernels=True):
                if ran is not None and (values := local(root)) is not None:
                    self.differs |= not _agree(
                        float(ran), values.item(), self.trace.has_compiled, root.dtype
                    )
        self._backward(roots, seeds, fills=False)

    def _backward(self, roots: Sequence[Tensor], seeds: Sequence[Any], *, fills: bool) -> Args:
        """Differentiate, and let each weight's gradient go as soon as the trace has seen it.

        No `.grad` of a weight is touched, so no hook of DDP's, FSDP's or DeepSpeed's reduces one.
        """
        with without_modes(kernels=True):
            leaves = leaves_of(roots)
            filled = [fills and not self.trace.records.is_variable(leaf) for leaf in leaves]
            hooks = [
                leaf.register_hook(partial(self._let_go, id(leaf)))
                for leaf, keep in zip(leaves, filled, strict=True)
                if not keep
            ]
        if not leaves:
            return ()
        try:
            with self.trace.active():
                found = _internals.differentiate(roots, seeds, leaves)
        finally:
            for hook in hooks:
                hook.remove()
        for leaf, keep, gradient in zip(leaves, filled, found, strict=True):
            if keep and gradient is not None:
                leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient
        return ()

    def _let_go(self, leaf: int, gradient: Tensor | None) -> Tensor | None:
        if (reshard := self._resharders.get(leaf)) is not None:
            reshard()
        with _internals.unobserved():
            if gradient is None or gradient.layout is not torch.strided or gradient.is_nested:
                return None
            nothing = torch.empty((), dtype=gradient.dtype, device=gradient.device)
            return nothing.expand(gradient.shape)


def leaves_of(roots: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors whose `.grad` a backward pass from `roots` would fill."""
    leaves, seen, pending = [], set(), [root.grad_fn for root in roots]
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            if hasattr(function, "variable"):
                leaves.append(function.variable)
            pending += [after for after, _ in function.next_functions]
    return leaves


def _kept_in(entry: Entry) -> list[Tensor]:
    kept = [each for each in entry.noted if isinstance(each, Kept)]
    return [tensor for each in kept for tensor in (each.tensor, each.copy) if tensor is not None]


def _agree(ran: float, replayed: float, compiled: bool, dtype: Any) -> bool:
    """Allow for kernels that are not deterministic, and more for those that a compiler fused."""
    if not (math.isfinite(ran) and math.isfinite(replayed)):
        return ran == replayed or (math.isnan(ran) and math.isnan(replayed))
    tolerance = max(1e-2 if compiled else 1e-3, 4 * torch.finfo(dtype).eps)
    return math.isclose(ran, replayed, rel_tol=tolerance, abs_tol=1e-7)
