"""Run a tape again, op by op, with no effect on the job."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from stepgate.adapters.torch.focus import focus
from stepgate.adapters.torch.modes import Args, Kwargs, stack_of, written
from stepgate.adapters.torch.names import Names, walk, wrapped_by
from stepgate.adapters.torch.recording import Recording, is_sharded
from stepgate.adapters.torch.sandbox import Sandbox, Stopwatch, isolated
from stepgate.adapters.torch.tape import (
    Entry,
    Kind,
    Slot,
    Tape,
    Untaped,
    results_in,
    set_random_state,
)
from stepgate.adapters.torch.tensors import is_finite, rebuilt, tensors_in
from stepgate_protos.frame import Role

_MAX_REASON = 200


class Replay:
    """One replay. It goes as far as it can, and the recording's notes say why it got no further."""

    def __init__(self, tape: Tape, names: Names, sandbox: Sandbox | None = None) -> None:
        self.recording = Recording(names)
        self.complete = not tape.lost_start
        self.losses: list[Tensor] = []
        self.gradients: dict[Tensor, Tensor] = {}
        self.error: Exception | None = None
        """What the run's last call raised, if it did so again."""
        self._tape = tape
        self._sandbox = sandbox or Sandbox()
        self._values: dict[int, Tensor] = {}
        self._preparing = True

    def run(self, earlier: Mapping[Tensor, Tensor]) -> None:
        """`earlier` holds the weights from before an update that has since been applied."""
        recording, entries = self.recording, self._tape.needed()
        seen: set[int] = set()
        called = [entry.target for entry in entries if isinstance(entry.target, nn.Module)]
        modules = [module for root in called for _, module in walk(root, "", seen)]
        if any(is_sharded(module) for module in modules):
            self._stop("its weights are sharded by FSDP. Only this rank's shards can be read")
            return
        with isolated(self._sandbox, modules, earlier), ExitStack() as stack:
            for name, value in (("idle", False), ("recording", recording), ("replaying", True)):
                stack.callback(setattr, focus, name, getattr(focus, name))
                setattr(focus, name, value)
            stack.callback(setattr, focus, "thread", focus.thread)
            focus.thread = get_ident()
            if "torch._dynamo" in sys.modules:
                stack.enter_context(_eager())
            for module in modules:
                vars(module).pop("_compiled_call_impl", None)
            for entry in entries:
                try:
                    self._enter(entry)
                except Exception as error:
                    if entry.made is not None:
                        self._stop(f"{error!s:.{_MAX_REASON}}".strip().partition("\n")[0])
                    elif entry is entries[-1]:
                        self.error = error
                    else:
                        continue  # The script caught it, and went on.
                    break
            for name, weight in recording.variables.items():
                if recording.gradient_parts.get(id(weight)) and weight in self.gradients:
                    recording.gradient(name, weight, self.gradients[weight])
        recording.closed = True
        recording.stack_limit = None
        self._values.clear()

    @classmethod
    def timed(cls, tape: Tape, names: Names, earlier: Mapping[Tensor, Tensor]) -> dict[str, float]:
        """Return the seconds that each op's kernels take."""
        stopwatch = Stopwatch()
        replay = cls(tape, names, stopwatch)
        replay.recording.lap = stopwatch.lap
        replay.run(earlier)
        return stopwatch.seconds

    def _stop(self, reason: str) -> None:
        self.complete = False
        self.recording.notes.append(f"The run cannot be replayed to its end: {reason}.")

    def _enter(self, entry: Entry) -> None:
        recording = self.recording
        recording.outer_stack, recording.stack_limit = stack_of(entry.site), sys._getframe()
        args, kwargs = rebuilt((entry.args, entry.kwargs), self._value, depth=8)
        first = len(recording.nodes)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
            for device, dtype in entry.autocast or ():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            if entry.random_state:
                set_random_state(entry.random_state)
            if entry.kind is Kind.BACKWARD:
                self._backward(*args)
                return
            result = self._call(entry, args, kwargs)
        made = results_in(result)
        self._values.update(zip(map(id, entry.made or ()), made, strict=False))
        if entry.kind is Kind.MODEL:
            recording.model_outputs = recording.names_of(made)
        if entry.kind is Kind.MODEL or any(tensor.requires_grad for tensor in made):
            self._preparing = False
        elif self._preparing:
            self._blame_on_input(first)

    def _call(self, entry: Entry, args: Args, kwargs: Kwargs) -> Any:
        recording, target = self.recording, entry.target
        if isinstance(target, nn.Module):
            while (inner := wrapped_by(target)) is not None:
                if devices := getattr(target, "device_ids", None):
                    device = torch.device("cuda", devices[0])
                    args, kwargs = _moved((args, kwargs), device)
                target = inner
            if entry.target.training != entry.training:
                target.train(entry.training)
            if entry.kind is Kind.MODEL:
                recording.name_inputs(args, kwargs)
        elif entry.kind is Kind.LAYER:
            target = target.apply
        else:
            changed = list(tensors_in(written(target, args, kwargs)))
            if changed and not any(self._sandbox.owns(tensor) for tensor in changed):
                if target.__name__ in ("requires_grad_", "__set__") and entry.made:
                    return args[0].detach().requires_grad_(args[0].requires_grad)
                return args[0]  # The tensor is from outside the tape, so it has this change.
        recording.on()
        try:
            return target(*args, **kwargs)
        finally:
            recording.off()

    def _backward(self, seeds: Any, *roots: Tensor) -> None:
        self._preparing = True
        for root in roots:
            self.recording.loss(root, self.recording.outer_stack)
            self.losses.append(root.detach())
        if leaves := leaves_of(roots):
            # Unlike `backward`, this touches no `.grad`, and so wakes no hook of DDP's.
            found = torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)
            for leaf, gradient in zip(leaves, found, strict=True):
                if gradient is not None:
                    before = self.gradients.get(leaf)
                    self.gradients[leaf] = gradient if before is None else before + gradient

    def _value(self, value: Any) -> Any:
        recording = self.recording
        if type(value) is Slot:
            if id(value) not in self._values:
                raise LookupError("a call gave back other tensors than it first did")
            return self._values[id(value)]
        if type(value) is Untaped:
            self.complete = False
            tensor = value.value.detach().requires_grad_()
            recording.unrecorded(tensor, recording.outer_stack, recording.model_outputs)
            return tensor
        received = isinstance(value, Tensor) and id(value) in self._tape.received
        if received and not recording.knows(value):
            recording.source(value, "received", "Collective", Role.COLLECTIVE, (), ())
        return value

    def _blame_on_input(self, first: int) -> None:
        """An op that spoils a batch before any weight has met it is part of the loading."""
        recording = self.recording

        def finite(names: Any) -> bool:
            return all(is_finite(recording.values[n]) for n in names if n in recording.values)

        for node in recording.nodes[first:]:
            made = (output.name for output in node.outputs)
            spoils = not node.fills and not finite(made) and finite(node.inputs)
            if spoils and node.role is Role.FORWARD:
                node.role = Role.INPUT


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


def _moved(value: Any, device: Any) -> Any:
    return rebuilt(value, lambda each: each.to(device) if isinstance(each, Tensor) else each)


def _eager() -> Any:
    """Have compiled code run as it is written. `set_stance` refuses inside a compiled function."""
    frames: Any = sys.modules["torch._dynamo.eval_frame"]
    stack = ExitStack()
    stack.callback(setattr, frames, "_stance", frames._stance)
    frames._stance = frames.DynamoStance("force_eager")
    return stack
