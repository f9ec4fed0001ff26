"""Which part of a tensor this rank holds, under DTensor, FSDP and ZeRO-3. Nothing here gathers."""

import math
import sys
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
FLAT_PARAMETER = "_flat_param"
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
        return "ds_id" not in (marks := vars(tensor)) and "_fsdp_flattened" not in marks
    return not hasattr(tensor, "_local_tensor") and not hasattr(tensor, "_is_flat_param")


def shard_of(tensor: Tensor) -> Shard | None:
    """Describe a DTensor's local part; None for any other tensor."""
    if (spec := getattr(tensor, "__dict__", {}).get("_spec") or _slot(tensor, "_spec")) is None:
        return None
    if (found := _layouts.get(spec)) is None:
        if len(_layouts) >= MAX_LAYOUTS:
            _layouts.clear()
        with _internals.unobserved():
            found = _layouts[spec] = _layout(tensor)
    return found


def _slot(tensor: Tensor, name: str) -> Any:
    return getattr(tensor, name, None) if hasattr(type(tensor), name) else None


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
            pieces = placement._split_tensor(indices, mesh.size(axis), with_padding=False)[0]
            held[placement.dim] = pieces[place].flatten()
        elif placement.is_partial():
            terms, term = terms * mesh.size(axis), term * mesh.size(axis) + place
            sums.add(placement.reduce_op if type(placement).__name__ == "Partial" else None)
    known = sums in (set(), {"sum"}, {"avg"})
    if known and [len(each) for each in held] == list(tensor._local_tensor.shape):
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
        whole = getattr(self.state, "_unsharded_param", None)
        found = (
            self.tensor.grad,
            self.state.unsharded_accumulated_grad,
            getattr(whole, "grad", None),
        )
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
        return self._cut(
            self.flat._local_shard if hasattr(self.flat, "_local_shard") else self.flat
        )

    def gradient(self) -> Part | None:
        gradient = getattr(self.flat, "_saved_grad_shard", self.flat.grad)
        sharded = gradient is not None and gradient.shape == self.flat._sharded_size
        return self._cut(gradient) if sharded else None

    def accumulated(self) -> list[Tensor]:
        found = (self.flat.grad, getattr(self.flat, "_saved_grad_shard", None))
        return [each for each in found if each is not None and not self.place]

    def _cut(self, flat: Tensor) -> Part | None:
        if (values := local(flat)) is None:
            return None
        at = self.flat._shard_param_infos[self.place]
        offset, count = at.offset_in_shard or 0, at.numel_in_shard or 0
        shape, start = self.flat._shapes[self.place], at.intra_param_start_idx or 0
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
            if name not in own and name != FLAT_PARAMETER and _is_made(tensor):
                kind = _Zero3 if "ds_id" in vars(tensor) else Weight
                if "_fsdp_flattened" not in vars(tensor):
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
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            for each in getattr(group, "fsdp_params", ()):
                at = each._module_info
                yield _Fsdp2("", each.sharded_param, ref(at.module), at.param_name, state=each)
    elif (handle := _fsdp1_handle(module)) is not None:
        flat, ranks = handle.flat_param, ranks_of(handle.process_group)
        across = vars(module).get("_inter_node_pg")
        if across is not None and across.size() * len(ranks) == dist.get_world_size():
            ranks = list(range(dist.get_world_size()))
        for place, at in enumerate(flat._param_infos):
            held = flat._params[place] if flat._params else flat
            yield _Fsdp1("", held, ref(at.module), at.param_name, False, flat, place, ranks)


def _fsdp1_handle(module: nn.Module) -> Any:
    handle = vars(module).get("_handle")
    return handle if hasattr(handle, "flat_param") else None


def resharders(modules: Sequence[tuple[str, nn.Module]]) -> dict[int, Any]:
    """Return, by each FSDP1 weight's id, what frees it once a replay has had its gradient.

    FSDP1 does that in the hook that reduces the gradient, which a replay does not run.
    """
    found = {}
    for _, module in modules:
        if (handle := _fsdp1_handle(module)) is not None:
            hook = sys.modules[
                "torch.distributed.fsdp._runtime_utils"
            ]._post_backward_reshard_only_hook
            found[id(handle.flat_param)] = lambda m=module, h=handle, free=hook: free(m, h)
    return found
