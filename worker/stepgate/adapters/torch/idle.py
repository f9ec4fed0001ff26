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
    weight: Tensor
    since: int
    checksum: tuple[int, int]
    reached: bool = False
    has_rate: bool = False


class IdleWeights:
    """Keeps a checksum of each weight until it changes, which most do in the first step."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._suspects: dict[int, _Suspect] = {}
        self._settled: set[int] = set()
        self._moved: set[str] = set()

    @staticmethod
    def due(step: int) -> bool:
        return step < 4 or not step % (8 if step < 256 else 256)

    def review(self, step: int, optimizers: Sequence[Any]) -> None:
        """Take in new weights, and let go of those that have changed."""
        weights, rates = self._names.weights(), _rates(optimizers)
        suspects = {}
        for name, weight in weights.items():
            key = id(weight)
            if key in self._settled or not weight.requires_grad or not is_whole(weight):
                continue
            present = checksum(weight)
            suspect = self._suspects.get(key) or _Suspect(weight, step, present)
            if suspect.checksum == present:
                suspect.has_rate |= bool(rates.get(key))
                suspects[key] = suspect
            else:
                self._settled.add(key)
                self._moved.add(name)
        self._suspects = suspects

    def note_gradients(self) -> None:
        """Call it just before an update."""
        for suspect in self._suspects.values():
            if not suspect.reached and suspect.weight.grad is not None:
                suspect.reached = True

    def verdicts(
        self, step: int, optimizers: Sequence[Any], *, final: bool, expects_unused: bool
    ) -> Iterator[Observation]:
        """Yield one observation for each cause, and each only once."""
        patience = MIN_STEPS if final else PATIENCE
        ripe = {key: each for key, each in self._suspects.items() if step - each.since >= patience}
        if not ripe:
            return
        rates, modules = _rates(optimizers), dict(self._names.modules())
        weights = self._names.weights()
        stuck = not any(key in self._settled for key in rates) if rates else not self._moved
        trains_model = any(id(p) in rates for m in modules.values() for p in m._parameters.values())
        found: dict[tuple[str, str], list[str]] = {}
        for name, weight in weights.items():
            if (suspect := ripe.get(id(weight))) is None:
                continue
            owners = _owners(name, modules)
            if id(weight) not in rates:
                deliberate = (
                    (not trains_model and not stuck)  # Such as an input being optimised.
                    or (not stuck and any(not owner.training for owner in owners))
                    or (not stuck and self._is_copy(name, weights))
                )
                cause = _ORPHANED if suspect.reached and rates and not deliberate else None
            elif not suspect.reached:
                sure = final and not expects_unused and not self._is_spare(name, owners, weights)
                cause = _UNREACHED if stuck or sure else None
            elif not suspect.has_rate:
                cause = _NO_RATE if final else None
            else:
                cause = _NO_STEP if stuck else None
            if cause is not None:
                found.setdefault(cause, []).append(name)
                self._settled.add(id(weight))
                del self._suspects[id(weight)]
        if _ORPHANED in found:  # The optimizer holds what these replaced.
            found.pop(_UNREACHED, None)
        for cause, names in found.items():
            yield _observation(names, *cause)

    def _is_copy(self, name: str, weights: dict[str, Tensor]) -> bool:
        """Whether a weight's whole module mirrors one that trains, as a target network does."""
        head, _, rest = name.partition(".")
        shapes = {
            n[len(head) + 1 :]: w.shape for n, w in weights.items() if n.startswith(f"{head}.")
        }
        if not rest or any(f"{head}.{each}" in self._moved for each in shapes):
            return False
        if not any("." in each for each in shapes) and "" in dict(self._names.modules()):
            # One layer shaped like another is common. A copy is a model of its own.
            return head not in dict(self._names.modules())[""]._modules and self._mirrors(
                "", shapes, weights
            )
        heads = {"", *(f"{moved.partition('.')[0]}." for moved in self._moved)}
        return any(self._mirrors(other, shapes, weights) for other in heads)

    def _mirrors(self, prefix: str, shapes: dict[str, Any], weights: dict[str, Tensor]) -> bool:
        return any(prefix + each in self._moved for each in shapes) and all(
            prefix + each in weights and weights[prefix + each].shape == shape
            for each, shape in shapes.items()
        )

    def _is_spare(self, name: str, owners: list[nn.Module], weights: dict[str, Tensor]) -> bool:
        """Whether it is normal for no gradient to reach a weight."""
        alternatives = any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in owners)
        # A library's model has parts that not every task uses, such as a pooler.
        foreign = any(map(_is_foreign, owners))
        return alternatives or foreign or self._is_copy(name, weights)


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
