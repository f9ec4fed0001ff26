"""A PyTorch step's part in the history. `TorchFrame` adds its ops and tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.entries import EntryKind, Kept, Slot
from stepgate.adapters.torch.capture.step import Step
from stepgate.adapters.torch.devices import Number, accelerator, has_arrived
from stepgate.adapters.torch.history.gradients import GradientNorms
from stepgate.adapters.torch.history.kept import TorchState
from stepgate.adapters.torch.history.layers import TorchProbe
from stepgate.adapters.torch.history.settings import OptimizerNames
from stepgate.adapters.torch.modes import name_of, without_modes
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.optimizers import Optimizers
from stepgate.adapters.torch.rows.batches import StepBatches
from stepgate.adapters.torch.steps.machine import Phase, Run, StepMachine
from stepgate.adapters.torch.tensors import to_numpy
from stepgate.adapters.unique_names import UniqueNames
from stepgate.agent.interface import KeptState, LayerProbe, MicroBatch
from stepgate_common.frame import Array, Location
from stepgate_protos.v1.history_pb2 import OptimizerSettings

_MAX_INPUTS = 64
_MOVES = ("to", "cuda", "pin_memory", "contiguous")


class RecordedStep(Step):
    def __init__(self, names: ModelNames, optimizers: Optimizers, machine: StepMachine) -> None:
        self.rows = StepBatches()
        self.gradients = GradientNorms()
        self.settings = OptimizerNames(optimizers)
        self.numbers: dict[str, Number] = {}
        """The rates and the loss scale of the update that is being judged."""
        self.updating: Sequence[Tensor] = ()
        self.scalers: WeakSet[Any] = WeakSet()
        self.unsettled: TorchState | None = None
        """A state from before the first step, whose schedulers are about to be stepped on."""
        self._optimizers, self._machine = optimizers, machine
        self._running_before: list[Tensor] = []
        super().__init__(names)

    def start_step(self) -> None:
        self.rows.clear()
        super().start_step()

    def figures(self) -> dict[str, float]:
        figures = {name: float(value) for name, value in self.numbers.items() if has_arrived(value)}
        if (norm := self.gradients.total()) is not None:
            figures["grad_norm"] = norm
        return figures

    def device_memory(self) -> Mapping[str, float]:
        return accelerator.memory()

    def batches(self) -> Sequence[MicroBatch]:
        return self.rows.described()

    def batches_in_use(self) -> Sequence[MicroBatch]:
        with without_modes(kernels=True):
            return self.rows.in_use(evaluating=self._machine.run is Run.EVALUATING)

    def failed_rows(self, error: BaseException) -> Sequence[MicroBatch]:
        machine = self._machine
        running = machine.phase in (Phase.FORWARD, Phase.BACKWARD)
        with without_modes(kernels=True):
            return self.rows.failed_rows(
                error, running=running, evaluating=machine.run is Run.EVALUATING
            )

    def inputs(self, max_bytes: int) -> Mapping[str, Array]:
        self.tape.micro_batches()
        found: dict[int, tuple[str, Tensor]] = {}
        passes = sorted(self.tape.passes, key=lambda p: p.micro_batch != self.info.micro_batch)
        entries = (
            sorted(p.needs or (), key=lambda e: e.kind is not EntryKind.MODEL) for p in passes
        )
        for entry in chain.from_iterable(entries):
            keys = {id(value): key for key, value in entry.kwargs.items()}
            for noted, name in zip(entry.noted, entry.names, strict=False):
                kept = self._source(noted)
                if kept and type(kept.tensor) is Tensor and kept.tensor.dim():
                    tensor = kept.copy if kept.has_changed else kept.tensor
                    if tensor is not None and not tensor.requires_grad and len(found) < _MAX_INPUTS:
                        name = keys.get(id(noted)) or name or "input"
                        found.setdefault(id(kept.tensor), (name, tensor))
        names, inputs = UniqueNames(), {}
        with without_modes(kernels=True):
            for name, tensor in found.values():
                if (
                    tensor.layout is torch.strided
                    and not tensor.is_nested
                    and tensor.nbytes <= max_bytes
                ):
                    inputs[names.unique(name)] = to_numpy(tensor)
                    max_bytes -= tensor.nbytes
        return inputs

    def _source(self, noted: Any) -> Kept | None:
        """Return a tensor from outside the tape, looking through any move to a device."""
        while type(noted) is Slot and (maker := self.tape.entries.get(noted.entry)) is not None:
            noted = maker.noted[0] if maker.noted and name_of(maker.target) in _MOVES else None
        return noted if type(noted) is Kept else None

    def probe_layers(self) -> LayerProbe:
        parts = self.trained, lambda: self.updating, self.gradients, self.settings
        return TorchProbe(*parts, sharded=self.is_spread)

    def optimizers(self) -> OptimizerSettings:
        return self.settings.describe(self.trained, self.gradients.clipping)

    def schedule_line(self) -> Location | None:
        return self.settings.schedule_line

    def keep_state(self, max_bytes: int) -> KeptState | None:
        """A weight that no optimizer holds, such as a frozen one, is left out."""
        held = {id(weight) for weight in self._optimizers.weights()}
        held |= {id(each.tensor) for each in self.trained}
        with without_modes(kernels=True), _internals.unobserved():
            variables = [e for e in self._names.variables() if e.is_buffer or id(e.tensor) in held]
            state = TorchState(
                variables, self._optimizers.all(), self.settings.schedulers, self.scalers
            )
            if state.nbytes > max_bytes:
                return None
            state.copy()
        state.is_first = not self.updated
        return state

    def rewound(self, state: TorchState) -> None:
        """At every gate but the first, the script has yet to step its schedulers."""
        self.unsettled = state if state.is_first and state.has_schedulers and self.updated else None
        self.release()

    def note_running_statistics(self) -> None:
        """Before a step that may be skipped: its forward pass writes these, NaN and all."""
        with _internals.unobserved():
            self._running_before = [each.in_use().detach().clone() for each in self.running]

    def update_skipped(self) -> None:
        with _internals.unobserved():
            for each, before in zip(self.running, self._running_before, strict=False):
                each.in_use().data.copy_(before)
