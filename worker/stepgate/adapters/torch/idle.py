"""Notice trainable weights that never change.

Much that looks so at first is a schedule: a warm-up, a layer that joins later, a rare branch. So
only what is sure is reported while the job runs, and the rest when it has ended.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from stepgate.adapters.torch.names import Names
from stepgate.adapters.torch.tensors import checksum, is_whole
from stepgate.agent.seam import Observation
from stepgate.agent.usercode import is_user_file

PATIENCE = 200
"""The steps for which a weight must stand still to be reported while the job runs."""
MIN_STEPS = 10
"""The same, for a report at the end."""
_MAX_LISTED = 4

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
    checksum: tuple[int, int]
    reached: bool = False
    has_rate: bool = False
    cause: tuple[str, str] | None = None
    """Why it stands still, if that looks like a fault."""
    sure: bool = False
    """False if a schedule might yet explain it."""


class IdleWeights:
    """Keeps a checksum of each weight until it changes, which most do in the first step.

    Causes are worked out as the job runs, since its models may be gone by the time that it ends.
    """

    def __init__(self, names: Names) -> None:
        self._names = names
        self._suspects: dict[int, _Suspect] = {}
        self._settled: set[int] = set()
        self._moved: set[str] = set()
        self._has_orphans = False

    @staticmethod
    def due(step: int) -> bool:
        return step < 4 or not step % (8 if step < 256 else 256)

    def review(self, step: int, optimizers: Sequence[Any], expects_unused: bool) -> None:
        """Take in new weights, let go of those that have changed, and explain the rest."""
        weights, known, self._suspects = self._names.weights(), self._suspects, {}
        for name, weight in weights.items():
            key = id(weight)
            if key in self._settled or not weight.requires_grad or not is_whole(weight):
                continue
            present = checksum(weight)
            suspect = known.get(key) or _Suspect(name, weight, step, present)
            if suspect.checksum == present:
                self._suspects[key] = suspect
            else:
                self._settled.add(key)
                self._moved.add(name)
        if self._suspects and step:
            self._explain(weights, _rates(optimizers), expects_unused)

    def note_gradients(self) -> None:
        """Call it just before an update."""
        for suspect in self._suspects.values():
            if not suspect.reached and suspect.weight.grad is not None:
                suspect.reached, suspect.cause = True, None

    def verdicts(self, step: int, *, final: bool) -> Iterator[Observation]:
        """Yield one observation for each cause, and each only once."""
        suspects = [each for each in self._suspects.values() if is_whole(each.weight)]
        woke = final and any(checksum(each.weight) != each.checksum for each in suspects)
        found: dict[tuple[str, str], list[str]] = {}
        for each in suspects:
            ripe = step - each.since >= (MIN_STEPS if final else PATIENCE)
            if each.cause and ripe and (each.sure or final) and not woke:
                found.setdefault(each.cause, []).append(each.name)
                self._settled.add(id(each.weight))
                del self._suspects[id(each.weight)]
        self._has_orphans |= _ORPHANED in found
        if self._has_orphans:  # The optimizer holds what those replaced.
            found.pop(_UNREACHED, None)
        for cause, names in found.items():
            yield _observation(names, *cause)

    def _explain(
        self, weights: dict[str, Tensor], rates: dict[int, bool], expects_unused: bool
    ) -> None:
        modules = dict(self._names.modules())
        stuck = not any(key in self._settled for key in rates) if rates else not self._moved
        trains_model = any(id(p) in rates for m in modules.values() for p in m._parameters.values())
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
