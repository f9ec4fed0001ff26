"""Which part of a tensor this rank holds, under DTensor, FSDP and ZeRO-3. Nothing here gathers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.groups import ranks_of
from stepgate.adapters.torch.tensors import local
from stepgate_protos.v1.tensor_pb2 import Shard, Spans

MAX_LAYOUTS = 4096
_layouts: dict[Any, Shard] = {}


class Part(NamedTuple):
    """What this rank holds of a tensor."""

    values: Tensor
    shard: Shard | None = None


def part_of(tensor: Tensor | None) -> Part | None:
    if tensor is None or (values := local(tensor)) is None:
        return None
    return Part(tensor.detach() if tensor.is_sparse else values, shard_of(tensor))


def is_whole(tensor: Tensor) -> bool:
    """Whether a weight is all on this rank, and stays there."""
    if type(tensor) is nn.Parameter or type(tensor) is Tensor:
        return not (_internals.is_partitioned(tensor) or _internals.is_flattened(tensor))
    return not _internals.is_sharded(tensor)


def shard_of(tensor: Tensor) -> Shard | None:
    """Describe a DTensor's local part; None for any other tensor."""
    if (spec := _internals.layout_key(tensor)) is None:
        return None
    if (found := _layouts.get(spec)) is None:
        if len(_layouts) >= MAX_LAYOUTS:
            _layouts.clear()
        with _internals.unobserved():
            found = _layouts[spec] = _layout(tensor)
    return found


def _layout(tensor: Tensor) -> Shard:
    mesh, placements = tensor.device_mesh, tensor.placements
    shard = Shard(shape=tensor.shape, ranks=sorted(mesh.mesh.flatten().tolist()))
    shard.placement = ", ".join(map(repr, placements)).replace("dim=", "").replace("()", "")
    if (coordinates := mesh.get_coordinate()) is None:
        return shard
    held = [torch.arange(length, device="cpu") for length in tensor.shape]
    terms, term, sums = 1, 0, set()
    for axis, (placement, place) in enumerate(zip(placements, coordinates, strict=True)):
        if hasattr(placement, "dim"):
            # Cutting the indices as DTensor cuts the values covers uneven and strided shards.
            indices = held[placement.dim].view([1] * placement.dim + [-1])
            pieces = _internals.split_as(placement, indices, mesh.size(axis))
            held[placement.dim] = pieces[place].flatten()
        elif placement.is_partial():
            terms, term = terms * mesh.size(axis), term * mesh.size(axis) + place
            sums.add(placement.reduce_op if type(placement).__name__ == "Partial" else None)
    known = sums in (set(), {"sum"}, {"avg"})
    if known and [len(each) for each in held] == _internals.local_shape(tensor):
        shard.axes.extend(_spans(each.tolist()) for each in held)
        shard.terms, shard.term, shard.averaged = terms * bool(sums), term, "avg" in sums
    return shard


def _spans(indices: Sequence[int]) -> Spans:
    runs = (list(run) for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return Spans(bounds=[bound for run in runs for bound in (run[0][1], run[-1][1] + 1)])


def _flat_shard(shape: Sequence[int], start: int, count: int, ranks: list[int]) -> Shard:
    spans = Spans(bounds=[start, start + count] if count else [])
    return Shard(shape=shape, placement="flat shards", ranks=ranks, axes=[spans], flat=True)


@dataclass(slots=True, eq=False)
class Weight:
    """A parameter or a buffer."""

    name: str
    tensor: Tensor
    """What an optimizer would hold."""
    owner: ref[nn.Module] | None = None
    attribute: str = ""
    is_buffer: bool = False

    @property
    def is_gathered(self) -> bool:
        """Whether ops read a copy that is gathered for them."""
        return False

    def value(self) -> Part | None:
        return part_of(self.tensor)

    def gradient(self) -> Part | None:
        return part_of(self.tensor.grad) if self.tensor.is_leaf else None

    def accumulated(self) -> list[Tensor]:
        """Return all that backward passes have left for it so far, reduced or not."""
        return [part.values] if (part := self.gradient()) else []

    def in_use(self) -> Any:
        """Return what its module has under its name at this moment."""
        if (module := self.owner and self.owner()) is None:
            return self.tensor
        held = _internals.buffers_of(module) if self.is_buffer else _internals.parameters_of(module)
        return held[self.attribute] if self.attribute in held else vars(module).get(self.attribute)


@dataclass(slots=True, eq=False)
class _Fsdp2(Weight):
    state: Any = None

    @property
    def is_gathered(self) -> bool:
        return True

    def accumulated(self) -> list[Tensor]:
        found = self.tensor.grad, *_internals.fsdp2_unreduced(self.state)
        return [each for each in found if each is not None]


@dataclass(slots=True, eq=False)
class _Fsdp1(Weight):
    flat: Any = None
    place: int = 0
    ranks: Any = None

    @property
    def is_gathered(self) -> bool:
        return True

    def value(self) -> Part | None:
        return self._cut(_internals.fsdp1_shard(self.flat))

    def gradient(self) -> Part | None:
        gradient = _internals.fsdp1_saved_gradient(self.flat, self.flat.grad)
        sharded = gradient is not None and _internals.fsdp1_is_reduced(self.flat, gradient)
        return self._cut(gradient) if sharded else None

    def accumulated(self) -> list[Tensor]:
        found = (self.flat.grad, _internals.fsdp1_saved_gradient(self.flat))
        return [each for each in found if each is not None and not self.place]

    def _cut(self, flat: Tensor) -> Part | None:
        if (values := local(flat)) is None:
            return None
        shape, start, offset, count = _internals.fsdp1_place(self.flat, self.place)
        return Part(values[offset : offset + count], _flat_shard(shape, start, count, self.ranks))


class _Zero3(Weight):
    @property
    def is_gathered(self) -> bool:
        return True

    def value(self) -> Part | None:
        weight = self.tensor
        if weight.ds_tensor is None or (values := local(weight.ds_tensor)) is None:
            return None
        group, size = weight.ds_process_group or dist.group.WORLD, weight.ds_tensor.ds_numel
        if values.numel() != size:  # It is on a disk.
            return None
        start = group.rank() * size
        count = max(0, min(size, math.prod(weight.ds_shape) - start))
        return Part(values[:count], _flat_shard(weight.ds_shape, start, count, ranks_of(group)))

    def gradient(self) -> Part | None:
        return None


def variables_of(modules: Sequence[tuple[str, nn.Module]]) -> Iterator[Weight]:
    """Yield each module's parameters and buffers, as they are when nothing is gathered."""
    taken: dict[int, dict[str, Weight]] = {}
    for _, module in modules:
        for variable in _taken_over(module):
            taken.setdefault(id(variable.owner and variable.owner()), {})[variable.attribute] = (
                variable
            )
    for path, module in modules:
        prefix, own, owner = f"{path}." * bool(path), taken.get(id(module), {}), ref(module)
        for name, tensor in _internals.parameters_of(module).items():
            if name not in own and name != _internals.FLAT_PARAMETER and _is_made(tensor):
                kind = _Zero3 if _internals.is_partitioned(tensor) else Weight
                if not _internals.is_flattened(tensor):
                    yield kind(prefix + name, tensor, owner, name)
        for name, variable in own.items():
            variable.name = prefix + name
            yield variable
        for name, tensor in _internals.buffers_of(module).items():
            if _is_made(tensor):
                yield Weight(prefix + name, tensor, owner, name, is_buffer=True)


def _is_made(tensor: Tensor | None) -> bool:
    return tensor is not None and not nn.parameter.is_lazy(tensor)


def _taken_over(module: nn.Module) -> Iterator[Weight]:
    """Yield the parameters, of this module or of those in it, that its FSDP wrapper manages."""
    for weight, owner, name, state in _internals.fsdp2_weights(module):
        yield _Fsdp2("", weight, ref(owner), name, state=state)
    if (handle := _internals.fsdp1_handle(module)) is not None:
        flat, ranks = handle.flat_param, ranks_of(handle.process_group)
        across = _internals.fsdp1_replicas(module)
        if across is not None and across.size() * len(ranks) == dist.get_world_size():
            ranks = list(range(dist.get_world_size()))
        for place, (weight, owner, name) in enumerate(_internals.fsdp1_weights(flat)):
            yield _Fsdp1("", weight, ref(owner), name, False, flat, place, ranks)


def resharders(modules: Sequence[tuple[str, nn.Module]]) -> dict[int, Any]:
    """Return, by each FSDP1 weight's id, what frees it once a replay has had its gradient.

    FSDP1 does that in the hook that reduces the gradient, which a replay does not run.
    """
    handles = ((module, _internals.fsdp1_handle(module)) for _, module in modules)
    return {id(h.flat_param): _internals.fsdp1_resharder(m, h) for m, h in handles if h is not None}


def tensor_parallel_replicas(trained: Sequence[Weight]) -> tuple[list[int], list[str]] | None:
    """Return the ranks among which layers are split, and the weights that they hold alike."""

    def is_parallel(each: Weight) -> bool:
        if isinstance(each, _Fsdp2):
            return _internals.fsdp2_was_parallel(each.state)
        return not each.is_gathered and _internals.layout_key(each.tensor) is not None

    split = [
        each.tensor
        for each in trained
        if is_parallel(each) and not each.tensor.placements[-1].is_replicate()
    ]
    meshes = {id(each.device_mesh): each.device_mesh for each in split}.values()
    groups = {tuple(ranks_of(mesh.get_group(mesh.ndim - 1))) for mesh in meshes}
    if len(groups) != 1 or len(ranks := sorted(groups.pop())) < 2:
        return None

    def is_alike(each: Weight) -> bool:
        if is_parallel(each):
            return bool(each.tensor.placements[-1].is_replicate())
        if (shard := shard_of(each.tensor)) is not None:
            return len(set(shard.ranks).intersection(ranks)) == 1
        return not each.is_gathered and each.owner is not None

    return ranks, [each.name for each in trained if is_alike(each) and "expert" not in each.name]
