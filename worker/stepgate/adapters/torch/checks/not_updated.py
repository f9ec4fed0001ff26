"""Notice trainable weights that never change.

Much that looks so at first is a schedule: a warm-up, a layer that joins later, a rare branch. So
only what is sure is reported while the job runs, and the rest when it has ended.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.devices import Reading, norms
from stepgate.adapters.torch.distributed.shards import is_whole
from stepgate.adapters.torch.names import ModelNames
from stepgate.adapters.torch.tensors import BITS, blocks, local
from stepgate.agent.interface import Observation
from stepgate.agent.usercode import is_user_file

STEPS_TO_JUDGE = 200
"""The steps for which a weight must stand still to be reported while the job runs."""
MIN_STEPS = 10
"""The same, for a report at the end."""
_EARLY_REVIEWS = frozenset({1, 2, 3, 8, 16, 24, 32, 64, 128, STEPS_TO_JUDGE})
_MAX_LISTED = 4
_NORMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_ORPHANED = (
    "gradients, but no optimizer holds",
    "Build the optimizer after the model is complete, from all its parameters (keep layers in an "
    "nn.ModuleList, not a list). To freeze a layer, call requires_grad_(False).",
)
_UNREACHED = (
    "no gradient when the optimizer steps, so nothing moves",
    "Look for a detach(), a no_grad() or an unused layer between it and the loss, and for a "
    "zero_grad() between backward() and step().",
)
_BEFORE_SHARDING = (
    "gradients, but the optimizer was made before the model was sharded, so it does not hold",
    "Make the optimizer after fully_shard() or parallelize_module(), from model.parameters().",
)
_NO_RATE = (
    "gradients, but a learning rate of 0 holds",
    "Check the learning rate and its schedule.",
)
_NO_STEP = (
    "gradients, but no update moves",
    "Call optimizer.step() after backward(), and zero_grad() only after that.",
)


@dataclass(slots=True)
class _Suspect:
    name: str
    weight: Tensor
    since: int
    norm: float | None = None
    stood_still: int = 0
    """At how many reviews its norm has been the same."""
    checksum: list[int] | None = None
    confirmed: bool = False
    """Whether its checksum has been the same too."""
    reached: bool = False
    has_rate: bool = False
    cause: tuple[str, str] | None = None
    """Why it stands still, if that looks like a fault."""
    sure: bool = False
    """False if a schedule might yet explain it."""


class IdleWeights:
    """Follows each weight until it changes, which most do in the first step.

    A norm is enough to clear those. Only a weight whose norm stands still gets a checksum.
    Causes are worked out as the job runs, since its models may be gone by the time that it ends.
    """

    def __init__(self, names: ModelNames) -> None:
        self._names = names
        self._suspects: dict[int, _Suspect] = {}
        self._settled: set[int] = set()
        self._moved: set[str] = set()
        self._has_orphans = False
        self._replacements: list[str] = []
        """The sharded weights that no optimizer holds, while one holds weights of no module."""
        self._names_seen = -1
        self._awaited: list[tuple[list[_Suspect], Reading, bool]] = []
        self._circumstances: tuple[dict[int, bool], bool] | None = None

    @staticmethod
    def due(step: int) -> bool:
        return step in _EARLY_REVIEWS or not step % 256

    def review(self, step: int, optimizers: Sequence[Any], expects_unused: bool) -> None:
        """Take in new weights, and send for what shows which have changed."""
        if not self._suspects and self._names_seen == self._names.version and step % 256:
            return
        self._names_seen, known, self._suspects = self._names.version, self._suspects, {}
        coarse: dict[Any, list[tuple[_Suspect, Tensor]]] = {}
        for name, weight in self._weights().items():
            key = id(weight)
            if key in self._settled or not weight.requires_grad or not is_whole(weight):
                continue
            if (values := local(weight)) is None:
                continue
            suspect = self._suspects[key] = known.get(key) or _Suspect(name, weight, step)
            if suspect.stood_still < 2 and values.dtype in _NORMED:
                coarse.setdefault(values.device, []).append((suspect, values))
            else:
                self._awaited.append(([suspect], Reading(_checksum(values)), True))
        for group in coarse.values():
            found = Reading(norms([values for _, values in group]))
            self._awaited.append(([suspect for suspect, _ in group], found, False))
        self._circumstances = (_rates(optimizers), expects_unused) if step else None
        self.collect()

    def collect(self) -> None:
        """Once a review's readings have come, let go of what has changed and explain the rest."""
        if not self._awaited or any(each.arrived is None for _, each, _ in self._awaited):
            return
        awaited, self._awaited = self._awaited, []
        for suspects, reading, exact in awaited:
            figures = reading.get().tolist()
            for each, now in zip(suspects, [figures] if exact else figures, strict=True):
                before = each.checksum if exact else each.norm
                if before is not None and before != now:
                    self._settled.add(id(each.weight))
                    self._moved.add(each.name)
                    self._suspects.pop(id(each.weight), None)
                elif exact:
                    each.checksum, each.confirmed = now, before is not None
                else:
                    each.norm, each.stood_still = now, each.stood_still + (before is not None)
        if self._circumstances and any(
            e.stood_still or e.confirmed for e in self._suspects.values()
        ):
            self._explain(self._weights(), *self._circumstances)

    def _weights(self) -> dict[str, Tensor]:
        return {each.name: each.tensor for each in self._names.variables() if not each.is_buffer}

    def note_gradients(self) -> None:
        """Call it just before an update."""
        for suspect in self._suspects.values():
            if not suspect.reached and suspect.weight.grad is not None:
                suspect.reached, suspect.cause = True, None

    def verdicts(self, step: int, *, final: bool) -> Iterator[Observation]:
        """Yield one observation for each cause, and each only once."""
        if final:
            for _, reading, _ in self._awaited:
                reading.get()
            self.collect()
        suspects = [each for each in self._suspects.values() if each.confirmed]
        woke = final and any(
            (values := local(each.weight)) is None or _checksum(values).tolist() != each.checksum
            for each in suspects
        )
        found: dict[tuple[str, str], list[str]] = {}
        for each in suspects:
            ripe = step - each.since >= (MIN_STEPS if final else STEPS_TO_JUDGE)
            if each.cause and ripe and (each.sure or final) and not woke:
                found.setdefault(each.cause, []).append(each.name)
                self._settled.add(id(each.weight))
                del self._suspects[id(each.weight)]
        self._has_orphans |= _ORPHANED in found
        if self._has_orphans:  # The optimizer holds what those replaced.
            found.pop(_UNREACHED, None)
        if self._replacements and found.pop(_UNREACHED, []):
            found[_BEFORE_SHARDING] = self._replacements
        for cause, names in found.items():
            yield _observation(names, *cause)

    def _explain(
        self, weights: dict[str, Tensor], rates: dict[int, bool], expects_unused: bool
    ) -> None:
        modules = dict(self._names.modules())
        stuck = not any(key in self._settled for key in rates) if rates else not self._moved
        held = (p for m in modules.values() for p in _internals.parameters_of(m).values())
        trains_model = any(id(weight) in rates for weight in held)
        variables = self._names.variables()
        holds_old = any(each.owner is None and id(each.tensor) in rates for each in variables)
        self._replacements = [
            name
            for name, weight in weights.items()
            if holds_old and weight.requires_grad and not (is_whole(weight) or id(weight) in rates)
        ]
        spare: dict[str, bool] = {}
        for key, each in self._suspects.items():
            owners, head = _owners(each.name, modules), each.name.partition(".")[0]
            if head not in spare:
                spare[head] = self._is_copy(head, weights, modules)
            each.has_rate |= rates.get(key, False)
            each.cause, each.sure = None, stuck
            if key not in rates:
                # An input may be what is optimised, or the module a teacher or a target copy.
                in_use = trains_model and all(owner.training for owner in owners[-1:])
                if each.reached and rates and (stuck or (in_use and not spare[head])):
                    each.cause, each.sure = _ORPHANED, True
            elif not each.reached:
                if stuck or not (expects_unused or spare[head] or _may_be_unused(owners)):
                    each.cause = _UNREACHED
            elif not each.has_rate:
                each.cause, each.sure = _NO_RATE, False
            elif stuck:
                each.cause = _NO_STEP

    def _is_copy(self, head: str, weights: dict[str, Tensor], modules: dict[str, Any]) -> bool:
        """Whether the module at `head` mirrors one that trains, as a target network does."""
        start = f"{head}."
        shapes = {n.removeprefix(start): w.shape for n, w in weights.items() if n.startswith(start)}
        if any(start + name in self._moved for name in shapes):
            return False
        # Two single layers of one model are often shaped alike, and neither is a copy.
        if hasattr(modules.get(""), head) and not any("." in name for name in shapes):
            return False
        return any(
            any(other + name in self._moved for name in shapes)
            and all(getattr(weights.get(other + n), "shape", 0) == s for n, s in shapes.items())
            for other in {"", *(f"{moved.partition('.')[0]}." for moved in self._moved)}
        )


def _checksum(values: Tensor) -> Tensor:
    """Return two numbers that any change to a tensor is all but sure to move."""
    found = None
    for block in blocks(values):  # A sum in 64 bits copies what it adds up.
        real = (torch.view_as_real(block) if block.is_complex() else block).ravel()
        bits = real.view(BITS[real.element_size()])
        sums = torch.stack([bits.sum(dtype=torch.int64), bits[::2].sum(dtype=torch.int64)])
        found = sums if found is None else found + sums
    return values.new_zeros(2, dtype=torch.int64) if found is None else found


def _may_be_unused(owners: list[nn.Module]) -> bool:
    """One of several alternatives, or a part of a library's model that not every task uses."""
    return any(isinstance(m, nn.ModuleList | nn.ModuleDict) or _is_foreign(m) for m in owners)


def _is_foreign(module: nn.Module) -> bool:
    origin = type(module).__module__
    file = getattr(sys.modules.get(origin), "__file__", None)
    return not origin.startswith("torch.") and file is not None and not is_user_file(file)


def _owners(name: str, modules: dict[str, nn.Module]) -> list[nn.Module]:
    """Return the modules that a weight is in."""
    parts = name.split(".")
    paths = [".".join(parts[:count]) for count in range(len(parts))]
    if "" in modules and parts[0] in modules and not hasattr(modules[""], parts[0]):
        paths.remove("")
    return [modules[path] for path in paths if path in modules]


def _rates(optimizers: Sequence[Any]) -> dict[int, bool]:
    """Return whether the learning rate is above 0, for each weight that an optimizer holds."""
    return {
        id(weight): bool(group.get("lr", 1) != 0)
        for optimizer in optimizers
        for group in getattr(optimizer, "param_groups", ())
        for weight in group["params"]
    }


def _observation(names: list[str], cause: str, fix: str) -> Observation:
    subject = ", ".join(names[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        subject += f" and {len(names) - _MAX_LISTED} more"
    has, gets, it = ("has", "It gets", "it") if len(names) == 1 else ("have", "They get", "them")
    message = f"{subject} {has} requires_grad and {has} never changed. {gets} {cause} {it}."
    return Observation("not_updated", subject, message, fix, phase="update")
