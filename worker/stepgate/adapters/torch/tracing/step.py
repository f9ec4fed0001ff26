"""Write a step to a trace: its weights and the optimizer's state, around its micro-batches' ops."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.trace import Trace
from stepgate.adapters.torch.devices import random_state
from stepgate.adapters.torch.distributed.collectives import Collective
from stepgate.adapters.torch.distributed.shards import Part, Weight, part_of
from stepgate.adapters.torch.frame import TorchFrame
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.optimizers import Optimizers, innermost
from stepgate.adapters.torch.sites import Stack, stack_at, stack_of
from stepgate.adapters.torch.tracing.ops import OpWriter
from stepgate.adapters.torch.tracing.sketches import sketch_tensor
from stepgate.agent.trace_writer import LateSketch, TraceWriter
from stepgate_protos.v1 import trace_pb2 as pb

_NO_EFFECT = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
"""What chooses an optimizer's kernels, and not its arithmetic."""
_OF_SCHEDULES = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")


class StepWriter:
    """One traced step."""

    def __init__(
        self, writer: TraceWriter, frame: TorchFrame, names: ModelNames, optimizers: Optimizers
    ) -> None:
        self.writer = writer
        self._reduced_at: Stack = ()
        self._frame, self._names, self._optimizers = frame, names, optimizers
        self._weights: dict[str, int] = {}
        self._measured: set[str] = set()
        self._open: tuple[Trace, OpWriter] | None = None
        self._micro_batches = 0
        self._backward_at: Stack = ()
        self._sources: dict[str, list[int]] = defaultdict(list)
        self._gradients: dict[str, int] = {}
        self._settings: dict[str, dict[str, str]] = {}
        self._updated_at: dict[str, Stack] = {}
        for variable in (variables := names.variables()):
            self._number_of(variable)
        with _internals.unobserved():
            self._add_state(variables)

    def _number_of(self, variable: Weight) -> int:
        if (number := self._weights.get(variable.name)) is None:
            role = pb.TENSOR_ROLE_BUFFER if variable.is_buffer else pb.TENSOR_ROLE_WEIGHT
            number = self._weights[variable.name] = self.writer.add(role, variable.name)
            if self._measured:
                self._measure(variable)
        return number

    def _measure(self, variable: Weight) -> None:
        self._measured.add(variable.name)
        self.writer.fill(self._number_of(variable), _sketch(variable.value()))

    def run_began(self, *, training: bool) -> None:
        """An evaluation may run on other weights, such as an average."""
        if self._measured or not training:
            return
        with _internals.unobserved():
            variables = self._names.variables()
            for variable in variables:
                self._measure(variable)
            state = b"".join(bytes(each.tolist()) for each in random_state())
            self.writer.header.random_state = hashlib.sha256(state).hexdigest()[:16]

    def _add_state(self, variables: Sequence[Weight]) -> None:
        by_id = {id(each.tensor): each for each in variables}
        shared = len(by_id) < len(variables)  # FSDP1 has one state for a whole flat parameter.
        for optimizer, _, tensor in self._held():
            if (weight := by_id.get(id(tensor))) is None or shared:
                self.writer.note("The optimizer's state is flattened, and was not traced.")
                continue
            state = getattr(optimizer, "state", {}).get(tensor) or {}
            found = {key: _state_part(value, weight) for key, value in state.items()}
            for key, part in found.items() if found else [("", None)]:
                if part is not None or not found:
                    name = f"{weight.name}.{key}"
                    self.writer.add(
                        pb.TENSOR_ROLE_STATE, name, _sketch(part), module=weight.name, op=str(key)
                    )

    def _held(self) -> Iterator[tuple[Any, dict[str, Any], Tensor]]:
        for optimizer in map(innermost, self._optimizers.all()):
            for group in getattr(optimizer, "param_groups", ()):
                yield from ((optimizer, group, tensor) for tensor in group["params"])

    def follow(self, trace: Trace) -> None:
        """Take the ops of a live trace that has just begun."""
        self._close_micro_batch()
        ops = OpWriter(self.writer, self._micro_batches, self._number_of)
        trace.records.write_to(ops)
        self._open = trace, ops

    def _close_micro_batch(self) -> None:
        if self._open is None:
            return
        (trace, ops), self._open = self._open, None
        trace.records.write_to(None)
        if not ops.trains:
            self.writer.drop_from(ops.first)
            self._weights = {name: n for name, n in self._weights.items() if n < ops.first}
            return
        self._micro_batches, self._backward_at = self._micro_batches + 1, ops.backward_stack
        for name, values in trace.records.gradients.items():
            self._sources[name] += ops.numbers_of(values)
        for note in trace.notes:
            self.writer.note(note)
        with _internals.unobserved():
            self.writer.flush()

    def collective(self, what: Collective, caller: FrameType) -> None:
        """Note the line on which the script reduces its gradients by itself."""
        if what.kind == "all_reduce" and any(tensor.numel() > 1 for tensor in what.sent):
            self._reduced_at = stack_at(caller)

    def before_update(self, weights: Sequence[Tensor], *, dropped: bool) -> None:
        frame, wanted = self._frame, {id(weight) for weight in weights}
        self.run_began(training=True)
        with _internals.unobserved():
            changing = [each for each in frame.trained if id(each.tensor) in wanted]
            for weight in changing:
                self._number_of(weight)
            self._close_micro_batch()
            groups = {id(tensor): (each, group) for each, group, tensor in self._held()}
            settings = {id(group): _settings_of(each, group) for each, group in groups.values()}
            only = next(iter(settings.values())) if len(settings) == 1 else {}
            for weight in changing:
                held = groups.get(id(weight.tensor))
                self._settings[weight.name] = settings[id(held[1])] if held else only
                self._updated_at[weight.name] = stack_of(frame.update_site)
                if not dropped:
                    self._add_gradient(weight)
            self._reduced_at = ()

    def _add_gradient(self, weight: Weight) -> None:
        part, norms = weight.gradient(), self._frame.gradients
        if part is None and not weight.is_gathered:
            part = weight.value()  # No gradient is a gradient of zeros.
            part = part and part._replace(values=part.values.new_zeros(()).expand_as(part.values))
        elif part is not None and (norms.scale != 1 or part.values.is_sparse):
            part = part._replace(values=part.values.to_dense() / norms.scale)
        self._gradients[weight.name] = self.writer.add(
            pb.TENSOR_ROLE_GRADIENT,
            weight.name,
            _sketch(part),
            inputs=self._sources.pop(weight.name, ()),
            stack=self._reduced_at or self._backward_at,
            settings={"clipping": norms.clipping if norms.clipped else "none"},
            op="all_reduce" if self._reduced_at else "backward",
        )

    def finish(self) -> None:
        """The step's last update has been made."""
        with _internals.unobserved():
            self._close_micro_batch()
            for weight in self._frame.trained:
                if weight.name in self._settings:
                    self.writer.add(
                        pb.TENSOR_ROLE_UPDATED,
                        weight.name,
                        _sketch(weight.value()),
                        inputs=[self._gradients.get(weight.name)],
                        stack=self._updated_at[weight.name],
                        settings=self._settings[weight.name],
                        op=self._frame.update_kind,
                    )
            self.writer.flush()


def _sketch(part: Part | None) -> LateSketch | None:
    return None if part is None else sketch_tensor(*part)


def _state_part(value: Any, weight: Weight) -> Part | None:
    """A state that is laid out as its weight's shard is the same part of the whole."""
    if type(value) in (int, float):
        value = torch.tensor(float(value), device="cpu")
    if not isinstance(value, Tensor) or (part := part_of(value)) is None:
        return None
    own = weight.value()
    alike = own is not None and part.shard is None and part.values.shape == own.values.shape
    return part._replace(shard=own.shard) if own and alike else part


def _settings_of(optimizer: Any, group: dict[str, Any]) -> dict[str, str]:
    found = {"optimizer": type(optimizer).__name__}
    for key, value in group.items():
        items = value if isinstance(value, tuple | list) else [value]
        if key not in (*_NO_EFFECT, *_OF_SCHEDULES) and len(items) <= 4:
            numbers = [e.item() if isinstance(e, Tensor) and e.numel() == 1 else e for e in items]
            if all(isinstance(each, int | float) for each in numbers):
                found[str(key)[:100]] = ", ".join(map(str, numbers))
    return found
