"""Decide which ranks are data-parallel replicas of this one, from what the job does."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet, ref

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.groups import ranks_of
from stepgate.adapters.torch.distributed.shards import Weight, is_whole, tensor_parallel_replicas
from stepgate.adapters.torch.tensors import storage_of

LOCAL_STEPS = 64
"""Steps under `no_sync` are taken for local SGD until this many pass with no averaging."""

_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "ddp_zero_hook")


class Replicas:
    """Ranks are replicas if DDP wraps their model, or if they average most of their gradients."""

    def __init__(self) -> None:
        self.wrappers: WeakSet[Any] = WeakSet()
        self.splits_model = False
        """Whether ranks exchange tensors during the forward pass."""
        self.routes_tokens = False
        """Whether there is an all-to-all, and so perhaps experts, which rightly differ."""
        self.splits_batch = False
        """Whether the script's own forward pass exchanges tensors, as ring attention does."""
        self.in_graph: set[int] = set()
        """The ids of the weights that a backward pass has been seen to reach."""
        self.tensor_parallel: tuple[list[int], list[str]] | None = None
        """The ranks that split this rank's layers, and the weights that each has whole."""
        self._drifts = False
        self._whole = True
        self._holder: tuple[int, Any] = -1, None
        self._synced = self._unsynced = False
        self._local_steps = 0
        self._reduced: Counter[Any] = Counter()
        self._weights: Sequence[Tensor] = ()
        self._storages: set[int] = set()
        self._shapes: set[Any] = set()
        self._size = 0
        self._sharded_over: Sequence[int] = ()

    def train(self, trained: Sequence[Weight]) -> None:
        """Say which weights are trained."""
        weights = list({id(each.tensor): each.tensor for each in trained}.values())
        self.tensor_parallel = tensor_parallel_replicas(trained)
        self._weights = weights
        parts = (part for each in trained if each.is_gathered and (part := each.value()))
        self._sharded_over = next((part.shard.ranks[:] for part in parts if part.shard), ())
        self._whole, self._holder = all(map(is_whole, weights)), (-1, None)
        self._storages = {id(storage_of(weight)) for weight in weights} - {id(None)}
        self._shapes = {weight.shape for weight in weights}
        self._size = sum(weight.numel() for weight in weights if weight.requires_grad)

    def forward(self, wrapper: Any, syncs: bool) -> None:
        """Note a training call of a DDP model."""
        self._synced |= syncs
        self._unsynced |= not syncs
        # Under `join`, ranks that agree on the weights disagree on the step.
        self._drifts |= _internals.ddp_joins(wrapper)

    def all_reduced(self, group: Any, tensor: Tensor, *, gradient_time: bool) -> None:
        if id(storage_of(tensor)) in self._storages or (
            not gradient_time and tensor.numel() == self._size > 1
        ):
            self._drifts |= bool(self._local_steps or not self.wrappers)
        elif gradient_time and (tensor.shape in self._shapes or tensor.dim() == 1):
            self._reduced[group] += tensor.numel()

    def update_done(self) -> None:
        self._local_steps = self._local_steps + 1 if self._unsynced and not self._synced else 0

    def step_done(self) -> None:
        self._synced = self._unsynced = False
        if self._reduced:
            self._reduced.clear()

    def group(self) -> str:
        """Name the ranks that should now hold this rank's weights; "" if none need."""
        if self.tensor_parallel is not None and not self.routes_tokens:
            ranks = self.tensor_parallel[0]
            return f"{len(ranks)} tensor-parallel ranks from {ranks[0]} to {ranks[-1]}"
        if not self._whole:
            return ""
        wrapper = self._wrapper()
        by_hand = self._averaged_by_hand()
        if by_hand is not None and not (self._drifts and self._local_steps):
            ranks = ranks_of(by_hand)
        elif wrapper is None or self._drifts or 0 < self._local_steps < LOCAL_STEPS:
            return ""
        else:
            hooks = [getattr(hook, "__module__", "") for hook in _internals.ddp_hooks(wrapper)]
            if not all(str(hook).endswith(_AVERAGING_HOOKS) for hook in hooks):
                return ""
            ranks = ranks_of(wrapper.process_group)
        return f"{len(ranks)} ranks from {ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ""

    def sharing_shards(self) -> str:
        """Name the ranks of FSDP or ZeRO-3, unless there is a sign that they share a batch too."""
        ranks = self._sharded_over
        if len(ranks) < 2 or self.tensor_parallel or self.routes_tokens or self.splits_batch:
            return ""
        return f"{len(ranks)} sharded ranks from {ranks[0]} to {ranks[-1]}"

    def shared(self, trained: Sequence[Weight]) -> list[str]:
        """Return the names of those weights that replicas should agree on.

        What an optimizer holds outside both the model and the graph is its own partition or copy.
        DeepSpeed marks experts, which rightly differ, with `allreduce`.
        """
        if self.tensor_parallel is not None:
            return self.tensor_parallel[1]
        weights = {
            each.name: each.tensor
            for each in trained
            if (each.owner is not None or id(each.tensor) in self.in_graph)
            and vars(each.tensor).get("allreduce", True)
        }
        if (wrapper := self._wrapper()) is None:
            return list(weights)
        inside = dict(wrapper.module.named_parameters())
        ignored = {id(inside[name]) for name in wrapper.parameters_to_ignore if name in inside}
        # A weight outside DDP was forgotten, unless there is some sign that the model is split.
        if self.splits_model or len({id(each.process_group) for each in self.wrappers}) > 1:
            wanted = {id(weight) for weight in inside.values()} - ignored
            return [name for name, weight in weights.items() if id(weight) in wanted]
        return [name for name, weight in weights.items() if id(weight) not in ignored]

    def _wrapper(self) -> Any:
        """Return the DDP model that holds the earliest of the trained weights."""
        if self._holder[0] != len(self.wrappers):
            owners = {id(p): each for each in self.wrappers for p in _internals.ddp_weights(each)}
            found = next((owners[id(w)] for w in self._weights if id(w) in owners), None)
            self._holder = len(self.wrappers), None if found is None else ref(found)
        return self._holder[1] and self._holder[1]()

    def _averaged_by_hand(self) -> Any:
        if not self._reduced:
            return None
        group, count = self._reduced.most_common(1)[0]
        if self.splits_model:  # Tied or sequence-parallel weights are averaged too, but not all.
            return group if self._size and count % self._size == 0 else None
        return group if 2 * count >= self._size else None
