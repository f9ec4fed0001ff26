"""The optimizers' settings and state, under names that `pt`, `plot` and `set` take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.devices import Number, number
from stepgate.adapters.torch.distributed.shards import Weight
from stepgate.adapters.torch.optimizers import Optimizers, innermost
from stepgate_common.frame import Location
from stepgate_protos.v1.history_pb2 import OptimizerSettings

RATE = "learning_rate"
MAX_RATES = 16
"""With more rates than this, as under a decay by layer, only the first ones have curves."""
MAX_GROUPS = 256
_SCHEDULED = ("initial_lr", "max_lr", "min_lr")


@dataclass(slots=True)
class Rate:
    """A learning rate, and the groups that follow it."""

    groups: list[dict[str, Any]]

    @property
    def value(self) -> Any:
        return self.groups[0]["lr"]


class OptimizerNames:
    """`learning_rate` is that of the first group, and of all with the same rate and schedule.

    Another rate has its first group's number, as in `learning_rate_2`.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self.schedulers: WeakSet[Any] = WeakSet()
        self.schedule_line: Location | None = None
        """Where the last of them was made."""
        self._optimizers = optimizers

    def groups(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        for optimizer in map(innermost, self._optimizers.all()):
            for group in getattr(optimizer, "param_groups", ()):
                yield optimizer, group

    def rates(self) -> dict[str, Rate]:
        found: dict[Any, tuple[str, Rate]] = {}
        for place, (optimizer, group) in enumerate(self.groups()):
            rate = group.get("lr")
            if isinstance(rate, int | float) or (isinstance(rate, Tensor) and rate.numel() == 1):
                key = id(optimizer), _key(rate), _key(group.get("initial_lr"))
                name = f"{RATE}_{place}" if found else RATE
                found.setdefault(key, (name, Rate([])))[1].groups.append(group)
        return dict(found.values())

    def rate_numbers(self) -> dict[str, Number]:
        """A rate that is a tensor may be on a device, so call this before the step's sync."""
        known = self._optimizers.all()
        groups = vars(known[0]).get("param_groups", []) if len(known) == 1 else []
        if len(groups) == 1 and type(only := groups[0].get("lr")) is float:
            return {RATE: only}
        values = ((name, rate.value) for name, rate in list(self.rates().items())[:MAX_RATES])
        return {n: (number(v) or 0.0) if isinstance(v, Tensor) else float(v) for n, v in values}

    def set_rate(self, rate: Rate, value: float) -> None:
        """A scheduler would write over it at once, so its whole schedule is scaled alike."""
        old = float(rate.value)
        for group in rate.groups:
            _assign(group, "lr", value)
            if not old:
                continue
            for key in filter(group.__contains__, _SCHEDULED):
                _assign(group, key, float(group[key]) * value / old)
            for scheduler in self.schedulers:
                groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
                for place in (n for n, each in enumerate(groups) if each is group):
                    for bounds in (vars(scheduler).get(name) for name in ("base_lrs", "max_lrs")):
                        if isinstance(bounds, list) and place < len(bounds):
                            bounds[place] = bounds[place] * (value / old)

    def state(self, trained: Sequence[Weight]) -> Iterator[tuple[str, str, Tensor]]:
        """Yield each weight's name with those of its state's tensors, and the tensor."""
        states = [getattr(innermost(each), "state", None) for each in self._optimizers.all()]
        seen: set[int] = set()
        for weight in trained:
            if id(weight.tensor) in seen:  # FSDP1 has one state for a whole flat parameter.
                continue
            seen.add(id(weight.tensor))
            for state in states:
                own = state.get(weight.tensor) if isinstance(state, dict) else None
                for key, value in own.items() if isinstance(own, dict) else ():
                    if isinstance(value, Tensor) and key != "step":
                        yield weight.name, str(key), value

    def describe(self, trained: Sequence[Weight], clipping: str) -> OptimizerSettings:
        """It reads no tensor of a device."""
        names = {id(weight.tensor): weight.name for weight in reversed(trained)}
        rates = {id(group): name for name, rate in self.rates().items() for group in rate.groups}
        settings = OptimizerSettings(clipping=clipping)
        for optimizer, group in list(self.groups())[:MAX_GROUPS]:
            weights = group["params"]
            added = settings.groups.add(optimizer=type(optimizer).__name__, weights=len(weights))
            added.first = names.get(id(weights[0]), "") if weights else ""
            added.rate_name = rates.get(id(group), "")
            if added.rate_name and getattr(group["lr"], "is_cpu", True):
                with _internals.unobserved():
                    added.rate = float(group["lr"])
            for key, value in group.items():
                if key != "lr" and _is_plain(value) and value:
                    added.settings[str(key)[:100]] = str(value)[:100]
        return settings


def _key(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else id(value)


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(each, int | float | str) for each in items)


def _assign(group: dict[str, Any], key: str, value: float) -> None:
    if isinstance(group[key], Tensor):
        with torch.no_grad():
            group[key].fill_(value)
    else:
        group[key] = value
