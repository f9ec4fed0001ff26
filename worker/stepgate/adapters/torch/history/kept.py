"""A copy of all that updates change: weights, buffers, the optimizers and their schedulers.

Each rank keeps its own shards, on the host, and puts them back in place. No collective is needed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.modes import without_modes
from stepgate.adapters.torch.optimizers import innermost
from stepgate.adapters.torch.tensors import inner, rebuilt, tensors_in
from stepgate_common.errors import UnsupportedError


@dataclass(slots=True)
class _Fields:
    """What a dict held. Its containers are copies, and its tensors are the job's own."""

    target: dict[Any, Any]
    content: dict[Any, Any]

    def restore(self) -> None:
        self.target.clear()
        self.target.update(_copy(self.content))


def _copy(fields: dict[Any, Any]) -> dict[Any, Any]:
    return {key: rebuilt(value, lambda item: item) for key, value in fields.items()}


def _plain(tensors: Iterable[Tensor]) -> list[Tensor]:
    found = {id(each): each for tensor in tensors for each in inner(tensor)}
    return [each.data for each in found.values() if each.layout is torch.strided]


class TorchState:
    """Nothing is copied until `copy` is called, so its size can be asked first."""

    def __init__(
        self,
        variables: Sequence[Weight],
        optimizers: Sequence[Any],
        schedulers: Iterable[Any],
        scalers: Iterable[Any],
    ) -> None:
        if any(_internals.is_partitioned(each.tensor) for each in variables):
            raise UnsupportedError("ZeRO-3 keeps gathered copies that cannot be put back.")
        self._variables = variables
        self._states: list[_Fields] = []
        self._schedule: list[_Fields] = []
        named, own = {id(each.tensor) for each in variables}, list[Tensor]()
        for optimizer in dict.fromkeys((*optimizers, *map(innermost, optimizers))):
            if isinstance(state := vars(optimizer).get("state"), dict):
                self._states.append(_Fields(state, _copy(state)))
                own += (tensor for each in state.values() for tensor in tensors_in(each))
            for group in vars(optimizer).get("param_groups", ()):
                settings = {key: value for key, value in group.items() if key != "params"}
                self._schedule.append(_Fields(group, settings))
                own += tensors_in(list(settings.values()))
                own += (weight for weight in group["params"] if id(weight) not in named)
        self.is_first = self.has_schedulers = False
        for scheduler in schedulers:
            self.has_schedulers = True
            self._schedule.append(_Fields(vars(scheduler), _copy(vars(scheduler))))
        own += tensors_in([_internals.state_of_scaler(each) for each in scalers])
        self._own = _plain(own)
        self._copies: list[Tensor] = []
        self._of_variables: dict[Weight, Tensor] = {}
        self.nbytes = sum(each.nbytes for each in (*self._own, *self._values().values()))

    def _values(self) -> dict[Weight, Tensor]:
        """FSDP may move a weight's memory, and a module may replace its buffer."""
        found = {}
        for each in self._variables:
            if each.is_buffer and isinstance(now := each.in_use(), Tensor):
                each.tensor = now
            if (part := each.value()) is not None and not part.values.is_sparse:
                found[each] = part.values.data
        return found

    def copy(self) -> None:
        self._copies = [each.to("cpu", copy=True) for each in self._own]
        self._of_variables = {each: v.to("cpu", copy=True) for each, v in self._values().items()}

    def restore(self, frame: Any) -> None:
        with without_modes(kernels=True), _internals.unobserved():
            for variable, values in self._values().items():
                kept = self._of_variables.get(variable)
                if kept is not None and kept.shape == values.shape:
                    values.copy_(kept)
            for values, kept in zip(self._own, self._copies, strict=True):
                values.copy_(kept)
        for each in self._states:
            each.restore()
        self.restore_schedule()
        frame.rewound(self)

    def restore_schedule(self) -> None:
        """A group keeps its weights, since the script may have added some."""
        for each in self._schedule:
            weights = each.target.get("params")
            each.restore()
            if weights is not None:
                each.target["params"] = weights
