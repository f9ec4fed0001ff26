"""A few elements of the weights and of the batch, which ride to the host on the next sync."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from stepgate.adapters.torch.capture.entries import EntryKind, Kept
from stepgate.adapters.torch.capture.tape import Tape
from stepgate.adapters.torch.devices import Reading
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.tensors import local, rebuilt, sample, tensors_in, to_numpy
from stepgate.agent.interface import Samples
from stepgate_common.frame import Array

MAX_BATCH_TENSORS = 12
MAX_SUMMED = 2**20


def of_weight(weight: Weight, limit: int) -> Reading | None:
    values = (
        part.values if weight.is_gathered and (part := weight.value()) else local(weight.tensor)
    )
    return None if values is None else _reading(values, limit)


def of_batch(tape: Tape, batch: Any, trained: Sequence[Weight], limit: int) -> list[Any]:
    """Ranks may share the model's arguments, and differ in the labels or rows that they pick."""
    others = [
        entry for entry in tape.needed() if entry.kind in (EntryKind.FUNCTION, EntryKind.LAYER)
    ]
    kept = [each.tensor for entry in others for each in entry.noted if isinstance(each, Kept)]
    found = {id(tensor): tensor for tensor in (*tensors_in(batch), *kept)}
    for weight in trained if any(tensor.requires_grad for tensor in kept) else ():
        found.pop(id(weight.tensor), None)
    if not found:
        return []
    parts: list[Any] = []
    rebuilt([(e.args, e.kwargs) for e in others], lambda value: parts.extend(_choice(value, limit)))
    states = [entry.random_state for entry in others if entry.random_state]
    parts += [_reading(state, limit) for each in states[:1] for state in each.devices]
    for tensor in list(found.values())[:MAX_BATCH_TENSORS]:
        if (values := local(tensor)) is not None:
            parts.append(_reading(values, limit))
            if limit < values.numel() <= MAX_SUMMED:  # A sample of sparse data may be all zeros.
                parts.append(Reading(values.sum()))
    return parts


def awaited(
    weights: Mapping[str, Reading | None], batch: list[Any]
) -> Callable[[], Samples | None]:
    taken = {name: each for name, each in weights.items() if each is not None}
    readings = [*taken.values(), *(each for each in batch if isinstance(each, Reading))]

    def collect() -> Samples | None:
        if any(each.arrived is None for each in readings):
            return None
        arrays = [to_numpy(each.get()) if isinstance(each, Reading) else each for each in batch]
        return Samples({name: to_numpy(each.get()) for name, each in taken.items()}, arrays)

    return collect


def _reading(values: Tensor, limit: int) -> Reading:
    picked = sample(values, limit)
    return Reading(picked.clone() if picked is values else picked)


def _choice(value: Any, limit: int) -> list[Array]:
    """Return an argument that may pick rows, as an array."""
    if isinstance(value, np.ndarray):
        return [value.flat[:limit]]
    return [np.array(repr(value))] if isinstance(value, int | slice | range) else []
